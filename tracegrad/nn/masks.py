"""Dropout."""

from __future__ import annotations

from typing import Any

from tracegrad import ops
from tracegrad.ir.dtypes import FLOAT32, FLOAT64, accumulator
from tracegrad.numpy.rules.operands import cast, floating, require_all, some_axes
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import without
from tracegrad.random.continuous import unit_uniform
from tracegrad.random.streams import RandomStreams
from tracegrad.trace import Tracer, traceable, wrap


def dropout(
    key: Any, x: Any, rate: Any, *, training: bool = True, broadcast_axes: Any = (), rescale: bool = True
) -> Any:
    """Sets a random share `rate` of `x` to zero, and with `rescale` divides the rest by `1 - rate`.

    `key` may be a `RandomStreams`. Elements along `broadcast_axes` are dropped together. Outside training nothing is
    drawn, and the result is `x`; or without `rescale`, its expectation `x * (1 - rate)`.
    """
    if not training:
        return _expected(x, rate, rescale)
    return _dropout(drawn(key), x, rate, broadcast_axes, rescale)


def drawn(key: Any) -> Any:
    """A key, or a stream's next one."""
    if key is None:
        raise TypeError("a random draw needs a key or a RandomStreams, not None")
    return key.next_key() if isinstance(key, RandomStreams) else key


@traceable
def _expected(x: Any, rate: Any, rescale: bool) -> Tracer:
    x, rate = floating(x), checked_rate(rate)
    return wrap(ops.copy(x) if rescale else _times(x, 1 - rate))


@traceable
def _dropout(key: Any, x: Any, rate: Any, broadcast_axes: Any, rescale: bool) -> Tracer:
    return wrap(dropped(key, floating(x), rate, broadcast_axes, rescale))


def dropped(key: Any, x: Expr, rate: Any, broadcast_axes: Any = (), rescale: bool = True) -> Expr:
    rate, axes = checked_rate(rate), sorted(some_axes(broadcast_axes, x.ndim))
    # In single precision whatever the dtype of `x`, so that a key always stands for one mask.
    draws = unit_uniform(key, without(x.shape, axes), FLOAT32).expand(x.shape, axes)
    kept = ops.select(draws >= rate.astype(FLOAT32).broadcast_to(x.shape), x, 0)
    return _times(kept, 1 / ops.select(rate < 1, 1 - rate, 1)) if rescale else kept


def _times(x: Expr, factor: Expr) -> Expr:
    wide = accumulator(x.dtype)
    return (x.astype(wide) * factor.astype(wide).broadcast_to(x.shape)).astype(x.dtype)


def checked_rate(rate: Any) -> Expr:
    problem = "the rate of dropout must be from 0 to 1"
    if isinstance(rate, int | float):
        if not 0 <= rate <= 1:
            raise ValueError(f"{problem}, not {rate}")
        return cast(rate, FLOAT64)
    rate = floating(rate)
    rate = rate.astype(accumulator(rate.dtype))
    require_all((rate >= 0) & (rate <= 1), ValueError, problem)
    return rate
