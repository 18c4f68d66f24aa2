"""The modified Bessel functions of the first kind, of orders 0 and 1."""

from __future__ import annotations

import math

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math import exponential
from tracegrad.loops.math.coefficients import I0, I0_FAR, I1, I1_FAR
from tracegrad.loops.math.floats import absolute, at_most, copysign, mad, polynomial, scale, select, sqrt

_FAR = 8
_OVERFLOWS = {32: 95, 64: 720}


def bessel(x: Reg, order: int, scaled: bool) -> Reg:
    """If `scaled`, times exp(-|x|)."""
    bits, a = x.ty.bits, absolute(x)
    is_far, square = a > _FAR, a * a
    near = mad(square, polynomial(square, (I0, I1)[order][bits]), 1)
    near = near * (a * 0.5) if order else near
    far = polynomial(1 / a, (I0_FAR, I1_FAR)[order][bits]) / sqrt(a)
    if scaled:
        value = select(is_far, far, near * exponential.decay(at_most(a, _FAR)))
    else:
        n, r = exponential.reduce(at_most(a, _OVERFLOWS[bits]))
        grown = select(a > _OVERFLOWS[bits], math.inf, scale(exponential.exp_reduced(r) * far, n))
        value = select(a == math.inf, math.nan, select(is_far, grown, near))
    return copysign(value, x) if order else value
