"""The error function, its complement, and the normal distribution function."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math import exponential, logarithm
from tracegrad.loops.math.coefficients import ERF, ERFC, ERFCX
from tracegrad.loops.math.floats import (
    absolute,
    at_most,
    copysign,
    decompose,
    mad,
    polynomial,
    scale,
    select,
    two_product,
)
from tracegrad.loops.math.rare import replace_where

_ERF_IS_ONE = {32: 4, 64: 6}
_ERFC_IS_ZERO = {32: 10.5, 64: 28}
_ROOT_HALF = math.sqrt(0.5)
_HUGE = 2.0**60  # from here on, erfcx(a) is in proportion to 1 / a


def erf(x: Reg) -> Reg:
    """-expm1(log(erfc(|x|))): that logarithm is smooth enough for one polynomial to cover the whole range."""
    a = at_most(absolute(x), _ERF_IS_ONE[x.ty.bits])
    return copysign(exponential.expm1_saturating(-mad(polynomial(a, ERF[x.ty.bits]), a, a)), x)


def _scaled_tail(a: Reg, coefficients: Sequence[float]) -> tuple[Reg, Reg]:
    """exp(a^2) erfc(a) = (1 + excess) / denominator."""
    u = a / (a + 3)
    denominator = mad(a, 2, 1)
    # Taking the denominator's rounding error out of the numerator keeps the total below 4 ULP.
    return mad(u, polynomial(u - 0.5, coefficients), mad(a, -2, denominator - 1) / denominator), denominator


def erfc(x: Reg) -> Reg:
    a = at_most(absolute(x), _ERFC_IS_ZERO[x.ty.bits])
    excess, denominator = _scaled_tail(a, ERFC[x.ty.bits])
    gaussian, n = exponential.exp_extended(*two_product(a, -a))
    tail = scale(mad(gaussian, excess, gaussian) / denominator, n)
    return select(x < 0, 2 - tail, tail)


def _erfcx_of_positive(a: Reg) -> Reg:
    excess, denominator = _scaled_tail(at_most(a, _HUGE), ERFCX[a.ty.bits])
    is_huge = a > _HUGE
    return select(is_huge, 1 / math.sqrt(math.pi), 1 + excess) / select(is_huge, a, denominator)


def erfcx(x: Reg) -> Reg:
    direct = _erfcx_of_positive(absolute(x))

    def reflection() -> Reg:
        a = at_most(absolute(x), _ERFC_IS_ZERO[x.ty.bits])
        m, n = exponential.exp_extended(*two_product(a, a))
        return scale(m, n + 1) - direct

    return replace_where(x < 0, reflection, direct)


def _bell(x: Reg) -> tuple[Reg, Reg]:
    """m and n with exp(-x^2 / 2) = m * 2 ** n. Squaring x / sqrt(2) instead would magnify its rounding."""
    a = at_most(absolute(x), _ERFC_IS_ZERO[x.ty.bits] / _ROOT_HALF)
    return exponential.exp_extended(*two_product(a, a * -0.5))


def ndtr(x: Reg) -> Reg:
    a = at_most(absolute(x) * _ROOT_HALF, _ERFC_IS_ZERO[x.ty.bits])
    excess, denominator = _scaled_tail(a, ERFC[x.ty.bits])
    bell, n = _bell(x)
    tail = scale(mad(bell, excess, bell) / denominator, n - 1)
    return select(x > 0, 1 - tail, tail)


def log_ndtr(x: Reg) -> Reg:
    scaled = _erfcx_of_positive(absolute(x) * _ROOT_HALF) * 0.5
    bell, n = _bell(x)
    tail, is_upper = scale(bell * scaled, n), x > 0
    m, k = decompose(select(is_upper, 1 - tail, scaled))
    log = logarithm.assemble(select(is_upper & (k == 0), -tail, m - 1), k)
    return select(is_upper, copysign(log, -x), mad(x * -0.5, x, log))
