"""Finds the arrays that are changed in place: those that nothing needs once their successor is made."""

from __future__ import annotations

import math
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Graph, Node, Value
from tracegrad.ops.loop import Layout

_LARGE_SHARE = 4
_TINY = 16


class Successor(NamedTuple):
    value: Value
    position: int  # of its node


def behind_reshapes(value: Value) -> Value:
    while value.node and value.node.op in ops.RESHAPES:
        value = value.node.inputs[0]
    return value


def is_written_in_place(node: Node) -> bool:
    """An update of much of an array, or of a tiny one, is better as a formula for every element, which fuses."""
    if node.op is not ops.update:
        return node.op in ops.UPDATES
    base, new = node.inputs
    if base.type.sizes or new.type.sizes:
        return True
    whole, part = (math.prod(x.shape) for x in (base, new))  # type: ignore[arg-type]
    is_plain = not node.sizes and all(abs(step) == 1 for step in node.params["steps"])
    return whole > _TINY and not (is_plain and part * _LARGE_SHARE >= whole)


def _changed_by(node: Node) -> list[tuple[Value, Value]]:
    if node.op is ops.scan:
        pairs = zip(node.inputs, Layout(**node.params).results(node.outputs)[1], strict=False)
        operands = [behind_reshapes(x) for x in node.inputs]
        return [(old, new) for old, new in pairs if operands.count(behind_reshapes(old)) == 1]
    return [(node.inputs[0], node.outputs[0])] if is_written_in_place(node) else []


def successors(graph: Graph) -> dict[Value, Successor]:
    """By the array that each replaces, reshapes aside. The successor's own node is the last to use that array."""
    if graph.operations.isdisjoint((ops.scan, *ops.UPDATES)):
        return {}
    last_user: dict[Value, Node | None] = {behind_reshapes(x): node for node in graph.nodes for x in node.uses}
    last_user.update(dict.fromkeys(map(behind_reshapes, graph.outputs)))
    found = {}
    for position, node in enumerate(graph.nodes):
        for old, new in _changed_by(node):
            old = behind_reshapes(old)
            is_read_meanwhile = node.op is not ops.scan and old in map(behind_reshapes, node.inputs[1:])
            # One element may be a run-time size, which types refer to for longer than any node uses it.
            if last_user[old] is node and not is_read_meanwhile and any(dim != 1 for dim in old.shape):
                found[old] = Successor(new, position)
    return found
