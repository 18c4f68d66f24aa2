"""Reads a value however it was spelled: through moves of its elements, as a signed sum, or as a product."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

from tracegrad import ops
from tracegrad.ir import Constant, Node, Op, Shape, Value
from tracegrad.ir.dtypes import DType, is_float
from tracegrad.ops import Expr

# Every reading is bounded, which keeps the pass linear in the graph.
MAX_MOVES, MAX_TERMS, MAX_FACTORS = 12, 256, 6

_MOVES = frozenset({ops.broadcast, ops.reshape, ops.transpose, ops.slice, ops.gather})


def maker(value: Value) -> Node | None:
    """The node that made `value`, if rules may look into it."""
    node = value.node
    return node if node and node.origin.stabilize else None


def _widens(node: Node) -> bool:
    source = node.inputs[0].dtype
    return node.op is ops.convert and is_float(source) and source.itemsize < node.outputs[0].dtype.itemsize


class Seen(NamedTuple):
    """A value as its `core`, then `moves` that only rearrange or pick elements, then a widening to `dtype`.

    Elementwise functions commute with both, so `exp(x)[i]` and `exp(x[i])` read alike.
    """

    core: Expr
    moves: tuple[Node, ...]
    dtype: DType

    @property
    def op(self) -> Op | None:
        node = maker(self.core.value)
        return node.op if node else None

    @property
    def shape(self) -> Shape:
        return self.moves[-1].outputs[0].shape if self.moves else self.core.shape

    @property
    def inputs(self) -> list[Expr]:
        """The operands of the core, as they are."""
        node = self.core.value.node
        return [Expr(self.core.builder, value) for value in node.inputs] if node else []

    @property
    def operands(self) -> list[Seen]:
        """The operands of an elementwise core, moved as its result is."""
        return [see(x, self.moves, self.dtype) for x in self.inputs]

    @property
    def source(self) -> Expr:
        """The first operand of the core, widened but not moved: for operations along axes."""
        return self.inputs[0].astype(self.dtype)

    @property
    def number(self) -> float | None:
        """The one value of all elements, if it is known."""
        value = self.core.value
        if value.node and value.node.op is ops.convert:
            value = value.node.inputs[0]
        if isinstance(value, Constant) and value.data.ndim == 0:
            return float(value.data.astype(self.core.dtype))
        return None

    @property
    def exponent(self) -> Seen | None:
        """`x`, if this is `exp(x)` or `np.e ** x`."""
        op = self.op
        if op is ops.exp or (op is ops.power and self.operands[0].number == self.core.dtype.type(math.e)):
            return self.operands[-1]
        return None

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for two readings of the same elements."""
        return (self.core.value, *((move.op, move.inputs[1:], *sorted(move.params.items())) for move in self.moves))

    def carry(self, x: Expr) -> Expr:
        """`x`, which has the core's shape, moved as the core is."""
        for move in self.moves:
            x = Expr(x.builder, x.builder.emit(move.op, [x.value, *move.inputs[1:]], move.params)[0])
        return x

    def build(self) -> Expr:
        if self.number is not None:
            return self.core.builder.full(self.shape, self.number, self.dtype)
        return self.carry(self.core.astype(self.dtype))


def see(x: Expr, moves: tuple[Node, ...] = (), dtype: DType | None = None) -> Seen:
    """Looks behind the moves and the widening that made `x`. `moves` and `dtype` are applied after those."""
    value = x.value
    while len(moves) < MAX_MOVES and (node := maker(value)):
        if node.op in _MOVES:
            moves = (node, *moves)
        elif node.op is not ops.convert or not _widens(node):
            break
        value = node.inputs[0]
    return Seen(x if value is x.value else Expr(x.builder, value), moves, x.dtype if dtype is None else dtype)


class Part(NamedTuple):
    """A term or a factor. One that is `inverse` is subtracted, or divided by."""

    seen: Seen
    inverse: bool = False


def terms(*parts: Part, limit: int = MAX_TERMS) -> list[Part]:
    """The sum of `parts`, opened into at most `limit` terms. Zeros are left out."""
    found: list[Part] = []
    pending, steps = list(reversed(parts)), 2 * limit + 4
    while pending:
        seen, minus = part = pending.pop()
        op, steps = seen.op if steps > 0 else None, steps - 1
        if op is ops.negative:
            pending.append(Part(seen.operands[0], not minus))
            continue
        if op is ops.add or op is ops.subtract:
            left, right = seen.operands
            if len(found) + len(pending) + 2 <= limit or 0 in (left.number, right.number):
                pending += [Part(right, minus != (op is ops.subtract)), Part(left, minus)]
                continue
        if op is ops.multiply:
            left, right = seen.operands
            scale, other = (left.number, right) if right.number is None else (right.number, left)
            if scale in (1, -1):
                pending.append(Part(other, minus != (scale == -1)))
                continue
        if seen.number != 0:
            found.append(part)
    return found


def signed_number(term: Part) -> float | None:
    number = term.seen.number
    return -number if term.inverse and number is not None else number


def total(parts: list[Part]) -> Expr:
    """The sum of terms. It starts from +0, so that -0 never comes out, just as it never does from `1 + x - 1`."""
    result: Any = 0
    for seen, minus in parts:
        result = result - seen.build() if minus else result + seen.build()
    return result


def with_minus_zero(x: Expr) -> Expr:
    """`x` without the `+ 0` or `0 -` that a rule wrapped it in, to give NumPy's +0."""
    match x.made_by(ops.add), x.made_by(ops.subtract):
        case [value, zero], _ if zero.uniform == 0:
            return value
        case _, [zero, value] if zero.uniform == 0:
            return -value
    return x


def factors(*parts: Part) -> list[Part]:
    """The product of `parts`, opened into at most `MAX_FACTORS` factors. Ones are left out; a sign is a factor -1."""
    found: list[Part] = []
    pending, steps = list(reversed(parts)), 2 * MAX_FACTORS
    while pending:
        seen, divides = part = pending.pop()
        op, steps = seen.op if steps > 0 and len(found) + len(pending) + 2 <= MAX_FACTORS else None, steps - 1
        if op is ops.multiply or op is ops.divide:
            left, right = seen.operands
            pending += [Part(right, divides != (op is ops.divide)), Part(left, divides)]
        elif op is ops.negative:
            pending += [Part(seen._replace(core=seen.core.full_like(-1))), Part(seen.operands[0], divides)]
        elif op is ops.integer_power and (exponent := seen.core.params["exponent"]) in (-1, 2):
            pending += [Part(seen.operands[0], divides != (exponent < 0)) for _ in range(abs(exponent))]
        elif seen.number != 1:
            found.append(part)
    return found


def product(parts: Iterable[Part], start: Any = None) -> Expr:
    """`start`, or else 1, times the factors."""

    def step(result: Any, part: Part) -> Expr:
        factor = part.seen.build()
        if result is None:
            return 1 / factor if part.inverse else factor
        return result / factor if part.inverse else result * factor

    return reduce(step, parts, start)


def negated(x: Expr) -> Expr:
    seen = see(x)
    return seen.operands[0].build() if seen.op is ops.negative else -x


def are_opposite(x: Seen, y: Seen) -> bool:
    left, right = terms(Part(x), limit=2), terms(Part(y), limit=2)
    return len(left) == len(right) and all(
        a.seen.key == b.seen.key and a.inverse != b.inverse for a, b in zip(left, right, strict=True)
    )
