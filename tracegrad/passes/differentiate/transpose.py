"""Reverse differentiation: runs a linear graph backwards."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tracegrad.errors import VerificationError
from tracegrad.ir import Graph, Node, Value
from tracegrad.ir.dtypes import is_complex
from tracegrad.ops import Builder, Control, Copy, Expr, Linear, ManyResults, Primitive, custom
from tracegrad.passes.differentiate.totals import Total
from tracegrad.stages import stage


@stage("transpose")
def transpose(graph: Graph, linear: Sequence[bool], nested: bool = False) -> Graph:
    """The graph from the other inputs and a cotangent for each output to the cotangents of the `linear` inputs."""
    builder = Builder()
    copy = Copy(builder)
    unknowns = [value for value, is_linear in zip(graph.inputs, linear, strict=True) if is_linear]
    dependent = set(unknowns)
    copy.inputs([value for value in graph.inputs if value not in dependent])
    linear_nodes = []
    for node in graph.nodes:
        if dependent.isdisjoint(node.inputs):
            copy.node(node)
        else:
            linear_nodes.append(node)
            dependent.update(node.outputs)

    cotangents: dict[Value, Total] = {}

    def accumulate(value: Value, cotangent: Expr | None) -> None:
        if cotangent is not None and value in dependent:
            cotangents.setdefault(value, Total(nested)).add(cotangent)

    def total(value: Value) -> Expr | None:
        return cotangents.pop(value).finish() if value in cotangents else None

    for value in graph.outputs:
        accumulate(value, builder.input(copy.type(value)))
    for node in reversed(linear_nodes):
        if not cotangents.keys().isdisjoint(node.outputs):
            builder.origin, count = node.origin._replace(backward=True), len(builder.nodes)
            operands = [Linear(*copy.type(x)) if x in dependent else copy.expr(x) for x in node.inputs]
            derived = _apply_rule(node, copy, [total(value) for value in node.outputs], operands)
            if node.op is custom:  # the user's rule has lines of its own
                for added in builder.nodes[count:]:
                    added.origin = added.origin._replace(backward=True)
            for value, cotangent in zip(node.inputs, derived, strict=True):
                accumulate(value, cotangent)
    totals = zip(map(total, unknowns), map(copy.type, unknowns), strict=True)
    return builder.finish([builder.full(type.shape, 0, type.dtype) if x is None else x for x, type in totals])


def adjoint(graph: Graph, linear: Sequence[bool]) -> Graph:
    """As `transpose`, for the cotangents that users see: a step against one of those lowers a real cost."""
    return conjugated(transpose(graph, linear), len(graph.outputs))


def conjugated(graph: Graph, count: int) -> Graph:
    """`graph` with its last `count` inputs and its outputs conjugated: a transpose from an adjoint, or the reverse."""
    first = len(graph.inputs) - count
    if not any(is_complex(value.dtype) for value in (*graph.inputs[first:], *graph.outputs)):
        return graph
    builder = Builder()
    inputs = builder.inputs_like(graph.inputs)
    return builder.finish(x.conj() for x in builder.inline(graph, [*inputs[:first], *map(Expr.conj, inputs[first:])]))


def _apply_rule(
    node: Node, copy: Copy, cotangents: list[Expr | None], operands: list[Expr | Linear]
) -> list[Expr | None]:
    op, params = node.op, node.params_with(copy)
    if not isinstance(op, Primitive) or op.transpose is None:
        raise VerificationError(f"{op.name} at {node.origin} was applied to a tangent, but is not linear")
    if isinstance(op, Control):
        return op.transpose(partial(transpose, nested=True), cotangents, *operands, **params)
    return op.transpose(cotangents if isinstance(op, ManyResults) else cotangents[0], *operands, **params)
