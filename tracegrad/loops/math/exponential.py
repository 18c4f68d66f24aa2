"""Exponentials, and the hyperbolic functions that are made of them."""

from __future__ import annotations

import math
from fractions import Fraction

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math import avx512
from tracegrad.loops.math.coefficients import COTH, EXPM1, SINH
from tracegrad.loops.math.floats import (
    absolute,
    at_least,
    at_most,
    copysign,
    format_of,
    mad,
    nearest_biased,
    nearest_integer,
    odd_series,
    ordered_two_sum,
    pieces,
    polynomial,
    power_of_two,
    scale,
    scale_twice,
    select,
    signbit,
    with_exponent_field,
    with_sign_of,
)

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
# The first piece is short, so that its product with any exponent is exact.
LN2_PIECES = {32: pieces(LN2, 15, 24), 64: pieces(LN2, 41, 53)}


def reduce(x: Reg) -> tuple[Reg, Reg]:
    """An integer n and |r| <= log(2) / 2, with exp(x) = 2 ** n * exp(r)."""
    n = nearest_integer(x, 1 / math.log(2))
    return n, _remainder(x, n)


def _remainder(x: Reg, n: Reg) -> Reg:
    high, low = LN2_PIECES[x.ty.bits]
    return mad(n, -low, mad(n, -high, x))


def exp_reduced(r: Reg, shift: int = 0) -> Reg:
    """exp(r) * 2 ** shift. The factor goes into the coefficients, so it is free."""
    unit = 2.0**shift
    return mad(mad(polynomial(r, [unit * c for c in EXPM1[r.ty.bits]]), r, unit), r, unit)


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


def _remainder_and_field(x: Reg) -> tuple[Reg, Reg]:
    """As `reduce`, with n counted from where exp vanishes. There an exponent field gives zero with no underflow."""
    vanishing = format_of(x).vanishing
    x = at_least(x, -vanishing * math.log(2))
    n, field = nearest_biased(x, 1 / math.log(2), vanishing)
    return _remainder(x, n), field


def exp(x: Reg) -> Reg:
    if avx512.is_present(x):
        zero = underflows(x)
        n, r = reduce(select(zero, 0, limit_overflow(x)))
        return select(zero, 0, scale(exp_reduced(r), n))
    form = format_of(x)
    r, fields = _remainder_and_field(limit_overflow(x))
    return scale_twice(exp_reduced(r, 2 * form.bias - form.vanishing), fields)


def decay(x: Reg) -> Reg:
    """exp(-|x|), whose range of exponents fits one field."""
    form = format_of(x)
    r, field = _remainder_and_field(-absolute(x))
    return exp_reduced(r, form.bias - form.vanishing) * with_exponent_field(field)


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
    n, field = nearest_biased(x, 1 / math.log(2), format_of(x).bias)
    power = with_exponent_field(field)
    return mad(power, expm1_reduced(mad(n, -math.log(2), x)), power - 1)


def sigmoid(x: Reg) -> Reg:
    return sigmoid_from_decay(x, decay(x))


def sigmoid_from_decay(x: Reg, small: Reg) -> Reg:
    return select(signbit(x), small, 1) / (1 + small)


def tanh(x: Reg) -> Reg:
    """With |x| = n log(2) / 2 + r and c = r coth(r), exp(2 |x|) = 2 ** n (c + r) / (c - r).

    That quotient merges with tanh's own, and c needs half as many terms as expm1 would.
    """
    a = at_most(absolute(x), 20)
    n, field = nearest_biased(a, 2 / math.log(2), format_of(x).bias - 1)
    r = mad(n, -math.log(2) / 2, a)
    c = polynomial(r * r, (1, *COTH[x.ty.bits]))
    growth, total = with_exponent_field(field) - 0.5, c + r
    return with_sign_of(mad(growth, total, r) / mad(growth, total, c), x)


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
