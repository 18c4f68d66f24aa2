"""Local response normalization."""

from __future__ import annotations

from typing import Any

from tracegrad import ops
from tracegrad.ir.dtypes import accumulator
from tracegrad.nn.arguments import coefficient
from tracegrad.numpy.rules.operands import cast, floating, integer
from tracegrad.ops.labels import LocalResponse
from tracegrad.trace import Tracer, lift, traceable, wrap
from tracegrad.transforms.library import labelled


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
