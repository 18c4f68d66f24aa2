"""Decides which values get a buffer. The others are computed inside the loops that use them.

Storing is the safe side: when its readers end up in the same nest or kernel, fusion shrinks a buffer away again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Shape, Value
from tracegrad.ir.graph import estimated_count
from tracegrad.loops.costs import weight
from tracegrad.loops.successors import Successor, behind_reshapes, is_written_in_place
from tracegrad.passes.running import is_excluded

_CHEAP_TO_REPEAT = 4  # in each of several readers
_CHEAP_TO_HOIST = 18  # once a row, in each reader
_LARGEST_EXPRESSION = 48
_MOST_INLINE_PARTS = 4
_MANY_REPEATS = 16
_ADDRESSING = {"gather": 8, "pad": 2, "concatenate": 2, "update": 2}
SHORT_AXIS = 4


class Reuse(IntEnum):
    """How often a reader needs each element."""

    ONCE = 0
    PER_ROW = 1  # repeated along inner axes only, so a loop can hoist it
    OFTEN = 2
    IN_MEMORY = 3


class _Expression(NamedTuple):
    """What computing a value in place would take."""

    weight: int = 0
    nodes: int = 0
    sources: frozenset[Value] = frozenset()  # the buffers that it reads in full
    flat: bool = True  # whether it reads them all in their own order


_NUMBER = _Expression()


def is_unrolled(node: Node) -> bool:
    """Whether a reduction is short enough to be written out as an elementwise formula."""
    shape, axes = node.inputs[0].shape, node.params["axes"]
    return estimated_count([shape[axis] for axis in axes]) <= SHORT_AXIS * (1 if len(shape) - 1 in axes else 2)


def is_piecewise(node: Node) -> bool:
    """Whether a concatenation has each part stored by a loop of its own."""
    return node.op is ops.concatenate and len(node.inputs) > _MOST_INLINE_PARTS


def _can_inline(node: Node) -> bool:
    if isinstance(node.op, ops.Reduction):
        return is_unrolled(node)
    if isinstance(node.op, ops.Elementwise):
        return not node.effect
    if node.op is ops.update:
        return not is_written_in_place(node)
    return node.op in (*ops.VIEWS, ops.iota, ops.pad, ops.concatenate, ops.gather) and not is_piecewise(node)


def _reuse(node: Node, position: int) -> Reuse:
    operand, op = node.inputs[position], node.op
    if isinstance(op, ops.Elementwise):
        return Reuse.ONCE
    if op in (ops.dot, ops.contract):
        return Reuse.IN_MEMORY
    if op is ops.broadcast:
        return Reuse.PER_ROW if min(node.params["axes"]) >= len(operand.shape) else Reuse.OFTEN
    if op is ops.windows:
        (count, size), stride = node.outputs[0].shape[node.params["axis"] :][:2], node.params["stride"]
        overlap = count != 1 and isinstance(size, int) and (size - 1) * node.params["dilation"] >= stride
        return Reuse.OFTEN if overlap else Reuse.ONCE
    if op is ops.gather and position > 0:
        return Reuse.ONCE if operand.shape == node.outputs[0].shape else Reuse.PER_ROW
    if op not in (ops.gather, ops.update, ops.pad, ops.concatenate) or is_piecewise(node):
        return Reuse.ONCE
    given, made = estimated_count(operand.shape), estimated_count(node.outputs[0].shape)
    if op is ops.gather and made * SHORT_AXIS < given < math.inf:
        return Reuse.ONCE  # most elements are never wanted
    if op is ops.update and (position == 0 or is_written_in_place(node) or 2 * given >= made):
        return Reuse.ONCE
    return Reuse.OFTEN  # a picked or guarded operand is computed for every element of the result


def _merges_last_axis(node: Node) -> bool:
    old, new = ([1, *(dim for dim in value.shape if dim != 1)][-1] for value in (node.inputs[0], node.outputs[0]))
    return old != new and not (isinstance(old, int) and isinstance(new, int) and new and old % new == 0)


def _repeats_rows(node: Node) -> bool:
    """Whether a reader's vector loop goes along the operand's last axis, many times over."""
    if node.op not in (ops.broadcast, ops.windows) or estimated_count(_own_shape(node.inputs[0])[-1:]) <= SHORT_AXIS:
        return False
    shape = node.outputs[0].shape
    if node.op is ops.windows:
        return node.params["axis"] < len(shape) - 2 and _reuse(node, 0) is Reuse.OFTEN
    axes = node.params["axes"]
    return len(shape) - 1 not in axes and estimated_count([shape[axis] for axis in axes]) >= _MANY_REPEATS


def _own_shape(value: Value) -> Shape:
    return tuple(dim for dim in value.shape if dim != 1)


def _is_turned(value: Value, stored: set[Value]) -> bool:
    """Whether it is a view whose last axis lies across memory, and which repeats no element."""
    turned = False
    while value.node and value.node.op in ops.VIEWS and value not in stored:
        node, (source,) = value.node, value.node.inputs
        if node.op is ops.broadcast or _reuse(node, 0) is Reuse.OFTEN:
            return False
        if node.op is ops.transpose:
            order = [axis for axis in node.params["order"] if source.shape[axis] != 1]
            turned |= order[-1:] != sorted(order)[-1:]
        value = source
    return turned


def materialized(graph: Graph, successors: Mapping[Value, Successor]) -> set[Value]:
    """The values that get a buffer. A sweep backwards finds how each is read, and one forwards what it costs."""
    stored = {*graph.inputs, *graph.outputs}
    readers: dict[Value, int] = {}
    reuse: dict[Value, Reuse] = {}
    must_be_flat: set[Value] = set()
    repeated_rows: set[Value] = set()
    for node in reversed(graph.nodes):
        stored.update(node.sizes)
        if isinstance(node.op, ops.ManyResults):
            # A carry's first value is written straight into the loop's own buffer.
            stored.update(node.inputs[node.params["carries"] if node.op is ops.scan else 0 :])
        if not _can_inline(node):
            stored.update(node.outputs)
        if node.op in ops.RESHAPES:
            if node.outputs[0] in stored:
                stored.add(node.inputs[0])  # the two share a buffer
            elif _merges_last_axis(node):
                must_be_flat.add(node.inputs[0])  # or the vector loop would have to divide
        if _repeats_rows(node) and reuse.get(node.outputs[0]) is not Reuse.IN_MEMORY:
            repeated_rows.add(node.inputs[0])
        passed_on = node.outputs[0] if node.op in ops.VIEWS and node.outputs[0] not in stored else None
        for value, position in {value: position for position, value in enumerate(node.inputs)}.items():
            readers[value] = readers.get(value, 0) + (readers.get(passed_on, 0) if passed_on else 1)
            own = _reuse(node, position)
            reuse[value] = max(own, reuse.get(value, own), reuse.get(passed_on, own) if passed_on else own)

    expressions: dict[Value, _Expression] = {}

    def expression(value: Value) -> _Expression:
        if isinstance(value, Constant) and value.data.ndim == 0:
            return _NUMBER
        return expressions.get(value) or _Expression(sources=frozenset((value,)))

    scaled, stores_all = _scaled_operands(graph, readers), is_excluded("fusion")
    for node in graph.nodes:
        if node.outputs and node.outputs[0] not in stored:
            (value,) = node.outputs
            cost = _compose(node, [expression(operand) for operand in dict.fromkeys(node.inputs)])
            is_free = node.op in ops.VIEWS or value in scaled
            too_costly = not is_free and (stores_all or _worth_storing(cost, readers.get(value, 0), reuse.get(value)))
            too_costly |= value in repeated_rows and _is_turned(value, stored)  # one gather, not one for each repeat
            if too_costly or cost.nodes > _LARGEST_EXPRESSION or (value in must_be_flat and not cost.flat):
                stored.add(value)
            else:
                expressions[value] = cost
    if successors:
        _store_before_overwriting(graph, successors, stored)
    return stored


def _untransposed(value: Value) -> Value:
    while value.node and value.node.op in (ops.transpose, ops.reshape):
        value = value.node.inputs[0]
    return value


def _scaled_operands(graph: Graph, readers: Mapping[Value, int]) -> set[Value]:
    """The inputs times a number that one product alone reads, and so can multiply as it packs them.

    Any other array is scaled by the step that makes it.
    """

    def is_number(value: Value) -> bool:
        if isinstance(value, Constant):
            return value.data.ndim == 0
        return bool(value.node and value.node.op is ops.broadcast and not value.node.inputs[0].shape)

    def is_scaled(value: Value) -> bool:
        factors = sorted(value.node.inputs, key=is_number) if value.node and value.node.op is ops.multiply else None
        return bool(factors and is_number(factors[1]) and not _untransposed(factors[0]).node)

    operands = (_untransposed(value) for node in graph.nodes if node.op is ops.dot for value in node.inputs)
    return {value for value in operands if readers[value] == 1 and is_scaled(value)}


def _store_before_overwriting(graph: Graph, successors: Mapping[Value, Successor], stored: set[Value]) -> None:
    """A formula that reads an array cannot wait until that has been changed in place."""
    last_use = {value: position for position, node in enumerate(graph.nodes) for value in node.uses}
    deadlines = {old: new.position for old, new in successors.items() if old in stored}
    for node in graph.nodes:
        due = [deadlines[x] for x in node.inputs if x in deadlines]
        if not due or not node.outputs:
            continue
        value = node.outputs[0]
        if node.op in ops.RESHAPES and (root := behind_reshapes(value)) in successors and root in stored:
            deadlines[value] = min(due)  # it is that array
        elif value not in stored:
            if last_use.get(value, 0) < min(due):
                deadlines[value] = min(due)
            else:
                stored.add(value)
                if value in successors:
                    deadlines[value] = successors[value].position


def _compose(node: Node, operands: list[_Expression]) -> _Expression:
    op = node.op
    total, nodes, sources, flat = 0, 1, _NUMBER.sources, True
    for x in operands:
        total, nodes, sources, flat = total + x.weight, nodes + x.nodes, sources | x.sources, flat and x.flat
    if isinstance(op, ops.Elementwise):
        return _Expression(total + weight(op.name), nodes, sources, flat)
    if isinstance(op, ops.Reduction):
        terms = int(estimated_count([node.inputs[0].shape[axis] for axis in node.params["axes"]]))
        return _Expression((total + 2) * terms, nodes * terms, sources, False)
    if op is ops.broadcast:
        return _Expression(min(total, 1), nodes, frozenset(), not node.inputs[0].shape)
    if op in ops.VIEWS:
        return _Expression(total, nodes, sources, flat and op is ops.reshape)
    return _Expression(total + _ADDRESSING.get(op.name, 0), nodes, sources, False)


def _worth_storing(cost: _Expression, readers: int, reuse: Reuse | None) -> bool:
    if reuse is Reuse.IN_MEMORY:
        return True
    if reuse is Reuse.OFTEN:
        return cost.weight > 1
    if reuse is Reuse.PER_ROW:
        return cost.weight > _CHEAP_TO_HOIST
    return readers > 1 and (cost.weight > _CHEAP_TO_REPEAT or len(cost.sources) > 1)
