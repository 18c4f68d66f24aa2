"""Elementwise activation functions."""

from __future__ import annotations

import math
from typing import Any

from tracegrad import ops
from tracegrad.ir.dtypes import accumulator
from tracegrad.numpy.rules.operands import array, cast, floating, require_real
from tracegrad.ops import Expr
from tracegrad.trace import Tracer, traceable, wrap


@traceable
def relu(x: Any) -> Tracer:
    """`max(x, 0)`. NaN stays NaN, and the gradient at 0 is 0."""
    require_real("relu", x := array(x))
    return wrap(ops.select(x <= 0, 0, x))


@traceable
def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Tracer:
    """`x`, times `negative_slope` where it is negative."""
    x = floating(x)
    return wrap(ops.select(x >= 0, x, cast(negative_slope, x.dtype) * x))


@traceable
def elu(x: Any, alpha: Any = 1.0) -> Tracer:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = floating(x)
    return wrap(ops.select(x > 0, x, cast(alpha, x.dtype) * ops.expm1(x)))


@traceable
def sigmoid(x: Any) -> Tracer:
    """`1 / (1 + exp(-x))`."""
    return wrap(ops.sigmoid(floating(x)))


@traceable
def log_sigmoid(x: Any) -> Tracer:
    """`log(sigmoid(x))`."""
    return wrap(-ops.softplus(-floating(x)))


@traceable
def hard_sigmoid(x: Any) -> Tracer:
    """`clip(0.2 * x + 0.5, 0, 1)`, as in Theano. The gradient at the two corners is 0."""
    x = floating(x)
    return wrap(ops.select(x <= -2.5, 0, ops.select(x >= 2.5, 1, 0.2 * x + 0.5)))


@traceable
def ultra_fast_sigmoid(x: Any) -> Tracer:
    """Theano's sigmoid in pieces, with no exponential. It is within 0.02 of `sigmoid`, and constant beyond 6 and -6."""
    x = floating(x)
    wide = x.astype(accumulator(x.dtype))
    half = 0.5 * ops.select(wide < 0, -wide, wide)
    line = math.tanh(1.7) + (math.tanh(3) - math.tanh(1.7)) / 1.3 * (half - 1.7)
    tanh = ops.select(half >= 3, math.tanh(3), ops.select(half >= 1.7, line, 1.5 * half / (1 + half)))
    return wrap((0.5 * (ops.select(wide < 0, -tanh, tanh) + 1)).astype(x.dtype))


@traceable
def sig2(x: Any) -> Tracer:
    """`1 / (1 + 2**-x)`."""
    x = floating(x)
    wide = x.astype(accumulator(x.dtype))
    # sigmoid(x * log(2)) would magnify the rounding of its argument in the tail.
    decay = ops.exp2(ops.select(wide < 0, wide, -wide))
    lesser = decay / (1 + decay)
    return wrap(ops.select(wide < 0, lesser, 1 - lesser).astype(x.dtype))


@traceable
def tanh2(x: Any) -> Tracer:
    """`(4**x - 1) / (4**x + 1)`."""
    x = floating(x)
    return wrap(ops.tanh(x.astype(accumulator(x.dtype)) * math.log(2)).astype(x.dtype))


@traceable
def safelog(x: Any) -> Tracer:
    """`log(max(x, exp(-50)))`. The gradient is 0 where the result is held at -50."""
    x = floating(x)
    wide = x.astype(accumulator(x.dtype))
    return wrap(ops.select(wide <= math.exp(-50), -50, ops.log(wide)).astype(x.dtype))


@traceable
def softplus(x: Any) -> Tracer:
    """`log(1 + exp(x))`."""
    return wrap(ops.softplus(floating(x)))


def _gated(x: Expr, gate: Expr) -> Expr:
    """`x * gate`, for a gate that shuts and opens so fast that an infinite `x` times its tail or its slope is 0."""
    return ops.select(ops.equal(x, math.inf), x, ops.select(ops.equal(x, -math.inf), -0.0, x) * gate)


@traceable
def silu(x: Any) -> Tracer:
    """`x * sigmoid(x)`."""
    x = floating(x)
    return wrap(_gated(x, ops.sigmoid(x)))


@traceable
def gelu(x: Any, approximate: bool = True) -> Tracer:
    """`x` times the normal distribution function of `x`, or by default the usual approximation of it by tanh."""
    x = floating(x)
    wide = x.astype(accumulator(x.dtype))
    # 1 + tanh and 1 + erf would cancel in the negative tail; sigmoid and erfc do not.
    if approximate:
        near = ops.minimum(ops.maximum(wide, -100), 100)  # beyond, the gate is 0 or 1, and the cube could overflow
        gate = ops.sigmoid(math.sqrt(8 / math.pi) * (near + 0.044715 * ops.integer_power(near, exponent=3)))
    else:
        gate = 0.5 * ops.special.erfc(wide * -math.sqrt(0.5))
    return wrap(_gated(wide, gate).astype(x.dtype))
