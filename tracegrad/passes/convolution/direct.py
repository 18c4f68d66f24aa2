"""A convolution as one contraction of its windows, with a column for each filter."""

from __future__ import annotations

import math

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ops import Expr
from tracegrad.ops.convolution import Sliding
from tracegrad.ops.index_maps import Ints
from tracegrad.passes.convolution.channels import by_hand

_FILTERS_PER_PIXEL = 4


def fixed(dims: Shape) -> Ints:
    """`dims`, which the caller knows to hold no run-time size."""
    assert all(isinstance(dim, int) for dim in dims)
    return dims  # type: ignore[return-value]


def in_groups(x: Expr, axis: int, groups: int) -> Expr:
    """With an axis of channels split into (groups, channels of a group)."""
    (channels,) = fixed(x.shape[axis : axis + 1])
    return x.reshape((*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :]))


def windows(x: Expr, w: Shape, y: Shape, sliding: Sliding) -> Expr:
    """(N, groups, channels of a group, *positions, *window)"""
    parts = ops.patches(x, y[2:], fixed(w[2:]), sliding.strides, sliding.dilations, sliding.padding)
    return in_groups(parts, 1, sliding.groups)


def output(x: Expr, w: Expr, sliding: Sliding, shape: Shape, **method: str) -> Expr:
    rank = x.ndim - 2
    positions, window = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    a = windows(x, w.shape, shape, sliding).transpose([1, 0, *positions, 2, *window])
    return ops.contract(a, in_groups(w, 0, sliding.groups).move_axis(1, rank + 2), **method).move_axis(rank + 1, 1)


def filters(x: Expr, y: Expr, sliding: Sliding, shape: Shape, **method: str) -> Expr:
    rank = x.ndim - 2
    positions, window = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    a = windows(x, shape, y.shape, sliding).transpose([1, *window, 2, 0, *positions])
    b = in_groups(y, 1, sliding.groups).transpose([1, 0, *positions, 2])
    return ops.contract(a, b, **method).transpose([rank + 1, rank, *range(rank)])


def many_filters(x: Expr, y: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    """With a row for each filter. Where pixels are few, copying their windows costs less than turning the result."""
    (count, *per_filter), rank = fixed(shape), x.ndim - 2
    pixels, positions = ops.element_count(x.builder, (y.shape[0], *y.shape[2:])), range(3, 3 + rank)
    if sliding.groups > 1 or not isinstance(pixels, int) or _FILTERS_PER_PIXEL * pixels > count:
        return None
    with by_hand(x.builder):
        b = windows(x, shape, y.shape, sliding).transpose([1, 0, *positions, 2, *range(3 + rank, 3 + 2 * rank)])
        a = in_groups(y, 1, 1).transpose([1, 2, 0, *positions])
        return ops.contract(a, b.reshape((*b.shape[: 2 + rank], math.prod(per_filter)))).reshape(shape)
