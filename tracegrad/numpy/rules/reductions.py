"""Reductions and their running forms."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL, INT64, DType, canonical, is_inexact, real_dtype
from tracegrad.numpy.rules import folds
from tracegrad.numpy.rules.operands import (
    Ints,
    array,
    cast,
    converted,
    one_axis,
    positions,
    require_all,
    scalar,
    some_axes,
    truth,
)
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat, with_rank, with_unit_axes
from tracegrad.numpy.rules.ufuncs import LOOPS, apply
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.ops.indexing import narrowest_index
from tracegrad.ops.reduction import identity


def _ignoring_nan(extremum: ops.Reduction) -> Callable[..., Expr]:
    def reduction(x: Expr, axes: Ints) -> Expr:
        if not is_inexact(x.dtype):
            return extremum(x, axes=axes)
        best = extremum(ops.select(ops.isnan(x), identity(extremum.combine, x.dtype), x), axes=axes)
        return ops.select(ops.reduce_min(ops.isnan(x), axes=axes), np.nan, best)

    return reduction


_PRIMITIVES: dict[np.ufunc, Callable[..., Expr]] = {
    np.add: ops.reduce_sum,
    np.multiply: ops.reduce_prod,
    np.maximum: ops.reduce_max,
    np.minimum: ops.reduce_min,
    np.fmax: _ignoring_nan(ops.reduce_max),
    np.fmin: _ignoring_nan(ops.reduce_min),
    np.logical_or: ops.reduce_max,
    np.logical_and: ops.reduce_min,
    np.logaddexp: ops.logsumexp,
}
_RUNNING_PRIMITIVES: dict[np.ufunc, Callable[..., Expr]] = {np.add: ops.cumsum, np.multiply: ops.cumprod}
ASSOCIATIVE: tuple[np.ufunc, ...] = (
    *_PRIMITIVES,
    *(np.hypot, np.logaddexp2, np.gcd, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)


def reduced_axes(x: Expr, axis: Any) -> Ints:
    if x.ndim == 0 and axis in (0, -1):
        return ()
    return tuple(sorted(some_axes(axis, x.ndim)))


def kept(result: Expr, axes: Ints, keepdims: bool) -> Expr:
    return with_unit_axes(result, axes) if keepdims else result


@cache
def _loop_dtype(method: Callable[..., Any], operand: DType, requested: DType | None) -> DType:
    return canonical(method(np.ones(1, operand if requested is None else real_dtype(operand)), dtype=requested).dtype)


def in_loop_dtype(method: Callable[..., Any], x: Expr, dtype: Any) -> Expr:
    return converted(x, _loop_dtype(method, x.dtype, None if dtype is None else canonical(dtype)))


def _neutral(ufunc: np.ufunc, dtype: DType) -> Any:
    if ufunc in (np.fmax, np.fmin) and is_inexact(dtype):
        return np.nan
    if ufunc.identity is None:
        return identity("maximum" if ufunc in (np.maximum, np.fmax) else "minimum", dtype)
    return np.array(ufunc.identity).astype(dtype)


def selected(where: Any, x: Expr) -> Expr:
    mask = array(where)
    if mask.dtype != BOOL:
        raise TypeError(f"`where` must be boolean, not {mask.dtype}")
    return mask.broadcast_to(x.shape)


def reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Expr:
    x = in_loop_dtype(ufunc.reduce, array(a), dtype)
    axes = reduced_axes(x, axis)
    if ufunc.identity is None and initial is None:
        if where is not True:
            raise ValueError(f"{ufunc.__name__} has no identity, so `where` needs an `initial`")
        message = f"{ufunc.__name__} has no identity, so it cannot reduce an empty axis of shape {x.shape}"
        for size in (x.shape[axis] for axis in axes):
            if size == 0:
                raise ValueError(message)
            if not isinstance(size, int):
                require_all(x.builder.size(size) > 0, ValueError, message)
    if where is not True:
        x = ops.select(selected(where, x), x, _neutral(ufunc, x.dtype))
    if ufunc not in _PRIMITIVES:
        for position in reversed(axes):
            x = folds.by_halves(LOOPS[ufunc], x, position, scalar(_neutral(ufunc, x.dtype), x.dtype))
    elif axes:
        x = _PRIMITIVES[ufunc](x, axes=axes)
    if initial is not None:
        x = LOOPS[ufunc](cast(initial, x.dtype).broadcast_to(()), x)
    return kept(x, axes, keepdims)


def accumulate(ufunc: np.ufunc, a: Any, axis: int, dtype: Any = None) -> Expr:
    x = in_loop_dtype(ufunc.accumulate, array(a), dtype)
    if x.ndim == 0:
        raise TypeError("a scalar has no axis to accumulate along")
    axis = one_axis(axis, x.ndim)
    if ufunc not in ASSOCIATIVE:
        return folds.in_order(LOOPS[ufunc], x.move_axis(axis, 0))[1].move_axis(0, axis)
    if ufunc in _RUNNING_PRIMITIVES:
        return _RUNNING_PRIMITIVES[ufunc](x, axis=axis, reverse=False)
    return folds.by_doubling(LOOPS[ufunc], x, axis)


def position_of(extremum: np.ufunc, whole: Expr, axis: int | None, keepdims: bool) -> Expr:
    """The first one, as `argmax` and `argmin` give it."""
    x = flat(whole) if axis is None else with_rank(whole, 1)
    along = one_axis(axis or 0, x.ndim)
    found = ops.equal(x, reduce(extremum, x, along).expand(x.shape, [along]))
    if is_inexact(x.dtype):
        found |= ops.isnan(x)
    places = positions(x.shape, along, narrowest_index(x.shape[along]))
    first = ops.reduce_min(ops.select(found, places, np.iinfo(places.dtype).max), axes=(along,))
    return kept(first.astype(INT64), reduced_axes(whole, axis), keepdims)


def _register_arithmetic(ufunc: np.ufunc, name: str) -> None:
    @implements(getattr(np, name), method=name, typed=1, accumulates=True)
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Expr:
        return reduce(ufunc, a, axis, dtype, keepdims, initial, where)

    @implements(getattr(np, f"cum{name}"), method=f"cum{name}", accumulates=True)
    def running(a: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> Expr:
        return accumulate(ufunc, flat(array(a)) if axis is None else with_rank(array(a), 1), axis or 0, dtype)

    def cumulative(x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Expr:
        x = with_rank(array(x), 1)
        if axis is None and x.ndim > 1:
            raise ValueError(f"cumulative_{name} needs an axis for shape {x.shape}")
        result, axis = accumulate(ufunc, x, axis or 0, dtype), one_axis(axis or 0, x.ndim)
        initial = x.builder.full(replaced(x.shape, axis, 1), ufunc.identity, result.dtype)
        return ops.join([initial, result], axis) if include_initial else result

    if hasattr(np, f"cumulative_{name}"):  # since NumPy 2.1
        implements(getattr(np, f"cumulative_{name}"), accumulates=True)(cumulative)


def _register_extremum(ufunc: np.ufunc, name: str) -> None:
    @implements(getattr(np, name), getattr(np, f"a{name}"), method=name, typed=1)
    def extremum(
        a: Any, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Expr:
        return reduce(ufunc, a, axis, None, keepdims, initial, where)

    @implements(getattr(np, f"arg{name}"), method=f"arg{name}")
    def first_position(a: Any, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Expr:
        return position_of(ufunc, array(a), axis, keepdims)


def _register_logical(ufunc: np.ufunc, name: str) -> None:
    @implements(getattr(np, name), method=name)
    def logical(a: Any, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Any = True) -> Expr:
        return reduce(ufunc, a, axis, None, keepdims, None, where)


_register_arithmetic(np.add, "sum")
_register_arithmetic(np.multiply, "prod")
_register_extremum(np.maximum, "max")
_register_extremum(np.minimum, "min")
_register_logical(np.logical_and, "all")
_register_logical(np.logical_or, "any")


@implements(operator.contains)
def contains(a: Any, item: Any) -> Expr:
    return reduce(np.logical_or, apply(np.equal, a, item), None)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Expr:
    return reduce(np.add, truth(a), axis, INT64, keepdims)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Expr:
    return apply(np.subtract, *(reduce(ufunc, a, axis, None, keepdims) for ufunc in (np.maximum, np.minimum)))
