"""Pooling over the last axes of an array."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import INT64, DType, accumulator, bounds, is_float
from tracegrad.nn.arguments import require_choice
from tracegrad.nn.geometry import margins, per_axis, require_size, require_windows_fit, whole_windows, window_shape
from tracegrad.numpy.rules.formulas import flat_at_zero
from tracegrad.numpy.rules.operands import along, array, floating, positions, require_real
from tracegrad.numpy.rules.reductions import in_loop_dtype
from tracegrad.ops import Expr
from tracegrad.ops.labels import Pooling
from tracegrad.trace import Tracer, lift, traceable, wrap
from tracegrad.transforms.library import labelled

_MODES = ("max", "sum", "l2", "average_inc_pad", "average_exc_pad")


@traceable
def pool(
    x: Any, window: Any, stride: Any = None, *, padding: Any = 0, mode: str = "max", ceil_mode: bool = False
) -> Tracer:
    """Reduces each window over the last `len(window)` axes. A single number is a window over all but the first two.

    `mode` is "max", "sum", "l2", "average_inc_pad" or "average_exc_pad". `stride` defaults to the window, and `padding`
    is as in `conv`. With `ceil_mode`, what is left at the end of an axis makes a last, partial window.
    """
    require_choice(mode, _MODES, "mode")
    x = array(x)
    if mode != "sum":
        require_real(f"{mode} pooling", x)
    if mode != "max":
        x = in_loop_dtype(np.add.reduce, x, None) if mode == "sum" else floating(x)
    how = _plan(x, window, stride, padding, mode, ceil_mode)
    return labelled(how, lambda x: wrap(_pooled(lift(x), how)), [wrap(x)])


@traceable
def pool_argmax(x: Any, window: Any, stride: Any = None, *, padding: Any = 0, ceil_mode: bool = False) -> Tracer:
    """Where the first maximum of each of `pool`'s windows is, as an index into the pooled axes of `x`, flattened."""
    require_real("pool_argmax", x := array(x))
    how = _plan(x, window, stride, padding, "max", ceil_mode)
    counts = _counts(x, how)
    sizes, nowhere = x.shape[x.ndim - len(counts) :], bounds(INT64)[1]
    places = x.builder.iota(ops.element_count(x.builder, sizes)).reshape(sizes)
    parts, axes = _parts(x, how, counts, bounds(x.dtype)[0])
    found = ops.equal(parts, ops.reduce_max(parts, axes=axes).expand(parts.shape, axes))
    if is_float(x.dtype):
        found |= ops.isnan(parts)
    return wrap(ops.reduce_min(ops.select(found, _parts(places, how, counts, nowhere)[0], nowhere), axes=axes))


def _plan(x: Expr, window: Any, stride: Any, padding: Any, mode: str, ceil_mode: bool) -> Pooling:
    """All checks are made here, so that they hold for a library's call too."""
    window = window_shape(window, x)
    strides = window if stride is None else per_axis(stride, len(window), "stride")
    how = Pooling(mode, window, strides, margins(padding, x, window, strides), bool(ceil_mode))
    sizes = x.shape[x.ndim - len(window) :]
    needs_elements = mode in ("max", "average_exc_pad")
    if needs_elements and any(max(ends) >= size for ends, size in zip(how.padding, window, strict=True)):
        raise ValueError(
            f"with mode {mode!r} the padding {how.padding} must be smaller than the window {window}, "
            "or a window could hold nothing else"
        )
    if needs_elements or ceil_mode:
        for size in sizes:
            require_size(x, size, 1, f"axes of sizes {sizes} have no elements to pool")
    if not ceil_mode:
        require_windows_fit(x, window, how.padding)
    return how


def _counts(x: Expr, how: Pooling) -> Shape:
    """The number of windows along each axis."""
    axes = zip(x.shape[x.ndim - len(how.window) :], how.window, how.strides, how.padding, strict=True)
    if how.ceil_mode:
        return tuple(_ceil_count(x, *axis) for axis in axes)
    return tuple(whole_windows(x, size, window - sum(ends), stride) for size, window, stride, ends in axes)


def _ceil_count(x: Expr, size: Dim, window: int, stride: int, padding: tuple[int, int]) -> Dim:
    """As many windows as cover the padded axis, unless the last would start after the array's end."""
    before, after = padding
    covering, last_inside = before + after - window + stride - 1, before - 1
    latest_start = min(covering, max(last_inside, before + after - window))  # less `size`
    if isinstance(size, int):
        return max((size + latest_start) // stride + 1, 1)
    return x.builder.dim(lambda n: ops.maximum(ops.floor_divide(n + latest_start, stride) + 1, 1), size)


def _parts(x: Expr, how: Pooling, counts: Shape, fill: Any = 0) -> tuple[Expr, tuple[int, ...]]:
    """The windows, and the axes that run within one."""
    before = tuple(low for low, _ in how.padding)
    parts = ops.patches(x, counts, how.window, how.strides, (1,) * len(counts), before, fill)
    # With the last count innermost, a stored gradient of the windows has rows long enough for vectors.
    return parts.move_axis(x.ndim - 1, parts.ndim - 1), tuple(range(x.ndim - 1, parts.ndim - 1))


def _pooled(x: Expr, how: Pooling) -> Expr:
    counts = _counts(x, how)
    if how.mode == "max":
        return _maxima(x, how, counts)
    wide = x.astype(accumulator(x.dtype))
    parts, axes = _parts(wide, how, counts)
    if how.mode == "l2":
        return flat_at_zero(ops.sqrt, ops.integer_power(parts, exponent=2).sum(axes)).astype(x.dtype)
    total = parts.sum(axes)
    if how.mode != "sum":
        total = total / _occupancy(x, how, counts, wide.dtype, with_padding=how.mode == "average_inc_pad")
    return total.astype(x.dtype)


def _maxima(x: Expr, how: Pooling, counts: Shape) -> Expr:
    parts, axes = _parts(x, how, counts, bounds(x.dtype)[0])
    best = ops.reduce_max(parts, axes=axes)
    if not is_float(x.dtype) or not (how.ceil_mode or any(map(any, how.padding))):
        return best
    # Where the maximum is -inf, padding ties with it. This factor leaves -inf alone, and restores the padding's share.
    factor = math.prod(how.window) / _occupancy(x, how, counts, accumulator(x.dtype), with_padding=False)
    return (best.astype(factor.dtype) * ops.select(ops.equal(best, -math.inf), factor, 1)).astype(x.dtype)


def _occupancy(x: Expr, how: Pooling, counts: Shape, dtype: DType, *, with_padding: bool) -> Expr:
    """How many elements each window holds. What hangs over the end of the padding never counts."""
    whole, total = 1, None
    axes = zip(x.shape[x.ndim - len(counts) :], how.window, how.strides, how.padding, strict=True)
    for axis, (size, window, stride, (before, after)) in enumerate(axes):
        if not how.ceil_mode and (with_padding or before == after == 0):
            whole *= window
            continue
        low, high = (-before, x.builder.size(size) + after) if with_padding else (0, x.builder.size(size))
        starts = positions((counts[axis],), 0) * stride - before
        held = along((ops.minimum(starts + window, high) - ops.maximum(starts, low)).astype(dtype), axis, counts)
        total = held if total is None else total * held
    return x.builder.full((), whole, dtype) if total is None else total * whole
