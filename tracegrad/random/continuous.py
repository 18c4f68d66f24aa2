"""Distributions that are a formula of one random word, so that they fuse with the code that uses them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import FLOAT64, DType, accumulator
from tracegrad.numpy.rules.operands import cast
from tracegrad.ops import Expr
from tracegrad.random.arguments import float_dtype, require, result_shape, sampler
from tracegrad.random.keys import random_bits
from tracegrad.trace import Tracer, wrap

Standard = Callable[[Any, Shape, DType], Expr]  # draws from a key, with location 0 and scale 1


@sampler("shape")
def uniform(key: Any, shape: Any = None, dtype: Any = float, minval: Any = None, maxval: Any = None) -> Tracer:
    """Uniform from `minval`, by default 0, to `maxval`, by default 1, which is never reached."""
    dtype = float_dtype(dtype)
    wide = accumulator(dtype)
    low, high = cast(0 if minval is None else minval, dtype), cast(1 if maxval is None else maxval, dtype)
    unit = unit_uniform(key, result_shape(shape, low.shape, high.shape), wide)
    if minval is None and maxval is None and dtype == wide:
        return wrap(unit)
    width = high.astype(wide) - low.astype(wide)
    require((width >= 0) & (width < math.inf), "the range of uniform must be finite and not negative")
    x = (low.astype(wide) + width * unit).astype(dtype)
    return wrap(ops.select(x < high, x, ops.nextafter(high, low)))  # rounding can reach the bound


@sampler("shape")
def normal(key: Any, shape: Any = None, dtype: Any = float, loc: Any = None, scale: Any = None) -> Tracer:
    """Normal with mean `loc`, by default 0, and standard deviation `scale`, by default 1."""
    return location_and_scale(unit_normal, key, shape, dtype, loc, scale)


@sampler("shape")
def exponential(key: Any, shape: Any = None, dtype: Any = float, scale: Any = None) -> Tracer:
    """Exponential with mean `scale`, by default 1."""
    wide = accumulator(float_dtype(dtype))
    mean = scale_factor(scale, wide)
    return wrap((mean * unit_exponential(key, result_shape(shape, mean.shape), wide)).astype(float_dtype(dtype)))


@sampler("shape")
def gumbel(key: Any, shape: Any = None, dtype: Any = float, loc: Any = None, scale: Any = None) -> Tracer:
    """Gumbel with mode `loc`, by default 0, and `scale`, by default 1: minus the logarithm of an exponential."""
    return location_and_scale(lambda *draw: -ops.log(unit_exponential(*draw)), key, shape, dtype, loc, scale)


def location_and_scale(standard: Standard, key: Any, shape: Any, dtype: Any, loc: Any, scale: Any) -> Tracer:
    wide = accumulator(float_dtype(dtype))
    centre, width = cast(-0.0 if loc is None else loc, wide), scale_factor(scale, wide)
    x = standard(key, result_shape(shape, centre.shape, width.shape), wide)
    return wrap((centre + width * x).astype(float_dtype(dtype)))


def scale_factor(scale: Any, dtype: DType) -> Expr:
    factor = cast(1 if scale is None else scale, dtype)
    if scale is not None:
        require(~(factor < 0), "scale must not be negative")
    return factor


def unit_uniform(key: Any, shape: Shape, dtype: DType = FLOAT64) -> Expr:
    """Evenly spaced values in [0, 1), as many as the dtype has significands."""
    digits = np.finfo(dtype).nmant + 1
    words = random_bits(key, shape, np.dtype(f"u{dtype.itemsize}"))
    # Processors convert signed integers faster.
    return ops.right_shift(words, 8 * dtype.itemsize - digits).astype(_signed(dtype)).astype(dtype) * 2.0**-digits


def symmetric(quantile: Callable[[Expr], Expr]) -> Standard:
    """A distribution that is symmetric about 0, from its quantiles up to a half."""

    def draw(key: Any, shape: Shape, dtype: DType) -> Expr:
        tail = _signed_tail(key, shape, dtype)
        return ops.copysign(quantile(abs(tail)), tail)

    return draw


def unit_normal(key: Any, shape: Shape, dtype: DType = FLOAT64) -> Expr:
    return symmetric(ops.special.ndtri)(key, shape, dtype)


def unit_exponential(key: Any, shape: Shape, dtype: DType = FLOAT64) -> Expr:
    """Positive and finite."""
    tail = _signed_tail(key, shape, dtype)
    survival = ops.select(tail > 0, tail, 1 + tail)
    lost = ops.select(tail > 0, 0, tail - (survival - 1))  # in rounding next to 1, where the logarithm's slope is 1
    return -(ops.log(survival) + lost)


def _signed_tail(key: Any, shape: Shape, dtype: DType) -> Expr:
    """Uniform on [-1/2, 1/2] but never 0. Floats are densest there, so as a tail probability it uses every bit."""
    return (random_bits(key, shape, _signed(dtype)) | 1).astype(dtype) * 2.0 ** (-8 * dtype.itemsize)


def _signed(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")
