"""Gives a graph a version for each length of a run-time axis that may well be short, as that of coordinates is.

Vectors along such an axis are mostly empty, which matters where it is reduced for every pair of rows, as in distances.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tracegrad import ops
from tracegrad.ir import Graph, Shape, Value
from tracegrad.ir.dtypes import HANDLE
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.ops.nested import nested_graph
from tracegrad.passes.unify_sizes import early_nodes

_MOST_NODES = 400  # since each version is compiled


def split_on_short_axis(graph: Graph, lengths: range) -> Graph:
    """Its sizes must be unified. The version that runs depends on the shapes alone."""
    size = next(_reduced_for_pairs(graph, _ranks_by_last_axis(graph)), None)
    if size is None or _count_nodes(graph) > _MOST_NODES:
        return graph
    early = dict.fromkeys(early_nodes(graph))
    given = [*graph.inputs, *(node.outputs[0] for node in early)]
    if any(x.dtype == HANDLE or not {*x.type.sizes} <= {*given} for x in (*graph.inputs, *graph.outputs)):
        return graph
    rest = [node for node in graph.nodes if node not in early]

    def version(builder: Builder, inputs: Sequence[Expr], length: int | None) -> list[Expr]:
        general = Copy(builder, zip(given, (x.value for x in inputs), strict=True))
        fixed = Copy(builder, general.items())
        if length is not None:
            fixed[size] = builder.size(length).value
            fixed.update({x: general.expr(x).reshape(fixed.type(x).shape).value for x in graph.inputs if x.shape})
        for node in rest:
            fixed.node(node)
        return [_retyped(fixed.expr(x), general.type(x).shape) for x in graph.outputs]

    builder = Builder()
    copy = Copy(builder)
    copy.inputs(graph.inputs)
    for node in early:
        copy.node(node)
    operands, length = [copy.expr(x) for x in given], copy.expr(size)
    index = ops.select(length < lengths.start, len(lengths), length - lengths.start)
    graphs = tuple(nested_graph(builder, operands, version, length) for length in (*lengths, None))
    return builder.finish(builder.apply(ops.cond, [index, *operands], {"graphs": graphs}))


def _retyped(x: Expr, shape: Shape) -> Expr:
    """Not a reshape, which would have its kernel write a buffer whose rows it cannot tell apart."""
    return x if x.shape == shape else ops.slice(x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)


def _ranks_by_last_axis(graph: Graph) -> dict[Value, tuple[Value, int]]:
    """The sizes that inputs have only on their last axis, each with itself and the highest rank of those inputs."""
    outer = {dim for x in graph.inputs for dim in x.shape[:-1]}
    arrays = sorted((x for x in graph.inputs if len(x.shape) > 1), key=lambda x: len(x.shape))
    return {dim: (dim, len(x.shape)) for x in arrays if isinstance(dim := x.shape[-1], Value) and dim not in outer}


def _reduced_for_pairs(graph: Graph, ranks: Mapping[Value, tuple[Value, int]]) -> Iterator[Value]:
    for node in graph.nodes if ranks else ():
        if isinstance(node.op, ops.Reduction):
            shape = node.inputs[0].shape
            if node.params["axes"] == (len(shape) - 1,) and isinstance(shape[-1], Value) and shape[-1] in ranks:
                size, rank = ranks[shape[-1]]
                yield from [size] if sum(dim != 1 for dim in shape) > rank else []
        for nested in node.graphs:
            pairs = zip(nested.inputs[::-1], node.inputs[::-1], strict=False)
            yield from _reduced_for_pairs(nested, {inner: ranks[outer] for inner, outer in pairs if outer in ranks})


def _count_nodes(graph: Graph) -> int:
    return sum(1 + sum(map(_count_nodes, node.graphs)) for node in graph.nodes)
