"""Formulas that overflow or cancel when written out. They stay whole, with derivatives that are stable too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import accumulator
from tracegrad.ops.elementwise import FLOATS, Elementwise, elementwise, equal, maximum, minimum, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.primitive import Primitive, batch_first
from tracegrad.ops.reduction import Axes, infer_reduction, reduce_max
from tracegrad.ops.transcendental import exp, expm1, log1p, sech_squared


def _evaluate_sigmoid(x: np.ndarray) -> np.ndarray:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


sigmoid = elementwise(
    "sigmoid", FLOATS, lambda t, out, x: t * (0.25 * sech_squared(0.5 * x)), evaluate=_evaluate_sigmoid
)
softplus = elementwise("softplus", FLOATS, lambda t, out, x: t * sigmoid(x), evaluate=lambda x: np.logaddexp(x, 0))
log1mexp = elementwise(
    "log1mexp",
    FLOATS,
    lambda t, out, x: t * (-exp(x) / (0 - expm1(x))),
    evaluate=lambda x: np.where(x > -math.log(2), np.log(-np.expm1(x)), np.log1p(-np.exp(x))),
)


def _log1p_less_linear(u: Any) -> Any:
    """By the series of `log1p(u) = 2 arctanh(v)`, on arrays or expressions."""
    v, series = u / (2 + u), 2 / 21
    for n in range(19, 1, -2):
        series = series * (v * v) + 2 / n
    return v * (v * v * series - u)


# `log1p(u) - u`, for `abs(u)` up to 1/4.
log1p_less_linear = elementwise(
    "log1p_less_linear",
    FLOATS,
    lambda t, out, u: t * (-u / (1 + u)),
    evaluate=_log1p_less_linear,
    decompose=_log1p_less_linear,
)


def _lead(x: Expr, y: Expr) -> Expr:
    """`x - y`, with equal infinities level."""
    return select(equal(x, y) & equal(abs(x), np.inf), 0, x - y)


def _decompose_logaddexp(x: Expr, y: Expr) -> Expr:
    a, b = x.astype(accumulator(x.dtype)), y.astype(accumulator(x.dtype))
    return (maximum(a, b) + softplus(-abs(_lead(a, b)))).astype(x.dtype)


logaddexp: Elementwise = elementwise(
    "logaddexp",
    FLOATS,
    lambda t, out, x, y: t * sigmoid(_lead(x, y)),
    lambda t, out, x, y: t * sigmoid(-_lead(x, y)),
    decompose=_decompose_logaddexp,
)


# The softmax family. With `peak` the largest x, sum(exp(x - peak)) is split into 1 and the rest, so that log1p keeps
# the rest however small it is.


def _array_parts(x: np.ndarray, axes: Axes) -> tuple[np.ndarray, np.ndarray]:
    peak = np.max(x, axes, keepdims=True, initial=-np.inf)
    below = np.where(x == peak, 0, np.exp(x - peak)).sum(axes, keepdims=True)
    return peak, np.log1p(below + ((x == peak).sum(axes, x.dtype, keepdims=True) - 1))


def _weights(x: Expr, axes: Axes) -> Expr:
    """One formula for the whole family, so that a value and its derivative share their exponentials."""
    # With a finite peak the shares beside an infinite logit are 0, as they are when the formula is written out.
    return exp(x - minimum(reduce_max(x, axes=axes), np.finfo(x.dtype).max).expand(x.shape, axes))


def _parts(x: Expr, axes: Axes) -> tuple[Expr, Expr]:
    """The peak, and how far above it logsumexp lies."""
    peak = reduce_max(x, axes=axes)
    at_peak = equal(x, peak.expand(x.shape, axes))
    below = select(at_peak, 0, _weights(x, axes)).sum(axes)
    return peak, log1p(below + (at_peak.astype(x.dtype).sum(axes) - 1))


def _evaluate_logsumexp(x: np.ndarray, axes: Axes) -> np.ndarray:
    peak, excess = _array_parts(x, axes)
    return np.squeeze(peak + excess, axes)


def _decompose_logsumexp(x: Expr, axes: Axes) -> Expr:
    peak, excess = _parts(x, axes)
    return peak + excess


def _evaluate_log_softmax(x: np.ndarray, axes: Axes) -> np.ndarray:
    peak, excess = _array_parts(x, axes)
    return (x - peak) - excess


def _decompose_log_softmax(x: Expr, axes: Axes) -> Expr:
    peak, excess = _parts(x, axes)
    return (x - peak.expand(x.shape, axes)) - excess.expand(x.shape, axes)


def _evaluate_softmax(x: np.ndarray, axes: Axes) -> np.ndarray:
    peak = np.max(x, axes, keepdims=True, initial=-np.inf)
    weights = np.exp(x - np.minimum(peak, np.finfo(x.dtype).max))
    return weights / weights.sum(axes, keepdims=True)


def _decompose_softmax(x: Expr, axes: Axes) -> Expr:
    weights = _weights(x, axes)
    return weights * (1 / weights.sum(axes)).expand(x.shape, axes)


def _centred(t: Expr, shares: Expr, axes: Axes) -> Expr:
    """`t` less its mean under `shares`.

    Any shift of `t` leaves that unchanged. Shifting by a dominant class's own tangent avoids computing one minus its
    share, which would lose the other classes' small shares to rounding.
    """
    t = t - select(shares > 0.75, t, 0).sum(axes).expand(t.shape, axes)
    return t - (shares * t).sum(axes).expand(t.shape, axes)


def _logsumexp_jvp(tangents: Sequence[Expr], out: Expr, x: Expr, axes: Axes) -> Expr:
    # Equal infinities are level, as in logaddexp: a row of -inf would otherwise spread NaN to every sum that it is in.
    wide = x.astype(accumulator(x.dtype))
    level = select(equal(wide, -np.inf), np.finfo(wide.dtype).min, wide)
    return (tangents[0] * softmax(level, axes=axes).astype(x.dtype)).sum(axes)


def _infer_normalised(x: Value, axes: Axes) -> Type:
    infer_reduction(x, axes)
    return x.type


def _over_axes(
    name: str,
    infer: Callable[..., Type],
    evaluate: Callable[[np.ndarray, Axes], np.ndarray],
    decompose: Callable[[Expr, Axes], Expr],
    jvp: Callable[[Sequence[Expr], Expr, Expr, Axes], Expr],
) -> Primitive:
    return Primitive(
        name,
        infer,
        lambda x, axes: evaluate(x.astype(accumulator(x.dtype), copy=False), axes).astype(x.dtype, copy=False),
        jvp=jvp,
        batch=batch_first(name),
        decompose=lambda x, axes: decompose(x.astype(accumulator(x.dtype)), axes).astype(x.dtype),
    )


softmax: Primitive = _over_axes(
    "softmax",
    _infer_normalised,
    _evaluate_softmax,
    _decompose_softmax,
    lambda tangents, out, x, axes: out * _centred(tangents[0], out, axes),
)
log_softmax = _over_axes(
    "log_softmax",
    _infer_normalised,
    _evaluate_log_softmax,
    _decompose_log_softmax,
    lambda tangents, out, x, axes: _centred(tangents[0], softmax(x, axes=axes), axes),
)
logsumexp = _over_axes("logsumexp", infer_reduction, _evaluate_logsumexp, _decompose_logsumexp, _logsumexp_jvp)
