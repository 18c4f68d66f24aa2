"""`custom`: a graph whose derivative comes from a rule, not from its nodes. It is inlined before code is generated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NoReturn

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir import Graph, Type, Value, interpret
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ops.expr import Expr
from tracegrad.ops.nested import Batch, Batched, Control, Linearize, Transpose, outer_types, size_operands
from tracegrad.ops.primitive import Instances, Linear, Primitive, batch_first, require


@dataclass(frozen=True, eq=False, repr=False)
class CustomRule:
    """How a `custom` node differentiates. Graphs are made on demand, since they may hold the same node again.

    jvp(active): operands, then the active ones' tangents -> results, then a tangent for each that can have one
    linear: the node is linear in this many last operands, whatever its graph looks like
    transpose(): the other operands, then a cotangent for each result -> cotangents of the linear operands
    separate(graph, tangents): a graph like those of `jvp`, with no loop left that computes both results and tangents
    elementwise: this many last operands have one shape, and the node's one result is an elementwise function of them
    reference(*those): gives that result by NumPy, in place of the graph
    """

    name: str
    jvp: Callable[[Sequence[bool]], Graph]
    separate: Callable[[Graph, int], Graph]
    linear: int = 0
    transpose: Callable[[], Graph] | None = None
    elementwise: int = 0
    reference: Callable[..., np.ndarray] | None = None

    def __repr__(self) -> str:
        return self.name


def infer_call(*operands: Value, graphs: tuple[Graph], **_: Any) -> list[Type]:
    (body,) = graphs
    require(outer_types(body, body.inputs, operands) == [x.type for x in operands], "wrong inputs for a nested graph")
    return outer_types(body, body.outputs, operands)


def evaluate_call(*arrays: np.ndarray, graphs: tuple[Graph], **_: Any) -> list[np.ndarray]:
    return interpret(graphs[0], arrays)


def _evaluate(*arrays: np.ndarray, graphs: tuple[Graph], rule: CustomRule) -> list[np.ndarray]:
    return [rule.reference(*arrays[-rule.elementwise :])] if rule.reference else interpret(graphs[0], arrays)


def with_gaps(results: Sequence[Expr], derived: Sequence[Expr]) -> list[Expr | None]:
    """One entry a result, from a tangent for each result that can have one."""
    remaining = iter(derived)
    return [next(remaining) if is_differentiable(result.dtype) else None for result in results]


def _jvp(
    linearize: Linearize, tangents: Sequence[Expr | None], *operands: Expr, graphs: tuple[Graph], rule: CustomRule
) -> tuple[list[Expr], list[Expr | None]]:
    given, count = [t for t in tangents if t is not None], len(graphs[0].outputs)
    outputs = given[0].builder.inline(rule.jvp([t is not None for t in tangents]), [*operands, *given])
    return outputs[:count], with_gaps(outputs[:count], outputs[count:])


def _transpose(
    transpose: Transpose,
    cotangents: Sequence[Expr | None],
    *operands: Expr | Linear,
    graphs: tuple[Graph],
    rule: CustomRule,
) -> list[Expr | None]:
    builder = next(ct for ct in cotangents if ct is not None).builder
    fixed = [x for x in operands[: len(operands) - rule.linear] if isinstance(x, Expr)]
    assert rule.transpose is not None
    backward = rule.transpose()
    types = outer_types(Graph(graphs[0].inputs[: len(fixed)], (), ()), graphs[0].outputs, [x.value for x in fixed])
    seeds = [builder.full(t.shape, 0, t.dtype) if ct is None else ct for ct, t in zip(cotangents, types, strict=True)]
    return [*[None] * len(fixed), *builder.inline(backward, [*fixed, *seeds])]


def _batch(
    batch: Batch, instances: Instances, *operands: Expr, graphs: tuple[Graph], rule: CustomRule
) -> tuple[list[Expr], list[bool]]:
    """Batches the rule too, when it is asked for. Every float result is batched, since its tangent may have to be."""
    builder, (body,), fixed = operands[0].builder, graphs, len(operands) - rule.linear - rule.elementwise
    sizes = size_operands(builder, instances.size)
    batched = [*instances.batched[:fixed], *[True] * (len(operands) - fixed)]
    floats = [is_differentiable(value.dtype) for value in body.outputs]

    def for_instances(graph: Graph, inputs: list[bool], outputs: list[bool]) -> Batched:
        """With the number of instances first, since tangents and linear operands must stay last."""
        made, flags = batch(graph, inputs, instances.size, outputs)
        count = len(graph.inputs)
        return Batched(Graph([*made.inputs[count:], *made.inputs[:count]], made.nodes, made.outputs), flags)

    def jvp(active: Sequence[bool]) -> Graph:
        active, wanted = active[len(sizes) :], [*varying, *[True] * sum(floats)]
        graph, flags = for_instances(rule.jvp(active), [*batched, *compress(batched, active)], wanted)
        if flags != wanted:
            raise UnsupportedError(f"under vmap, the rule of {rule.name} maps an integer result that it does not map")
        return rule.separate(graph, sum(active))

    def transpose() -> Graph:
        assert rule.transpose is not None
        return for_instances(rule.transpose(), [*batched[:fixed], *floats], [True] * rule.linear).graph

    graph, varying = for_instances(body, batched, floats)
    inputs = [*sizes, *operands[:fixed], *instances.stacked(operands)[fixed:]]
    params = {"graphs": (graph,), "rule": replace(rule, jvp=jvp, transpose=transpose)}
    return builder.apply(custom, inputs, params), varying


custom: Control = Control("custom", infer_call, _evaluate, jvp=_jvp, transpose=_transpose, batch=_batch)


def _refuse(*operands: Any, message: str, **_: Any) -> NoReturn:
    raise UnsupportedError(message)


# (like, *operands): a function of `operands` that nobody has defined. To run, compile or derive it raises `message`.
undefined = Primitive(
    "undefined",
    lambda like, *_, message: like.type,
    _refuse,
    jvp=_refuse,
    decompose=_refuse,
    batch=batch_first("undefined"),
)
