"""The softmax family and layer normalization."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import accumulator
from tracegrad.numpy.rules.operands import cast, floating
from tracegrad.numpy.rules.reductions import kept, reduced_axes
from tracegrad.numpy.rules.statistics import mean
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.trace import Tracer, traceable, wrap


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
