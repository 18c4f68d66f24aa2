"""Copies of an array with elements inserted or deleted."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import BOOL, INT64, is_integer
from tracegrad.numpy.rules.indexing import gather, in_range
from tracegrad.numpy.rules.lengths import as_value, excess, total
from tracegrad.numpy.rules.operands import array, cast, frozen, holds, one_axis
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.repeating import owners, total_count
from tracegrad.numpy.rules.shapes import flat, with_rank
from tracegrad.numpy.rules.sizes import is_one, window
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.trace import Tracer, current_trace, wrap


def _along(arr: Any, axis: int | None) -> tuple[Expr, int]:
    x = flat(array(arr)) if axis is None else array(arr)
    return x, one_axis(axis or 0, x.ndim)


def _indices(obj: Any, size: Dim) -> Expr:
    """Integers or booleans, from an array of them or a slice."""
    if isinstance(obj, slice):
        start, step, length = window(size, obj)
        return current_trace().iota(length) * step + as_value(start)
    index = array(obj)
    if not (is_integer(index.dtype) or index.dtype == BOOL or 0 in index.shape):
        raise IndexError(f"positions must be integers or booleans, not {index.dtype}")
    return index if is_integer(index.dtype) or index.dtype == BOOL else index.astype(INT64)


def _marks(places: Expr, size: Dim) -> Expr:
    return ops.scatter_add(places.full_like(1), places, shape=(size,)) > 0


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Expr:
    x, axis = _along(arr, axis)
    size = x.shape[axis]
    index = _indices(obj, size)
    if index.dtype == BOOL and ops.common_shape(index.shape, (size,)) is None:
        raise ValueError(f"a mask of shape {index.shape} does not match axis {axis} of shape {x.shape}")
    if index.dtype != BOOL and flat(index).shape == (1,):
        place, steps = in_range(index.reshape(()), axis, size), x.builder.iota(excess(size, 1))
        return gather(x, [axis], [steps + (steps >= place).astype(INT64)], axis)
    dropped = index.fitted((size,)) if index.dtype == BOOL else _marks(in_range(flat(index), axis, size), size)
    stays = (~dropped).astype(INT64)
    if isinstance(obj, slice):
        length = excess(size, index.shape[0])
    elif isinstance(size, int) and not holds(obj, Tracer):
        length = len(np.delete(np.empty(size, bool), frozen(obj)))
    else:
        length = total_count(stays)
    return gather(x, [axis], [owners(stays, length)], axis)


def _slots(obj: Any, axis: int, size: Dim) -> Expr:
    """The position that each insertion goes before."""
    index = _indices(obj, size)
    if index.dtype == BOOL and index.ndim == 1:
        index = array(np.flatnonzero(frozen(obj)))
    if index.ndim > 1 or index.dtype == BOOL:
        raise ValueError(f"np.insert takes one integer, or a vector; not {index.dtype} of shape {index.shape}")
    index, end = index.astype(INT64), as_value(size)
    message = f"index {{}} is out of bounds for an insertion along axis {axis}"
    index = ops.check(index, (index >= -end) & (index <= end), error=IndexError, message=message)
    return ops.select(index < 0, index + end, index)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Expr:
    x, axis = _along(arr, axis)
    size, new = x.shape[axis], cast(values, x.dtype)
    slots = _slots(obj, axis, size)
    if not slots.ndim or is_one(slots.shape[0]):  # all of `values` go to the one place
        new = with_rank(new, x.ndim) if slots.ndim else with_rank(new, x.ndim).move_axis(0, axis)
        places = slots.reshape(()) + x.builder.iota(new.shape[axis])
    else:  # each moves up by one for every insertion before it
        order = array(np.argsort(wrap(slots), kind="stable"))
        places = slots + ops.scatter_add(x.builder.iota(order.shape[0]), order, shape=slots.shape)
    (count,) = places.shape
    length = total(size, count)
    is_new = _marks(places, length)
    from_new = ops.scatter_add(x.builder.iota(count) + as_value(size), places, shape=(length,))
    from_old = x.builder.iota(length) - ops.cumsum(is_new.astype(INT64), axis=0, reverse=False)
    both = ops.join([x, new.broadcast_to(replaced(x.shape, axis, count))], axis)
    return gather(both, [axis], [ops.select(is_new, from_new, from_old)], axis)
