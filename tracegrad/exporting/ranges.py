"""Proves that integers lie in a range, for the ways in which the tracer makes indices."""

from __future__ import annotations

from collections.abc import Iterator

from tracegrad import ops
from tracegrad.ir import Constant, Dim, Node, Op, Value
from tracegrad.ir.dtypes import INT64

# Each element of the result is one of the first operand's.
_MOVES = (ops.broadcast, ops.transpose, ops.reshape, ops.slice, ops.windows, ops.gather, ops.sort)
_MOST_CONDITIONS = 4  # that are looked for in one check


class Ranges:
    """Is shown the nodes of one graph in order."""

    def __init__(self) -> None:
        self._ends: dict[Value, Dim | None] = {}

    def end(self, value: Value) -> Dim | None:
        """A size such that every element is in `range(size)`, if one is known."""
        if isinstance(value, Constant) and value.dtype == INT64 and value not in self._ends:
            self._ends[value] = int(value.data.max()) + 1 if value.data.min() >= 0 else None
        return self._ends.get(value)

    def is_within(self, value: Value, size: Dim) -> bool:
        end = self.end(value)
        return end <= size if isinstance(end, int) and isinstance(size, int) else end is size

    def is_never_negative(self, value: Value) -> bool:
        return any(self.end(x) is not None for x in (value, *_operands(value, ops.maximum)))

    def note(self, node: Node) -> None:
        if node.outputs and node.outputs[-1].dtype == INT64:
            end = self._end_of(node)
            # To read from an empty array gives 0.
            self._ends[node.outputs[-1]] = max(end, 1) if isinstance(end, int) else end

    def _end_of(self, node: Node) -> Dim | None:
        op, operands = node.op, node.inputs
        if op in _MOVES:
            return self.end(operands[0])
        if op is ops.iota:
            return node.outputs[0].shape[0]
        if op in (ops.argsort, ops.nonzero):
            return operands[0].shape[-1]
        if op.name == "lu":
            return operands[0].shape[-2]
        if op is ops.check:
            low, end = _checked_range(node.outputs[0])
            return end if isinstance(least := _as_dim(low), int) and least >= 0 else self.end(operands[0])
        if op is ops.select and (length := _wrapped_around(*operands)) is not None:
            return length
        if op not in (ops.add, ops.multiply, ops.select):
            return None
        a, b = map(self.end, operands[-2:])
        if not (isinstance(a, int) and isinstance(b, int)):
            return None
        end = max(a, b) if op is ops.select else a + b - 1 if op is ops.add else (a - 1) * (b - 1) + 1
        return end if end <= 2**63 else None  # beyond that, integers wrap


def _operands(value: Value | None, op: Op) -> tuple[Value, ...]:
    """None of them unless `value` is a result of `op`."""
    return value.node.inputs if value and value.node and value.node.op is op else ()


def _as_dim(value: Value | None) -> Dim | None:
    """The number, or the scalar, that all its elements are."""
    value = (*_operands(value, ops.broadcast), value)[0]
    if isinstance(value, Constant):
        return None if value.data.ndim else int(value.data)
    return None if value is None or value.shape else value


def _conditions(ok: Value) -> Iterator[Value]:
    """Some of the masks that hold wherever `ok` does."""
    pending = [ok]
    for _ in range(2 * _MOST_CONDITIONS):
        if pending:
            yield (mask := pending.pop())
            pending += _operands(mask, ops.bitwise_and)


def _checked_range(checked: Value) -> tuple[Value | None, Dim | None]:
    """For the result of a check of `low <= x < end`, those two."""
    low: Value | None = None
    end: Dim | None = None
    if operands := _operands(checked, ops.check):
        x, ok = operands
        for mask in _conditions(ok):
            if (sides := _operands(mask, ops.less)) and sides[0] is x:
                end = _as_dim(sides[1])
            elif (sides := _operands(mask, ops.less_equal)) and sides[1] is x:
                low = sides[0]
            elif sides and sides[0] is x and isinstance(last := _as_dim(sides[1]), int):
                end = last + 1
    return low, end


def _wrapped_around(is_negative: Value, shifted: Value, index: Value) -> Dim | None:
    """The `length` of `where(index < 0, index + length, index)`, after a check of `-length <= index < length`."""
    tested, terms, (low, length) = _operands(is_negative, ops.less), _operands(shifted, ops.add), _checked_range(index)
    if not (tested and terms and tested[0] is terms[0] is index and _as_dim(tested[1]) == 0):
        return None
    least = _as_dim(low)
    if isinstance(length, int):
        is_symmetric = least == -length
    else:
        is_symmetric = isinstance(least, Value) and _operands(least, ops.negative) == (length,)
    return length if is_symmetric and _as_dim(terms[1]) == length else None
