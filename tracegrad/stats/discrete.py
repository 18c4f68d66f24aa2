"""The table of discrete distributions, at `loc=0`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tracegrad.ops.special.beta import polygamma_step
from tracegrad.stats.distribution import where
from tracegrad.stats.logarithms import (
    log_beta_density,
    log_complement_power,
    log_gamma_density,
    log_power,
    stirling_rising,
)
from tracegrad.stats.tails import BETA_TAILS, GAMMA_TAILS, tails_at
from tracegrad.stats.univariate import CHANCE, COUNT, NONNEGATIVE, POSITIVE, POSITIVE_CHANCE, univariate
from tracegrad.trace import lift, wrap
from tracegrad.transforms.markers import stop_gradient

_GAUSS_NODES = (0.5 - 12**-0.5, 0.5 + 12**-0.5)
_discrete = partial(univariate, is_discrete=True, support=(0, np.inf))


def _log_binomial(k: Any, n: Any, p: Any) -> Any:
    return log_beta_density(p, k + 1, n - k + 1, fewer=1)


def _log_beta_binomial(k: Any, n: Any, a: Any, b: Any) -> Any:
    """A binomial, corrected by Bayes' rule, which holds at any chance. At the posterior's mean little cancels."""
    k, a, b = where(a > b, n - k, k), where(a > b, b, a), where(a > b, a, b)
    limits = np.finfo(k.dtype)
    p = stop_gradient(np.clip((k + a) / (n + a + b), limits.tiny, 1 - limits.epsneg))
    correction = log_beta_density(p, a, b) - log_beta_density(p, k + a, n - k + b)
    # Where it is nearly a binomial at the prior's mean, slopes by the shapes would cancel in that difference.
    is_sharp = a > 10 + n * n
    slight = stirling_rising(a, k) + stirling_rising(b, n - k) - stirling_rising(a + b, n)
    log = _log_binomial(k, n, where(is_sharp, a / (a + b), p)) + where(is_sharp, slight, correction)
    # If no trial goes the way of a far smaller shape, the result is near 0: integrate its slope by that shape.
    slopes = sum(wrap(polygamma_step(lift(b + node * a), lift(n), order=0)) for node in _GAUSS_NODES)
    return where((k == 0) & (a < 1e-3 * b), -0.5 * a * slopes, log)


bernoulli = _discrete(
    "bernoulli",
    {"p": CHANCE},
    lambda k, p: where(k == 1, log_power(p, 1), log_complement_power(p, 1)),
    support=(0, 1),
    powers=lambda k, p: [(p, k), (1 - p, 1 - k)],
    cdf=lambda k, p: 1 - p,
    sf=lambda k, p: p,
)
binom = _discrete(
    "binom",
    {"n": COUNT, "p": CHANCE},
    _log_binomial,
    support=lambda n, p: (0, n),
    powers=lambda k, n, p: [(p, k), (1 - p, n - k)],
    **tails_at(BETA_TAILS, lambda k, n, p: (p, k + 1, n - k), swapped=True),
)
betabinom = _discrete(
    "betabinom", {"n": COUNT, "a": POSITIVE, "b": POSITIVE}, _log_beta_binomial, support=lambda n, a, b: (0, n)
)
poisson = _discrete(
    "poisson",
    {"mu": NONNEGATIVE},
    lambda k, mu: log_gamma_density(mu, k + 1),
    powers=lambda k, mu: [(mu, k)],
    **tails_at(GAMMA_TAILS, lambda k, mu: (mu, k + 1), swapped=True),
)
nbinom = _discrete(
    "nbinom",
    {"n": POSITIVE, "p": POSITIVE_CHANCE},
    lambda k, n, p: where(k == 0, n * np.log(p), log_beta_density(p, n, k + 1, fewer=1) + np.log(p)),
    powers=lambda k, n, p: [(1 - p, k)],
    **tails_at(BETA_TAILS, lambda k, n, p: (p, n, k + 1)),
)
geom = _discrete(
    "geom",
    {"p": POSITIVE_CHANCE},
    lambda k, p: log_complement_power(p, k - 1) + np.log(p),
    support=(1, np.inf),
    powers=lambda k, p: [(1 - p, k - 1)],
    cdf=lambda k, p: where(p == 1, 1 - (1 - p) ** k, -np.expm1(log_complement_power(p, k))),
    sf=lambda k, p: where(p == 1, (1 - p) ** k, np.exp(log_complement_power(p, k))),
    logsf=lambda k, p: where(p == 1, -np.inf, log_complement_power(p, k)),
)
