"""Rewrites of indices that merely count along an axis, as `arange` does in `x[np.arange(n), labels]`."""

from __future__ import annotations

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Op, Shape
from tracegrad.ir.dtypes import BOOL, INT64, is_inexact
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import long_axes, without
from tracegrad.ops.indexing import narrowest_index, positions
from tracegrad.passes.rewrite import Rules

RULES = Rules()
# A loop must first have had the chance to add its scatters in place, which costs only the elements that they reach.
AFTER_LOOPS = Rules()


def _counted_axis(index: Expr) -> int | None:
    """The axis, if each element is its own position along one."""
    value, axes = index.value, long_axes(index.shape)
    if source := index.made_by(ops.broadcast):
        axis = _counted_axis(source[0])
        return None if axis is None else without(range(index.ndim), index.params["axes"])[axis]
    if index.dtype != INT64 or len(axes) != 1:
        return None
    if isinstance(value, Constant):
        flat = value.data.reshape(-1)
        counts = flat.size > 1 and flat[-1] == flat.size - 1 and np.array_equal(flat, np.arange(flat.size))
    elif source := index.made_by(ops.reshape):
        counts = len(long_axes(source[0].shape)) == 1 and _counted_axis(source[0]) is not None
    else:
        counts = index.made_by(ops.iota) is not None
    return axes[0] if counts else None


def _source(x: Expr, op: Op) -> Expr:
    return (x.made_by(op) or [x])[0]


@RULES.on(ops.less)
def position_below(index: Expr, limit: Expr) -> Expr | None:
    if index.dtype != INT64 or (axis := _counted_axis(index)) is None:
        return None
    length, bound = index.shape[axis], limit.uniform
    if bound is not None and bound <= 0:
        return index.builder.full(index.shape, False, BOOL)
    is_length = _source(limit, ops.broadcast).value is length
    is_high = is_length or (bound is not None and isinstance(length, int) and bound >= length)
    return index.builder.full(index.shape, True, BOOL) if is_high else None


@RULES.on(ops.less_equal)
def position_above(limit: Expr, index: Expr) -> Expr | None:
    if index.dtype != INT64 or (axis := _counted_axis(index)) is None:
        return None
    bound, negated = limit.uniform, _source(limit, ops.broadcast).made_by(ops.negative)
    is_low = negated and negated[0].value is index.shape[axis] if bound is None else bound <= 0
    return index.builder.full(index.shape, True, BOOL) if is_low else None


@RULES.on(ops.gather)
def gather_by_position(x: Expr, *indices: Expr) -> Expr | None:
    """A loop knows where an iota leads, but would have to read a table."""

    def counted(index: Expr) -> Expr:
        axis = _counted_axis(index) if isinstance(_source(index, ops.broadcast).value, Constant) else None
        return index if axis is None else positions(index.builder, index.shape, axis)

    new = [*map(counted, indices)]
    return None if all(a is b for a, b in zip(new, indices, strict=True)) else ops.gather(x, *new)


@AFTER_LOOPS.on(ops.scatter_add)
def scatter_as_selection(updates: Expr, *indices: Expr, shape: Shape) -> Expr | None:
    """Where each line of the result gets one update, a comparison finds its place, and fuses with what follows."""
    counted, picked_shape = [*map(_counted_axis, indices)], indices[0].shape
    axes = [axis for axis in counted if axis is not None]
    if not axes or len(axes) != len(indices) - 1 or sorted(axes) != long_axes(picked_shape):
        return None
    along = counted.index(None)
    if without(shape[: len(indices)], [along]) != tuple(picked_shape[axis] for axis in axes):
        return None

    def in_result_order(x: Expr) -> Expr:
        others = [axis for axis in range(x.ndim) if axis not in axes]
        return x.transpose([*axes, *others]).reshape(without(shape, [along])[: len(axes) + x.ndim - len(picked_shape)])

    dtype = narrowest_index(shape[along])
    chosen = in_result_order(indices[along]).astype(dtype).expand(shape, [along, *range(len(indices), len(shape))])
    total = in_result_order(updates + 0 if is_inexact(updates.dtype) else updates)  # a sum is never -0
    is_chosen = ops.equal(positions(updates.builder, shape, along, dtype), chosen)
    return ops.select(is_chosen, total.expand(shape, [along]), total.builder.full(shape, 0, total.dtype))
