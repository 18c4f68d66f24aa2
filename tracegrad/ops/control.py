"""Control flow: primitives that hold graphs. Their rules are handed the passes that transform those graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir import Effect, Graph, Type, Value, interpret
from tracegrad.ir.dtypes import INT64, is_differentiable
from tracegrad.ir.graph import Params, replace_sizes
from tracegrad.ops.builder import Builder, Copy, Expr
from tracegrad.ops.effects import ManyResults
from tracegrad.ops.primitive import Linear, require


class Linearized(NamedTuple):
    """A graph and its derivative.

    primal: inputs -> outputs, then residuals
    linear: residuals, then the active inputs' tangents -> a tangent for each output that can have one
    """

    primal: Graph
    linear: Graph
    residuals: int


class Control(ManyResults):
    """A primitive that holds graphs. Its rules make the primal results too, and take a pass as their first argument.

    jvp(linearize, tangents, *operands) -> results, their tangents;   linearize(graph, active) -> Linearized
    transpose(transpose, cotangents, *operands) -> cotangents;        transpose(graph, linear) -> Graph
    """

    def effect(self, params: Params) -> Effect:
        return max(graph.effect for graph in params["graphs"])


def _outer_types(graph: Graph, values: Sequence[Value], operands: Sequence[Value]) -> list[Type]:
    """The types of a nested graph's values, with run-time sizes as they are known outside it."""
    outer = dict(zip(graph.inputs, operands, strict=True))
    if any(size not in outer for value in values for size in value.type.sizes):
        raise UnsupportedError("a size computed inside a branch cannot leave it")
    return [Type(value.dtype, replace_sizes(value.shape, outer)) for value in values]


def _infer_cond(index: Value, *operands: Value, graphs: Sequence[Graph]) -> list[Type]:
    require(index.type == Type(INT64), "a branch is chosen by an int64 scalar")
    results = _outer_types(graphs[0], graphs[0].outputs, operands)
    for graph in graphs:
        require(_outer_types(graph, graph.inputs, operands) == [x.type for x in operands], "wrong branch inputs")
        require(_outer_types(graph, graph.outputs, operands) == results, "branches differ in their results")
    return results


def _evaluate_cond(index: np.ndarray, *arrays: np.ndarray, graphs: Sequence[Graph]) -> list[np.ndarray]:
    return interpret(graphs[min(max(int(index), 0), len(graphs) - 1)], arrays)


def _branch(operands: Sequence[Expr], body: Callable[..., Sequence[Expr]], *context: Any) -> Graph:
    """The graph of `body(builder, inputs, *context)`, with inputs like `operands`."""
    builder = Builder(operands[0].builder.origin)
    copy = Copy(builder)
    inputs = [copy.input(operand.value) for operand in operands]
    return builder.finish(body(builder, inputs, *context))


def _cond_jvp(
    linearize: Callable[[Graph, Sequence[bool]], Linearized],
    tangents: Sequence[Expr | None],
    index: Expr,
    *operands: Expr,
    graphs: Sequence[Graph],
) -> tuple[list[Expr], list[Expr | None]]:
    """One `cond` gives the results and every branch's residuals; a second, linear one applies the derivative."""
    active = [t for t in tangents[1:] if t is not None]
    parts = [linearize(graph, [t is not None for t in tangents[1:]]) for graph in graphs]
    count = len(graphs[0].outputs)
    # A residual that is just an operand is passed on directly. The others are zeros in all branches but their own.
    saved = [
        (part, value) for part in parts for value in part.primal.outputs[count:] if value not in part.primal.inputs
    ]

    def primal(builder: Builder, inputs: list[Expr], own: Linearized) -> list[Expr]:
        results = builder.inline(own.primal, inputs)
        residuals = dict(zip(own.primal.outputs, results, strict=True))

        def zeros(part: Linearized, value: Value) -> Expr:
            ((dtype, shape),) = _outer_types(part.primal, [value], builder.inputs)
            return builder.full(shape, 0, dtype)

        return results[:count] + [residuals[value] if part is own else zeros(part, value) for part, value in saved]

    def linear(builder: Builder, inputs: list[Expr], own: Linearized) -> list[Expr]:
        known = dict(zip([*own.primal.inputs, *(value for _, value in saved)], inputs, strict=False))
        residuals = [known[value] for value in own.primal.outputs[count:]]
        return builder.inline(own.linear, residuals + inputs[-len(active) :])

    def choose(body: Callable[..., Sequence[Expr]], given: Sequence[Expr]) -> list[Expr]:
        branches = tuple(_branch(given, body, part) for part in parts)
        return index.builder.apply(cond, [index, *given], {"graphs": branches})

    results = choose(primal, operands)
    derivatives = iter(choose(linear, [*operands, *results[count:], *active]))
    return results[:count], [next(derivatives) if is_differentiable(x.dtype) else None for x in results[:count]]


def _transpose_cond(
    transpose: Callable[[Graph, Sequence[bool]], Graph],
    cotangents: Sequence[Expr],
    index: Expr,
    *operands: Expr | Linear,
    graphs: Sequence[Graph],
) -> list[Expr | None]:
    linear = [isinstance(operand, Linear) for operand in operands]
    known = [operand for operand in operands if isinstance(operand, Expr)]
    branches = tuple(transpose(graph, linear) for graph in graphs)
    results = iter(index.builder.apply(cond, [index, *known, *cotangents], {"graphs": branches}))
    return [None, *(next(results) if is_linear else None for is_linear in linear)]


# (index, *operands): runs `graphs[index]` alone, with the index clamped. Run-time sizes come in as operands.
cond: Control = Control("cond", _infer_cond, _evaluate_cond, jvp=_cond_jvp, transpose=_transpose_cond)
