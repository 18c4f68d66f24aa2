"""A loop whose ys are read only in their first or last few rows carries those rows, and stacks nothing."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Dim, Graph, Node, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.passes.control.scopes import Loop, Scan, made_by
from tracegrad.passes.sweep import Patch, outermost_first

_MOST_ROWS = 8  # each costs a copy a step


def keep_only_ends(graph: Graph) -> Graph:
    return outermost_first(graph, _keep_ends)


class _End(NamedTuple):
    """So many rows, from the back or from the front."""

    rows: int
    is_back: bool


# These look only a few nodes deep: as far as the arithmetic of an index or a slice goes.


def _known(value: Dim, depth: int = 4) -> np.ndarray | None:
    """A scalar's value, provided that the checks on its way pass."""
    if not isinstance(value, Value) or isinstance(value, Constant):
        return value.array if isinstance(value, Constant) else np.array(value, INT64)
    node = value.node
    if node is None or not isinstance(node.op, ops.Elementwise) or depth == 0:
        return None
    if source := _chosen_operand(node, depth - 1):
        return _known(source, depth - 1)
    operands = [known for x in node.inputs if (known := _known(x, depth - 1)) is not None]
    with np.errstate(all="ignore"):
        return node.op.run(operands, node.params)[0] if len(operands) == len(node.inputs) else None


def _chosen_operand(node: Node, depth: int = 4) -> Value | None:
    """The operand that a scalar node is known to give back."""
    if node.op is ops.select and (condition := _known(node.inputs[0], depth)) is not None:
        return node.inputs[1 if condition else 2]
    return node.inputs[0] if node.op is ops.check else None


def _from_back(index: Dim, length: Dim, depth: int = 8) -> int | None:
    """A number that `length - index` is known not to exceed."""
    if index is length:
        return 0
    if isinstance(length, int):
        return None if (known := _known(index)) is None else length - int(known)
    if not isinstance(index, Value) or (node := index.node) is None or depth == 0:
        return None
    if source := _chosen_operand(node):
        return _from_back(source, length, depth - 1)
    if not made_by(index, ops.add, ops.subtract, ops.maximum, ops.minimum):
        return None
    bounds = [_from_back(x, length, depth - 1) for x in node.inputs]
    found = [bound for bound in bounds if bound is not None]
    if node.op is ops.maximum:
        return min(found, default=None)
    if node.op is ops.minimum:
        return max(found) if len(found) == 2 else None
    for bound, other in zip(bounds[: 2 if node.op is ops.add else 1], node.inputs[::-1], strict=False):
        if bound is not None and (offset := _known(other)) is not None:
            return bound - int(offset) if node.op is ops.add else bound + int(offset)
    return None


def _at_most(count: Dim, depth: int = 4) -> int | None:
    """A number that `count` is known not to exceed."""
    if (known := _known(count)) is not None:
        return int(known)
    node = made_by(count, ops.minimum, ops.maximum) if isinstance(count, Value) and depth else None
    if node is None:
        return None
    found = [bound for x in node.inputs if (bound := _at_most(x, depth - 1)) is not None]
    return min(found, default=None) if node.op is ops.minimum else max(found) if len(found) == 2 else None


def _end_read_by(reader: Node, ys: Value) -> _End | None:
    """The fewest rows at one end of `ys` that hold all that `reader` reads, if those are few."""
    if reader.op is ops.slice:
        first, step, count = (reader.params[name][0] for name in ("starts", "steps", "shape"))
    elif reader.op is ops.gather and ys not in reader.inputs[1:] and not reader.inputs[1].shape:
        first, step, count = reader.inputs[1], 1, 1
    else:
        return None
    ends, most = [], _at_most(count)
    reach = None if most is None else (most - 1) * step  # from the first row that is read to the last
    if (distance := _from_back(first, ys.shape[0])) is not None and (step > 0 or reach is not None):
        ends.append(_End(distance - min(reach or 0, 0), is_back=True))
    if (start := _known(first)) is not None and reach is not None:
        ends.append(_End(int(start) + max(reach, 0) + 1, is_back=False))
    return min((end for end in ends if 0 < end.rows <= _MOST_ROWS), default=None)


