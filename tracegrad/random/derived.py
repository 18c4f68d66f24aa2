"""Distributions that are formulas of other draws, through which they differentiate."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import FLOAT64, accumulator
from tracegrad.numpy.rules.operands import cast
from tracegrad.ops import Expr
from tracegrad.random.arguments import float_dtype, require, result_shape, sampler
from tracegrad.random.continuous import location_and_scale, normal, symmetric, unit_normal
from tracegrad.random.gammas import log_gamma
from tracegrad.random.keys import subkey
from tracegrad.trace import Tracer, lift, wrap
from tracegrad.transforms.markers import stop_gradient


@sampler("shape")
def lognormal(key: Any, shape: Any = None, dtype: Any = float, mean: Any = None, sigma: Any = None) -> Tracer:
    """The exponential of a normal with this `mean`, by default 0, and standard deviation `sigma`, by default 1."""
    dtype = float_dtype(dtype)
    return wrap(ops.exp(lift(normal(key, shape, accumulator(dtype), mean, sigma))).astype(dtype))


@sampler("shape")
def laplace(key: Any, shape: Any = None, dtype: Any = float, loc: Any = None, scale: Any = None) -> Tracer:
    """Laplace about `loc`, by default 0, whose distance from there has the mean `scale`, by default 1."""
    return location_and_scale(symmetric(lambda tail: ops.log(2 * tail)), key, shape, dtype, loc, scale)


@sampler("shape")
def logistic(key: Any, shape: Any = None, dtype: Any = float, loc: Any = None, scale: Any = None) -> Tracer:
    """Logistic with median `loc`, by default 0, and `scale`, by default 1."""
    return location_and_scale(symmetric(lambda tail: ops.log(tail / (1 - tail))), key, shape, dtype, loc, scale)


@sampler("shape")
def chisquare(key: Any, df: Any, shape: Any = None, dtype: Any = float) -> Tracer:
    """Chi-squared with `df` degrees of freedom."""
    half = _degrees(df, shape) / 2
    return wrap((2 * ops.exp(lift(log_gamma(key, wrap(half))))).astype(float_dtype(dtype)))


@sampler("shape")
def standard_t(key: Any, df: Any, shape: Any = None, dtype: Any = float) -> Tracer:
    """Student's t with `df` degrees of freedom."""
    half = _degrees(df, shape) / 2
    log_variance = ops.log(half) - lift(log_gamma(subkey(key, 0), wrap(half)))
    return wrap((unit_normal(subkey(key, 1), half.shape) * ops.exp(log_variance / 2)).astype(float_dtype(dtype)))


@sampler("shape")
def dirichlet(key: Any, alpha: Any, shape: Any = None, dtype: Any = float) -> Tracer:
    """Shares that add up to 1 along the last axis of `alpha`. That axis comes after `shape`."""
    alpha = cast(alpha, FLOAT64)
    if not alpha.ndim:
        raise ValueError("alpha needs an axis, with an element for each share")
    require((alpha >= 0) & (alpha < math.inf), "alpha must be finite and not negative")
    alpha = alpha.broadcast_to((*result_shape(shape, alpha.shape[:-1]), alpha.shape[-1]))
    logs = wrap(ops.select(alpha > 0, lift(log_gamma(key, wrap(ops.select(alpha > 0, alpha, 1)))), -math.inf))
    largest = stop_gradient(logs.max(-1, keepdims=True, initial=-np.finfo(FLOAT64).max))
    weights = np.exp(logs - largest)
    total = weights.sum(-1, keepdims=True)
    return (weights / np.where(total > 0, total, 1)).astype(float_dtype(dtype))


def _degrees(df: Any, shape: Any) -> Expr:
    df = cast(df, FLOAT64)
    require((df > 0) & (df < math.inf), "df must be finite and positive")
    return df.broadcast_to(result_shape(shape, df.shape))
