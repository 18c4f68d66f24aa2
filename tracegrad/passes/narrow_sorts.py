"""Sorts only the ranks that are read, so that `np.sort(x)[:k]` and `np.argpartition(x, k)[:k]` take linear time."""

from __future__ import annotations

from collections.abc import Iterator

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Value
from tracegrad.passes.sweep import Patch, map_nested


def narrow_sorts(graph: Graph) -> Graph:
    """The same graph if there is nothing to do. Zeros stand in for the other ranks, and are never computed."""
    graph = map_nested(graph, narrow_sorts)
    sorts = {node for node in graph.nodes if node.op in (ops.sort, ops.argsort) and _has_fixed_window(node)}
    if not sorts:
        return graph
    patch, changed = Patch(graph), False
    for node in graph.nodes:
        patch.builder.origin = node.origin
        if node in sorts and _narrow(node, patch):
            changed = True
        else:
            patch.node(node)
    return patch.finish() if changed else graph


def _has_fixed_window(node: Node) -> bool:
    _, start, count = node.inputs
    return isinstance(start, Constant) and isinstance(count, Constant) and isinstance(node.params["shape"][-1], int)


def _is_fixed_along(window: Node, axis: int) -> bool:
    start, count = window.params["starts"][axis], window.params["shape"][axis]
    return isinstance(start, int) and isinstance(count, int) and count > 0


def _narrow(node: Node, patch: Patch) -> bool:
    x, start, count = map(patch.expr, node.inputs)
    last = x.ndim - 1
    ends = list(_ends_read(node.outputs[0], last, patch))
    if not ends or max(ends) - min(ends) + 1 >= count.uniform:
        return False
    assert isinstance(node.op, ops.OnRows)
    part = ops.ranked(node.op, x, int(start.uniform) + min(ends), max(ends) - min(ends) + 1)
    patch.replace(node.outputs, [ops.pad_axis(part, last, min(ends), int(count.uniform))])
    return True


def _ends_read(value: Value, axis: int, patch: Patch) -> Iterator[int]:
    """The first and the last position along `axis` that each reader of `value` needs."""
    length = value.shape[axis]
    assert isinstance(length, int)
    if value in patch.graph.outputs:
        yield from (0, length - 1)
    for reader in patch.users.get(value, []):
        if reader.op is ops.transpose:
            yield from _ends_read(reader.outputs[0], reader.params["order"].index(axis), patch)
        elif reader.op is ops.convert:
            yield from _ends_read(reader.outputs[0], axis, patch)
        elif reader.op is ops.slice and _is_fixed_along(reader, axis):
            start, step = reader.params["starts"][axis], reader.params["steps"][axis]
            yield from (start + step * end for end in _ends_read(reader.outputs[0], axis, patch))
        else:
            yield from (0, length - 1)
