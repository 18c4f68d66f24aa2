"""Convolutions as plain loops: those of integers, and those with too few filters in a group to fill a vector."""

from __future__ import annotations

import itertools
import math

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import is_float
from tracegrad.ops import Expr
from tracegrad.ops.convolution import Sliding
from tracegrad.passes.convolution.direct import fixed, in_groups, windows

_FEW_FILTERS = 2
_MOST_WRITTEN_OUT = 49  # terms of one sum


def _is_thin(x: Expr, w: Shape, sliding: Sliding) -> bool:
    return not is_float(x.dtype) or fixed(w)[0] // sliding.groups <= _FEW_FILTERS


def _terms(x: Expr, w: Shape, y: Shape, sliding: Sliding) -> Expr:
    """The image's factor of every term: (N, groups, filters of a group, channels of a group, *positions, *window)."""
    parts = windows(x, w, y, sliding)
    return parts.expand((*parts.shape[:2], fixed(w)[0] // sliding.groups, *parts.shape[2:]), [2])


def output(x: Expr, w: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    if not _is_thin(x, w.shape, sliding):
        return None
    rank, pixels = x.ndim - 2, _terms(x, w.shape, shape, sliding)
    weights = in_groups(w, 0, sliding.groups).expand(pixels.shape, [0, *range(4, 4 + rank)])
    summed = [3, *range(4 + rank, pixels.ndim)]
    if math.prod(fixed(w.shape[1:])) > _MOST_WRITTEN_OUT or not is_float(x.dtype):
        return (pixels * weights).sum(summed).reshape(shape)
    total = x.builder.full(shape, 0, x.dtype)
    for tap in itertools.product(*map(range, fixed(w.shape[1:]))):
        total = ops.multiply_add(*(_at(z, summed, tap).reshape(shape) for z in (pixels, weights)), total)
    return total


def _at(x: Expr, axes: list[int], position: tuple[int, ...]) -> Expr:
    for axis, index in zip(axes, position, strict=True):
        x = ops.slice_axis(x, axis, index, 1)
    return x


def filters(x: Expr, y: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    if not _is_thin(x, shape, sliding):
        return None
    rank, pixels = x.ndim - 2, _terms(x, shape, y.shape, sliding)
    slopes = in_groups(y, 1, sliding.groups).expand(pixels.shape, [3, *range(4 + rank, pixels.ndim)])
    return (pixels * slopes).sum([0, *range(4, 4 + rank)]).reshape(shape)
