"""The transposed convolution, as convolutions with no stride.

Under a stride of s, only every s-th tap reaches any one element of the image. So the image is s interleaved phases,
and each is a convolution with those taps, reversed. Phases with as many taps share one, as more filters. No zeros are
put between the elements or the taps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Dim, Shape
from tracegrad.ops import Builder, Expr
from tracegrad.ops.convolution import IMAGE, Sliding
from tracegrad.ops.index_maps import Ints
from tracegrad.ops.windows import reach, stretch_last
from tracegrad.passes.convolution.direct import fixed, in_groups

_MOST_WASTE = 2.5


class _Phases(NamedTuple):
    """Neighbouring phases of one axis, whose padded image is seen as rows of `stride` elements."""

    first_tap: int
    phases: int
    taps: int  # in each
    tap_step: int
    dilation: int  # of their convolution,
    padding: int  # and what it adds before its operand
    column: int  # where their results go
    row: int
    rows: Dim


def _rows_before(builder: Builder, length: Dim, offset: int, stride: int) -> Dim:
    """ceil((length + offset) / stride), or 0."""
    if isinstance(length, int):
        return max(-(-(length + offset) // stride), 0)
    if (offset, stride) == (0, 1):
        return length
    return builder.dim(lambda n: ops.maximum(ops.floor_divide(n + (offset + stride - 1), stride), 0), length)


def _phases(builder: Builder, length: Dim, size: int, stride: int, dilation: int, padding: int) -> Iterator[_Phases]:
    period, step = stride // math.gcd(stride, dilation), dilation // math.gcd(stride, dilation)
    firsts = range(min(period, size))
    for _, run in itertools.groupby(firsts, lambda tap: len(range(tap, size, period)) if dilation == 1 else tap):
        first, *others = run
        taps, (shift, column) = len(range(first, size, period)), divmod(first * dilation, stride)
        row = -((column + len(others) - padding) // stride)  # the first with an element inside the image
        rows = _rows_before(builder, length, padding - column - row * stride, stride)
        before = (taps - 1) * step + shift - row
        yield _Phases(first, 1 + len(others), taps, period, step, before, column, row - padding // stride, rows)


def _padded_once(y: Expr, axes: Sequence[Sequence[_Phases]]) -> tuple[Expr, list[list[_Phases]]]:
    """With the zeros that any of the phases reads, so that they need no copy each."""
    starts, lengths, moved = [], [], []
    for axis in axes:
        before = max(part.padding for part in axis)
        ends = fixed(tuple(reach(y, part.rows, part.taps, 1, part.dilation) for part in axis))
        starts.append(-before)
        lengths.append(before + max(end - part.padding for end, part in zip(ends, axis, strict=True)))
        moved.append([part._replace(padding=part.padding - before) for part in axis])
    return stretch_last(y, starts, lengths), moved


def _convolved(w: Expr, y: Expr, sliding: Sliding, phases: Sequence[_Phases]) -> Expr:
    """(N, C, rows, phases, rows, phases...)"""
    firsts, counts, taps, tap_steps, dilations, padding, _, _, rows = zip(*phases, strict=True)
    rank, groups, (count, per_group) = len(phases), sliding.groups, fixed(w.shape[:2])
    parts = ops.patches(w, counts, taps, (1,) * rank, tap_steps, tuple(-first for first in firsts))
    for axis, size in enumerate(taps, 2 + rank):
        parts = ops.slice_axis(parts, axis, size - 1, size, step=-1)
    order = [0, *range(3, 3 + rank), 2, 1, *range(3 + rank, 3 + 2 * rank)]
    channels = groups * math.prod(counts) * per_group
    filters = in_groups(parts, 0, groups).transpose(order).reshape((channels, count // groups, *taps))
    plain = Sliding((1,) * rank, dilations, padding, groups, (None, None, sliding.algos[IMAGE]))
    result = ops.conv(y, filters, sliding=plain, shape=(y.shape[0], channels, *rows))
    result = result.reshape((y.shape[0], groups, *counts, per_group, *rows))
    pairs = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    result = result.transpose([0, 1, 2 + rank, *pairs])
    return result.reshape((y.shape[0], groups * per_group, *result.shape[3:]))


def _by_windows(w: Expr, y: Expr, sliding: Sliding, shape: Shape) -> Expr:
    """Each element of `y` makes its whole window, and the windows are added up."""
    (count, per_group, *window), rank, groups = fixed(w.shape), y.ndim - 2, sliding.groups
    channels, ones = groups * math.prod(window) * per_group, (1,) * rank
    filters = in_groups(w, 0, groups).transpose([0, *range(3, 3 + rank), 2, 1])
    filters = filters.reshape((channels, count // groups, *ones))
    plain = Sliding(ones, ones, (0,) * rank, groups)
    parts = ops.conv(y, filters, sliding=plain, shape=(y.shape[0], channels, *y.shape[2:]))
    parts = parts.reshape((y.shape[0], groups, *window, per_group, *y.shape[2:]))
    parts = parts.transpose([0, 1, *range(2 + rank, parts.ndim), *range(2, 2 + rank)])
    return ops.add_patches(parts, shape[2:], *sliding[:3]).reshape(shape)


def _waste(y: Shape, image: Shape, strides: Ints) -> float:
    """How many times too many products the phases make, where `y` is so short that they mostly read its padding."""
    axes = zip(y[2:], image[2:], strides, strict=True)
    return math.prod(-(-n // step) / m for m, n, step in axes if isinstance(m, int) and isinstance(n, int))


def image(w: Expr, y: Expr, sliding: Sliding, shape: Shape) -> Expr:
    # Along an axis with one window any stride will do, and the window's own length gives each phase one tap.
    lone = zip(y.shape[2:], fixed(w.shape[2:]), sliding.strides, sliding.dilations, strict=True)
    builder, strides = w.builder, tuple(size if count == gap == 1 else step for count, size, step, gap in lone)
    sliding = sliding._replace(strides=strides)
    if _waste(y.shape, shape, strides) > _MOST_WASTE:
        return _by_windows(w, y, sliding, shape)
    axes = [list(_phases(builder, *axis)) for axis in zip(shape[2:], fixed(w.shape[2:]), *sliding[:3], strict=True)]
    if set(strides) == {1}:
        return _convolved(w, y, sliding, [only for (only,) in axes]).reshape(shape)
    skipped = [before % stride for before, stride in zip(sliding.padding, strides, strict=True)]
    rows = [_rows_before(builder, *axis) for axis in zip(shape[2:], skipped, strides, strict=True)]
    grid = builder.full((*shape[:2], *itertools.chain(*zip(rows, strides, strict=True))), 0, w.dtype)
    axes = [[part for part in axis if part.rows != 0] for axis in axes]
    if all(axes) and all(isinstance(dim, int) for dim in (*y.shape[2:], *shape[2:])):
        y, axes = _padded_once(y, axes)
    for phases in itertools.product(*axes):
        starts = (0, 0, *(start for axis in phases for start in (axis.row, axis.column)))
        grid = ops.update(grid, _convolved(w, y, sliding, phases), starts=starts, steps=(1,) * grid.ndim)
    padded = grid.reshape((*shape[:2], *(ops.element_count(builder, axis) for axis in zip(rows, strides, strict=True))))
    return ops.slice(padded, starts=(0, 0, *skipped), steps=(1,) * padded.ndim, shape=shape)
