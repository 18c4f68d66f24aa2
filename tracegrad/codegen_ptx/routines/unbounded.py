"""Floats with their exponent kept apart, as an int32, so that products neither overflow nor underflow.

The product of a stretch can be out of range when no running product is; after a zero, it would then make a NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tracegrad.loops.llvm import I32, Reg
from tracegrad.loops.math.floats import absolute, bits_of, format_of, from_bits, select

_FARTHEST = 1 << 29  # exponents stop here, so that their sums do not wrap


def _clamped(n: Reg, limit: int) -> Reg:
    return n.fn.minimum(n.fn.maximum(n, -limit), limit)


def _is_ordinary(x: Reg) -> Reg:
    return (x != 0) & (absolute(x) < math.inf)


def split(x: Reg) -> list[Reg]:
    """A fraction from 1/2 to 1 in magnitude, and an exponent. Zero, infinity and NaN are their own fraction."""
    form = format_of(x)
    width, field = form.fraction_bits, (2 * form.bias + 1) << form.fraction_bits
    subnormal = absolute(x) < form.smallest_normal
    bits = bits_of(select(subnormal, x * 2.0**width, x))
    fraction = from_bits((bits & ~field) | ((form.bias - 1) << width))
    exponent = ((bits & field) >> width).to(I32) - (form.bias - 1) - subnormal.to(I32) * width
    ordinary = _is_ordinary(x)
    return [select(ordinary, fraction, x), select(ordinary, exponent, 0)]


def multiply(a: Sequence[Reg], b: Sequence[Reg]) -> list[Reg]:
    fraction = a[0] * b[0]
    small = absolute(fraction) < 0.5
    return [select(small, fraction + fraction, fraction), _clamped(a[1] + b[1] - small.to(I32), _FARTHEST)]


def scale(x: Reg, exponent: Reg) -> Reg:
    """`x * 2 ** exponent`. Three normal powers of two take any float out of range."""
    form = format_of(x)
    for _ in range(3):
        step = _clamped(exponent, form.bias - 1)
        x, exponent = x * from_bits((step + form.bias).to(form.word) << form.fraction_bits), exponent - step
    return x


def times(x: Reg, fraction: Reg, exponent: Reg) -> Reg:
    """As a plain float. Both parts move `x` the same way, so it leaves the range only if the result does."""
    exponent = select(_is_ordinary(fraction), exponent, 0)
    grows = exponent > 0
    return scale(x, exponent - grows.to(I32)) * select(grows, fraction + fraction, fraction)
