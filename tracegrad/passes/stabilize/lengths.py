"""A length has a corner at 0, where its square has none. By the chain rule the square would be flat there."""

from __future__ import annotations

import math

from tracegrad import ops
from tracegrad.ir.dtypes import is_complex, is_inexact
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.stabilize.reading import Seen, see

RULES = Rules()
SUBJECTS = frozenset({ops.absolute, ops.hypot, ops.sqrt})


def _under_flat_root(length: Seen) -> Seen | None:
    """`s`, if this is `where(s == 0, 0, sqrt(where(s == 0, 1, s)))`, as a norm and a standard deviation are."""
    is_zero, at_zero, root = length.operands
    if is_zero.op is not ops.equal or at_zero.number != 0 or root.op is not ops.sqrt:
        return None
    (guarded,), (square, zero) = root.operands, is_zero.operands
    if guarded.op is not ops.select or zero.number != 0:
        return None
    guard, _, kept = guarded.operands
    return square if (guard.key, kept.key) == (is_zero.key, square.key) else None


def _squared(length: Seen) -> Expr | None:
    if length.op is ops.select:
        square = _under_flat_root(length)
        return None if square is None else square.build()
    if length.op not in (ops.absolute, ops.hypot) or not is_inexact(length.inputs[0].dtype):
        return None
    sides = [side for x in length.inputs for side in ((x.real, x.imag) if is_complex(x.dtype) else (x,))]
    squares = [ops.integer_power(length.carry(side.astype(length.dtype)), exponent=2) for side in sides]
    if len(squares) == 1:
        return squares[0]
    # An infinite side makes the length infinite even beside a NaN, as an orbit that has overflowed needs.
    is_endless = length.carry(ops.equal(abs(sides[0]), math.inf) | ops.equal(abs(sides[1]), math.inf))
    first, second = (ops.select(is_endless & ops.isnan(square), 0, square) for square in squares)
    return first + second


@RULES.on(ops.integer_power)
def square_of_length(x: Expr, exponent: int) -> Expr | None:
    """abs(z) ** 2 -> z.real ** 2 + z.imag ** 2, and likewise for hypot, norm and std"""
    return _squared(see(x)) if exponent == 2 else None


@RULES.on(ops.multiply)
def length_times_itself(x: Expr, y: Expr) -> Expr | None:
    """abs(z) * abs(z) -> z.real ** 2 + z.imag ** 2"""
    return _squared(see(x)) if x.value is y.value else None
