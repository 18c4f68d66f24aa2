"""The softmax family, layer normalization and local response normalization."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import accumulator
from tracegrad.nn.arguments import coefficient
from tracegrad.numpy.rules.operands import cast, floating, integer
from tracegrad.numpy.rules.reductions import kept, reduced_axes
from tracegrad.numpy.rules.statistics import mean
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops.labels import LocalResponse
from tracegrad.trace import Tracer, lift, traceable, wrap
from tracegrad.transforms.library import labelled


@traceable
def softmax(x: Any, axis: Any = -1) -> Tracer:
    """`exp(x) / sum(exp(x))` over one axis, a tuple of them, or all for None."""
    x = floating(x)
    return wrap(ops.softmax(x, axes=reduced_axes(x, axis)))


@traceable
def log_softmax(x: Any, axis: Any = -1) -> Tracer:
    """`log(softmax(x, axis))`."""
    x = floating(x)
    return wrap(ops.log_softmax(x, axes=reduced_axes(x, axis)))


@traceable
def logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    """`log(sum(exp(x), axis))`; over all axes by default, as in SciPy."""
    x = floating(x)
    axes = reduced_axes(x, axis)
    return wrap(kept(ops.logsumexp(x, axes=axes), axes, keepdims))


@traceable
def layer_norm(x: Any, scale: Any, bias: Any, eps: Any = 1e-5) -> Tracer:
    """`(x - mean) / sqrt(variance + eps) * scale + bias` over the last axis. `scale` and `bias` may be None."""
    x = floating(x)
    if not x.ndim:
        raise ValueError("layer_norm needs an array with at least one axis")
    wide, last = x.astype(accumulator(x.dtype)), [x.ndim - 1]
    centred = wide - mean(wide, last).expand(x.shape, last)
    variance = mean(ops.integer_power(centred, exponent=2), last)
    result = (centred * (1 / ops.sqrt(variance + cast(eps, wide.dtype))).expand(x.shape, last)).astype(x.dtype)
    if scale is not None:
        result = apply(np.multiply, result, scale)
    return wrap(result if bias is None else apply(np.add, result, bias))


@traceable
def local_response_norm(x: Any, size: int, *, alpha: Any = 1e-4, beta: Any = 0.75, k: Any = 1.0) -> Tracer:
    """`x / (k + alpha * m) ** beta`, where `m` is the mean square of `size` neighbouring channels, along axis 1.

    `size // 2` of them come before the element's own, and those outside the array count as zeros.
    """
    x, size = floating(x), integer(size)
    if x.ndim < 2 or size < 1:
        raise ValueError(f"local_response_norm takes an array (N, C, ...) and a size from 1; got {x.shape} and {size}")
    how = LocalResponse(size, coefficient(alpha, "alpha"), coefficient(beta, "beta"), coefficient(k, "k"))
    if 0 in x.shape:
        return wrap(x)

    def formula(given: Tracer) -> Tracer:
        wide = lift(given).astype(accumulator(given.dtype))
        padded = wide.builder.dim(lambda channels: channels + size - 1, wide.shape[1])
        squares = ops.stretch(ops.integer_power(wide, exponent=2), 1, -(size // 2), padded)
        near = ops.windows(squares, axis=1, stride=1, dilation=1, shape=(*wide.shape[:2], size, *wide.shape[2:]))
        alpha, beta, k = (cast(number, wide.dtype) for number in (how.alpha, how.beta, how.k))
        return wrap((wide * ops.power(k + alpha / size * near.sum([2]), -beta)).astype(given.dtype))

    return labelled(how, formula, [wrap(x)])
