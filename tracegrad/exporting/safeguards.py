"""The clamps and checks that keep a file's graph inside its arrays. `assumptions` says which each primitive needs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from tracegrad import ops
from tracegrad.errors import PathNotExported
from tracegrad.exporting.ranges import Ranges
from tracegrad.exporting.schema import Malformed
from tracegrad.ir import Dim, Node, Shape, Value
from tracegrad.ir.graph import as_dim
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rewriter, Rules

# What is fixed stays in Python, and adds no node.
Integer: TypeAlias = int | Expr
Truth: TypeAlias = bool | Expr

_AT_RUN_TIME = "this call does not give {}; unless the original function refuses it too, the file was altered"


def equal(a: Integer, b: Integer) -> Truth:
    if isinstance(a, Expr) and isinstance(b, Expr) and a.value is b.value:
        return True
    return a == b if isinstance(a, int) and isinstance(b, int) else ops.equal(a, b)


def quotient(a: Integer, b: int) -> Integer:
    return a if b == 1 else a // b if isinstance(a, int) else ops.floor_divide(a, b)


def all_of(*truths: Truth) -> Truth:
    unknown = [truth for truth in truths if isinstance(truth, Expr)]
    return False if False in truths else reduce(operator.and_, unknown) if unknown else True


def any_of(*truths: Truth) -> Truth:
    unknown = [truth for truth in truths if isinstance(truth, Expr)]
    return True if True in truths else reduce(operator.or_, unknown) if unknown else False


class Safeguards(Rewriter):
    """Collects one graph's nodes, each after those that make it safe. Equal safeguards merge."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        super().__init__(Rules())
        self.ranges = Ranges()
        self._sizes = {size for value in inputs for size in value.type.sizes}  # known not to be negative

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self.ranges.note(node)

    def integer(self, dim: Dim) -> Integer:
        dim = as_dim(dim)
        return dim if isinstance(dim, int) else Expr(self, dim)

    def same(self, shape: Shape, other: Shape) -> Truth:
        pairs = zip(map(self.integer, shape), map(self.integer, other), strict=False)
        return len(shape) == len(other) and all_of(*(equal(a, b) for a, b in pairs))

    def require(self, holds: Truth, wanted: str) -> None:
        """By a guard, which no later node with a run-time size overtakes."""
        if holds is False:
            raise Malformed(f"expected {wanted}")
        if holds is not True:
            ops.check(self.size(0), holds, error=PathNotExported, message=_AT_RUN_TIME.format(wanted))

    def checked(self, x: Value, holds: Truth, wanted: str) -> Value:
        """The integers `x`, which nothing can read before the check."""
        if isinstance(holds, bool):
            self.require(holds, wanted)
            return x
        return ops.check(Expr(self, x), holds, error=ValueError, message=_AT_RUN_TIME.format(wanted)).value

    def require_size(self, dim: Dim) -> None:
        if isinstance(dim, int) or not (dim in self._sizes or self.ranges.is_never_negative(dim)):
            self.require(self.integer(dim) >= 0, "a size of 0 or more")
        if isinstance(dim, Value):
            self._sizes.add(dim)

    def trust_size(self, size: Value) -> None:
        self._sizes.add(size)

    def clamped(self, index: Value, length: Dim, moved: Shape) -> Value:
        """`index`, within an axis. It picks the elements of an array of shape `moved`."""
        if length == 0 or self.ranges.is_within(index, length):  # no code reads from an axis of the fixed length 0
            return index
        last = self.integer(length) - 1
        if isinstance(last, Expr):
            has_room = any_of(*(equal(self.integer(dim), 0) for dim in moved), last >= 0)
            last = Expr(self, self.checked(last.value, has_room, "an axis with elements to index"))
        return ops.maximum(ops.minimum(Expr(self, index), last), 0).value