def _readers(ys: Value, patch: Patch) -> dict[Node, _End]:
    """The end that each reader of `ys` needs; nothing if it is as well to store every row."""
    users = [] if ys in patch.graph.outputs else patch.users.get(ys, [])
    ends = {reader: end for reader in users if (end := _end_read_by(reader, ys))}
    length = ys.shape[0]
    saves_memory = not isinstance(length, int) or 2 * sum(end.rows for end in set(ends.values())) < length
    return ends if len(ends) == len(users) and saves_memory else {}


class _Keeper:
    """Adds the carries that hold a value from a loop's first or last steps. Steps that never ran leave zeros."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.outside = loop, loop.old.outside(loop.patch)
        self._delayed = {loop.inside[following]: loop.inside.expr(x) for x, following in loop.old.next.items()}
        self._counter: Expr | None = None

    def rows(self, y: Value, end: _End) -> list[Expr]:
        """The carries, in the order of the rows."""
        reverse = self.loop.old.layout.reverse
        in_time = self._last(y, end.rows) if end.is_back != reverse else [self._at(y, i) for i in range(end.rows)]
        return in_time[::-1] if reverse else in_time

    def _carry_like(self, y: Value) -> Expr:
        return self.loop.carry(self.loop.outer.full(self.outside.type(y).shape, 0, y.dtype).value)

    def _last(self, y: Value, count: int) -> list[Expr]:
        carries, value = [], self.loop.inside[y]
        for _ in range(count):
            if value not in self._delayed:
                self._delayed[value] = self._carry_like(y)
                self.loop.next[self._delayed[value].value] = value
            carries.append(self._delayed[value])
            value = carries[-1].value
        return carries[::-1]

    def _at(self, y: Value, step: int) -> Expr:
        loop, kept = self.loop, self._carry_like(y)
        if self._counter is None:
            self._counter = loop.carry(loop.outer.size(0).value)
            loop.next[self._counter.value] = (self._counter + 1).value
        loop.next[kept.value] = ops.select(ops.equal(self._counter, step), loop.inside.expr(y), kept).value
        return kept


def _keep_ends(node: Node, patch: Patch) -> bool:
    if node.op is not ops.scan:
        return False
    scan = Scan(node)
    readers = {ys: found for ys in scan.ys if (found := _readers(ys, patch))}
    if not readers:
        return False
    loop = Loop(scan, patch)
    loop.copy(scan.body.nodes)
    keeper = _Keeper(loop)
    kept = {(ys, end): keeper.rows(scan.ys[ys], end) for ys in readers for end in dict.fromkeys(readers[ys].values())}
    loop.close(without=readers)
    for ys, ends in readers.items():
        for reader, end in ends.items():
            rows = ops.join([loop.after(row).reshape((1, *patch.type(ys).shape[1:])) for row in kept[ys, end]], 0)
            patch.rewrites[reader] = partial(_read_from, rows, loop.steps if end.is_back else None)
    return True


def _read_from(rows: Expr, length: Dim | None, reader: Node, patch: Patch) -> Expr:
    """What the reader gives, from the first `rows` of its operand, or from the last if its `length` is given."""
    builder, count = patch.builder, rows.shape[0]

    def shifted(index: Dim) -> Dim:
        return index if length is None else builder.dim(lambda i, n: i - n + count, index, length)

    if reader.op is ops.gather:
        first, *others = (patch.expr(index) for index in reader.inputs[1:])
        return ops.gather(rows, builder.size(shifted(first.value)), *others)
    params = reader.params_with(patch)
    return ops.slice(rows, **{**params, "starts": replaced(params["starts"], 0, shifted(params["starts"][0]))})
