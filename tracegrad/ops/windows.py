"""Sliding windows, which are only addressing, and their transpose, which adds overlapping windows back together."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Shape, Type, Value
from tracegrad.ir.dtypes import accumulator, as_bits
from tracegrad.ops import index_maps
from tracegrad.ops.elementwise import maximum
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import Ints, pad, pad_axis, replaced, slice_axis, without
from tracegrad.ops.primitive import Primitive, batch_first, linear_jvp, require
from tracegrad.ops.updates import update

_FEW_TERMS = 8  # that are written out, not looped over


def reach(x: Expr, count: Dim, size: int, stride: int, dilation: int) -> Dim:
    """How many elements `count` windows span."""
    if count == 0 or size == stride == 1:
        return count
    return x.builder.dim(lambda count: (count - 1) * stride + (size - 1) * dilation + 1, count)


def _require_windows(whole: Shape, parts: Shape, axis: int, stride: int, dilation: int) -> None:
    require(without(whole, [axis]) == without(parts, [axis, axis + 1]), "windows leave the other axes alone")
    length, count, size = whole[axis], *parts[axis : axis + 2]
    require(isinstance(size, int) and min(size, stride, dilation) > 0, "windows need a fixed size and positive steps")
    if isinstance(length, int) and isinstance(count, int) and isinstance(size, int) and count:
        require((count - 1) * stride + (size - 1) * dilation < length, "windows out of range")


def _infer_windows(x: Value, axis: int, stride: int, dilation: int, shape: Shape) -> Type:
    _require_windows(x.shape, shape, axis, stride, dilation)
    return Type(x.dtype, shape)


def _view(x: np.ndarray, axis: int, stride: int, dilation: int, shape: Ints, writeable: bool = False) -> np.ndarray:
    _require_windows(x.shape, shape, axis, stride, dilation)  # now with run-time sizes; NumPy checks nothing here
    step = x.strides[axis]
    strides = (*x.strides[:axis], step * stride, step * dilation, *x.strides[axis + 1 :])
    # As integers, since strided views cannot describe every dtype.
    return np.lib.stride_tricks.as_strided(as_bits(x), shape, strides, writeable=writeable).view(x.dtype)


def _infer_fold(parts: Value, axis: int, stride: int, dilation: int, shape: Shape) -> Type:
    _require_windows(shape, parts.shape, axis, stride, dilation)
    return Type(parts.dtype, shape)


def _evaluate_fold(parts: np.ndarray, axis: int, stride: int, dilation: int, shape: Ints) -> np.ndarray:
    total = np.zeros(shape, accumulator(parts.dtype))
    places = _view(total, axis, stride, dilation, parts.shape, writeable=True)
    for tap in range(parts.shape[axis + 1]):
        at: Any = (*[slice(None)] * (axis + 1), tap)
        places[at] += parts[at]
    return total.astype(parts.dtype, copy=False)


def stretch(x: Expr, axis: int, start: int, length: Dim, fill: Any = 0) -> Expr:
    """`length` elements of an axis, from `start`, with `fill` wherever that is outside it."""
    return stretch_last(x, [start, *[0] * (x.ndim - axis - 1)], [length, *x.shape[axis + 1 :]], fill)


def stretch_last(x: Expr, starts: Sequence[int], lengths: Sequence[Dim], fill: Any = 0) -> Expr:
    """`stretch` along each of the last axes, with one pad for all."""
    builder, lead, steps = x.builder, x.ndim - len(starts), (1,) * x.ndim
    starts, shape = (*[0] * lead, *starts), (*x.shape[:lead], *lengths)
    before, skipped = tuple(max(-start, 0) for start in starts), tuple(max(start, 0) for start in starts)
    whole = tuple(
        size if (start, length) == (0, size) else builder.dim(_longest, size, length, low, high)
        for start, size, length, low, high in zip(starts, x.shape, shape, before, skipped, strict=True)
    )
    if whole != x.shape and fill == 0:
        x = pad(x, starts=before, steps=steps, shape=whole)
    elif whole != x.shape:
        x = update(builder.full(whole, fill, x.dtype), x, starts=before, steps=steps)
    return x if whole == shape else index_maps.slice(x, starts=skipped, steps=steps, shape=shape)


def _longest(size: Any, length: Any, before: Any, skipped: Any) -> Any:
    return (max if isinstance(size, int) else maximum)(size + before, length + skipped)


def _merged(x: Expr, axis: int) -> Expr:
    """An axis and the next, as one."""
    return x.reshape((*x.shape[:axis], x.builder.dim(operator.mul, *x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))


def _overlap_add(parts: Expr, axis: int, dilation: int) -> Expr:
    """For windows that start one element apart."""
    count, size = parts.shape[axis : axis + 2]
    assert isinstance(size, int)
    length, flat = reach(parts, count, size, 1, dilation), without(parts.shape, [axis + 1])
    if size <= _FEW_TERMS:
        taps = (slice_axis(parts, axis + 1, tap, 1).reshape(flat) for tap in range(size))
        return reduce(operator.add, (pad_axis(x, axis, i * dilation, length) for i, x in enumerate(taps)))
    # With the two axes flattened, the terms of one sum are evenly spaced, and so are a window themselves.
    margin = (size - 1) * dilation
    padded = _merged(pad_axis(parts, axis, margin, parts.builder.dim(lambda n: n + margin, length)), axis)
    shifted = slice_axis(padded, axis, size - 1, parts.builder.dim(lambda n: n - (size - 1), padded.shape[axis]))
    terms = replaced(parts.shape, axis, length)
    return windows(shifted, axis=axis, stride=size, dilation=dilation * size - 1, shape=terms).sum([axis + 1])


def _add_blocks(parts: Expr, axis: int, stride: int) -> Expr:
    """The sums of windows, in rows of `stride`. Each block of that many elements of a window lands in one row."""
    count, size = parts.shape[axis : axis + 2]
    assert isinstance(size, int)
    firsts, origin = range(0, size, stride), (0,) * parts.ndim
    shape = (*parts.shape[:axis], reach(parts, count, len(firsts), 1, 1), stride, *parts.shape[axis + 2 :])
    blocks = (slice_axis(parts, axis + 1, first, min(stride, size - first)) for first in firsts)
    placed = (
        pad(block, starts=replaced(origin, axis, row), steps=(1,) * parts.ndim, shape=shape)
        for row, block in enumerate(blocks)
    )
    return reduce(operator.add, placed)


def _decompose_fold(parts: Expr, axis: int, stride: int, dilation: int, shape: Shape) -> Expr:
    count, size = parts.shape[axis : axis + 2]
    assert isinstance(size, int)
    if 0 in parts.shape:
        return parts.builder.full(shape, 0, parts.dtype)
    blocks = -(-size // stride)
    if isinstance(count, int) and count < (blocks if dilation == 1 else size):
        # Windows and taps may change roles, and then an element has fewer terms.
        return _decompose_fold(parts.move_axis(axis, axis + 1), axis, dilation, stride if count > 1 else 1, shape)
    wide = parts.astype(accumulator(parts.dtype)) if size > stride or dilation > 1 else parts
    if dilation > 1 or stride == 1:
        spread = replaced(parts.shape, axis, reach(parts, count, 1, stride, 1))
        wide = pad(wide, starts=(0,) * parts.ndim, steps=replaced((1,) * parts.ndim, axis, stride), shape=spread)
        total = _overlap_add(wide, axis, dilation)
    elif blocks <= _FEW_TERMS:
        total = _merged(_add_blocks(wide, axis, stride), axis)
    else:
        split = (*parts.shape[: axis + 1], blocks, stride, *parts.shape[axis + 2 :])
        total = _merged(_overlap_add(pad_axis(wide, axis + 1, 0, blocks * stride).reshape(split), axis, 1), axis)
    return stretch(total, axis, 0, shape[axis]).astype(parts.dtype)


# Makes two axes of one: result[..., i, j, ...] is x[..., i * stride + j * dilation, ...]. There is at least one window.
windows: Primitive = Primitive(
    "windows",
    _infer_windows,
    _view,
    jvp=linear_jvp("windows"),
    batch=batch_first("windows"),
    transpose=lambda ct, x, shape, **steps: [fold(ct, shape=x.shape, **steps)],
)
fold: Primitive = Primitive(
    "fold",
    _infer_fold,
    _evaluate_fold,
    jvp=linear_jvp("fold"),
    batch=batch_first("fold"),
    transpose=lambda ct, parts, shape, **steps: [windows(ct, shape=parts.shape, **steps)],
    decompose=_decompose_fold,
)

# The operations whose result is its operand under other addresses, and so costs nothing where it is read.
VIEWS = (index_maps.broadcast, index_maps.transpose, index_maps.reshape, index_maps.slice, windows)


def patches(
    x: Expr, counts: Sequence[Dim], window: Ints, strides: Ints, dilations: Ints, padding: Ints, fill: Any = 0
) -> Expr:
    """Windows over the last axes, as `(..., *counts, *window)`. The first starts `padding` elements before the array.

    Whatever lies outside the array, at either end, reads as `fill`.
    """
    lead = x.ndim - len(window)
    axes = list(zip(counts, window, strides, dilations, strict=True))
    x = stretch_last(x, [-before for before in padding], [reach(x, *geometry) for geometry in axes], fill)
    # The last axis goes last, so that the transpose folds it first, and then adds whole rows.
    for axis, (count, size, stride, dilation) in zip(range(lead, x.ndim + len(axes), 2), axes, strict=True):
        shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        x = windows(x, axis=axis, stride=stride, dilation=dilation, shape=shape)
    return x.transpose([*range(lead), *range(lead, x.ndim, 2), *range(lead + 1, x.ndim, 2)])


def add_patches(parts: Expr, sizes: Sequence[Dim], strides: Ints, dilations: Ints, padding: Ints) -> Expr:
    """The transpose of `patches`: zeros whose last axes have `sizes`, with each window added in its place."""
    rank = len(sizes)
    lead = parts.ndim - 2 * rank
    x = parts.transpose([*range(lead), *(lead + axis + half for axis in range(rank) for half in (0, rank))])
    for axis, stride, dilation in reversed(list(zip(range(lead, x.ndim, 2), strides, dilations, strict=True))):
        count, size = x.shape[axis : axis + 2]
        assert isinstance(size, int)
        shape = (*x.shape[:axis], reach(x, count, size, stride, dilation), *x.shape[axis + 2 :])
        x = fold(x, axis=axis, stride=stride, dilation=dilation, shape=shape)
    return stretch_last(x, padding, sizes)
