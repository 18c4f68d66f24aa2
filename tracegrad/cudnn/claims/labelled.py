"""`library` nodes.

A claim of one is a pair of functions: `forward` gives the results, and `backward` a gradient for each operand. The
second calls the first where it needs what that computes, and equal calls merge afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence

from tracegrad import ops
from tracegrad.cudnn.claims import layers, recurrent
from tracegrad.cudnn.claims.layers import Layer, Site
from tracegrad.cudnn.claims.policy import Policy
from tracegrad.ir import Graph
from tracegrad.ops import Builder, Expr, labels
from tracegrad.ops.library import Label, Stage

_LAYERS: dict[type, Callable[[Site], Layer | None]] = {
    labels.Pooling: layers.pooling,
    labels.BatchNorm: layers.batch_norm,
    labels.LocalResponse: layers.local_response,
    labels.SpatialTransform: layers.spatial_transform,
    labels.Recurrent: recurrent.layers,
}


def claim(
    policy: Policy,
    left_alone: Container[Hashable],
    builder: Builder,
    *operands: Expr,
    graphs: tuple[Graph],
    label: Label,
) -> list[Expr] | None:
    if label.stage is Stage.LINEAR or type(label.function) not in _LAYERS or label.function in left_alone:
        return None
    types = ops.library.result_types([x.value for x in operands], {"graphs": graphs, "label": label})
    given = iter(operands[len(operands) - sum(label.seeded) :])
    is_forward = label.stage is Stage.FORWARD
    cotangents = [] if is_forward else [next(given) if on else None for on in label.seeded]
    shapes = [None if x is None else x.shape for x in (types if is_forward else cotangents)]
    layer = _LAYERS[type(label.function)](Site(policy, label, label.own(operands), shapes[0]))
    if layer is None:
        return None
    results: Sequence[Expr]
    if is_forward:
        results = layer.forward()
    elif layer.backward and (gradients := layer.backward(*cotangents)):
        results = [gradient for gradient, on in zip(gradients, label.active, strict=False) if on]
    else:
        return None
    results = [x.astype(dtype).reshape(shape) for x, (dtype, shape) in zip(results, types, strict=False)]
    if len(results) < len(types) or graphs[0].effect:  # what is not needed of this is dead code
        results += builder.inline(graphs[0], operands)[len(results) :]
    return results
