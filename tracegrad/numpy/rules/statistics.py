"""Means and spreads, and their forms that skip NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import FLOAT64, INT64, DType, accumulator, canonical, is_complex, is_inexact, real_dtype
from tracegrad.numpy.rules.formulas import by_parts, flat_at_zero, squared_size
from tracegrad.numpy.rules.operands import Ints, array, cast, common_dtype, converted, floating, require_all, some_axes
from tracegrad.numpy.rules.reductions import kept, reduce, reduced_axes, selected
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.sizes import product
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import inverse_order, without


def _count(x: Expr, axes: Ints) -> int | Expr:
    count = product(x.shape[axis] for axis in axes)
    return count if isinstance(count, int) else x.builder.size(count)


def _average_of(x: Expr, axes: Ints, where: Any, ddof: Any = 0, if_too_few: float = 0) -> Expr:
    """The sum of `x` over its count less `ddof`, or over `if_too_few` where that is not positive."""
    total = reduce(np.add, x, axes, x.dtype, where=where)
    count = _count(x, axes) if where is True else selected(where, x).astype(INT64).sum(axes)
    dtype = real_dtype(x.dtype) if is_inexact(x.dtype) else FLOAT64
    if isinstance(count, int) and isinstance(ddof, int | float):
        divisor = cast(count - ddof if count > ddof else if_too_few, dtype)
    else:
        freedom = apply(np.subtract, count, ddof).astype(dtype)
        divisor = ops.select(freedom <= 0, if_too_few, freedom)
    return by_parts(lambda part: part.astype(dtype) / divisor, total).astype(x.dtype)


def _numbers_among(x: Expr, where: Any) -> Any:
    """`where`, less the elements that are NaN."""
    return selected(where, x) & ~ops.isnan(x) if is_inexact(x.dtype) else where


def _float_dtype(x: Expr, dtype: Any) -> DType:
    return canonical(dtype) if dtype is not None else x.dtype if is_inexact(x.dtype) else FLOAT64


@implements(np.mean, method="mean", typed=1, accumulates=True)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False, *, where: Any = True
) -> Expr:
    x = array(a)
    axes, dtype = reduced_axes(x, axis), _float_dtype(x, dtype)
    return kept(_average_of(converted(x, accumulator(dtype)), axes, where).astype(dtype), axes, keepdims)


@implements(np.nanmean, accumulates=True)
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False, *, where: Any = True
) -> Expr:
    x = array(a)
    _require_float_result(x, dtype)
    return mean(x, axis, dtype, keepdims=keepdims, where=_numbers_among(x, where))


def _require_float_result(x: Expr, dtype: Any) -> None:
    if is_inexact(x.dtype) and not is_inexact(_float_dtype(x, dtype)):
        raise TypeError(f"a statistic that skips NaN needs a float dtype, not {np.dtype(dtype)}")


def _register_spread(name: str, from_variance: Callable[[Expr], Expr], skips_nan: bool) -> None:
    @implements(getattr(np, name), method="" if skips_nan else name, accumulates=True)
    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Expr:
        if correction is not None and ddof != 0:
            raise ValueError("ddof and correction cannot both be given")
        x = array(a)
        if skips_nan:
            _require_float_result(x, dtype)
            where = _numbers_among(x, where)
        axes, wide = reduced_axes(x, axis), accumulator(_float_dtype(x, dtype))
        dtype = _float_dtype(x, dtype) if dtype is not None else real_dtype(_float_dtype(x, None))
        centre = _average_of(converted(x, wide), axes, where).expand(x.shape, axes) if mean is None else mean
        deviations = apply(np.subtract, x, centre)
        if is_complex(deviations.dtype) and not is_complex(x.dtype) and mean is not None:
            raise TypeError("real numbers cannot have a complex mean")
        if where is not True:
            deviations = ops.select(selected(where, x), deviations, 0)
        squares = squared_size(deviations).astype(real_dtype(wide))
        if_too_few = np.nan if skips_nan and is_inexact(x.dtype) else 0
        variance = _average_of(squares, axes, where, ddof if correction is None else correction, if_too_few)
        return kept(from_variance(variance).astype(dtype), axes, keepdims)


for _prefix in ("", "nan"):
    _register_spread(f"{_prefix}var", lambda variance: variance, skips_nan=bool(_prefix))
    _register_spread(f"{_prefix}std", lambda variance: flat_at_zero(ops.sqrt, floating(variance)), bool(_prefix))


def laid_out(weights: Expr, x: Expr, axis: Any) -> Expr:
    """Weights of the shape of `x`, from those of its shape or of the shape of its `axis`."""
    if ops.common_shape(weights.shape, x.shape) is not None:
        return weights.fitted(x.shape)
    if axis is None:
        raise TypeError(f"weights of shape {weights.shape} for an array of shape {x.shape} need an axis")
    axes = some_axes(axis, x.ndim)
    shape = tuple(x.shape[each] for each in axes)
    if ops.common_shape(weights.shape, shape) is None:
        raise ValueError(f"weights of shape {weights.shape} do not fit axis {axis} of shape {x.shape}")
    return weights.fitted(shape).transpose(inverse_order(axes)).expand(x.shape, without(range(x.ndim), axes))


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    x = array(a)
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        total = cast(_count(x, reduced_axes(x, axis)), result.dtype).broadcast_to(result.shape)
    else:
        weights = array(weights)
        dtype = common_dtype(_float_dtype(x, None), weights.dtype)
        weights = laid_out(weights.astype(dtype), x, axis)
        total = reduce(np.add, weights, axis, keepdims=keepdims)
        require_all(ops.not_equal(total, 0), ZeroDivisionError, "weights sum to zero, and cannot be normalized")
        result = reduce(np.add, x.astype(dtype) * weights, axis, keepdims=keepdims) / total
    return (result, total) if returned else result
