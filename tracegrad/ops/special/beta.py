"""The beta function, which is a difference of log-gammas that cancel when an argument is large."""

from __future__ import annotations

import math

from tracegrad.ops.elementwise import Elementwise, equal, floor, isnan, maximum, minimum, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.special.defining import by_formula, by_width
from tracegrad.ops.special.gamma import (
    BERNOULLI,
    STIRLING_FROM,
    alternating,
    digamma,
    gammaln,
    gammasgn,
    is_pole,
    polygamma,
    stirling_error,
)
from tracegrad.ops.transcendental import exp, log, log1p


def _derivative(x: Expr, order: int) -> Expr:
    return polygamma(order, x) if order else digamma(x)


def _polygamma_step(x: Expr, step: Expr, order: int) -> Expr:
    """Far from 0, the asymptotic series' powers of u = 1 / x and v = 1 / (x + step) are subtracted term by term."""
    u, v = 1 / x, 1 / (x + step)
    terms = by_width(x, 3, 8)
    gaps, power = [x.full_like(0), step * v * u], v  # u**k - v**k
    for _ in range(order + 2 * terms - 1):
        gaps.append(u * gaps[-1] + power * gaps[1])
        power = power * v
    total = math.factorial(order) / 2 * gaps[order + 1]
    for k in range(1, terms + 1):
        total += BERNOULLI[k] * math.factorial(2 * k + order - 1) / math.factorial(2 * k) * gaps[order + 2 * k]
    total += math.factorial(order - 1) * gaps[order] if order else log1p(step * u)
    is_far = (minimum(x, x + step) >= STIRLING_FROM + 2 * order) & (step < x)
    return select(is_far, (-1) ** order * total, _derivative(x + step, order) - _derivative(x, order))


# polygamma(order, x + step) - polygamma(order, x)
polygamma_step: Elementwise = by_formula(
    "polygamma_step",
    _polygamma_step,
    lambda out, x, step, order: polygamma_step(x, step, order=order + 1),
    lambda out, x, step, order: polygamma(order + 1, x + step),
)


def _betaln(a: Expr, b: Expr) -> Expr:
    p, q = minimum(a, b), maximum(a, b)
    total = p + q
    shrink, log_total = log1p(p / q), log(total)
    errors = stirling_error(q) - stirling_error(total)
    one_large = gammaln(p) + (errors - (q - 0.5) * shrink - p * (log_total - 1))
    both_large = 0.5 * (math.log(2 * math.pi) - log(q)) + errors + stirling_error(p)
    both_large -= (p - 0.5) * log1p(q / p) + q * shrink
    plain = gammaln(p) + (gammaln(q) - gammaln(total))
    value = select(p >= STIRLING_FROM, both_large, select(minimum(q, total) >= STIRLING_FROM, one_large, plain))
    at_infinity = select(p > 0, -q, select(isnan(p), p, q))
    return select(is_pole(a) | is_pole(b), math.inf, select(equal(q, math.inf), at_infinity, value))


_regular_betaln = by_formula(
    "betaln",
    _betaln,
    lambda out, a, b: -polygamma_step(a, b, order=0),
    lambda out, a, b: -polygamma_step(b, a, order=0),
)


def _without_cancelling_poles(a: Expr, b: Expr) -> tuple[Expr, Expr, Expr]:
    """Where the poles of gamma(a) and gamma(a + b) cancel, beta(a, b) = (-1) ** b * beta(1 - a - b, b)."""
    cancel = equal(floor(a), a) & equal(floor(b), b) & (a + b <= 0) & (maximum(a, b) > 0)
    cancel &= a + b > -math.inf
    other = 1 - a - b
    sign = select(cancel, alternating(maximum(a, b)), 1)
    return select(cancel & (a < 0), other, a), select(cancel & (b < 0), other, b), sign


def betaln(a: Expr, b: Expr) -> Expr:
    return _regular_betaln(*_without_cancelling_poles(a, b)[:2])


def beta(a: Expr, b: Expr) -> Expr:
    a, b, sign = _without_cancelling_poles(a, b)
    is_negative = (gammasgn(a) * gammasgn(b) < 0) ^ ((gammasgn(a + b) < 0) & ~is_pole(a + b))
    return select(is_negative & ~is_pole(a) & ~is_pole(b), -sign, sign) * exp(_regular_betaln(a, b))
