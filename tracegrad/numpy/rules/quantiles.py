"""Medians and quantiles, and their forms that leave NaN out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import FLOAT64, INT64, accumulator, is_float, is_inexact
from tracegrad.ir.graph import as_dim
from tracegrad.numpy.rules.operands import (
    Ints,
    array,
    common_dtype,
    floating,
    is_weak,
    require_all,
    require_real,
    some_axes,
)
from tracegrad.numpy.rules.reductions import kept
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat
from tracegrad.numpy.rules.sizes import product
from tracegrad.numpy.rules.sorting import sorted_rows, sorting_order
from tracegrad.numpy.rules.statistics import laid_out, mean
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import without


def _plotting(alpha: float, beta: float) -> Callable[[Expr, Expr], Expr]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _nearest_even_order(n: Expr, q: Expr) -> Expr:
    return ops.rint(n * q) - 1


def _averaged(n: Expr, q: Expr) -> Expr:
    return (ops.ceil(n * q - 1) + ops.floor(n * q - 1) + 1) * 0.5


# The rank, from 0, of the quantile q of n elements. See Hyndman and Fan, "Sample quantiles in statistical packages".
_WHOLE_RANKS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "inverted_cdf": lambda n, q: ops.ceil(n * q - 1),
    "closest_observation": _nearest_even_order,
    "lower": lambda n, q: ops.floor((n - 1) * q),
    "higher": lambda n, q: ops.ceil((n - 1) * q),
    "nearest": lambda n, q: ops.rint((n - 1) * q),
}
_RANKS: dict[str, Callable[[Expr, Expr], Expr]] = {
    **_WHOLE_RANKS,
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (ops.floor((n - 1) * q) + ops.ceil((n - 1) * q)) * 0.5,
    "averaged_inverted_cdf": _averaged,
    "interpolated_inverted_cdf": _plotting(0, 1),
    "hazen": _plotting(1 / 2, 1 / 2),
    "weibull": _plotting(0, 0),
    "median_unbiased": _plotting(1 / 3, 1 / 3),
    "normal_unbiased": _plotting(3 / 8, 3 / 8),
}


def _as_rows(x: Expr, axes: Ints) -> Expr:
    """With `axes` joined into a last one."""
    order = [*without(range(x.ndim), axes), *axes]
    return x.transpose(order).reshape([*without(x.shape, axes), product(x.shape[axis] for axis in axes)])


def _spread(per_row: Expr, like: Expr) -> Expr:
    return per_row.expand(like.shape, [like.ndim - 1])


def _number_count(rows: Expr) -> Expr:
    return (~ops.isnan(rows)).astype(INT64).sum([rows.ndim - 1])


def _or_nan(result: Expr, rows: Expr) -> Expr:
    """NaN for the rows that hold one."""
    if not is_inexact(rows.dtype):
        return result
    has_nan = ops.reduce_max(ops.isnan(rows), axes=(rows.ndim - 1,))
    return ops.select(has_nan.expand(result.shape, range(has_nan.ndim, result.ndim)), np.nan, result)


def _with_final_nan(rows: Expr) -> Expr:
    """So that rank 0 of a row without numbers is NaN, even if the row is empty."""
    return ops.join([rows, rows.builder.full((*rows.shape[:-1], 1), np.nan, rows.dtype)], rows.ndim - 1)


@implements(np.median)
def median(a: Any, axis: Any = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False) -> Expr:
    x = array(a)
    axes = tuple(sorted(some_axes(axis, x.ndim)))
    rows = _as_rows(x, axes)
    start = x.builder.dim(lambda n: max(n - 1, 0) // 2 if isinstance(n, int) else _half(n - 1), rows.shape[-1])
    count = x.builder.dim(lambda n, below: n - 2 * below, rows.shape[-1], start)
    return kept(_or_nan(mean(ops.ranked(ops.sort, rows, start, count), -1), rows), axes, keepdims)


def _half(n: Expr) -> Expr:
    return ops.right_shift(ops.maximum(n, 0), 1)


@implements(np.nanmedian)
def nanmedian(
    a: Any, axis: Any = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Expr:
    x = array(a)
    if not is_inexact(x.dtype):
        return median(x, axis, keepdims=keepdims)
    axes = tuple(sorted(some_axes(axis, x.ndim)))
    rows = _as_rows(x, axes)
    ordered, count = _with_final_nan(sorted_rows(rows)), _number_count(rows).reshape([*rows.shape[:-1], 1])
    low, high = (ops.take_in_rows(ordered, _half(n)).astype(accumulator(x.dtype)) for n in (count - 1, count))
    middle = ops.select(ops.equal(count & 1, 1), low, (low + high) / 2)
    return kept(middle.astype(x.dtype).reshape(rows.shape[:-1]), axes, keepdims)


def _checked_length(rows: Expr) -> Expr:
    length = rows.builder.size(rows.shape[-1])
    return ops.check(length, length > 0, error=IndexError, message="there is no quantile of an empty axis")


def _clamped(rank: Expr, count: Expr) -> Expr:
    return ops.maximum(ops.minimum(rank, count - 1), 0)


def _interpolated(low: Expr, high: Expr, share: Expr, is_number: bool) -> Expr:
    """From the nearer end, so that both ends are exact. For a Python number `q`, floats keep their dtype."""
    dtype = common_dtype(low.dtype, float if is_number else share.dtype)
    gap, low, high = (x.astype(dtype) for x in (apply(np.subtract, high, low), low, high))
    return ops.select(share < 0.5, low + gap * share.astype(dtype), high - gap * (1 - share).astype(dtype))


def _by_rank(rows: Expr, q: Expr, method: str, is_number: bool, skips_nan: bool) -> Expr:
    """The quantiles `q`, a vector, of each row."""
    builder, shape = rows.builder, (*rows.shape[:-1], *q.shape)
    count = _number_count(rows).expand(shape, [rows.ndim - 1]) if skips_nan else _checked_length(rows)
    rank = _RANKS[method](count.astype(q.dtype), q)
    below = ops.floor(rank)
    lower, upper = (_clamped(below.astype(INT64) + step, count) for step in (0, 1))
    if skips_nan:
        ordered = _with_final_nan(sorted_rows(rows))
    elif q.shape == (1,):  # two ranks are enough
        wanted = builder.dim(lambda n: min(n, 2) if isinstance(n, int) else ops.minimum(n, 2), rows.shape[-1])
        start = ops.minimum(lower.reshape(()), count - builder.size(wanted))
        ordered, lower, upper = ops.ranked(ops.sort, rows, as_dim(start.value), wanted), lower - start, upper - start
    else:
        ordered = sorted_rows(rows)
    low, high = (ops.take_in_rows(ordered, place.broadcast_to(shape)) for place in (lower, upper))
    return low if method in _WHOLE_RANKS else _interpolated(low, high, rank - below, is_number)


def _by_weight(rows: Expr, q: Expr, weights: Expr, skips_nan: bool) -> Expr:
    """The first element of each row at which the share of the weight so far reaches `q`."""
    require_all(~(weights < 0), ValueError, "weights must not be negative")
    last, order = rows.ndim - 1, sorting_order(rows)
    ordered, weights = ops.take_in_rows(rows, order), ops.take_in_rows(weights.astype(FLOAT64), order)
    count = _number_count(rows) if skips_nan else _checked_length(rows).broadcast_to(rows.shape[:-1])
    if skips_nan:
        ordered, weights = _with_final_nan(ordered), ops.select(ops.isnan(ordered), 0, weights)
    running = ops.cumsum(weights, axis=last, reverse=False)
    total = ops.reduce_max(running, axes=(last,))
    require_all(((total > 0) & (total < np.inf)) | (count < 1), ValueError, "weights must be finite, and not all zero")
    shares = (running / _spread(total, running)).astype(q.dtype)
    shares = ops.select(shares > 0, shares, -1)  # so that q = 0 passes over elements of no weight
    (rank,) = q.builder.apply(ops.search_left, [shares, q.broadcast_to((*rows.shape[:-1], *q.shape))], {})
    return ops.take_in_rows(ordered, _clamped(rank, _spread(count, rank)))


def _register_quantile(function: Callable[..., Any], whole: int, ignores_nan: bool) -> None:
    @implements(function)
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Any = None,
    ) -> Expr:
        if method not in _RANKS:
            raise ValueError(f"{method!r} is not a method of quantiles; use one of {', '.join(_RANKS)}")
        if weights is not None and method != "inverted_cdf":
            raise ValueError(f"only the method 'inverted_cdf' takes weights, not {method!r}")
        x, given = array(a), array(q)
        if given.ndim > 2:
            raise ValueError(f"q has too many axes: its shape is {given.shape}")
        if whole == 1 and method == "linear" and not is_float(given.dtype):
            method = "lower"  # the least or the greatest, in their own dtype
        shares = flat(floating(given)) / whole
        require_all((shares >= 0) & (shares <= 1), ValueError, f"q must be in the range [0, {whole}]")
        if ignores_nan and 0 in x.shape:
            return mean(x, axis, keepdims=keepdims)
        require_real("a quantile", x)
        axes, skips_nan = tuple(sorted(some_axes(axis, x.ndim))), ignores_nan and is_float(x.dtype)
        rows = _as_rows(x, axes)
        if weights is None:
            result = _by_rank(rows, shares, method, is_weak(q), skips_nan)
        else:
            result = _by_weight(rows, shares, _as_rows(laid_out(array(weights), x, axis), axes), skips_nan)
        result = (result if skips_nan else _or_nan(result, rows)).move_axis(rows.ndim - 1, 0)
        return kept(result.reshape(given.shape + rows.shape[:-1]), tuple(given.ndim + each for each in axes), keepdims)


_register_quantile(np.quantile, 1, ignores_nan=False)
_register_quantile(np.percentile, 100, ignores_nan=False)
_register_quantile(np.nanquantile, 1, ignores_nan=True)
_register_quantile(np.nanpercentile, 100, ignores_nan=True)
