"""3-D convolutions as 2-D ones, where that lets Winograd's algorithm in.

Each plane of the result is an image of its own, whose channels are those of all the planes under its window.
"""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ops import Expr
from tracegrad.ops.convolution import FILTERS, OUTPUT, Sliding
from tracegrad.ops.index_maps import Ints
from tracegrad.ops.windows import reach, stretch_last
from tracegrad.passes.convolution import winograd
from tracegrad.passes.convolution.channels import by_hand
from tracegrad.passes.convolution.direct import fixed


def _flat(x: Expr, w: Shape, y: Shape, sliding: Sliding, role: int) -> tuple[Ints, Shape, Sliding] | None:
    """The shapes of the 2-D filters and result, and how those slide over padded images."""
    if x.ndim != 5:
        return None
    count, channels, depth, *window = fixed(w)
    flat_w, flat_y = (count, depth * channels, *window), (ops.element_count(x.builder, (y[0], y[2])), count, *y[3:])
    flat = sliding._replace(strides=sliding.strides[1:], dilations=sliding.dilations[1:], padding=(0, 0))
    return (flat_w, flat_y, flat) if winograd.suits(x, flat_w, flat_y, flat, role) else None


def _stacked(x: Expr, w: Shape, y: Shape, sliding: Sliding) -> Expr:
    """(N * planes, depth * C, H, W), padded and with its channels innermost."""
    window = fixed(w[2:])
    lengths = [reach(x, *axis) for axis in zip(y[2:], window, sliding.strides, sliding.dilations, strict=True)]
    with by_hand(x.builder):
        padded = stretch_last(x.move_axis(1, 4), [*(-before for before in sliding.padding), 0], [*lengths, w[1]])
        shape = (y[0], y[2], window[0], *padded.shape[2:])
        planes = ops.windows(padded, axis=1, stride=sliding.strides[0], dilation=sliding.dilations[0], shape=shape)
        images, channels = (ops.element_count(x.builder, dims) for dims in (shape[:2], w[1:3]))
        return planes.move_axis(2, 4).reshape((images, *lengths[1:], channels)).move_axis(3, 1)


def output(x: Expr, w: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    if not (found := _flat(x, w.shape, shape, sliding, OUTPUT)):
        return None
    flat_w, flat_y, flat = found
    result = ops.conv(
        _stacked(x, w.shape, shape, sliding), w.move_axis(1, 2).reshape(flat_w), sliding=flat, shape=flat_y
    )
    return result.move_axis(1, 3).reshape((shape[0], *shape[2:], shape[1])).move_axis(4, 1)


def filters(x: Expr, y: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    if not (found := _flat(x, shape, y.shape, sliding, FILTERS)):
        return None
    flat_w, (images, count, *sides), flat = found
    slopes = y.move_axis(1, 4).reshape((images, *sides, count)).move_axis(3, 1)
    result = ops.conv_filters(_stacked(x, shape, y.shape, sliding), slopes, sliding=flat, shape=flat_w)
    return result.reshape((count, shape[2], shape[1], *shape[3:])).move_axis(2, 1)
