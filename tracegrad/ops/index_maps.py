"""Operations that only move elements: broadcast, transpose, reshape, slice, pad and concatenate; and iota."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Shape, Type, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import maximum
from tracegrad.ops.expr import Expr
from tracegrad.ops.primitive import Linear, Primitive, batch_first, linear_jvp, require

Ints = tuple[int, ...]


def without(shape: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    """`shape`, or any list with an entry for each axis, less these `axes`."""
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    """`items`, with `item` at position `axis`."""
    return (*items[:axis], item, *items[axis + 1 :])


def long_axes(shape: Shape) -> list[int]:
    """Those whose length is not known to be 1."""
    return [axis for axis, dim in enumerate(shape) if dim != 1]


def element_count(builder: Builder, dims: Sequence[Dim]) -> Dim:
    return builder.dim(lambda *sizes: reduce(operator.mul, sizes) if sizes else 1, *dims)


def span(builder: Builder, start: Dim, stop: Dim) -> Dim:
    """The length of `range(start, stop)`."""
    return builder.dim(lambda a, b: max(b - a, 0) if isinstance(a, int) else maximum(b - a, 0), start, stop)


def require_axes(axes: Ints, rank: int) -> None:
    if list(axes) != [axis for axis in range(rank) if axis in axes]:
        require(False, f"axes {axes} are not ascending axes of rank {rank}")


def _fixed(*dims: Any) -> bool:
    return {int}.issuperset(map(type, dims))


iota = Primitive("iota", lambda shape: Type(INT64, shape), lambda shape: np.arange(shape[0], dtype=INT64))


def _infer_broadcast(x: Value, shape: Shape, axes: Ints) -> Type:
    require_axes(axes, len(shape))
    require(without(shape, axes) == x.shape, "broadcast only adds axes")
    return Type(x.dtype, shape)


# `axes` are the new axes of the result.
broadcast = Primitive(
    "broadcast",
    _infer_broadcast,
    lambda x, shape, axes: np.broadcast_to(np.expand_dims(x, axes), shape),
    jvp=linear_jvp("broadcast"),
    batch=batch_first("broadcast"),
    transpose=lambda ct, x, shape, axes: [ct.sum(axes)],
)


def _infer_transpose(x: Value, order: Ints) -> Type:
    require(sorted(order) == list(range(len(x.shape))), f"{order} is not an order of the operand's axes")
    return Type(x.dtype, tuple(x.shape[axis] for axis in order))


def inverse_order(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


transpose = Primitive(
    "transpose",
    _infer_transpose,
    lambda x, order: x.transpose(order),
    jvp=linear_jvp("transpose"),
    batch=batch_first("transpose"),
    transpose=lambda ct, x, order: [ct.transpose(inverse_order(order))],
)


def _infer_reshape(x: Value, shape: Any) -> Type:
    if _fixed(*x.shape, *shape):
        require(math.prod(shape) == math.prod(x.shape), "reshape keeps the number of elements")  # type: ignore[arg-type]
    return Type(x.dtype, shape)


reshape = Primitive(
    "reshape",
    _infer_reshape,
    lambda x, shape: x.reshape(shape),
    jvp=linear_jvp("reshape"),
    batch=batch_first("reshape"),
    transpose=lambda ct, x, shape: [ct.reshape(x.shape)],
)


# A window of a whole array has, along each axis, its i-th element at start + i * step. Steps may be negative.


def _require_window(whole: Any, starts: Any, steps: Ints, window: Any) -> None:
    require(len(whole) == len(starts) == len(steps) == len(window), "a window needs one entry an axis")
    for size, start, step, count in zip(whole, starts, steps, window, strict=True):
        if _fixed(size, start, count) and count:
            require(step != 0 and 0 <= start < size and 0 <= start + (count - 1) * step < size, "window out of range")


def as_slices(starts: Ints, steps: Ints, window: Ints) -> tuple[Any, ...]:
    stops = (start + step * count for start, step, count in zip(starts, steps, window, strict=True))
    return tuple(
        builtins.slice(start, stop if stop >= 0 else None, step) if count else builtins.slice(0, 0)
        for start, stop, step, count in zip(starts, stops, steps, window, strict=True)
    )


def _infer_slice(x: Value, starts: Shape, steps: Ints, shape: Shape) -> Type:
    _require_window(x.shape, starts, steps, shape)
    return Type(x.dtype, shape)


def _infer_pad(x: Value, starts: Shape, steps: Ints, shape: Shape) -> Type:
    _require_window(shape, starts, steps, x.shape)
    return Type(x.dtype, shape)


def _evaluate_pad(x: np.ndarray, starts: Ints, steps: Ints, shape: Ints) -> np.ndarray:
    whole = np.zeros(shape, x.dtype)
    whole[as_slices(starts, steps, x.shape)] = x
    return whole


# `slice` takes a window of `shape` out of its operand; `pad` puts its operand into a window of zeros of `shape`.
slice: Primitive = Primitive(
    "slice",
    _infer_slice,
    lambda x, starts, steps, shape: x[as_slices(starts, steps, shape)],
    jvp=linear_jvp("slice"),
    batch=batch_first("slice"),
    transpose=lambda ct, x, starts, steps, shape: [pad(ct, starts=starts, steps=steps, shape=x.shape)],
)
pad: Primitive = Primitive(
    "pad",
    _infer_pad,
    _evaluate_pad,
    jvp=linear_jvp("pad"),
    batch=batch_first("pad"),
    transpose=lambda ct, x, starts, steps, shape: [slice(ct, starts=starts, steps=steps, shape=x.shape)],
)


def slice_axis(x: Expr, axis: int, start: Dim, count: Dim, step: int = 1) -> Expr:
    starts, steps = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, step)
    return slice(x, starts=starts, steps=steps, shape=replaced(x.shape, axis, count))


def pad_axis(x: Expr, axis: int, start: Dim, length: Dim) -> Expr:
    starts = replaced((0,) * x.ndim, axis, start)
    return pad(x, starts=starts, steps=(1,) * x.ndim, shape=replaced(x.shape, axis, length))


def _infer_concatenate(*parts: Value, axis: int, shape: Any) -> Type:
    require(all(part.dtype == parts[0].dtype for part in parts), "concatenated parts differ in dtype")
    require(all(without(part.shape, [axis]) == without(shape, [axis]) for part in parts), "parts differ in shape")
    lengths: list[Any] = [part.shape[axis] for part in parts]
    require(not _fixed(shape[axis], *lengths) or sum(lengths) == shape[axis], "parts do not fill the result")
    return Type(parts[0].dtype, shape)


def _concatenate_jvp(tangents: Sequence[Expr | None], out: Expr, *parts: Expr, **params: Any) -> Expr:
    return concatenate(
        *(part.full_like(0) if t is None else t for t, part in zip(tangents, parts, strict=True)), **params
    )


def _transpose_concatenate(ct: Expr, *parts: Expr | Linear, axis: int, shape: Shape) -> list[Expr | None]:
    cotangents: list[Expr | None] = []
    start: Dim = 0
    for part in parts:
        cotangents.append(slice_axis(ct, axis, start, part.shape[axis]) if isinstance(part, Linear) else None)
        start = ct.builder.dim(operator.add, start, part.shape[axis])
    return cotangents


concatenate: Primitive = Primitive(
    "concatenate",
    _infer_concatenate,
    lambda *parts, axis, shape: np.concatenate(parts, axis),
    jvp=_concatenate_jvp,
    batch=batch_first("concatenate"),
    transpose=_transpose_concatenate,
)


def join(parts: Sequence[Expr], axis: int) -> Expr:
    """`concatenate`, with the result's shape worked out."""
    length = parts[0].builder.dim(lambda *lengths: reduce(operator.add, lengths), *(p.shape[axis] for p in parts))
    return concatenate(*parts, axis=axis, shape=replaced(parts[0].shape, axis, length))
