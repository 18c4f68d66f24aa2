"""The gamma function, its logarithm, and that logarithm's derivatives."""

from __future__ import annotations

import math
from fractions import Fraction

from tracegrad.loops.llvm import F64, I64, Reg
from tracegrad.loops.math import exponential, logarithm
from tracegrad.loops.math.coefficients import DIGAMMA, DIGAMMA_FAR, LOG_GAMMA, RGAMMA, STIRLING
from tracegrad.loops.math.floats import (
    absolute,
    at_least,
    at_most,
    copysign,
    decompose,
    format_of,
    mad,
    nearest_integer,
    ordered_two_sum,
    pieces,
    polynomial,
    scale,
    select,
    two_product,
)
from tracegrad.loops.math.rare import replace_where
from tracegrad.loops.math.trigonometric import sine_and_cosine
from tracegrad.ops.special.gamma import BERNOULLI, HIGHEST_ORDER, SUMMED

_HALF_LOG_TWO_PI = 0.9189385332046728
_STIRLING_FROM = 6.5
# Up to here gamma is a product, which is exact for every factorial that the format holds.
_PRODUCT_UNTIL = {32: 14.5, 64: 23.5}
# Beyond this, gamma(a) is infinite and gamma(-a) is zero.
_OUT_OF_RANGE = {32: 48, 64: 200}
_DIGAMMA_ROOT = Fraction("1.4616321449683623412626595423257213284681962040064")
_CORRECTIONS = {32: 5, 64: 10}  # to the integral in Euler and Maclaurin's formula


def _rint(x: Reg) -> Reg:
    return x.fn.intrinsic("rint", x)


def _is_pole(x: Reg) -> Reg:
    """Also true of minus infinity."""
    return (x < 0) & (_rint(x) == x)


def _half_turns(x: Reg) -> tuple[Reg, Reg]:
    """sin(pi f) and cos(pi f), where f is x less the nearest integer."""
    f = x - _rint(x)
    a = absolute(f)
    swapped = a > 0.25
    sine, cosine = sine_and_cosine(select(swapped, 0.5 - a, a) * math.pi)
    return copysign(select(swapped, cosine, sine), f), select(swapped, sine, cosine)


def _stirling_error(a: Reg) -> Reg:
    inverse = 1 / a
    return inverse * polynomial(inverse * inverse, STIRLING[a.ty.bits])


def gammaln(x: Reg) -> Reg:
    reflected = x < -0.5
    a = select(reflected, -x, x)
    n = nearest_integer(at_most(a, _STIRLING_FROM), 1)
    t, is_far = a - n, a > _STIRLING_FROM
    # The factors between gamma(2 + t) and gamma(a): they divide below 3/2, and multiply above.
    is_low = n < 2
    factors = select(is_low, absolute(select(n == 0, mad(a, a, a), a)), 1)
    for k in range(2, int(_STIRLING_FROM)):
        factors = select(n > k, factors * (t + k), factors)
    log = logarithm.log(select(is_far, a, factors))
    near = mad(t, polynomial(t, LOG_GAMMA[x.ty.bits]), select(is_low, 0 - log, log))
    far = mad(a - 0.5, log - 1, _stirling_error(a) + (_HALF_LOG_TWO_PI - 0.5))
    direct = select(is_far, far, near)

    def reflection() -> Reg:
        value = -logarithm.log(absolute(_half_turns(x)[0] * a) * (1 / math.pi)) - direct
        return select(x == -math.inf, x, select(_is_pole(x), math.inf, value))

    return replace_where(reflected, reflection, direct)


def _stirling_power(a: Reg) -> tuple[Reg, Reg]:
    """m and n with gamma(a) = m * 2 ** n. The exponent needs more bits than the result has."""
    if a.ty.bits == 32:
        wide = a.to(F64)
        rest = (_stirling_error(a).to(F64) + _HALF_LOG_TWO_PI) - wide
        n, r = exponential.reduce(mad(wide - 0.5, logarithm.log(wide), rest))
        return exponential.exp_reduced(r).to(a.ty), n.to(a.ty)
    log, log_low = logarithm.log_extended(*decompose(a))
    product, lost = two_product(a - 0.5, log)
    head, head_low = ordered_two_sum(product, -a)
    high, low = ordered_two_sum(head, _stirling_error(a) + _HALF_LOG_TWO_PI)
    return exponential.exp_extended(high, mad(a - 0.5, log_low, lost + head_low + low))


def _gamma_parts(x: Reg) -> tuple[Reg, Reg, Reg]:
    """Away from the poles, gamma(x) = numerator / denominator * 2 ** exponent."""
    fn, bits = x.fn, x.ty.bits
    reflected = x < -0.5
    a = at_most(select(reflected, -x, x), _OUT_OF_RANGE[bits])
    n = _rint(a)
    t, is_far = a - n, a > _PRODUCT_UNTIL[bits]
    reciprocal = mad(t, polynomial(t, RGAMMA[bits]), 1)
    below = select(is_far, 1, select(n < 2, select(n == 0, copysign(mad(a, a, a), a), a), 1) * reciprocal)
    above, factor = fn.variable(x.ty, 1), fn.variable(x.ty, select(is_far, 0, a - 1))
    with fn.forever() as loop:
        going = factor.get() - t > 1.5
        loop.leave_if(~going.any())
        above.set(select(going, above.get() * factor.get(), above.get()))
        factor.set(factor.get() - 1)
    numerator, denominator, exponent = fn.variable(x.ty, above.get()), fn.variable(x.ty, below), fn.variable(x.ty, 0)
    with fn.when(is_far.any()):
        m, power = _stirling_power(at_least(a, _PRODUCT_UNTIL[bits]))
        numerator.set(select(is_far, m, numerator.get()))
        exponent.set(select(is_far, power, 0))
    with fn.when(reflected.any()):
        half = _rint(x) * 0.5
        product = _half_turns(x)[0] * select(_rint(half) == half, a, -a) * numerator.get()
        numerator.set(select(reflected, below * math.pi, numerator.get()))
        denominator.set(select(reflected, product, below))
        exponent.set(select(reflected, -exponent.get(), exponent.get()))
    return numerator.get(), denominator.get(), exponent.get()


