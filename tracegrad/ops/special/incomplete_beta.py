"""The regularised incomplete beta functions.

As for gamma, the smaller tail is integrated by a Gauss rule, here in s = logit(t) - logit(x). The nodes are an axis of
the graph, so derivatives of every order follow from those of the first.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from tracegrad.ops.elementwise import Elementwise, equal, isnan, maximum, minimum, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.markers import stop_gradient
from tracegrad.ops.special.beta import polygamma_step
from tracegrad.ops.special.defining import by_formula, by_width, special
from tracegrad.ops.special.incomplete_gamma import gauss_rule, log_kernel
from tracegrad.ops.transcendental import exp, expm1, log, log1p, sqrt


def _log_kernel(a: Expr, b: Expr, x: Expr) -> Expr:
    """log(x**a (1 - x)**b / beta(a, b)), from three gamma kernels that are each near their peak when it is."""
    n = a + b
    return log_kernel(a, n * x, 0) + log_kernel(b, n * (1 - x), 0) - log_kernel(n, n, 0)


_log_weight = by_formula(
    "beta_log_kernel",
    _log_kernel,
    lambda out, a, b, x: log(x) + polygamma_step(a, b, order=0),
    lambda out, a, b, x: log1p(-x) + polygamma_step(b, a, order=0),
    lambda out, a, b, x: a / x - b / (1 - x),
)


def _is_lower(a: Expr, b: Expr, x: Expr) -> Expr:
    return x * maximum(b, 1) < (1 - x) * maximum(a, 1)


def _length(p: Expr, q: Expr, u: Expr, v: Expr) -> Expr:
    """How far below s = 0 the integrand has become negligible."""
    negligible, n = by_width(p, 19, 40), p + q
    slope, curvature = maximum(p * v - q * u, 0), n * u * v
    # The curvature falls no faster than exp(s), so the log drops by slope * s + curvature * s**2 / (2 + s) or more.
    unit = 1 / (slope + curvature)
    linear = (slope - negligible / 2) * unit
    length = 2 * negligible * unit / (linear + sqrt(linear * linear + 2 * negligible * unit))
    for _ in range(2):
        length = minimum(length, log1p(expm1((negligible + q * length) / n) / v))
    return length


def _tail(a: Expr, b: Expr, x: Expr, by: Literal["a", "b", None]) -> Expr:
    """The mass below x if `_is_lower`, and otherwise minus the mass above; or its derivative `by` a parameter."""
    is_lower, y = _is_lower(a, b, x), 1 - x
    p, q, u, v = (select(is_lower, *pair) for pair in ((a, b), (b, a), (x, y), (y, x)))
    # A shape below 1 has a long tail, which I(p, q) = I(p + 1, q) + kernel / p avoids.
    is_raised, n = p < 1, p + q
    raised = select(is_raised, p + 1, p)
    nodes, weights = (x.builder.constant(np.array(part, x.dtype)) for part in gauss_rule(by_width(x, 32, 56)))

    def each(value: Expr) -> Expr:
        return value.expand((*x.shape, *nodes.shape), [x.ndim])

    length, is_left = _length(raised, q, u, v), u < v
    length = stop_gradient(length) if by else length
    # How log(t) and log(1 - t) change along s is found from the smaller of x and 1 - x, which is exact.
    s = each(select(is_left, -length, length)) * nodes
    shift = log1p(each(select(is_left, u, v)) * expm1(s))
    u_change, v_change = select(each(is_left), s, 0) - shift, select(each(is_left), 0, s) - shift
    heights = weights * exp(each(raised) * u_change + each(q) * v_change)
    integral = length * heights.sum([x.ndim])
    if by is None:
        factor = select(is_raised, (1 + u * n * integral) / p, integral)
    else:
        is_by_p = is_lower if by == "a" else ~is_lower
        shape, step = select(is_by_p, raised, q), select(is_by_p, select(is_raised, q - 1, q), p)
        score = (log(x) if by == "a" else log1p(-x)) + polygamma_step(shape, step, order=0)
        moment = length * ((each(score) + select(each(is_by_p), u_change, v_change)) * heights).sum([x.ndim])
        factor = select(is_raised, (score + u * (n * moment + integral)) / p, moment)
    return exp(_log_weight(a, b, x)) * select(is_lower, factor, -factor)


def _incomplete(a: Expr, b: Expr, x: Expr, upper: bool) -> Expr:
    tail, is_lower = _tail(a, b, x, None), _is_lower(a, b, x)
    value = is_lower.astype(x.dtype) - tail if upper else (~is_lower).astype(x.dtype) + tail
    at_zero, at_one = equal(a, 0) | equal(b, math.inf), equal(b, 0) | equal(a, math.inf)  # where all the mass is
    is_limit, is_past = at_zero | at_one | equal(x, 0) | equal(x, 1), equal(x, 1) | (at_zero & (x > 0))
    is_undefined = (minimum(a, b) < 0) | (x < 0) | (x > 1) | isnan(a + b + x) | (at_zero & at_one)
    limit = (~is_past if upper else is_past).astype(x.dtype)
    return select(is_undefined, math.nan, select(is_limit, limit, minimum(maximum(value, 0), 1)))


def _inside(x: Expr) -> tuple[Expr, Expr]:
    is_end = equal(x, 0) | equal(x, 1)
    return is_end, select(is_end, 0.5, x)


def _by_shape(a: Expr, b: Expr, x: Expr, by: Literal["a", "b"]) -> Expr:
    is_end, x = _inside(x)
    return select(is_end, 0, _tail(a, b, x, by))


def _density(a: Expr, b: Expr, x: Expr) -> Expr:
    is_end, inner = _inside(x)
    near, far = select(x < 0.5, a, b), select(x < 0.5, b, a)
    # The distance from the end is 0, but gives the density its slope there.
    slope = far * select(equal(near, 1), 1 - far, select(equal(near, 2), 1 + far, 0))
    rise = select(abs(slope) < math.inf, slope, 0) * select(x < 0.5, x, 1 - x)
    at_end = select(near < 1, math.inf, select(near > 1, 0, far)) + rise
    return select(is_end, at_end, exp(_log_weight(a, b, inner) - log(inner) - log1p(-inner)))


def _define(name: str, sign: int) -> Elementwise:
    return special(
        name,
        lambda out, a, b, x: sign * _by_shape(a, b, x, "a"),
        lambda out, a, b, x: sign * _by_shape(a, b, x, "b"),
        lambda out, a, b, x: sign * _density(a, b, x),
        formula=lambda a, b, x: _incomplete(a, b, x, upper=sign < 0),
    )


betainc, betaincc = _define("betainc", 1), _define("betaincc", -1)
