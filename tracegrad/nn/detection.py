"""For detecting objects: pooling over regions of interest, and non-maximum suppression."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import INT64, accumulator, is_float
from tracegrad.nn.geometry import per_axis, with_fixed
from tracegrad.numpy.rules.operands import array, cast, floating, integer, require_all, require_real
from tracegrad.numpy.rules.sizes import product
from tracegrad.ops import Expr
from tracegrad.trace import Tracer, lift, traceable, wrap
from tracegrad.transforms.loops import fori_loop, while_loop

_FARTHEST = 2.0**31  # of a corner, in pixels, so that the edges of bins cannot overflow
Edges = tuple[Expr, Expr]  # along one axis, where each bin starts and stops


def _columns(rows: Expr, name: str, meaning: str) -> list[Expr]:
    if rows.ndim != 2 or (rows := with_fixed(rows, [1])).shape[1] != 5:
        raise ValueError(f"{name} must have shape (n, 5), with rows {meaning}, not {rows.shape}")
    return [ops.slice_axis(rows, 1, i, 1).reshape(rows.shape[:1]) for i in range(5)]


@traceable
def roi_pool(x: Any, rois: Any, output_size: Any, spatial_scale: Any = 1.0, *, return_argmax: bool = False) -> Any:
    """The largest element in each bin of each region of `x` (N, C, H, W), as an array (regions, C, *output_size).

    A row of `rois` is (image, x1, y1, x2, y2). Corners are included, after they are multiplied by `spatial_scale` and
    rounded, halves away from zero. A bin outside the image gives 0. The argmax is `row * W + column`, or -1 for such a
    bin; of equal elements it is the first, which gets the gradient.
    """
    x, regions = array(x), ops.stop_gradient(floating(rois))
    require_real("roi_pool", x)
    if x.ndim != 4:
        raise ValueError(f"roi_pool needs images of shape (N, C, H, W), not {x.shape}")
    bins = per_axis(output_size, 2, "output_size")
    image, *corners = _columns(regions.astype(accumulator(regions.dtype)), "rois", "(image, x1, y1, x2, y2)")
    images, channels, height, width = x.shape
    is_image = (image >= 0) & (image < x.builder.size(images).astype(image.dtype)) & ops.equal(image, ops.floor(image))
    message = f"a region is in image {{}}, which is not a whole number in range for shape {x.shape}"
    image = ops.check(
        ops.select(abs(image) < _FARTHEST, image, -1).astype(INT64), is_image, error=IndexError, message=message
    )
    x1, y1, x2, y2 = (_pixel(corner * cast(spatial_scale, corner.dtype)) for corner in corners)

    # Channels go last, where a whole vector of them shares each address. A spare pixel of zeros serves the empty bins.
    area, grid = product([height, width]), (image.shape[0], *bins)
    pixels = ops.pad_axis(x.reshape((images, channels, area)), 2, 0, x.builder.dim(lambda n: n + 1, area))
    pixels = pixels.transpose([0, 2, 1])
    rows = [edge.expand(grid, [2]) for edge in _edges(y1, y2, bins[0], x.builder.size(height))]
    columns = [edge.expand(grid, [1]) for edge in _edges(x1, x2, bins[1], x.builder.size(width))]
    shape, spare = (*grid, channels), x.builder.size(area)
    search = (ops.stop_gradient(pixels) if is_float(x.dtype) else pixels, image.expand(grid, [1, 2]))
    argmax = _first_largest(*map(wrap, (*search, *rows, *columns, x.builder.size(width), spare)))
    channel = x.builder.iota(channels).expand(shape, [0, 1, 2])
    pooled = ops.gather(pixels, image.expand(shape, [1, 2, 3]), argmax, channel)
    results = [wrap(each.move_axis(3, 1)) for each in (pooled, ops.select(argmax < spare, argmax, -1))]
    return tuple(results) if return_argmax else results[0]


def _pixel(corner: Expr) -> Expr:
    is_near = abs(corner) < _FARTHEST
    require_all(is_near, ValueError, "the corners of regions must be finite, and within 2**31 pixels of the image")
    corner = ops.select(is_near, corner, 0)
    whole = ops.trunc(corner)
    return (whole + ops.trunc(2 * (corner - whole))).astype(INT64)


def _edges(first: Expr, last: Expr, bins: int, limit: Expr) -> Edges:
    """In integers, since a rounded quotient could put an edge on the wrong side of a pixel."""
    shape, number = (first.shape[0], bins), first.builder.iota(bins)
    first, size = first.expand(shape, [1]), ops.maximum(last - first + 1, 1).expand(shape, [1])
    start, stop = ops.floor_divide(number * size, bins), ops.floor_divide((number + 1) * size + (bins - 1), bins)
    return ops.minimum(ops.maximum(first + start, 0), limit), ops.minimum(ops.maximum(first + stop, 0), limit)


def _first_largest(pixels: Tracer, image: Tracer, *edges_and_sizes: Tracer) -> Expr:
    """All bins are searched at once, a pixel of each at a time. One that has run out stays on its last."""
    top, bottom, left, right, width, spare = edges_and_sizes
    across, area = right - left, (bottom - top) * (right - left)

    def visit(step: Any) -> tuple[Tracer, Tracer]:
        down, along = np.divmod(np.minimum(step, area - 1), np.maximum(across, 1))
        place = lift(np.where(area > 0, (top + down) * width + left + along, spare))
        values = ops.gather(lift(pixels), lift(image), place)
        return wrap(values), wrap(place.expand(values.shape, [3]))

    def improve(step: Tracer, best: tuple[Tracer, Tracer]) -> tuple[Any, ...]:
        candidate = visit(step)
        wins = ~(candidate[0] <= best[0]) & (best[0] == best[0])  # the first NaN wins, as in np.argmax
        return tuple(np.where(wins, new, old) for new, old in zip(candidate, best, strict=True))

    return lift(fori_loop(1, np.max(area, initial=1), improve, visit(0))[1])


@traceable
def nms(detections: Any, threshold: Any, *, normalized: bool = False, size: int | None = None) -> Tracer:
    """Non-maximum suppression: the int64 indices of the rows (x1, y1, x2, y2, score) that are kept, best first.

    A box is dropped if its score is 0, or if its intersection over union with a better one that is kept exceeds
    `threshold`. Of equal scores the earlier is better, and NaN is the worst. Sides count both end pixels, unless
    `normalized`. The result has a run-time size, or with `size` that many entries, of which the unused are -1.

    Each box that is kept takes one pass over all, and the memory is linear.
    """
    rows = ops.stop_gradient(floating(detections))
    *corners, scores = _columns(rows.astype(accumulator(rows.dtype)), "detections", "(x1, y1, x2, y2, score)")
    builder, (count,) = rows.builder, scores.shape
    room = count if size is None else integer(size)
    if isinstance(room, int) and room < 0:
        raise ValueError(f"size must be at least 0, not {room}")
    unused = wrap(builder.full((room,), -1, INT64))
    if 0 in (count, room):
        return unused
    order = ops.ranked(ops.argsort, -scores)
    x1, y1, x2, y2, score = (wrap(ops.gather(column, order)) for column in (*corners, scores))
    end_pixel, limit = 0 if normalized else 1, wrap(cast(threshold, scores.dtype))
    areas = (x2 - x1 + end_pixel) * (y2 - y1 + end_pixel)
    rank, original, total, most = map(wrap, (builder.iota(count), order, builder.size(count), builder.size(room)))

    def first(pending: Tracer) -> Any:
        return np.min(np.where(pending, rank, total), initial=np.iinfo(INT64).max)

    def keep_best(state: tuple[Any, ...]) -> tuple[Any, ...]:
        best, found, pending, kept = state
        width, height = (
            np.maximum(np.minimum(high, high[best]) - np.maximum(low, low[best]) + end_pixel, 0)
            for low, high in ((x1, x2), (y1, y2))
        )
        shared = width * height
        pending = pending & (rank > best) & ~(shared / (areas[best] + areas - shared) > limit)
        kept[found] = original[best]
        return first(pending), found + 1, pending, kept

    start = (first(score != 0), np.int64(0), score != 0, unused)
    kept = while_loop(lambda state: (state[0] < total) & (state[1] < most), keep_best, start)[-1]
    return kept[kept >= 0] if size is None else kept