def gamma(x: Reg) -> Reg:
    numerator, denominator, exponent = _gamma_parts(x)
    return select(_is_pole(x), math.nan, scale(numerator / denominator, exponent))


def rgamma(x: Reg) -> Reg:
    numerator, denominator, exponent = _gamma_parts(x)
    return select(_is_pole(x), 0, scale(denominator / numerator, -exponent))


def digamma(x: Reg) -> Reg:
    bits, reflected = x.ty.bits, x < 0
    a = select(reflected, 1 - x, x)
    u, is_low = 1 / a, a < 1
    root, root_low = pieces(_DIGAMMA_ROOT - 1, *[format_of(x).fraction_bits + 1] * 2)
    f = select(is_low, a, a - 1)
    near = (f - root - root_low) * polynomial(f - 0.5, DIGAMMA[bits]) / (1 + f) - select(is_low, u, 0)
    far = mad(-u, mad(u, polynomial(u, DIGAMMA_FAR[bits]), 0.5), logarithm.log(a))
    direct = select(a < 2, near, far)

    def reflection() -> Reg:
        sine, cosine = _half_turns(x)
        return select(_is_pole(x), math.nan, mad(cosine / sine, -math.pi, direct))

    return replace_where(reflected, reflection, direct)


def _whole_powers(bases: list[Reg], exponent: Reg) -> list[Reg]:
    fn = exponent.fn
    products, squares = [fn.variable(x.ty, 1) for x in bases], [fn.variable(x.ty, x) for x in bases]
    left = fn.variable(exponent.ty, exponent)
    with fn.forever() as loop:
        half = fn.intrinsic("floor", left.get() * 0.5)
        is_odd = left.get() != half + half
        for product, square in zip(products, squares, strict=True):
            product.set(select(is_odd, product.get() * square.get(), product.get()))
        loop.leave_if(~(half > 0).any())
        left.set(half)
        for square in squares:
            square.set(square.get() * square.get())
    return [product.get() for product in products]


def whole_power(base: Reg, exponent: Reg) -> Reg:
    """For a small exponent that is a whole number and not negative."""
    return _whole_powers([base], exponent)[0]


def _factorial_times_zeta(n: Reg, x: Reg) -> Reg:
    """n! times the sum over k of (x + k) ** -(n + 1), for a positive and finite x."""
    fn, bits = x.fn, x.ty.bits
    end = x + SUMMED[bits]
    u = 1 / end
    # Terms are relative to the first, so that the factorial cannot overflow before the powers bring it back.
    *terms, last = _whole_powers([*(x / (x + k) for k in range(1, SUMMED[bits])), x / end], n + 1)
    rising, corrections = (n + 1) * u, fn.const(x.ty, 0.5)
    for k in range(1, _CORRECTIONS[bits] + 1):
        corrections = mad(rising, BERNOULLI[k] / math.factorial(2 * k), corrections)
        rising = rising * ((n + 2 * k) * u) * ((n + (2 * k + 1)) * u)
    total = last * (end / n + corrections)
    for term in reversed(terms):
        total = total + term
    inverse = 1 / x
    result, factor = fn.variable(x.ty, (total + 1) / x), fn.variable(x.ty, n)
    with fn.forever() as loop:
        result.set(select(factor.get() > 0, result.get() * (factor.get() * inverse), result.get()))
        factor.set(factor.get() - 1)
        loop.leave_if(~(factor.get() > 0).any())
    return result.get()


def polygamma(order: Reg, x: Reg) -> Reg:
    """For orders from 1."""
    fn = x.fn
    is_valid = (order >= 1) & (order <= HIGHEST_ORDER) & (_rint(order) == order)
    n = select(is_valid, order, 1)
    sign = select(_rint(n * 0.5) == n * 0.5, fn.const(x.ty, -1), 1)
    reflected, whole = x < 0, fn.intrinsic("floor", x)
    # The terms below zero are those from 1 - f on, less those from 1 - x on, where f is the fraction of x.
    start, weight = fn.variable(x.ty, select(reflected, x - whole, x)), fn.variable(x.ty, sign)
    total = fn.variable(x.ty, 0)
    with fn.loop(0, select(reflected.any(), fn.const(I64, 3), 1), runs=True) as step:
        share = weight.get() * _factorial_times_zeta(n, start.get())
        total.set(select(weight.get() == 0, total.get(), total.get() + share))
        start.set(select(reflected, select(step == 0, whole + 1, 1) - x, 1))
        weight.set(select(reflected, select(step == 0, fn.const(x.ty, 1), -1), 0))
    # Where the terms of both neighbouring poles overflow, the nearer one decides.
    value = select((total.get() != total.get()) & reflected, copysign(math.inf, x - whole - 0.5), total.get())
    value = select(x == math.inf, sign * 0, select((x == 0) | _is_pole(x), sign * math.inf, value))
    return select(is_valid, value, math.nan)
