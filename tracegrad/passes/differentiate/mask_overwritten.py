"""Makes the elements that an assignment replaces an unselected branch, so that `mask_branches` keeps their NaN away."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Graph, Node
from tracegrad.ir.dtypes import BOOL, is_inexact
from tracegrad.ops import Builder, Copy


def _overwrites_a_formula(node: Node) -> bool:
    """Only the first write to a result: it has just cost a pass over the array, so a mask costs no more."""
    if node.op not in (ops.update, ops.scatter) or not is_inexact(node.outputs[0].dtype):
        return False
    source = node.inputs[0].node
    while source and source.op in (ops.copy, ops.reshape, ops.transpose):
        source = source.inputs[0].node
    return source is not None and isinstance(source.op, ops.Elementwise)


def mask_overwritten(graph: Graph) -> Graph:
    if not any(map(_overwrites_a_formula, graph.nodes)):
        return graph
    builder = Builder()
    copy = Copy(builder)
    copy.inputs(graph.inputs)
    for node in graph.nodes:
        if not _overwrites_a_formula(node):
            copy.node(node)
            continue
        builder.origin, params = node.origin, node.params_with(copy)
        old, new, *indices = map(copy.expr, node.inputs)
        marks = [builder.full(old.shape, True, BOOL), builder.full(new.shape, False, BOOL)]
        (stays,) = builder.apply(node.op, [*marks, *indices], params)
        guarded = ops.select(stays, old, ops.stop_gradient(old))
        copy[node.outputs[0]] = builder.apply(node.op, [guarded, new, *indices], params)[0].value
    return builder.finish(map(copy.expr, graph.outputs))
