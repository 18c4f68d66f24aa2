"""Convolutions as plain loops: those of integers, and those with too few filters in a group to fill a vector.

Each is one sum of products, whose axes are put in the order that its loops should have: the results, the terms of one,
a few neighbouring results that share their loads, and the axis that the lanes of a vector run along.
The GPU has no such tiles: there each thread makes one result, by a formula if the terms are few.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from tracegrad import ops
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import is_float
from tracegrad.ir.graph import estimated_count
from tracegrad.ops import Expr
from tracegrad.ops.convolution import Sliding
from tracegrad.ops.windows import reach, stretch_last
from tracegrad.passes.convolution.channels import by_hand, is_channels_last, mark_channels_last
from tracegrad.passes.convolution.direct import fixed, in_groups
from tracegrad.passes.convolution.named import (
    CHANNELS,
    FILTERS,
    GROUPS,
    IMAGES,
    Named,
    blocks,
    positions_and_taps,
    sum_of_products,
)

_LANES = 8
_NEIGHBOURS = 7  # with as many weights, their totals fill sixteen registers
_MOST_TOTALS = 12
_CACHE_LINE, _MANY_TAPS = 64, 25
_MOST_WRITTEN_OUT = 49  # terms, on the GPU
_SHORT_SUM = 8  # terms, which become a formula with no loop
_LONG_ROW = 1024  # elements, of which several stay in the first-level cache


def _spaced(x: Expr, starts: Sequence[int], lengths: Sequence[Dim], taps: int) -> Expr:
    """`stretch_last`, with gaps between the rows if those under a window would fall into a few sets of the cache."""
    (length,), line = fixed(x.shape[-1:]), _CACHE_LINE // x.dtype.itemsize
    if taps < _MANY_TAPS or length % (4 * line):
        return stretch_last(x, starts, lengths)
    return ops.slice_axis(stretch_last(x, starts, [*lengths[:-1], length + line]), x.ndim - 1, 0, length)


def _windows(x: Expr, counts: Shape, window: Sequence[int], sliding: Sliding, lanes: Hashable) -> Named:
    """The copy that padding makes has the `lanes` innermost."""
    positions, taps = positions_and_taps(len(window))
    image = Named(in_groups(x, 1, sliding.groups), [IMAGES, GROUPS, CHANNELS, *positions])
    if lanes not in positions:
        image = image.ordered([IMAGES, *positions, CHANNELS if lanes == GROUPS else GROUPS, lanes])
    first, after = image.axes.index(positions[0]), [1] * 2 * (lanes not in positions)
    x, axes = image.array, list(zip(counts, window, sliding.strides, sliding.dilations, strict=True))
    lengths = [*(reach(x, *axis) for axis in axes), *x.shape[first + len(axes) :]]
    starts, names = [*(-before for before in sliding.padding), *[0] * len(after)], [*image.axes]
    if lanes in positions and min(starts) < 0 and isinstance(lengths[-1], int):
        lengths[-1] += -lengths[-1] % _LANES  # so that the copy's rows start at whole vectors
    is_copied = lanes == GROUPS and any(starts)
    x = _spaced(x, starts, lengths, math.prod(window)) if is_copied else stretch_last(x, starts, lengths)
    for at, (count, size, stride, dilation) in reversed(list(enumerate(axes, first))):
        shape = (*x.shape[:at], count, size, *x.shape[at + 1 :])
        x = ops.windows(x, axis=at, stride=stride, dilation=dilation, shape=shape)
        names.insert(at + 1, taps[at - first])
    return Named(x, names)


def _lanes(operands: Sequence[Expr], w: Shape, sliding: Sliding, tiled: bool) -> Hashable | None:
    """The axis to vectorise along, or None where a contraction is faster."""
    (count, channels, *window), groups = fixed(w), sliding.groups
    most_filters = 2 if not tiled else _LANES if channels <= _LANES // 2 else _LANES // 2
    if is_float(operands[0].dtype) and count // groups > most_filters:
        return None
    if any(map(is_channels_last, operands)) and max(groups, channels) >= _LANES // 2:
        return GROUPS if groups >= min(channels, _LANES) else CHANNELS
    return ("position", len(window) - 1)


def _block(length: Dim, most: int) -> int:
    """The size of block that wastes least, counting one element's work for each block."""
    if not isinstance(length, int):
        return max(min(most, 4), 1)
    return min(range(max(most, 1), 0, -1), key=lambda size: -(-length // size) * (size + 1))


def output(x: Expr, w: Expr, sliding: Sliding, shape: Shape, tiled: bool = True) -> Expr | None:
    if (lanes := _lanes([x], w.shape, sliding, tiled)) is None:
        return None
    with by_hand(x.builder):
        result = _output(x, w, sliding, shape, lanes, tiled)
    return mark_channels_last(result) if lanes in (GROUPS, CHANNELS) and shape[1] != 1 else result


def _output(x: Expr, w: Expr, sliding: Sliding, shape: Shape, lanes: Hashable, tiled: bool) -> Expr:
    (count, channels, *window), (positions, taps) = fixed(w.shape), positions_and_taps(x.ndim - 2)
    filters, lengths = count // sliding.groups, dict(zip(positions, shape[2:], strict=True))
    is_planar, length = lanes in positions, channels * math.prod(window)
    is_long = tiled and length > _SHORT_SUM and math.prod(window) > 1
    # Neighbours lie along the last axis of the image that the lanes leave free.
    near = (positions[:-1] if is_planar else positions)[-1:]
    sizes = {axis: _block(lengths[axis], _NEIGHBOURS // filters) if is_long else 1 for axis in near}
    if is_planar and tiled:
        sizes[lanes] = _row(shape[-1], is_long, len(window))
    cuts = {axis: blocks(x, lengths[axis], size) for axis, size in sizes.items()}
    pixels = _windows(x, tuple(cuts[a][1] if a in cuts else lengths[a] for a in positions), window, sliding, lanes)
    split = [axis for axis, size in sizes.items() if size > 1]
    for axis in split:
        pixels = pixels.split(axis, sizes[axis], cuts[axis][0])
    weights = Named(in_groups(w, 0, sliding.groups), [GROUPS, FILTERS, CHANNELS, *taps])
    places = [("block", axis) if axis in split else axis for axis in positions]
    outer = [IMAGES, GROUPS, *places] if is_planar else [IMAGES, *places, GROUPS]
    terms = [CHANNELS, *([taps[-1], *taps[:-1]] if is_planar else taps)]  # the last runs the way that neighbours do
    tile = [*(axis for axis in near if axis in split), FILTERS]
    if filters > _MOST_TOTALS:
        outer.insert(2 if is_planar else len(outer), tile.pop())
    order = [*(axis for axis in (*outer, *terms, *tile) if axis != lanes), lanes]
    if lanes == GROUPS and tiled:
        rows, axes = weights.ordered(order)
        weights = Named(_spaced(rows, [0], rows.shape[-1:], length), axes)
    is_formula = not tiled and length <= _MOST_WRITTEN_OUT and is_float(x.dtype)
    total = sum_of_products(pixels, weights, order, terms, is_formula)
    for axis in split:
        total = total.joined(axis, lengths[axis])
    if is_planar:
        return total.ordered([IMAGES, GROUPS, FILTERS, *positions]).array.reshape(shape)
    last = total.ordered([IMAGES, *positions, GROUPS, FILTERS]).array.reshape((shape[0], *shape[2:], count))
    return last.move_axis(last.ndim - 1, 1)


def _row(length: Dim, is_long: bool, rank: int) -> int:
    """The size of the blocks that the lanes run along, or 1 to leave rows as they are.

    A short row grows to whole vectors. A long signal is cut, for the cache and the threads.
    """
    if not isinstance(length, int):
        return 1
    if rank == 1 and length > 4 * _LONG_ROW:
        return _LONG_ROW
    return length + -length % _LANES if is_long and length % _LANES and _LANES // 2 < length < 8 * _LANES else 1


def filters(x: Expr, y: Expr, sliding: Sliding, shape: Shape, tiled: bool = True) -> Expr | None:
    if (lanes := _lanes([x, y], shape, sliding, tiled)) is None:
        return None
    with by_hand(x.builder):
        return _filters(x, y, sliding, shape, lanes)


def _filters(x: Expr, y: Expr, sliding: Sliding, shape: Shape, lanes: Hashable) -> Expr:
    (_, _, *window), (positions, taps) = fixed(shape), positions_and_taps(x.ndim - 2)
    slopes = Named(in_groups(y, 1, sliding.groups), [IMAGES, GROUPS, FILTERS, *positions])
    size = _block(window[-1], min(_NEIGHBOURS + 1, _MOST_TOTALS * sliding.groups // fixed(shape)[0]))
    count = -(-window[-1] // size)
    pixels = _windows(x, y.shape[2:], [*window[:-1], count * size], sliding, lanes).split(taps[-1], size, count)
    own = [axis for axis in (CHANNELS, *taps[:-1], ("block", taps[-1]), taps[-1], FILTERS) if axis != lanes]
    extents = fixed(tuple((slopes if axis == FILTERS else pixels).size(axis) for axis in own))
    cut = next(i for i in range(len(own) + 1) if math.prod(extents[i:]) <= _MOST_TOTALS)
    # Each band of an image has totals of its own, so that it is read from the cache and threads share the bands.
    area = estimated_count(y.shape[2:], _LONG_ROW)
    parts: list[Hashable] = [IMAGES] if area >= math.prod(window) else []
    if parts and (height := _band(y.shape[2:], math.prod(window), lanes in positions)):
        pixels, slopes = (z.split(positions[0], height, fixed(y.shape[2:3])[0] // height) for z in (pixels, slopes))
        parts.append(("block", positions[0]))
    terms = [axis for axis in (IMAGES, *positions) if axis not in parts]
    outer = [*parts[:1], GROUPS, *parts[1:]] if lanes in positions else [*parts, GROUPS]
    order = [*(axis for axis in (*outer, *own[:cut], *terms, *own[cut:]) if axis != lanes), lanes]
    sums = sum_of_products(pixels, slopes, order, terms)
    total = Named(sums.array.sum(map(sums.axes.index, parts)), [axis for axis in sums.axes if axis not in parts])
    return total.joined(taps[-1], window[-1]).ordered([GROUPS, FILTERS, CHANNELS, *taps]).array.reshape(shape)


def _band(space: Shape, taps: int, is_planar: bool) -> int | None:
    """The height of bands that divide the first axis evenly, if there are any of a useful size."""
    if not all(isinstance(dim, int) for dim in space):
        return None
    length, *rest = fixed(space)
    least = -(-max(4 * _LONG_ROW if is_planar else 96, 2 * taps) // math.prod(rest))
    return next((height for height in range(least, min(length // 2, 8 * least) + 1) if length % height == 0), None)
