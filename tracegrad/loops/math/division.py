"""Quotients and remainders as NumPy defines them, for integers and floats. Nothing here traps."""

from __future__ import annotations

import math

from tracegrad.loops.llvm import F32, F64, I32, U64, Reg
from tracegrad.loops.math import rare
from tracegrad.loops.math.floats import (
    absolute,
    bits_of,
    copysign,
    format_of,
    from_bits,
    halves,
    has_fma,
    mad,
    select,
)


def _truncated_divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """C's quotient and remainder, except that both are 0 when b is 0, and that the quotient wraps."""
    signed = a.ty.kind == "int"
    traps = (b == 0) | (b == -1) if signed else b == 0
    divisor = select(traps, 1, b)
    if a.ty.bits == 64 or a.ty.lanes == 1 or b.is_constant:
        quotient = a // divisor
    elif a.ty.bits == 32:
        # No processor divides vectors of integers, and a wide enough float never rounds a quotient up to an integer.
        quotient = (a.to(F64) / divisor.to(F64)).to(a.ty)
    else:
        quotient = (a.to(F32) / divisor.to(F32)).to(I32).to(a.ty)
    return select(traps, a * b, quotient), a - quotient * divisor


def integer_fmod(a: Reg, b: Reg) -> Reg:
    return _truncated_divmod(a, b)[1]


def integer_divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    quotient, rest = _truncated_divmod(a, b)
    if a.ty.kind == "uint":
        return quotient, rest
    rounded_up = (rest != 0) & ((rest ^ b) < 0)
    return quotient - rounded_up.to(a.ty), select(rounded_up, rest + b, rest)


def fmod(x: Reg, y: Reg) -> Reg:
    a, b = absolute(x), absolute(y)
    quotient = x.fn.intrinsic("trunc", a / b)
    exact_bits = format_of(x).fraction_bits
    if has_fma(x):
        rest = mad(-quotient, b, a)
    else:
        high, low = halves(b)
        rest = a - quotient * high - quotient * low
        exact_bits = exact_bits // 2 - 2
    rest = select(rest < 0, rest + b, rest)  # the division rounded up to an integer
    hard = (quotient >= 2.0**exact_bits) & (a < math.inf) & (b > 0)
    [rest] = rare.patch([rest], hard, _long_division, [a, b])
    return select(a < b, x, copysign(rest, x))


def _long_division(a: Reg, b: Reg) -> list[Reg]:
    """The exact remainder of positive float64 scalars, from their integer significands."""
    fn = a.fn
    (dividend, a_exponent), (divisor, b_exponent) = _integer_parts(a), _integer_parts(b)
    divisor = fn.maximum(divisor, 1)
    rest = fn.variable(U64, dividend % divisor)
    shifts_left = fn.variable(U64, fn.maximum(a_exponent, b_exponent) - b_exponent)
    with fn.forever() as loop:
        loop.leave_if(shifts_left.get() == 0)
        shift = fn.minimum(shifts_left.get(), 11)  # what a 53-bit remainder leaves free
        rest.set((rest.get() << shift) % divisor)
        shifts_left.set(shifts_left.get() - shift)
    return [rest.get().to(F64) * 2.0**-52 * from_bits(b_exponent << 52)]


def _integer_parts(x: Reg) -> tuple[Reg, Reg]:
    """The significand and the biased exponent, which is 1 for subnormals."""
    exponent = x.fn.maximum(bits_of(x) >> 52, 1)
    return bits_of(x) - ((exponent - 1) << 52), exponent


def float_divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    rest = fmod(a, b)
    rounded_up = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = (a - rest) / b
    quotient = select(rounded_up, quotient - 1, quotient)
    # The quotient is an integer but for the rounding of the division.
    floor = a.fn.intrinsic("floor", quotient)
    snapped = select(quotient - floor > 0.5, floor + 1, floor)
    ratio = a / b
    quotient = select(b == 0, ratio, select(quotient == 0, copysign(0, ratio), snapped))
    return quotient, copysign(select(rounded_up, rest + b, rest), b)
