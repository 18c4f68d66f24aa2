"""`library`: a graph with a label, by which a target may put a library's call in its place. Otherwise it is inlined.

Its first derivative is labelled too. That node has the original operands beside the graph's own residuals, so a library
never needs those: it calls its forward routine on the operands, which merges with the forward node's own call if both
are in one graph. Higher derivatives and batched forms have no label.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from tracegrad.ir import Graph
from tracegrad.ops.builder import Builder, Copy
from tracegrad.ops.custom import evaluate_call, infer_call
from tracegrad.ops.expr import Expr
from tracegrad.ops.nested import Batch, Control, Linearize, Transpose, active_outputs, size_operands, with_outputs
from tracegrad.ops.primitive import Instances, Linear

T = TypeVar("T")


class Stage(Enum):
    FORWARD = "gives the results, then any residuals"
    LINEAR = "takes a tangent for each active operand last, and gives one for each seeded result"
    BACKWARD = "takes a cotangent for each seeded result last, and gives one for each active operand"


class Label(NamedTuple):
    """At every stage, a node's operands begin with `sizes` run-time sizes and then the function's own."""

    function: Any  # one of `ops.labels`
    sizes: int
    operands: int
    results: int
    stage: Stage = Stage.FORWARD
    active: tuple[bool, ...] = ()  # for each of the function's operands; empty if it is not differentiated
    seeded: tuple[bool, ...] = ()  # for each of its results

    def own(self, operands: Sequence[T]) -> Sequence[T]:
        return operands[self.sizes : self.sizes + self.operands]

    def __repr__(self) -> str:
        return repr(self.function) if self.stage is Stage.FORWARD else f"{self.stage.name.lower()} {self.function}"


def _jvp(
    linearize: Linearize, tangents: Sequence[Expr | None], *operands: Expr, graphs: tuple[Graph], label: Label
) -> tuple[list[Expr], list[Expr | None]]:
    builder, active = operands[0].builder, [t is not None for t in tangents]
    given = [t for t in tangents if t is not None]
    moving = active_outputs(graphs[0], active)
    part, count = linearize(graphs[0], active).keeping(moving), len(moving)
    known = dict(zip(part.primal.inputs, operands, strict=True))
    if label.active or any(size not in known for value in part.saved for size in value.type.sizes):
        results = builder.inline(part.primal, operands)
        derived = iter(builder.inline(part.linear, [*results[count:], *given]))
        return results[:count], [next(derived) if on else None for on in moving]
    label = label._replace(active=tuple(label.own(active)), seeded=tuple(moving))
    computed = [value for value in dict.fromkeys(part.saved) if value not in known]
    primal = Graph(part.primal.inputs, part.primal.nodes, [*part.results, *computed])
    results = builder.apply(library, operands, {"graphs": (primal,), "label": label})
    inputs, inner = [*operands, *results[count:], *given], Builder(builder.origin)
    read = Copy(inner).operands(inputs)
    saved = dict(zip([*known, *computed], read, strict=False))
    linear = inner.finish(inner.inline(part.linear, [*(saved[x] for x in part.saved), *read[len(saved) :]]))
    derived = iter(builder.apply(library, inputs, {"graphs": (linear,), "label": label._replace(stage=Stage.LINEAR)}))
    return results[:count], [next(derived) if on else None for on in moving]


def _transpose(
    transpose: Transpose,
    cotangents: Sequence[Expr | None],
    *operands: Expr | Linear,
    graphs: tuple[Graph],
    label: Label,
) -> list[Expr | None]:
    linear, present = [isinstance(x, Linear) for x in operands], [ct is not None for ct in cotangents]
    known = [x for x in (*operands, *cotangents) if isinstance(x, Expr)]
    backward, builder = transpose(with_outputs(graphs[0], present), linear), known[0].builder
    if label.stage is Stage.LINEAR and sum(linear) == sum(label.active) and not any(label.own(linear)):
        remaining = iter(present)
        label = label._replace(stage=Stage.BACKWARD, seeded=tuple(on and next(remaining) for on in label.seeded))
        results = iter(builder.apply(library, known, {"graphs": (backward,), "label": label}))
    else:
        results = iter(builder.inline(backward, known))
    return [next(results) if is_linear else None for is_linear in linear]


def _batch(
    batch: Batch, instances: Instances, *operands: Expr, graphs: tuple[Graph], label: Label
) -> tuple[list[Expr], list[bool]]:
    builder = operands[0].builder
    graph, batched = batch(graphs[0], instances.batched, instances.size)
    return builder.inline(graph, [*operands, *size_operands(builder, instances.size)]), batched


library: Control = Control("library", infer_call, evaluate_call, jvp=_jvp, transpose=_transpose, batch=_batch)
