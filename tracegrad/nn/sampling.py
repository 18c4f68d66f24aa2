"""The spatial transformer: grids of coordinates, and images sampled at them."""

from __future__ import annotations

from typing import Any

from tracegrad import ops
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import INT64, DType, accumulator
from tracegrad.nn.arguments import checked_shape, shaped
from tracegrad.nn.geometry import require_size
from tracegrad.numpy.rules.operands import along, array, floating, positions, promote
from tracegrad.ops import Expr
from tracegrad.ops.labels import SpatialTransform
from tracegrad.trace import Tracer, current_trace, lift, traceable, wrap
from tracegrad.transforms.library import labelled


@traceable
def affine_grid(theta: Any, size: Any, *, align_corners: bool = True) -> Tracer:
    """The points `theta @ (x, y, 1)`, as (N, *size, 2), for `theta` (N, 2, 3) and an even grid over [-1, 1].

    -1 and 1 are the centres of the corner pixels, or without `align_corners` their outer edges.
    """
    theta = floating(theta)
    theta = shaped(theta, (*(theta.shape or (1,))[:1], 2, 3), "theta")
    across, down = _affine(theta.astype(accumulator(theta.dtype)), _grid_size(size), align_corners)
    return wrap(ops.join([each.reshape((*each.shape, 1)) for each in (across, down)], 3).astype(theta.dtype))


@traceable
def grid_sample(images: Any, grid: Any, *, align_corners: bool = True) -> Tracer:
    """`images` (N, C, H, W), interpolated bilinearly at the points (x, y) of `grid` (N, h, w, 2): (N, C, h, w).

    Images are zero outside their bounds, so an infinite coordinate gives 0. A NaN gives NaN.
    """
    images, grid = _operands(images, grid)
    if grid.ndim != 4:
        raise ValueError(f"a grid has shape (N, h, w, 2), not {grid.shape}")
    grid = shaped(grid, (images.shape[0], *grid.shape[1:3], 2), f"a grid for images of shape {images.shape}")
    across, down = (ops.slice_axis(grid, 3, i, 1).reshape(grid.shape[:3]) for i in (0, 1))
    return wrap(_sampled(images, across, down, align_corners))


@traceable
def spatial_transform(images: Any, theta: Any, size: Any = None, *, align_corners: bool = True) -> Tracer:
    """`grid_sample(images, affine_grid(theta, size))`. By default the result has the images' own `size`."""
    images, theta = _operands(images, theta)
    theta = shaped(theta, (images.shape[0], 2, 3), f"theta for images of shape {images.shape}")
    height, width = images.shape[2:] if size is None else _grid_size(size)
    if not (align_corners and isinstance(height, int) and isinstance(width, int)):
        return _transformed(images, theta, (height, width), align_corners)
    fixed = (height, width)
    return labelled(
        SpatialTransform(fixed), lambda x, t: _transformed(lift(x), lift(t), fixed, True), [wrap(images), wrap(theta)]
    )


def _transformed(images: Expr, theta: Expr, size: Shape, align_corners: bool) -> Tracer:
    across, down = _affine(theta.astype(accumulator(theta.dtype)), size, align_corners)
    return wrap(_sampled(images, across, down, align_corners))


def _operands(images: Any, coordinates: Any) -> list[Expr]:
    images, coordinates = map(floating, promote(array(images), array(coordinates)))
    if images.ndim != 4:
        raise ValueError(f"images to sample have shape (N, C, H, W), not {images.shape}")
    for size in images.shape[2:]:
        require_size(images, size, 1, f"images of shape {images.shape} have no pixels to sample")
    return [images, coordinates]


def _grid_size(size: Any) -> Shape:
    dims = checked_shape(size)
    if len(dims) != 2:
        raise ValueError(f"size must be a height and a width, not {dims}")
    return dims


def _evenly_spaced(count: Dim, dtype: DType, align_corners: bool) -> Expr:
    last = current_trace().size(count) - 1
    steps = ops.maximum(last, 1) if align_corners else last + 1
    return (2 * positions((count,), 0) - last).astype(dtype) / steps.astype(dtype)


def _affine(theta: Expr, size: Shape, align_corners: bool) -> tuple[Expr, Expr]:
    """The two coordinates, each as (N, *size)."""
    shape = (theta.shape[0], *size)
    y, x = (along(_evenly_spaced(shape[axis], theta.dtype, align_corners), axis, shape) for axis in (1, 2))

    def entry(row: int, column: int) -> Expr:
        one = ops.slice(theta, starts=(0, row, column), steps=(1, 1, 1), shape=(shape[0], 1, 1))
        return along(one.reshape(shape[:1]), 0, shape)

    across, down = (entry(row, 0) * x + (entry(row, 1) * y + entry(row, 2)) for row in (0, 1))
    return across, down


def _neighbours(coordinate: Expr, size: Dim, axis: int, align_corners: bool) -> tuple[Expr, Expr, Expr]:
    """An index that is safe to read, whether it is the real one, and its weight; each as (N, 2, 2, h, w).

    The pixels on either side of the coordinate lie along `axis`, which is 1 or 2.
    """
    count = coordinate.builder.size(size)
    extent = count.astype(coordinate.dtype)
    place = (coordinate + 1) * ((extent - 1) / 2) if align_corners else (coordinate + 1) * (extent / 2) - 0.5
    is_near = (place > -2) & (place < extent + 1)
    first = ops.floor(ops.select(is_near, place, -2))
    shape = (coordinate.shape[0], 2, 2, *coordinate.shape[1:])
    fraction = ops.select(is_near | ops.isnan(coordinate), place - first, 0).expand(shape, [1, 2])
    side = positions(shape, axis)
    index = first.astype(INT64).expand(shape, [1, 2]) + side
    weight = ops.select(side > 0, fraction, 1 - fraction)
    return ops.minimum(ops.maximum(index, 0), count - 1), (index >= 0) & (index < count), weight


def _sampled(images: Expr, across: Expr, down: Expr, align_corners: bool) -> Expr:
    wide = accumulator(images.dtype)
    row, has_row, row_weight = _neighbours(down.astype(wide), images.shape[2], 1, align_corners)
    column, has_column, column_weight = _neighbours(across.astype(wide), images.shape[3], 2, align_corners)
    found = ops.gather(images.astype(wide).move_axis(1, 3), positions(row.shape, 0), row, column)
    inside, weight = (x.expand(found.shape, [5]) for x in (has_row & has_column, row_weight * column_weight))
    return (ops.select(inside, found, 0) * weight).sum([1, 2]).move_axis(3, 1).astype(images.dtype)
