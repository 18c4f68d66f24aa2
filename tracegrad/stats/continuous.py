"""The table of continuous distributions, at `loc=0` and `scale=1`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import special
from tracegrad.stats.distribution import Formula, where
from tracegrad.stats.logarithms import (
    LOG_2PI,
    log1p_square,
    log_beta_density,
    log_gamma_density,
    log_power,
    log_student_density,
)
from tracegrad.stats.tails import BETA_TAILS, GAMMA_TAILS, log_student_cdf, tails_at
from tracegrad.stats.univariate import NONNEGATIVE, POSITIVE, REAL, Domain, univariate

_HALF_LINE = (0, np.inf)
_LOG_2, _LOG_PI, _ROOT_HALF = math.log(2), math.log(math.pi), math.sqrt(0.5)


def _symmetric(**lower: Formula) -> dict[str, Any]:
    """Both tails, from the lower one."""
    upper = {name.replace("cdf", "sf"): lambda z, *shapes, f=f: f(-z, *shapes) for name, f in lower.items()}
    return lower | upper


def _log_normal(z: Any) -> Any:
    return -0.5 * z * z - LOG_2PI / 2


_NORMAL_TAILS = _symmetric(cdf=special.ndtr, logcdf=special.log_ndtr)

norm = univariate("norm", {}, _log_normal, **_NORMAL_TAILS)
lognorm = univariate(
    "lognorm",
    {"s": POSITIVE},
    lambda z, s: _log_normal(np.log(z) / s) - np.log(z) - np.log(s),
    support=_HALF_LINE,
    is_open=True,
    **tails_at(_NORMAL_TAILS, lambda z, s: [np.log(z) / s]),
)
halfnorm = univariate(
    "halfnorm",
    {},
    lambda z: _log_normal(z) + _LOG_2,
    support=_HALF_LINE,
    cdf=lambda z: special.erf(_ROOT_HALF * z),
    logsf=lambda z: where(z < 1, np.log1p(-special.erf(_ROOT_HALF * z)), special.log_ndtr(-z) + _LOG_2),
)


def _log_normal_mass(a: Any, b: Any) -> Any:
    """Between `a` and `b`. Where two tails would cancel, it is the density's Taylor series, integrated."""
    narrow = (b - a) * (1 + abs(a)) < 0.03
    low, high = where(narrow, a, 0), where(narrow, b, 1)
    width, middle = high - low, (low + high) / 2
    w, m = width**2, (width * middle) ** 2
    series = (
        (m - w) / 24 + (m * (m - 6 * w) + 3 * w * w) / 1920 + (m * (m * (m - 15 * w) + 45 * w * w) - 15 * w**3) / 322560
    )
    by_series = _log_normal(middle) + np.log(width) + np.log1p(series)
    return where(narrow, by_series, _log_wide_mass(where(narrow, 0, a), where(narrow, 1, b)))


def _log_wide_mass(a: Any, b: Any) -> Any:
    """Either end may be infinite. It is reflected to the left, where `log_ndtr` is exact."""
    low, high = where(a > -b, -b, a), where(a > -b, -a, b)
    up_to_high = where(high == np.inf, 0, special.log_ndtr(where(high == np.inf, 0, high)))
    log_share = special.log_ndtr(where(low == -np.inf, 0, low)) - up_to_high
    return up_to_high + where(low == -np.inf, 0, np.log(-np.expm1(where(low == -np.inf, -1, log_share))))


def _log_truncated_cdf(z: Any, a: Any, b: Any) -> Any:
    whole = _log_normal_mass(a, b)
    below, above = _log_normal_mass(a, z) - whole, _log_normal_mass(z, b) - whole
    return where(below < above, below, np.log1p(-np.exp(where(below < above, -1, above))))


truncnorm = univariate(
    "truncnorm",
    {"a": REAL, "b": Domain(REAL.holds, 1)},
    lambda z, a, b: _log_normal(z) - _log_normal_mass(a, b),
    agree=lambda a, b: a < b,
    support=lambda a, b: (a, b),
    logcdf=_log_truncated_cdf,
    logsf=lambda z, a, b: _log_truncated_cdf(-z, -b, -a),
)


