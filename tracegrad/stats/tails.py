"""Distribution functions that are incomplete gamma and beta functions.

Their logarithms go on where the probability underflows. So far out, a tail is the density over a continued fraction
of which a few levels reach the rounding error, whatever the parameters.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tracegrad import special
from tracegrad.stats.distribution import Formula, where
from tracegrad.stats.logarithms import finite_df, log_beta_density, log_gamma_density, log_student_density
from tracegrad.stats.univariate import log_tail

_LEVELS = 5


def _is_remote(chance: Any) -> Any:
    """Before its square underflows, which the second derivative of its logarithm divides by."""
    return chance < float(np.finfo(chance.dtype).tiny) ** 0.45


def _gamma_fraction(x: Any, a: Any, upper: bool) -> Any:
    """`x` times the density, over the tail: Legendre's fraction above the mean, and Perron's below."""
    gap, step = (x - a + 1, 2) if upper else (a - x, 1)
    rest = 0
    for m in range(_LEVELS, 0, -1):
        rest = m * ((a - m if upper else x) / (gap + step * m + rest))
    return gap + rest


def _log_gamma_tail(upper: bool, x: Any, a: Any) -> Any:
    own, other = (special.gammainc(a, x), special.gammaincc(a, x))[:: -1 if upper else 1]
    remote = _is_remote(own) & ((x > a + 1) & (x < np.inf) if upper else (x > 0) & (x < a) & (a < np.inf))
    x, a = where(remote, x, 2 if upper else 0.5), where(remote, a, 1)
    far = log_gamma_density(x, a) + np.log(x) - np.log(_gamma_fraction(x, a, upper))
    return where(remote, far, log_tail(where(remote, 0.25, own), other))


def _beta_fraction(x: Any, y: Any, a: Any, b: Any) -> Any:
    """`x y` times the density, over the mass below `x`, where `y` is `1 - x`. DiDonato and Morris (1992), (40)."""
    gap, rest = a * y - b * x + 1, 0
    for m in range(_LEVELS, 0, -1):
        inverse = 1 / (a + (2 * m - 1))
        reach = m * ((b - m) * x)
        level = m + reach * inverse + (a + m) / (a + (2 * m + 1)) * (gap + m * (1 + y))
        rest = (a + (m - 1)) * inverse * ((a + b + (m - 1)) * x * inverse) * (reach / (level + rest))
    return a / (a + 1) * gap + rest


def _log_beta_tail(upper: bool, x: Any, a: Any, b: Any) -> Any:
    own, other = (special.betainc(a, b, x), special.betaincc(a, b, x))[:: -1 if upper else 1]
    is_above = b * x > a * (1 - x)
    remote = _is_remote(own) & (is_above if upper else ~is_above) & (x > 0) & (x < 1) & (a + b < np.inf)
    x, a, b = where(remote, x, 0.5), where(remote, a, 1), where(remote, b, 1)
    fraction = _beta_fraction(1 - x, x, b, a) if upper else _beta_fraction(x, 1 - x, a, b)
    far = log_beta_density(x, a, b) + np.log(x * (1 - x)) - np.log(fraction)
    return where(remote, far, log_tail(where(remote, 0.25, own), other))


def _log_student_tail(z: Any, df: Any) -> Any:
    """Of the mass beyond a positive `z`. Each form takes the smaller of `x` and `1 - x`, which is exact."""
    root = np.sqrt(df)
    is_inner = z < root
    square = (where(is_inner, z, root) / where(is_inner, root, z)) ** 2
    small, large = square / (1 + square), 1 / (1 + square)
    x, y = where(is_inner, large, small), where(is_inner, small, large)
    inner = special.betaincc(0.5, df / 2, where(is_inner, y, 0.5))
    both = where(is_inner, inner, special.betainc(df / 2, 0.5, where(is_inner | _is_remote(x), 0.5, x)))
    remote = _is_remote(both) | _is_remote(x)
    fraction = _beta_fraction(where(remote, x, 0), where(remote, y, 1), df / 2, 0.5)
    far = log_student_density(z, df) + np.log(z) - np.log(fraction)
    return where(remote, far, np.log(where(remote, 1, both))) - math.log(2)


def log_student_cdf(z: Any, df: Any) -> Any:
    """The tails depend on `z * z`, so a series takes over around 0, where their derivatives would cancel."""
    df = finite_df(df)
    central = z * z * (1 + 1 / df) < float(np.finfo(z.dtype).eps) ** (1 / 3)
    near = where(central, z, 0)
    series = near * (1 - (1 + 1 / df) * near**2 * (1 / 6 - (1 + 3 / df) * near**2 / 40))
    middle = np.log(0.5 + np.exp(log_student_density(np.zeros_like(df), df)) * series)
    tail = _log_student_tail(where(central, 1, abs(z)), df)
    return where(central, middle, where(z < 0, tail, np.log1p(-np.exp(tail))))


GAMMA_TAILS: dict[str, Any] = {
    "cdf": lambda x, a: special.gammainc(a, x),
    "sf": lambda x, a: special.gammaincc(a, x),
    "logcdf": partial(_log_gamma_tail, False),
    "logsf": partial(_log_gamma_tail, True),
}
BETA_TAILS: dict[str, Any] = {
    "cdf": lambda x, a, b: special.betainc(a, b, x),
    "sf": lambda x, a, b: special.betaincc(a, b, x),
    "logcdf": partial(_log_beta_tail, False),
    "logsf": partial(_log_beta_tail, True),
}


def tails_at(tails: dict[str, Formula], arguments: Formula, *, swapped: bool = False) -> dict[str, Any]:
    """Another distribution's `tails`, at these arguments. They are `swapped` if its point falls as ours rises."""
    names = {"cdf": "sf", "sf": "cdf", "logcdf": "logsf", "logsf": "logcdf"} if swapped else {}
    return {names.get(name, name): lambda *args, f=f: f(*arguments(*args)) for name, f in tails.items()}
