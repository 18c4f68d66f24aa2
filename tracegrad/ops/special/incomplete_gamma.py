"""The regularised incomplete gamma functions.

Below x = 1 they are a short series. Elsewhere the smaller tail is integrated, in s = log(t / x), by a Gauss rule whose
interval follows the density's width. That is uniform in `a`, and gives the derivatives by `a` too. Compiled
code has shortcuts for the values at a moderate `a`.
"""

from __future__ import annotations

import math
from functools import cache, partial

import numpy as np

from tracegrad.ops.elementwise import Elementwise, equal, isnan, maximum, minimum, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.special.defining import by_formula, by_width, on_arrays, polynomial, scipy_special, special
from tracegrad.ops.special.gamma import STIRLING_FROM, digamma, gammaln, polygamma, stirling_error
from tracegrad.ops.transcendental import exp, expm1, integer_power, log, log1p, sqrt

GAMMA_NODES = {32: 20, 64: 44}
_SCIPY_IS_ACCURATE = 1000  # by a = 1e6 its tails have lost half their digits
_BLOCK = 1024  # elements that NumPy integrates at once


@cache
def gauss_rule(count: int) -> tuple[list[float], list[float]]:
    """Nodes and weights on [0, 1]. Nearly all of a tail lies by 0, where `leggauss` has only absolute accuracy."""
    unit = 1 << 160  # Newton's method, in fixed point
    nodes, weights = [], []
    for i in range(count):
        z = int(-math.cos(math.pi * (i + 0.75) / (count + 0.5)) * unit)
        for _ in range(5):
            before, value = unit, z
            for n in range(2, count + 1):
                before, value = value, ((2 * n - 1) * z * value // unit - (n - 1) * before) // n
            slope = count * (before * unit - z * value) * unit // (unit * unit - z * z)
            z -= value * unit // slope
        nodes.append((unit + z) / (2 * unit))
        weights.append(unit**4 / ((unit * unit - z * z) * slope * slope))
    return nodes, weights


def _integrate(a: np.ndarray, x: np.ndarray, end: np.ndarray, offset: np.ndarray, order: np.ndarray) -> np.ndarray:
    nodes, weights = gauss_rule(GAMMA_NODES[64])
    s = end * nodes
    series = s * s * np.polynomial.polynomial.polyval(s, [1 / math.factorial(k) for k in range(2, 16)])
    beyond_tangent = np.where(abs(s) < 0.4, series, np.expm1(s) - s)
    return (end * (offset + s) ** order * np.exp((a - x) * s - x * beyond_tangent) * weights).sum(-1)


def _evaluate_integral(*operands: np.ndarray) -> np.ndarray:
    columns = np.reshape(operands, (len(operands), operands[0].size, 1))
    blocks = np.array_split(columns, operands[0].size // _BLOCK + 1, axis=1)
    return np.concatenate([_integrate(*block) for block in blocks]).reshape(operands[0].shape)


# (a, x, end, offset, order): the integral of (offset + s) ** order * exp(a s - x expm1(s)), from 0 to `end`.
_integral = special("gamma_integral", evaluate=_evaluate_integral)


def log_kernel(a: Expr, x: Expr, lowered: int) -> Expr:
    """log(x ** (a - lowered) * exp(-x) / gamma(a)). For a large `a` those terms cancel, so it starts from x = a."""
    log_x, gap = log(x), x - a
    plain = select(equal(a, lowered), 0, (a - lowered) * log_x) - x - gammaln(a)
    s = 0.5 * gap / (0.5 * x + 0.5 * a)  # log(x / a) = 2 arctanh(s)
    series = polynomial(s * s, [2 / (2 * k + 3) for k in range(by_width(x, 7, 16))])
    drop = select(abs(s) < 1 / 3, s * (gap - a * s * s * series), gap - a * log(x / a))
    centred = 0.5 * log(a / (2 * math.pi)) - stirling_error(a) - drop
    value = select((a >= STIRLING_FROM) & (x > 0), centred - log_x if lowered else centred, plain)
    return select(equal(maximum(a, x), math.inf), -math.inf, value)


def _score(a: Expr, x: Expr) -> Expr:
    """log(x) - digamma(a), the derivative of the log density by `a`."""
    is_central = (a > 1000) & (abs(x - a) < 0.5 * a)
    big, gap = select(is_central, a, 1), select(is_central, x - a, 0)
    central = log1p(gap / big) + polynomial(1 / big, [0, 1 / 2, 1 / 12, 0, -1 / 120])
    return select(is_central, central, log(x) - digamma(a))


def _inside(x: Expr) -> tuple[Expr, Expr]:
    """Whether x is an end of the support, and x with a harmless value there."""
    is_end = equal(x, 0) | equal(x, math.inf)
    return is_end, select(is_end, 1, x)


def _density_by_x(out: Expr, a: Expr, x: Expr) -> Expr:
    is_end, inner = _inside(x)
    steep = select(a < 1, -math.inf, select(a < 2, math.inf, a.full_like(0)))
    at_zero = select(equal(a, 1), -1, select(equal(a, 2), 1, steep))
    return select(is_end, select(x > 0, 0, at_zero), out * ((a - 1 - inner) / inner))


_density: Elementwise = by_formula(
    "gamma_density",
    lambda a, x: select(minimum(a, x) < 0, math.nan, exp(log_kernel(a, x, 1))),
    lambda out, a, x: out * _score(a, _inside(x)[1]),
    _density_by_x,
)


def _far_end(a: Expr, x: Expr) -> Expr:
    """The s at which the integrand has become negligible: below 0 if x < a, and otherwise above."""
    negligible, unit = by_width(x, 19, 40), 1 / maximum(a, x)
    is_lower = x < a
    # Roots of quadratics, from expm1(s) >= s / (1 - s / 2) below 0 and expm1(s) >= s + s**2 / 2 above.
    linear = (abs(x - a) - select(is_lower, x.full_like(negligible / 2), 0)) * unit
    root = 2 * negligible * unit / (linear + sqrt(linear * linear + 2 * negligible * unit))
    return select(is_lower, -root, log1p(negligible * unit + a * unit * root))


def _tail_moment(a: Expr, x: Expr, order: int) -> Expr:
    weight, offset = exp(log_kernel(a, x, 0)), _score(a, x) if order else x
    return select(equal(weight, 0), 0, -weight * _integral(a, x, _far_end(a, x), offset, order))


def _moment_by_a(out: Expr, a: Expr, x: Expr, order: int) -> Expr:
    return tail_moment(a, x, order=order + 1) - order * polygamma(1, a) * tail_moment(a, x, order=order - 1)


# The integral of score ** order * density up to x: from 0 if x < a, and otherwise from infinity. For max(a, x) >= 1.
tail_moment: Elementwise = by_formula(
    "gamma_tail_moment",
    _tail_moment,
    lambda out, a, x, order: _moment_by_a(out, a, x, order) if order else tail_moment(a, x, order=1),
    lambda out, a, x, order: integer_power(_score(a, x), exponent=order) * _density(a, x),
)


def _by_series(a: Expr, x: Expr, upper: bool) -> Expr:
    """The lower function is x**a / gamma(a + 1) * (1 + rest)."""
    raised = 1 + a
    log_factorial = a * select(equal(raised, 1), -np.euler_gamma, gammaln(raised) / (raised - 1))
    log_lead = a * log(x) - log_factorial
    total = x.full_like(0)
    for k in range(by_width(x, 11, 18), 0, -1):
        total = x * (total + (-1) ** k / math.factorial(k) / (a + k))
    lead, rest = exp(log_lead), a * total
    return -expm1(log_lead) - lead * rest if upper else lead + lead * rest


def _incomplete(a: Expr, x: Expr, upper: bool) -> Expr:
    is_small = x < 1
    tail = tail_moment(a, select(is_small, 1000, x), order=0)  # quick where it is not used
    whole = (x < a if upper else x >= a).astype(x.dtype)
    value = select(is_small, _by_series(a, minimum(x, 1), upper), whole - tail if upper else whole + tail)
    is_limit = equal(minimum(a, x), 0) | equal(maximum(a, x), math.inf)
    is_undefined = (minimum(a, x) < 0) | isnan(a + x) | (is_limit & equal(a, x))
    return select(is_undefined, math.nan, select(is_limit, whole, minimum(value, 1)))


def _lower_by_a(a: Expr, x: Expr) -> Expr:
    """Where both are small, P(a, x) = P(a + 1, x) + density(a + 1, x) leads to a shape whose lower tail is short."""
    is_end, x = _inside(x)
    is_raised, is_invalid = maximum(a, x) < 1, a < 0
    a = select(is_raised, a + 1, select(equal(a, 0), np.finfo(a.dtype).eps ** 2, a))
    slope = tail_moment(a, x, order=1) + select(is_raised, _density(a, x) * _score(a, x), 0)
    return select(is_invalid, math.nan, select(is_end, 0, slope))


def _define(name: str, sign: int) -> Elementwise:
    formula = partial(_incomplete, upper=sign < 0)
    by_numpy = on_arrays(formula)

    def evaluate(a: np.ndarray, x: np.ndarray) -> np.ndarray:
        value, is_large = getattr(scipy_special(), name)(a, x), a > _SCIPY_IS_ACCURATE
        return np.where(is_large, by_numpy(a, x), value) if is_large.any() else value

    slopes = (lambda out, a, x: sign * _lower_by_a(a, x), lambda out, a, x: sign * _density(a, x))
    return special(name, *slopes, evaluate=evaluate, formula=formula)


gammainc, gammaincc = _define("gammainc", 1), _define("gammaincc", -1)


def chdtrc(v: Expr, x: Expr) -> Expr:
    return gammaincc(0.5 * v, 0.5 * x)
