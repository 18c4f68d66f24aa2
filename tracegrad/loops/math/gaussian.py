"""The error function and its complement."""

from __future__ import annotations

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math import exponential
from tracegrad.loops.math.coefficients import ERF, ERFC
from tracegrad.loops.math.floats import absolute, at_most, copysign, mad, polynomial, scale, select, two_product

_ERF_IS_ONE = {32: 4, 64: 6}
_ERFC_IS_ZERO = {32: 10.5, 64: 28}


def erf(x: Reg) -> Reg:
    """-expm1(log(erfc(|x|))): that logarithm is smooth enough for one polynomial to cover the whole range."""
    a = at_most(absolute(x), _ERF_IS_ONE[x.ty.bits])
    return copysign(exponential.expm1_saturating(-mad(polynomial(a, ERF[x.ty.bits]), a, a)), x)


def erfc(x: Reg) -> Reg:
    a = at_most(absolute(x), _ERFC_IS_ZERO[x.ty.bits])
    u = a / (a + 3)
    denominator = mad(a, 2, 1)
    # Taking the denominator's rounding error out of the numerator keeps the total below 4 ULP.
    excess = mad(u, polynomial(u - 0.5, ERFC[x.ty.bits]), mad(a, -2, denominator - 1) / denominator)
    gaussian, n = exponential.exp_extended(*two_product(a, -a))
    tail = scale(mad(gaussian, excess, gaussian) / denominator, n)
    return select(x < 0, 2 - tail, tail)
