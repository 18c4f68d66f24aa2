"""`cond`: runs one of several graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tracegrad.ir import Graph, Type, Value, interpret
from tracegrad.ir.dtypes import INT64
from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import equal, maximum, minimum
from tracegrad.ops.expr import Expr
from tracegrad.ops.masking import can_mask, run_masked, select_instances
from tracegrad.ops.nested import (
    Batch,
    Control,
    Linearize,
    Linearized,
    Transpose,
    active_outputs,
    is_ragged,
    nested_graph,
    outer_types,
    size_operands,
    with_outputs,
)
from tracegrad.ops.primitive import Instances, Linear, require


def _infer(index: Value, *operands: Value, graphs: Sequence[Graph]) -> list[Type]:
    require(index.type == Type(INT64), "a branch is chosen by an int64 scalar")
    results = outer_types(graphs[0], graphs[0].outputs, operands)
    for graph in graphs:
        require(outer_types(graph, graph.inputs, operands) == [x.type for x in operands], "wrong branch inputs")
        require(outer_types(graph, graph.outputs, operands) == results, "branches differ in their results")
    return results


def _evaluate(index: np.ndarray, *arrays: np.ndarray, graphs: Sequence[Graph]) -> list[np.ndarray]:
    return interpret(graphs[min(max(int(index), 0), len(graphs) - 1)], arrays)


def _jvp(
    linearize: Linearize, tangents: Sequence[Expr | None], index: Expr, *operands: Expr, graphs: Sequence[Graph]
) -> tuple[list[Expr], list[Expr | None]]:
    """One `cond` gives the results and every branch's residuals; a second, linear one applies the derivative."""
    active, given = [t is not None for t in tangents[1:]], [t for t in tangents[1:] if t is not None]
    moving = [any(flags) for flags in zip(*(active_outputs(graph, active) for graph in graphs), strict=True)]
    parts = [linearize(graph, active).keeping(moving).recomputing(is_ragged) for graph in graphs]
    # A residual that is just an operand is passed on directly. The others are zeros in all branches but their own.
    saved = [(part, value) for part in parts for value in part.saved if value not in part.primal.inputs]

    def primal(builder: Builder, inputs: list[Expr], own: Linearized) -> list[Expr]:
        results = builder.inline(own.primal, inputs)
        residuals = dict(zip(own.primal.outputs, results, strict=True))

        def zeros(part: Linearized, value: Value) -> Expr:
            ((dtype, shape),) = outer_types(part.primal, [value], [x.value for x in inputs])
            return builder.full(shape, 0, dtype)

        others = (residuals[value] if part is own else zeros(part, value) for part, value in saved)
        return [*results[: len(moving)], *others]

    def linear(builder: Builder, inputs: list[Expr], own: Linearized) -> list[Expr]:
        known = dict(zip([*own.primal.inputs, *(value for _, value in saved)], inputs, strict=False))
        return builder.inline(own.linear, [*(known[value] for value in own.saved), *inputs[-len(given) :]])

    def choose(body: Callable[..., Sequence[Expr]], among: Sequence[Expr]) -> list[Expr]:
        branches = tuple(nested_graph(index.builder, among, body, part) for part in parts)
        return index.builder.apply(cond, [index, *among], {"graphs": branches})

    results = choose(primal, operands)
    derivatives = iter(choose(linear, [*operands, *results[len(moving) :], *given]))
    return results[: len(moving)], [next(derivatives) if on else None for on in moving]


def _transpose(
    transpose: Transpose,
    cotangents: Sequence[Expr | None],
    index: Expr,
    *operands: Expr | Linear,
    graphs: Sequence[Graph],
) -> list[Expr | None]:
    linear = [isinstance(operand, Linear) for operand in operands]
    known = [x for x in (*operands, *cotangents) if isinstance(x, Expr)]
    branches = tuple(transpose(with_outputs(g, [ct is not None for ct in cotangents]), linear) for g in graphs)
    results = iter(index.builder.apply(cond, [index, *known], {"graphs": branches}))
    return [None, *(next(results) if is_linear else None for is_linear in linear)]


def _batch(
    batch: Batch, instances: Instances, index: Expr, *operands: Expr, graphs: Sequence[Graph]
) -> tuple[list[Expr], list[bool]] | None:
    size, (diverges, *batched) = instances
    if diverges:
        if not can_mask(graphs):
            return None
        results = _run_all(batch, Instances(size, batched), index, operands, graphs)
        return results, [True] * len(results)
    parts = [batch(graph, batched, size) for graph in graphs]
    varying = [any(flags) for flags in zip(*(part.batched for part in parts), strict=True)]
    branches = tuple(
        (part if part.batched == varying else batch(graph, batched, size, varying)).graph
        for graph, part in zip(graphs, parts, strict=True)
    )
    sizes = size_operands(index.builder, size)
    return index.builder.apply(cond, [index, *operands, *sizes], {"graphs": branches}), varying


def _run_all(
    batch: Batch, instances: Instances, index: Expr, operands: Sequence[Expr], graphs: Sequence[Graph]
) -> list[Expr]:
    """Runs every branch for every instance, and selects."""
    index = minimum(maximum(index, 0), len(graphs) - 1)
    results = run_masked(batch, instances, graphs[0], operands, equal(index, 0))
    for number, graph in enumerate(graphs[1:], 1):
        chosen = equal(index, number)
        outputs = run_masked(batch, instances, graph, operands, chosen)
        results = [select_instances(chosen, new, old) for new, old in zip(outputs, results, strict=True)]
    return results


# (index, *operands): runs `graphs[index]` alone, with the index clamped. Run-time sizes come in as operands.
cond: Control = Control("cond", _infer, _evaluate, jvp=_jvp, transpose=_transpose, batch=_batch)
