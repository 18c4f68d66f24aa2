"""The transpose of a depthwise convolution with a stride and small windows, as one formula for every element.

The image is seen as cells of one stride a side, whose elements all look at the same few windows. So it is written once
and in order, where its phases would be written apart and then interleaved.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ops import Expr
from tracegrad.ops.convolution import Sliding
from tracegrad.ops.windows import stretch_last
from tracegrad.passes.convolution.channels import is_channels_last, with_channels_last
from tracegrad.passes.convolution.direct import fixed

_MOST_TERMS = 4  # whose sum is written out
_LONGEST_STRIDE = 4


class _Axis(NamedTuple):
    window: int
    stride: int
    padding: int

    @property
    def nearby(self) -> range:
        """The windows that reach into the first cell. Those of later cells are as many further on."""
        window, stride, padding = self
        return range(-((window - 1 - padding) // stride), (stride - 1 + padding) // stride + 1)

    @property
    def taps(self) -> np.ndarray:
        """Where each element of a cell is in each of the nearby windows, or would be if they were longer."""
        return np.arange(self.stride)[:, None] + self.padding - np.array(self.nearby) * self.stride


def _weights(w: Expr, axes: Sequence[_Axis], is_last: bool) -> Expr:
    """(1, C, *within a cell, *nearby windows), with zeros for the taps that are missing."""
    strides, nearby = tuple(axis.stride for axis in axes), tuple(len(axis.nearby) for axis in axes)
    w, before = w.move_axis(0, 1), tuple(-int(axis.taps.min()) for axis in axes)
    weights = ops.patches(with_channels_last(w) if is_last else w, strides, nearby, (1,) * len(axes), strides, before)
    for at, size in enumerate(nearby, w.ndim):
        weights = ops.slice_axis(weights, at, size - 1, size, step=-1)
    return weights


def _is_tap(axes: Sequence[_Axis]) -> np.ndarray:
    """(*within a cell, *nearby windows)"""
    table = reduce(np.logical_and.outer, ((axis.taps >= 0) & (axis.taps < axis.window) for axis in axes))
    return np.ascontiguousarray(table.transpose([*range(0, table.ndim, 2), *range(1, table.ndim, 2)]))


def image(w: Expr, y: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    (count, channels, *window), strides, ones = fixed(w.shape), sliding.strides, (1,) * (y.ndim - 2)
    axes = [_Axis(*axis) for axis in zip(window, strides, sliding.padding, strict=True)]
    nearby = tuple(len(axis.nearby) for axis in axes)
    is_depthwise = (count, channels) == (sliding.groups, 1) and sliding.dilations == ones
    is_short = 1 < max(strides) <= _LONGEST_STRIDE and math.prod(nearby) <= _MOST_TERMS
    if not (is_depthwise and is_short and all(isinstance(dim, int) for dim in (*shape[2:], *y.shape[2:]))):
        return None
    cells = [-(-length // stride) for length, stride in zip(fixed(shape[2:]), strides, strict=True)]
    grid = (*shape[:2], *(size for pair in zip(cells, strides, strict=True) for size in pair))
    terms, of_cells, within_cell = (*grid, *nearby), range(2, len(grid), 2), range(3, len(grid), 2)
    slopes = ops.patches(y, cells, nearby, ones, ones, tuple(-axis.nearby.start for axis in axes))
    weights = _weights(w, axes, is_channels_last(y)).reshape((count, *strides, *nearby))
    products = slopes.expand(terms, within_cell) * weights.expand(terms, [0, *of_cells])
    # A weight of zero is not enough for a missing tap: it would turn an infinity into NaN.
    kept = ops.select(w.builder.constant(_is_tap(axes)).expand(terms, [0, 1, *of_cells]), products, 0)
    whole = kept.sum(range(len(grid), len(terms))).reshape((*shape[:2], *map(operator.mul, cells, strides)))
    return stretch_last(whole, (0,) * len(axes), shape[2:])
