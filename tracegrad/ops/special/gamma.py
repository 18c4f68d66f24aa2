"""The gamma function, its logarithm, and that logarithm's derivatives."""

from __future__ import annotations

import math

import numpy as np

from tracegrad.ops.elementwise import Elementwise, equal, floor, isnan, rint, select, signbit
from tracegrad.ops.expr import Expr
from tracegrad.ops.special.defining import by_width, polynomial, scipy_special, special
from tracegrad.ops.transcendental import cos, sin

# B(0), B(2), B(4)...
BERNOULLI = (1, 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
HIGHEST_ORDER = 170  # of polygamma: the last factorial in float64
STIRLING_FROM = 10
SUMMED = {32: 4, 64: 8}  # terms of the zeta series, by float width, before an integral stands for the rest


def is_pole(x: Expr) -> Expr:
    return (x <= 0) & equal(floor(x), x)


def alternating(n: Expr) -> Expr:
    """(-1) ** n, for a whole number."""
    return select(equal(floor(0.5 * n), 0.5 * n), 1, n.full_like(-1))


def stirling_error(x: Expr) -> Expr:
    """What `gammaln(x)` has beyond `(x - 1/2) log(x) - x + log(2 pi) / 2`, from `STIRLING_FROM` on."""
    u = 1 / x
    return u * polynomial(u * u, [BERNOULLI[k] / (2 * k * (2 * k - 1)) for k in range(1, by_width(x, 4, 9))])


def _rgamma_slope(out: Expr, x: Expr) -> Expr:
    """At a pole `-out * digamma(x)` is 0 times infinity. The reflected form, `gamma(1 - x) sin(pi x) / pi`, is not."""
    is_left = x < 0.25
    a, whole = select(is_left, 1 - x, x), rint(x)
    angle, psi = math.pi * select(is_left, x - whole, 0), digamma(a)
    reflected = alternating(whole) * gamma(select(is_left, a, 1)) * (cos(angle) - psi * sin(angle) / math.pi)
    return select(is_left, reflected, -out * psi)


def _factorial_times_zeta(n: np.ndarray, x: np.ndarray) -> np.ndarray:
    """By Euler and Maclaurin, relative to the first term. SciPy's zeta underflows before n! can bring it back."""
    end = x + SUMMED[64]
    rising, corrections = (n + 1) / end, 0.5
    for k in range(1, len(BERNOULLI)):
        corrections += rising * (BERNOULLI[k] / math.factorial(2 * k))
        rising = rising * ((n + 2 * k) / end) * ((n + 2 * k + 1) / end)
    total = sum((x / (x + k)) ** (n + 1) for k in range(1, SUMMED[64])) + (x / end) ** (n + 1) * (end / n + corrections)
    half = x ** (-n / 2)
    return np.where(x == np.inf, 0, scipy_special().gamma(n + 1) * half * half * ((total + 1) / x))


def _evaluate_polygamma(n: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The terms below zero are those from 1 - f on, less those from 1 - x on, where f is the fraction of x."""
    sign, whole = np.where(n % 2 == 1, 1, -1), np.floor(x)
    value = sign * _factorial_times_zeta(n, np.where(x < 0, x - whole, x))
    if (x < 0).any():
        total = value + _factorial_times_zeta(n, whole + 1 - x) - _factorial_times_zeta(n, 1 - x)
        value = np.where(x < 0, np.where(np.isnan(total), np.copysign(np.inf, x - whole - 0.5), total), value)
    is_valid = (n >= 1) & (n <= HIGHEST_ORDER) & (np.floor(n) == n)
    return np.where(is_valid, np.where((x <= 0) & (x == whole), sign * np.inf, value), np.nan)


def _evaluate_digamma(x: np.ndarray) -> np.ndarray:
    """SciPy's reflection loses its digits on one side of each pole."""
    direct = scipy_special().psi(np.where(x < 0, 1 - x, x))
    fraction = np.where(x == np.rint(x), np.nan, x - np.rint(x))
    return np.where(x < 0, direct - np.pi / np.tan(np.pi * fraction), direct) if (x < 0).any() else direct


gammaln = special("gammaln", lambda out, x: digamma(x))
gamma: Elementwise = special("gamma", lambda out, x: out * digamma(x))
rgamma = special("rgamma", _rgamma_slope)
digamma: Elementwise = special("digamma", lambda out, x: polygamma(1, x), evaluate=_evaluate_digamma)
# (order, x), for orders from 1.
polygamma: Elementwise = special("polygamma", None, lambda out, n, x: polygamma(n + 1, x), evaluate=_evaluate_polygamma)


def gammasgn(x: Expr) -> Expr:
    left = select(is_pole(x), math.nan, alternating(floor(x)))
    return select(isnan(x), math.nan, select(x < 0, left, select(signbit(x), -1, x.full_like(1))))
