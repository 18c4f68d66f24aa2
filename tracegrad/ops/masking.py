"""Runs a nested graph for all instances when only some want it. For small graphs, vector code beats the jumps saved."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.errors import GuardError
from tracegrad.ir import Constant, Graph, Node, Type
from tracegrad.ir.dtypes import BOOL, is_differentiable
from tracegrad.ir.graph import estimated_count
from tracegrad.ops import index_maps
from tracegrad.ops.builder import Builder, Copy
from tracegrad.ops.effects import check
from tracegrad.ops.elementwise import Elementwise, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.nested import Batch, size_operands
from tracegrad.ops.primitive import Instances
from tracegrad.ops.products import dot
from tracegrad.ops.reduction import Reduction
from tracegrad.ops.transcendental import power
from tracegrad.ops.updates import update

# The most elements that one instance may touch in all the graphs together.
_CHEAP = 256
_ARRANGING = (
    index_maps.broadcast,
    index_maps.concatenate,
    index_maps.pad,
    index_maps.reshape,
    index_maps.slice,
    index_maps.transpose,
    update,
)


def can_mask(graphs: Sequence[Graph]) -> bool:
    """Whether the graphs are cheap, and harmless on any operands: no loops, computed addresses or effects.

    A check is harmless too, since `run_masked` lets it pass for the instances that were not chosen.
    """
    nodes = [node for graph in graphs for node in graph.nodes]
    for node in nodes:
        is_plain = isinstance(node.op, Elementwise | Reduction) or node.op is dot or node.op in _ARRANGING
        if not is_plain or (node.effect and not _can_excuse(node)) or node.sizes or _relies_on_a_check(node):
            return False
    values = {value for node in nodes for value in (*node.inputs, *node.outputs) if not isinstance(value, Constant)}
    values.update(value for graph in graphs for value in graph.outputs)
    return sum(estimated_count(value.shape) for value in values) <= _CHEAP


def _can_excuse(node: Node) -> bool:
    return node.op is check and not issubclass(node.params["error"], GuardError)


def _relies_on_a_check(node: Node) -> bool:
    """An integer has no negative powers. Every other plain operation has a result for any operands."""
    return node.op is power and node.inputs[1].dtype.kind == "i" and not isinstance(node.inputs[1], Constant)


def _with_checks_excused(graph: Graph) -> Graph:
    """With one more input, which says whether the checks count."""
    builder = Builder()
    copy = Copy(builder)
    copy.inputs(graph.inputs)
    counts = builder.input(Type(BOOL))
    for node in graph.nodes:
        if node.op is check:
            builder.origin, (x, ok) = node.origin, map(copy.expr, node.inputs)
            copy[node.outputs[0]] = check(x, ok | ~counts, **node.params).value
        else:
            copy.node(node)
    return builder.finish(map(copy.expr, graph.outputs))


def select_instances(chosen: Expr, x: Expr, other: Expr | int) -> Expr:
    """`x` for the `chosen` instances, and `other` for the rest."""
    return select(chosen.expand(x.shape, range(1, x.ndim)), x, other)


def run_masked(batch: Batch, instances: Instances, graph: Graph, operands: Sequence[Expr], chosen: Expr) -> list[Expr]:
    """The graph's batched results, which the caller must select from: only those of `chosen` instances mean anything.

    The others run on zeros, so that whatever NaN they make is selected away in derivatives too, at every order.
    """
    builder, size = chosen.builder, instances.size
    inputs = [
        select_instances(chosen, stacked, 0) if is_differentiable(x.dtype) else x
        for x, stacked in zip(operands, instances.stacked(operands), strict=True)
    ]
    batched = [on or is_differentiable(x.dtype) for x, on in zip(operands, instances.batched, strict=True)]
    if any(node.op is check for node in graph.nodes):
        graph, inputs, batched = _with_checks_excused(graph), [*inputs, chosen], [*batched, True]
    for_all = batch(graph, batched, size, [True] * len(graph.outputs)).graph
    return builder.inline(for_all, [*inputs, *size_operands(builder, size)])
