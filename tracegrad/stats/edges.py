"""Densities at the edge of the support or of the parameters, where a factor `base ** exponent` has a base of 0.

A formula counts such a factor as 1, so that it and its derivatives stay finite. The factor is put back here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad.stats.distribution import where
from tracegrad.transforms.markers import stop_gradient

Powers = Sequence[tuple[Any, Any]]


def log_at_edges(log: Any, powers: Powers) -> Any:
    """A log density from one that counts each `base ** exponent` as 1 where the base is 0."""
    for base, exponent in powers:
        log = where((base == 0) & (exponent < 0), np.inf, where((base == 0) & (exponent > 0), -np.inf, log))
    return log


def vanishing_factor(base: Any, exponent: Any) -> Any:
    """`base ** exponent` where the base is 0, and 1 elsewhere. It has a slope even where its logarithm has none."""
    is_whole = (exponent >= 0) & (exponent == np.floor(exponent))
    power = where(base == 0, base, 1) ** stop_gradient(where(is_whole, exponent, 1))
    return where((base == 0) & ~is_whole, 0, power)


def exp_at_edges(log: Any, powers: Powers) -> Any:
    """The density itself."""
    density = flat_exp(log)
    for base, exponent in powers:
        density = where((base == 0) & (exponent < 0), np.inf, density * vanishing_factor(base, exponent))
    return density


def flat_exp(log: Any) -> Any:
    """Where it is 0 so is its slope, even if that of `log` overflows."""
    return where(np.exp(log) == 0, 0, np.exp(log))
