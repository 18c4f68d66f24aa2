"""Powers and roots of floats."""

from __future__ import annotations

import math

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math import exponential, logarithm
from tracegrad.loops.math.coefficients import EXP2_ROUGH, LOG2_ROUGH
from tracegrad.loops.math.floats import (
    absolute,
    at_least,
    at_most,
    copysign,
    decompose,
    format_of,
    in_float64,
    mad,
    nearest_biased,
    nearest_integer,
    polynomial,
    scale,
    select,
    signbit,
    sqrt,
    two_product,
    with_exponent_field,
)

_BEYOND_FLOAT32 = 160  # as an exponent of two, in either direction


def power(x: Reg, y: Reg) -> Reg:
    a = absolute(x)
    m, k = decompose(a)
    magnitude = in_float64(_plain_power, m, k, y) if x.ty.bits == 32 else _extended_power(m, k, y)
    magnitude = select((a == 1) | (y == 0), 1, magnitude)

    whole = x.fn.intrinsic("trunc", y)
    odd = (whole == y) & (x.fn.intrinsic("trunc", y * 0.5) * 2 != y)
    undefined = (whole != y) & (x < 0) & (a < math.inf)
    return select(undefined, math.nan, select(odd & signbit(x), -magnitude, magnitude))


def _plain_power(m: Reg, k: Reg, y: Reg) -> Reg:
    """For float32 operands, widened. Short polynomials will do, and no result leaves float64's normal range."""
    s = (m - 1) / (m + 1)
    exponent = y * mad(s, polynomial(s * s, LOG2_ROUGH[64]), k)
    exponent = at_least(at_most(exponent, _BEYOND_FLOAT32), -_BEYOND_FLOAT32)
    n, field = nearest_biased(exponent, 1, format_of(m).bias)
    return polynomial(exponent - n, (1, *EXP2_ROUGH[64])) * with_exponent_field(field)


def _extended_power(m: Reg, k: Reg, y: Reg) -> Reg:
    """exp multiplies its argument's relative error by up to 745, so the argument needs a second word."""
    log_high, log_low = logarithm.log_extended(m, k)
    high, low = two_product(y, select(absolute(k) < math.inf, log_high, k))
    low = select(absolute(high) < 1000, mad(y, log_low, low), 0)
    return scale(*exponential.exp_extended(exponential.limit_overflow(high), low))


def cbrt(x: Reg) -> Reg:
    a = absolute(x)
    m, k = decompose(a)
    third = nearest_integer(k, 1 / 3)
    leftover = mad(third, -3, k)
    cube = scale(m, leftover)
    root = exponential.exp_reduced(logarithm.assemble(m - 1, leftover) * (1 / 3))
    # One step of Newton's method, on a residual that is nearly exact.
    square, square_low = two_product(root, root)
    product, product_low = two_product(square, root)
    root -= (product - cube + mad(square_low, root, product_low)) / (3 * square)
    return select(absolute(k) < math.inf, copysign(scale(root, third), x), x)


def hypot(x: Reg, y: Reg) -> Reg:
    a, b = absolute(x), absolute(y)
    larger = x.fn.maximum(a, b)
    # Move extreme operands toward 1, where their squares are normal numbers.
    threshold, shift = 2.0 ** (format_of(x).bias // 3), 2.0 ** (format_of(x).bias * 3 // 4)
    factor = select(larger > threshold, 1 / shift, select(larger < 1 / threshold, shift, x.fn.const(x.ty, 1)))
    a_scaled, b_scaled = a * factor, b * factor
    length = sqrt(mad(a_scaled, a_scaled, b_scaled * b_scaled)) / factor
    return select((a == math.inf) | (b == math.inf), math.inf, length)
