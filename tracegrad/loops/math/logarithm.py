"""Logarithms, the stable forms built on them, and the inverse hyperbolic functions."""

from __future__ import annotations

import math
from fractions import Fraction

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math import exponential
from tracegrad.loops.math.coefficients import LOG1P, LOG1P_TO_ONE, LOG_RATIO, LOG_RATIO_TAIL
from tracegrad.loops.math.floats import (
    absolute,
    at_least,
    at_most,
    copysign,
    decompose,
    format_of,
    in_float64,
    mad,
    ordered_two_sum,
    pieces,
    polynomial,
    power_of_two,
    scale,
    select,
    sqrt,
    two_product,
)

_LOG10_E = pieces(Fraction("0.434294481903251827651128918916605082294397"), 53, 53)
_TWELFTH = pieces(Fraction(1, 12), 53, 53)
_HUGE = 2.0**28  # beyond this, x * x + 1 rounds to x * x


def _log1p_reduced(f: Reg) -> Reg:
    """log1p on [-0.25, 0.5]."""
    if f.ty.bits == 32:
        return mad(polynomial(f, LOG1P[32]) * f, f, f)
    # With s = 2f / (2 + f) the series is a third as long. Writing its first term as f - s f / 2 hides s's rounding.
    s = f / mad(f, 0.5, 1)
    square = s * s
    return mad(s, mad(square, polynomial(square, LOG_RATIO[64]), f * -0.5), f)


def assemble(f: Reg, k: Reg) -> Reg:
    """log((1 + f) * 2 ** k)."""
    return mad(k, math.log(2), _log1p_reduced(f))


def log(x: Reg) -> Reg:
    m, k = decompose(x)
    return assemble(m - 1, k)


def log2(x: Reg) -> Reg:
    m, k = decompose(x)
    return mad(_log1p_reduced(m - 1), 1 / math.log(2), k)


def log10(x: Reg) -> Reg:
    """Carries extra precision, so that powers of ten give integers."""
    if x.ty.bits == 32:
        return in_float64(lambda wide: log(wide) * _LOG10_E[0], x)
    m, k = decompose(x)
    high, low = log_extended(m, k)
    product, lost = two_product(high, _LOG10_E[0])
    result = product + mad(high, _LOG10_E[1], mad(low, _LOG10_E[0], lost))
    return select(absolute(k) < math.inf, result, k)


def log_extended(m: Reg, k: Reg) -> tuple[Reg, Reg]:
    """log(m * 2 ** k) to about 63 bits, as the sum of two float64s, for the finite results of `decompose`."""
    f = m - 1
    reciprocal = 1 / mad(f, 0.5, 1)
    s = f * reciprocal
    product, lost = two_product(s, f * 0.5)
    s_low = (f - s - product - lost) * reciprocal

    # log(m) = s + s^3 (1/12 + s^2 P(s^2)), and s_low enters through the derivative 1 / (1 - s^2 / 4).
    square, square_low = two_product(s, s)
    cube, cube_low = two_product(square, s)
    factor, factor_low = ordered_two_sum(_TWELFTH[0], mad(square, polynomial(square, LOG_RATIO_TAIL[64]), _TWELFTH[1]))
    tail, low = two_product(cube, factor)
    low = mad(cube, factor_low, mad(mad(square_low, s, cube_low), factor, low))
    low = mad(s_low, polynomial(square, (1, 1 / 4, 1 / 16)), low)

    ln2_high, ln2_low = exponential.LN2_PIECES[64]
    head, head_low = ordered_two_sum(k * ln2_high, s)
    high, high_low = ordered_two_sum(head, tail)
    return ordered_two_sum(high, mad(k, ln2_low, low + head_low + high_low))


def log1p(x: Reg) -> Reg:
    m, k = decompose(1 + x)
    return copysign(assemble(select(k == 0, x, m - 1), k), x)


def softplus(x: Reg) -> Reg:
    return softplus_from_decay(x, exponential.decay(x))


def softplus_from_decay(x: Reg, small: Reg) -> Reg:
    if x.ty.bits == 32:  # one more term covers the whole range
        return x.fn.maximum(x, 0) + mad(polynomial(small, LOG1P_TO_ONE[32]) * small, small, small)
    halved = small > 0.5
    tail = _log1p_reduced(select(halved, mad(small, 0.5, -0.5), small))
    return x.fn.maximum(x, 0) + select(halved, tail + math.log(2), tail)


def log1mexp(x: Reg) -> Reg:
    zero = exponential.underflows(x)
    n, r = exponential.reduce(select(zero, 0, at_most(x, 1)))
    excess = exponential.expm1_reduced(r)
    power = power_of_two(at_least(n, -format_of(x).bias))
    rest, lost = ordered_two_sum(1 - power, -(power * excess))  # 1 - exp(x)
    m, k = decompose(rest)
    # Where k is -1, `rest` was doubled; further down its rounding no longer matters.
    f = select(k == 0, -scale(1 + excess, n), mad(lost, 2, m - 1))
    return select(zero, -0.0, assemble(f, k))


def _log1p_or_log_twice(x: Reg, huge: Reg, alternative: Reg) -> Reg:
    """log(2 * alternative) where `huge`, and elsewhere log1p(x), with the rounding of 1 + x made good."""
    total = 1 + x
    m, k = decompose(select(huge, alternative, total))
    correction = select(huge, math.log(2), select(k == 0, 0, (x - (total - 1)) / total))
    f = select(k == 0, x, m - 1)
    return mad(k, math.log(2), _log1p_reduced(f) + correction)


def arcsinh(x: Reg) -> Reg:
    a = absolute(x)
    square = a * a
    return copysign(_log1p_or_log_twice(a + square / (1 + sqrt(1 + square)), a > _HUGE, a), x)


def arccosh(x: Reg) -> Reg:
    above = x - 1
    result = _log1p_or_log_twice(above + sqrt(mad(above, above, above + above)), x > _HUGE, x)
    return select(x < 1, math.nan, result)


def arctanh(x: Reg) -> Reg:
    a = absolute(x)
    twice = a + a
    ratio = mad(twice, a / (1 - a), twice)  # 2a / (1 - a), with an exact leading term
    return select(a > 1, math.nan, copysign(_log1p_or_log_twice(ratio, a == 1, ratio) * 0.5, x))
