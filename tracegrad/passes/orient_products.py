"""Computes a matrix product transposed when that is the only way it is used, as in the gradient of `x @ w.T`."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Graph, Node
from tracegrad.ops import Builder, Copy, swap_last
from tracegrad.passes.sweep import map_nested


def orient_products(graph: Graph) -> Graph:
    """The same graph if there is nothing to do; otherwise one whose double transposes are left to `simplify`."""
    graph = map_nested(graph, orient_products)
    users = graph.users() if any(node.op is ops.dot for node in graph.nodes) else {}

    def is_read_by_columns(node: Node) -> bool:
        (result,) = node.outputs
        rows = len(result.shape) - 2
        readers = users.get(result, [])
        by_columns = all(reader.op is ops.transpose and reader.params["order"][-1] == rows for reader in readers)
        return by_columns and result not in graph.outputs

    flipped = {node for node in graph.nodes if node.op is ops.dot and is_read_by_columns(node)}
    if not flipped:
        return graph
    builder = Builder()
    copy = Copy(builder)
    copy.inputs(graph.inputs)
    for node in graph.nodes:
        if node in flipped:
            builder.origin = node.origin
            a, b = (swap_last(copy.expr(operand)) for operand in node.inputs)
            copy[node.outputs[0]] = swap_last(ops.dot(b, a)).value
        else:
            copy.node(node)
    return builder.finish(map(copy.expr, graph.outputs))
