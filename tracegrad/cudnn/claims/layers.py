"""Pooling, batch norm, local response normalisation and the spatial transformer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracegrad import ops
from tracegrad.cudnn import routines
from tracegrad.cudnn.claims.arranging import Around, without_bfloat16
from tracegrad.cudnn.claims.convolution import fills
from tracegrad.cudnn.claims.policy import Claim, Policy
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import accumulator
from tracegrad.ops import Expr, labels
from tracegrad.ops.index_maps import without
from tracegrad.ops.library import Label


class Site(NamedTuple):
    """A `library` node."""

    policy: Policy
    label: Label
    operands: Sequence[Expr]  # the function's own
    shape: Shape | None  # of its first result, unless this is a gradient that has no cotangent for that

    def claim(self, what: str, fuses: bool = False) -> Claim | None:
        return self.policy.claim(what, self.label.function, self.operands, fuses)


class Layer(NamedTuple):
    """Results may be left in a wider dtype, and with axes joined."""

    forward: Callable[[], Sequence[Expr]]
    backward: Callable[..., Sequence[Expr] | None] | None = None  # takes a cotangent or None for each result


def pooling(site: Site) -> Layer | None:
    how, (x,), shape, rank = site.label.function, site.operands, site.shape, len(site.label.function.window)
    if how.mode == "l2" or not 1 <= rank <= 3 or shape is None or 0 in shape:
        return None
    if not all(_pads_alike(how, axis, x.shape[axis], shape[axis]) for axis in range(-rank, 0)):
        return None
    # Tied maxima share the gradient, which cuDNN gives to one. Ours is then needed anyway, and it finds the maxima too.
    if not (claim := site.claim("pooling", fuses=how.mode == "max")):
        return None
    lead = (1, 1, *x.shape[:-rank])
    images = (ops.element_count(x.builder, lead[:-1]), lead[-1])
    whole, pooled = (*images, *x.shape[-rank:]), (*images, *shape[-rank:])
    settings = how.mode, how.window, how.strides, tuple(before for before, _ in how.padding)

    def forward() -> list[Expr]:
        return claim.call(routines.Pool(*settings), [without_bfloat16(x).reshape(whole)], pooled)

    def backward(dy: Expr) -> list[Expr]:
        return claim.call(routines.Pool(*settings, backward=True), [without_bfloat16(dy).reshape(pooled)], whole)

    return Layer(forward, None if how.mode == "max" else backward)


def _pads_alike(how: labels.Pooling, axis: int, size: Dim, count: Dim) -> bool:
    """Whether the windows are the same with the first end's padding at both."""
    window, stride, (before, after) = how.window[axis], how.strides[axis], how.padding[axis]
    if not 0 <= before < window or after < 0:
        return False
    if before == after and not how.ceil_mode:
        return True
    may_overhang = how.ceil_mode and how.mode == "average_inc_pad" and after < before
    return not may_overhang and fills(size, count, window, stride, before)


def batch_norm(site: Site) -> Layer | None:
    how, (x, *given) = site.label.function, site.operands
    # With known statistics it is elementwise.
    if not how.axes or x.dtype != accumulator(x.dtype) or not (claim := site.claim("batch norm", not how.training)):
        return None
    around = Around(x, without(range(x.ndim), how.axes))
    outer, channels, inner = shape = around.shape
    channels_last = inner == 1 and len(how.axes) > 1 and how.axes == tuple(range(len(how.axes)))
    if channels_last:  # with all those axes in the batch, cuDNN would give each channel a single thread
        shape = (x.shape[0], ops.element_count(x.builder, x.shape[1 : len(how.axes)]), channels)
    joined, small = around.joined(x).reshape(shape), [each.reshape((channels,)) for each in given]

    def call(stage: str, operands: Sequence[Expr], statistics: int) -> list[Expr]:
        routine = routines.Normalize(stage, how.eps, channels_last)
        first, *rest = claim.call(routine, [joined, *operands], shape, *[(channels,)] * statistics)
        return [around.restored(first), *rest]

    def forward() -> list[Expr]:
        y, mean, _, unbiased = call("training", small, 3)
        count = x.builder.size(ops.element_count(x.builder, (outer, inner))).astype(x.dtype)
        return [y, mean, unbiased * ((count - 1) / count)]

    def backward(dy: Expr | None, *of_statistics: Expr | None) -> list[Expr] | None:
        if dy is None or any(each is not None for each in of_statistics):
            return None
        _, mean, inverse, _ = call("training", small, 3)
        return call("backward", [around.joined(dy).reshape(shape), small[0], mean, inverse], 2)

    return Layer(forward, backward) if how.training else Layer(lambda: call("inference", small, 0))


def local_response(site: Site) -> Layer | None:
    how, (x,) = site.label.function, site.operands
    # Of an even number of neighbours, cuDNN takes one fewer before the element than we do.
    if how.size % 2 == 0 or not (claim := site.claim("local response normalisation")):
        return None
    around, wide = Around(x, [1]), accumulator(x.dtype)  # cuDNN would round alpha to the dtype
    joined = around.joined(x.astype(wide))

    def forward() -> list[Expr]:
        return claim.call(routines.Respond(how), [joined], around.shape)

    def backward(dy: Expr) -> list[Expr]:
        operands = [*forward(), around.joined(dy.astype(wide)), joined]
        return claim.call(routines.Respond(how, backward=True), operands, around.shape)

    return Layer(forward, backward)


def spatial_transform(site: Site) -> Layer | None:
    size = site.label.function.size
    # A single point has no spacing, and cuDNN does not say where it puts it.
    if min(size) < 2 or not (claim := site.claim("spatial transform")):
        return None
    x, theta = (each.astype(accumulator(each.dtype)) for each in site.operands)  # half floats are too coarse for a grid
    (grid,) = claim.call(routines.Grid(), [theta], (x.shape[0], *size, 2))

    def backward(dy: Expr) -> list[Expr]:
        dx, dgrid = claim.call(routines.Sample(backward=True), [x, grid, dy.astype(x.dtype)], x.shape, grid.shape)
        return [dx, *claim.call(routines.Grid(backward=True), [dgrid], theta.shape)]

    def forward() -> list[Expr]:
        return claim.call(routines.Sample(), [x, grid], (*x.shape[:2], *size))

    return Layer(forward, None if site.policy.deterministic else backward)  # which adds atomically