t = univariate("t", {"df": POSITIVE}, log_student_density, **_symmetric(logcdf=log_student_cdf))
cauchy = univariate(
    "cauchy", {}, lambda z: -log1p_square(z) - _LOG_PI, **_symmetric(cdf=lambda z: np.arctan2(1, -z) / math.pi)
)
halfcauchy = univariate(
    "halfcauchy",
    {},
    lambda z: _LOG_2 - _LOG_PI - log1p_square(z),
    support=_HALF_LINE,
    cdf=lambda z: np.arctan(z) * (2 / math.pi),
    sf=lambda z: np.arctan2(1, z) * (2 / math.pi),
)
laplace = univariate(
    "laplace",
    {},
    lambda z: -abs(z) - _LOG_2,
    **_symmetric(logcdf=lambda z: where(z < 0, z - _LOG_2, np.log1p(-np.exp(-where(z < 0, 0, z)) / 2))),
)
logistic = univariate(
    "logistic",
    {},
    lambda z: -np.logaddexp(0, z) - np.logaddexp(0, -z),
    **_symmetric(cdf=special.expit, logcdf=lambda z: -np.logaddexp(0, -z)),
)
uniform = univariate("uniform", {}, np.zeros_like, support=(0, 1), cdf=lambda z: z, sf=lambda z: 1 - z)
expon = univariate("expon", {}, np.negative, support=_HALF_LINE, logsf=np.negative)
gamma = univariate(
    "gamma", {"a": POSITIVE}, log_gamma_density, support=_HALF_LINE, powers=lambda z, a: [(z, a - 1)], **GAMMA_TAILS
)
invgamma = univariate(
    "invgamma",
    {"a": POSITIVE},
    lambda z, a: where(1 / z == np.inf, -np.inf, log_gamma_density(1 / z, a) - 2 * np.log(z)),
    support=_HALF_LINE,
    is_open=True,
    **tails_at(GAMMA_TAILS, lambda z, a: (1 / z, a), swapped=True),
)
chi2 = univariate(
    "chi2",
    {"df": POSITIVE},
    lambda z, df: log_gamma_density(z / 2, df / 2) - _LOG_2,
    support=_HALF_LINE,
    powers=lambda z, df: [(z / 2, df / 2 - 1)],
    **tails_at(GAMMA_TAILS, lambda z, df: (z / 2, df / 2)),
)
beta = univariate(
    "beta",
    {"a": POSITIVE, "b": POSITIVE},
    log_beta_density,
    support=(0, 1),
    powers=lambda z, a, b: [(z, a - 1), (1 - z, b - 1)],
    **BETA_TAILS,
)


def _log_extreme_tail(log_hazard: Any) -> Any:
    """`log(1 - exp(-exp(log_hazard)))`."""
    far, hazard = log_hazard < -40, np.exp(np.minimum(log_hazard, 10))
    return where(far, log_hazard, np.log(-np.expm1(-where(far, 1, hazard))))


weibull_min = univariate(
    "weibull_min",
    {"c": POSITIVE},
    lambda z, c: np.log(c) + log_power(z, c - 1) - z**c,
    support=_HALF_LINE,
    powers=lambda z, c: [(z, c - 1)],
    logcdf=lambda z, c: _log_extreme_tail(c * np.log(z)),
    logsf=lambda z, c: -(z**c),
)
gumbel_r = univariate(
    "gumbel_r", {}, lambda z: -z - np.exp(-z), logcdf=lambda z: -np.exp(-z), logsf=lambda z: _log_extreme_tail(-z)
)
pareto = univariate(
    "pareto",
    {"b": POSITIVE},
    lambda z, b: np.log(b) - (b + 1) * np.log(z),
    support=(1, np.inf),
    logsf=lambda z, b: -b * np.log(z),
)


def _log_von_mises(z: Any, kappa: Any) -> Any:
    # `i0e` has a corner at 0, which the density has not.
    small = where(kappa < 1, kappa, 0)
    log_scaled_i0 = where(kappa < 1, np.log(special.i0(small)) - small, np.log(special.i0e(kappa)))
    return -2 * kappa * np.sin(z / 2) ** 2 - LOG_2PI - log_scaled_i0


vonmises = univariate("vonmises", {"kappa": NONNEGATIVE}, _log_von_mises)
