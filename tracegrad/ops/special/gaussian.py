"""The error functions, the normal distribution function, and their inverses."""

from __future__ import annotations

import math

from tracegrad.ops.elementwise import Elementwise, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.special.defining import by_formula, by_width, special
from tracegrad.ops.transcendental import exp, log, log1p, sqrt

_ROOT_TWO, _ERF_SLOPE, _PEAK_DENSITY = math.sqrt(2), 2 / math.sqrt(math.pi), 1 / math.sqrt(2 * math.pi)
_NO_HAZARD = -40  # below this it has underflowed


def _bell(x: Expr, rate: float = 1) -> Expr:
    """`exp(-rate * x**2)`. It is held where it has underflowed, or its derivatives at infinity would be `0 * inf`."""
    x = select(abs(x) > -_NO_HAZARD, _NO_HAZARD, x)
    return exp(-rate * x * x)


erf = special("erf", lambda out, x: _ERF_SLOPE * _bell(x))
erfc = special("erfc", lambda out, x: -_ERF_SLOPE * _bell(x))
erfcx = special("erfcx", lambda out, x: -_ROOT_TWO * out * tail_ratio(_ROOT_TWO * x, order=1))
ndtr = special("ndtr", lambda out, x: _PEAK_DENSITY * _bell(x, 0.5))
log_ndtr = special("log_ndtr", lambda out, x: tail_ratio(-x, order=0))
erfinv = special("erfinv", lambda out, x: exp(out * out) / _ERF_SLOPE)
erfcinv = special("erfcinv", lambda out, x: exp(out * out) / -_ERF_SLOPE)
ndtri = special("ndtri", lambda out, x: exp(0.5 * out * out) / _PEAK_DENSITY)


def _log_erfc(x: Expr) -> Expr:
    is_tail = x > 0.5
    return select(is_tail, log(erfcx(abs(x))) - x * x, log1p(-erf(x)))


log_erfc = by_formula("log_erfc", _log_erfc, lambda out, x: -_ROOT_TWO * tail_ratio(_ROOT_TWO * x, order=0))


def _tail_ratio(z: Expr, order: int) -> Expr:
    """The ratios obey r(n) = n / (z + r(n + 1)) from n = 1 on. That is stable upward only for a small z."""
    rising = (2 * _PEAK_DENSITY) / erfcx(z * (1 / _ROOT_TWO))
    if order == 0:
        return rising
    for n in range(order):
        rising = (n / rising if n else rising) - z
    start, depth = by_width(z, (2.5, 11), (4, 28))
    depth += 3 * order
    # The continued fraction, in z r(n), as one quotient. Its last ratio is near the fixed point of the recurrence.
    w = 1 / z / z
    above = z.full_like(2 * depth)
    below = 1 + sqrt(1 + (4 * depth + 2) * w)
    for n in range(depth - 1, order - 1, -1):
        above, below = n * below, below + w * above
    return select(z > start, above / below / z, rising)


def _tail_ratio_slope(out: Expr, z: Expr, order: int) -> Expr:
    if order:
        return out * (out - tail_ratio(z, order=order + 1))
    # The hazard is z + excess. On the right its higher derivatives are those of the excess, which would cancel in it.
    z = select(z < _NO_HAZARD, _NO_HAZARD, z)
    excess = tail_ratio(z, order=1)
    return select(z > 0, 1 + _tail_ratio_slope(excess, z, 1), select(z > 0, 0, out) * excess)


# With m(n) the integral of t**n exp(-z t - t**2 / 2) over t > 0, this is m(order) / m(order - 1). Order 0 is the normal
# hazard 1 / m(0), and order 1 is what the hazard has beyond z. Each one's derivative needs only the next.
tail_ratio: Elementwise = by_formula("normal_tail_ratio", _tail_ratio, _tail_ratio_slope)
