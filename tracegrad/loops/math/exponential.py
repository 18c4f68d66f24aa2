"""Exponentials, and the hyperbolic functions that are made of them."""

from __future__ import annotations

import math
from fractions import Fraction

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math.coefficients import EXPM1, SINH
from tracegrad.loops.math.floats import (
    absolute,
    at_least,
    at_most,
    copysign,
    format_of,
    mad,
    nearest_integer,
    odd_series,
    ordered_two_sum,
    pieces,
    polynomial,
    power_of_two,
    scale,
    select,
)

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
# The first piece is short, so that its product with any exponent is exact.
LN2_PIECES = {32: pieces(LN2, 15, 24), 64: pieces(LN2, 41, 53)}


def reduce(x: Reg) -> tuple[Reg, Reg]:
    """An integer n and |r| <= log(2) / 2, with exp(x) = 2 ** n * exp(r)."""
    high, low = LN2_PIECES[x.ty.bits]
    n = nearest_integer(x, 1 / math.log(2))
    return n, mad(n, -low, mad(n, -high, x))


def exp_reduced(r: Reg) -> Reg:
    return mad(mad(polynomial(r, EXPM1[r.ty.bits]), r, 1), r, 1)


def expm1_reduced(r: Reg) -> Reg:
    return mad(polynomial(r, EXPM1[r.ty.bits]) * r, r, r)


def limit_overflow(x: Reg, unit: float = math.log(2)) -> Reg:
    """Caps x where 2 ** (x / unit) is infinite, even after halving."""
    return at_most(x, (format_of(x).bias + 3) * unit)


def underflows(x: Reg, unit: float = math.log(2)) -> Reg:
    """Where 2 ** (x / unit) rounds to zero.

    Callers compute those lanes on a harmless argument. A product that underflows takes a slow path in Intel's
    processors, thirty times the cost of exp, and masked attention scores would hit it all the time.
    """
    form = format_of(x)
    return x < -(form.bias + form.fraction_bits + 0.01) * unit


def exp(x: Reg) -> Reg:
    zero = underflows(x)
    return _exp_or_zero(limit_overflow(x), zero)


def exp_of_minus_magnitude(x: Reg) -> Reg:
    negative = -absolute(x)
    return _exp_or_zero(negative, underflows(negative))


def _exp_or_zero(x: Reg, zero: Reg) -> Reg:
    n, r = reduce(select(zero, 0, x))
    return select(zero, 0, scale(exp_reduced(r), n))


def exp_extended(high: Reg, low: Reg) -> tuple[Reg, Reg]:
    """m and n with exp(high + low) = m * 2 ** n. m is almost correctly rounded, so exact powers come out exact."""
    zero = underflows(high)
    high = select(zero, 0, high)
    ln2_high, ln2_low = LN2_PIECES[high.ty.bits]
    n = nearest_integer(high, 1 / math.log(2))
    r, r_low = ordered_two_sum(mad(n, -ln2_high, high), mad(n, -ln2_low, low))
    head, head_low = ordered_two_sum(1, r)
    return select(zero, 0, head + mad(r * r, polynomial(r, EXPM1[r.ty.bits]), mad(r_low, head, head_low))), n


def exp2(x: Reg) -> Reg:
    zero = underflows(x, unit=1)
    x = select(zero, 0, limit_overflow(x, unit=1))
    n = nearest_integer(x, 1)
    return select(zero, 0, scale(exp_reduced((x - n) * math.log(2)), n))


def expm1(x: Reg) -> Reg:
    form = format_of(x)
    n, r = reduce(at_least(at_most(x, (form.bias + 1.25) * math.log(2)), -40))
    # Work on half the result, since 2 ** n overflows a little before the result does.
    half = power_of_two(n - 1)
    result = mad(half, expm1_reduced(r), half - 0.5) * 2
    return select(absolute(x) < 2.0**-60, x, result)


def expm1_saturating(x: Reg) -> Reg:
    """expm1 for |x| < 80, for callers whose dependence on it fades like exp(-|x|): one piece of log(2) will do."""
    n = nearest_integer(x, 1 / math.log(2))
    power = power_of_two(n)
    return mad(power, expm1_reduced(mad(n, -math.log(2), x)), power - 1)


def sigmoid(x: Reg) -> Reg:
    small = exp_of_minus_magnitude(x)
    return select(x < 0, small, 1) / (1 + small)


def tanh(x: Reg) -> Reg:
    a = at_most(absolute(x), 20)
    grown = expm1_saturating(a + a)
    return copysign(grown / (grown + 2), x)


def _half_exp(a: Reg) -> Reg:
    n, r = reduce(limit_overflow(a))
    return scale(exp_reduced(r), n - 1)


def cosh(x: Reg) -> Reg:
    half = _half_exp(absolute(x))
    return half + 0.25 / half


def sinh(x: Reg) -> Reg:
    a = absolute(x)
    half = _half_exp(a)
    return copysign(select(a < 1, odd_series(a, a * a, SINH[x.ty.bits]), half - 0.25 / half), x)
