"""Dilated 2-D convolutions as plain ones, where that lets Winograd's algorithm in.

The pixels that lie a whole number of dilations apart make a small image of their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ops import Expr
from tracegrad.ops.convolution import FILTERS, OUTPUT, Sliding
from tracegrad.ops.index_maps import Ints
from tracegrad.ops.windows import stretch_last
from tracegrad.passes.convolution import winograd
from tracegrad.passes.convolution.channels import by_hand, mark_channels_last
from tracegrad.passes.convolution.direct import fixed

_MOST_WASTE = 1.3  # from making the small images all one size


def _plain(x: Expr, w: Shape, y: Shape, sliding: Sliding, role: int) -> tuple[Shape, Sliding] | None:
    """The shape of the small images' results, and how windows slide over those images once they are padded."""
    if x.ndim != 4 or sliding.dilations == (1, 1) or not all(isinstance(side, int) for side in y[2:]):
        return None
    sides = [-(-side // step) for side, step in zip(fixed(y[2:]), sliding.dilations, strict=True)]
    if math.prod((*sides, *sliding.dilations)) > _MOST_WASTE * math.prod(fixed(y[2:])):
        return None
    small = (ops.element_count(x.builder, (y[0], *sliding.dilations)), y[1], *sides)
    plain = sliding._replace(dilations=(1, 1), padding=(0, 0))
    return (small, plain) if winograd.suits(x, w, small, plain, role) else None


def _dealt(x: Expr, small: Shape, margin: int, padding: Sequence[int], dilations: Ints) -> Expr:
    """The small images, with their channels innermost."""
    (height, width), (down, across) = (side + margin for side in fixed(small[2:])), dilations
    with by_hand(x.builder):
        starts = [*(-before for before in padding), 0]
        whole = stretch_last(x.move_axis(1, 3), starts, [height * down, width * across, x.shape[1]])
        parts = whole.reshape((x.shape[0], height, down, width, across, x.shape[1])).transpose([0, 2, 4, 1, 3, 5])
        return parts.reshape((small[0], height, width, x.shape[1])).move_axis(3, 1)


def output(x: Expr, w: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    if not (found := _plain(x, w.shape, shape, sliding, OUTPUT)):
        return None
    (small, plain), (down, across) = found, sliding.dilations
    result = ops.conv(_dealt(x, small, 2, sliding.padding, sliding.dilations), w, sliding=plain, shape=small)
    count, height, width = fixed(small[1:])
    with by_hand(x.builder):
        parts = result.move_axis(1, 3).reshape((shape[0], down, across, height, width, count))
        whole = parts.transpose([0, 3, 1, 4, 2, 5]).reshape((shape[0], height * down, width * across, count))
        result = stretch_last(whole, (0, 0, 0), (*shape[2:], count)).move_axis(3, 1)
    return mark_channels_last(result)


def filters(x: Expr, y: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    if not (found := _plain(x, shape, y.shape, sliding, FILTERS)):
        return None
    (small, plain), dilations = found, sliding.dilations
    if any(side % step for side, step in zip(fixed(y.shape[2:]), dilations, strict=True)):
        return None  # zeros added to `y` would turn an infinity in `x` into NaN
    images, slopes = _dealt(x, small, 2, sliding.padding, dilations), _dealt(y, small, 0, (0, 0), dilations)
    return ops.conv_filters(images, slopes, sliding=plain, shape=shape)
