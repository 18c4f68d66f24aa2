"""The logarithms that densities are made of, in forms that do not cancel when parameters are large.

Written out, a log density with parameters near 1e12 is a difference of terms near 1e13. With Stirling's series for each
log-gamma, those terms combine on paper into deviances, which are small and never negative.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad.ops.special.gamma import STIRLING_FROM, stirling_error
from tracegrad.ops.stable import log1p_less_linear
from tracegrad.special import gammaln
from tracegrad.stats.distribution import where
from tracegrad.trace import lift, wrap

LOG_2PI = math.log(2 * math.pi)
_LARGE = STIRLING_FROM
_NEAR = 0.25  # as far as `log1p_less_linear` goes
_FAR_BELOW = 1e-3  # of the mode. There nothing cancels, and a quotient could underflow.


def _stirling_rest(a: Any) -> Any:
    return wrap(stirling_error(lift(a)))


def _log1p_less_linear(u: Any) -> Any:
    return wrap(log1p_less_linear(lift(u)))


def _deviance(a: Any, mean: Any, gap: Any) -> Any:
    """`a log(a / mean) + gap`, where `gap` is `mean - a`."""
    near = abs(gap) < _NEAR * a
    return where(near, -a * _log1p_less_linear(where(near, gap, 0) / a), gap - a * np.log(mean / a))


def log_power(base: Any, exponent: Any) -> Any:
    """A base of 0 counts as 1: see `Law.powers`."""
    return exponent * np.log(where(base == 0, 1, base))


def log_complement_power(p: Any, exponent: Any) -> Any:
    """`log_power(1 - p, exponent)`."""
    return exponent * np.log1p(-where(p == 1, 0, p))


def log1p_square(z: Any) -> Any:
    large = abs(z) > 1e9
    return where(large, 2 * np.log(abs(where(large, z, 1))), np.log1p(where(large, 0, z) ** 2))


def log_student_kernel(square: Any, log1p_ratio: Any, df: Any, dimensions: Any) -> Any:
    """The log density of a standard t at a point of this `square` length. `log1p_ratio` is `log1p(square / df)`."""
    near = square < _NEAR * df
    small = where(near, square, 0)
    spread = where(near, small + df * _log1p_less_linear(small / df), df * log1p_ratio)
    return _log_rising_over_power(df / 2, dimensions / 2) - (spread + dimensions * (log1p_ratio + LOG_2PI)) / 2


def finite_df(df: Any) -> Any:
    """With this many degrees of freedom in place of infinity, a t is normal to the last digit."""
    return where(df == np.inf, float(np.finfo(df.dtype).max) ** 0.75, df)


def log_student_density(z: Any, df: Any) -> Any:
    df = finite_df(df)
    return log_student_kernel(z * z, log1p_square(z / np.sqrt(df)), df, 1)


def stirling_rising(a: Any, d: Any) -> Any:
    """`gammaln(a + d) - gammaln(a) - d log(a)`, for a large `a`."""
    return _deviance(a + d, a, -d) - np.log1p(d / a) / 2 + (_stirling_rest(a + d) - _stirling_rest(a))


def _log_rising_over_power(a: Any, d: Any) -> Any:
    large = a >= _LARGE
    small = where(large, 1, a)
    return where(
        large, stirling_rising(where(large, a, _LARGE), d), gammaln(small + d) - gammaln(small) - d * np.log(small)
    )


def log_gamma_density(z: Any, a: Any) -> Any:
    """Of `z ** (a - 1) exp(-z) / gamma(a)`."""
    central = (a >= _LARGE) & (z > _FAR_BELOW * a)
    shape = where(a >= _LARGE, a, _LARGE)
    mean = where(central, z, shape)
    constant = (np.log(shape) - LOG_2PI) / 2 - _stirling_rest(shape)
    log_z = np.log(where(z == 0, 1, z))  # as in `log_power`, but once for both forms
    return where(central, constant - _deviance(shape, mean, mean - shape) - log_z, (a - 1) * log_z - z - gammaln(a))


def _log_coefficient(a: Any, b: Any, fewer: int) -> Any:
    """`gammaln(a + b - fewer) - gammaln(a) - gammaln(b)`."""
    small, large = where(a < b, a, b), where(a < b, b, a)
    base = where(large > _LARGE, large, _LARGE)
    by_series = stirling_rising(base, small - fewer) + (small - fewer) * np.log(base)
    return where(large > _LARGE, by_series, gammaln(a + (b - fewer)) - gammaln(large)) - gammaln(small)


def log_beta_density(p: Any, a: Any, b: Any, fewer: int = 0) -> Any:
    """Of `p ** (a - 1) (1 - p) ** (b - 1) gamma(a + b - fewer) / gamma(a) / gamma(b)`. `fewer` is 0 or 1."""
    plain = _log_coefficient(a, b, fewer) + log_power(p, a - 1) + log_complement_power(p, b - 1)
    large = (a >= _LARGE) & (b >= _LARGE)
    a, b = where(large, a, _LARGE), where(large, b, _LARGE)
    n = a + b
    central = large & (n * p > _FAR_BELOW * a) & (n * (1 - p) > _FAR_BELOW * b)
    p = where(central, p, 0.5)
    gap = b * p - a * (1 - p)
    constant = (np.log(a / n * b) - LOG_2PI) / 2 + _stirling_rest(n) - _stirling_rest(a) - _stirling_rest(b)
    constant = constant - np.log(n - 1) if fewer else constant
    deviances = _deviance(a, n * p, gap) + _deviance(b, n * (1 - p), -gap)
    return where(central, constant - deviances - np.log(p * (1 - p)), plain)
