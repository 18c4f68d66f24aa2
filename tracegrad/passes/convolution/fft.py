"""Convolutions with large windows, as products of the spectra of overlapping tiles.

Of each tile's results, those that did not wrap round are kept. Strides and dilations are undone first, with zeros.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ir.graph import estimated_count
from tracegrad.ops import Builder, Expr
from tracegrad.ops.convolution import FILTERS as BY_FILTERS
from tracegrad.ops.convolution import Convolution, Sliding
from tracegrad.ops.index_maps import Ints
from tracegrad.ops.nested import nested_graph
from tracegrad.ops.windows import reach, stretch_last
from tracegrad.passes.convolution import fft_costs, fourier
from tracegrad.passes.convolution.channels import by_hand
from tracegrad.passes.convolution.direct import fixed, in_groups
from tracegrad.passes.convolution.fourier import Digits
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
from tracegrad.passes.rewrite import Rewriter

_FREQUENCIES, _PARTS = "frequencies", "parts"


def transformed(op: Convolution, a: Expr, b: Expr, sliding: Sliding, shape: Shape, is_forced: bool) -> Expr | None:
    _, w, y = op.by_role([a.shape, b.shape], shape)
    layer = fft_costs.Layer.of(fixed(w), y, sliding, op.role == BY_FILTERS)
    if not is_forced:
        return _if_in_range(op, a, b, sliding, shape) if fft_costs.is_faster(layer) else None
    with by_hand(a.builder):
        tiling = _Tiling(a, fixed(w), y, sliding, fft_costs.cheapest(layer).digits)
        return (tiling.filters if op.role == BY_FILTERS else tiling.output)(a, b)


def _if_in_range(op: Convolution, a: Expr, b: Expr, sliding: Sliding, shape: Shape) -> Expr:
    """A transform would spread a NaN or an infinity over its tile, and could overflow where the plain sum does not."""
    builder, limit = a.builder, float(np.finfo(a.dtype).max) ** 0.25
    assert isinstance(builder, Rewriter)
    sizes = [*dict.fromkeys(dim for dim in (*a.shape, *b.shape, *shape) if isinstance(dim, Value))]
    operands = [*map(builder.size, sizes), a, b]

    def branch(inner: Builder, inputs: Sequence[Expr], algo: str) -> list[Expr]:
        own = tuple(inputs[sizes.index(dim)].value if isinstance(dim, Value) else dim for dim in shape)
        return [op(*inputs[-2:], sliding=sliding._replace(algos=(algo, algo, algo)), shape=own)]

    plain = (nested_graph(builder, operands, branch, algo) for algo in ("direct", "fft"))
    graphs = tuple(type(builder)(builder.rules).rebuild(graph) for graph in plain)
    largest = ops.maximum(*(ops.reduce_max(abs(x), axes=tuple(range(x.ndim))) for x in (a, b)))
    suits, (_, w, y) = largest < limit, op.by_role([a.shape, b.shape], shape)
    # The tiles were chosen for a typical size. A result much shorter than the window would leave them nearly empty.
    for count, size in zip(y[2:], fixed(w[2:]), strict=True):
        if isinstance(count, Value):
            suits &= builder.size(count) >= size // 4
    return builder.apply(ops.cond, [suits.astype(INT64), *operands], {"graphs": graphs})[0]


def _spread(x: Expr, steps: Ints) -> Expr:
    """With zeros between the elements of the last axes."""
    if set(steps) == {1}:
        return x
    lead = x.ndim - len(steps)
    lengths = (reach(x, count, 1, step, 1) for count, step in zip(x.shape[lead:], steps, strict=True))
    return ops.pad(x, starts=(0,) * x.ndim, steps=(*[1] * lead, *steps), shape=(*x.shape[:lead], *lengths))


class _Tiling:
    def __init__(self, like: Expr, w: Ints, y: Shape, sliding: Sliding, digits: Digits) -> None:
        self.w, self.y, self.sliding, self.digits = w, y, sliding, digits
        self.positions, self.taps = positions_and_taps(len(digits))
        self.tiles: list[Hashable] = [IMAGES, *(("block", axis) for axis in self.positions)]
        self.sizes = tuple(map(math.prod, digits))
        self.spans = tuple((size - 1) * step + 1 for size, step in zip(w[2:], sliding.dilations, strict=True))
        self.steps = tuple(size - span + 1 for size, span in zip(self.sizes, self.spans, strict=True))
        self.lengths = [reach(like, count, 1, step, 1) for count, step in zip(y[2:], sliding.strides, strict=True)]
        self.counts = [blocks(like, *axis)[0] for axis in zip(self.lengths, self.steps, strict=True)]
        # Where each filter has one channel, the vectors run along the groups if there are more of those than tiles.
        tiles = estimated_count((y[0], *self.counts), run_time_size=1)
        self.along_groups = w[:2] == (sliding.groups, 1) and sliding.groups > tiles

    def _batch(self, *axes: Hashable) -> list[Hashable]:
        return [*axes, GROUPS] if self.along_groups else [GROUPS, *axes]

    def _spectra(self, x: Named, space: Sequence[Hashable], batch: Sequence[Hashable]) -> Named:
        array = x.ordered([*space, *batch]).array
        lengths, others = fourier.rounded(fixed(array.shape[: len(space)]), self.digits), array.shape[len(space) :]
        array = stretch_last(array, [0] * array.ndim, [*lengths, *others])
        result = fourier.transform(array.reshape((*lengths, ops.element_count(array.builder, others))), self.digits)
        return Named(result.reshape((*result.shape[:2], *others)), [_FREQUENCIES, _PARTS, *batch])

    def _values(self, spectra: Named, space: Sequence[Hashable], lengths: Ints) -> Named:
        x, whole = spectra.array, fourier.rounded(lengths, self.digits)
        others = x.shape[2:]
        x = fourier.inverse(x.reshape((*x.shape[:2], ops.element_count(x.builder, others))), self.digits, whole)
        x = stretch_last(x.reshape((*whole, *others)), [0] * (len(whole) + len(others)), [*lengths, *others])
        return Named(x, [*space, *spectra.axes[2:]])

    def _tile_spectra(self, images: Expr, channels: Hashable, sizes: Ints, padding: Ints) -> Named:
        grouped = in_groups(images, 1, self.sliding.groups)
        parts = ops.patches(grouped, self.counts, sizes, self.steps, (1,) * len(sizes), padding)
        named = Named(parts, [IMAGES, GROUPS, channels, *self.tiles[1:], *self.positions])
        return self._spectra(named, self.positions, self._batch(channels, *self.tiles))

    def output(self, x: Expr, w: Expr) -> Expr:
        sliding = self.sliding
        weights = Named(
            in_groups(_spread(w, sliding.dilations), 0, sliding.groups), [GROUPS, FILTERS, CHANNELS, *self.taps]
        )
        image = self._tile_spectra(x, CHANNELS, self.sizes, sliding.padding)
        filters = self._spectra(weights, self.taps, self._batch(FILTERS, CHANNELS))
        result = self._values(self._correlated(image, filters, [CHANNELS], self.tiles), self.positions, self.steps)
        space = (half for axis in self.positions for half in (("block", axis), axis))
        result = result.ordered([IMAGES, GROUPS, FILTERS, *space])
        for axis, length in zip(self.positions, self.lengths, strict=True):
            result = result.joined(axis, length)
        whole = result.array.reshape((*self.y[:2], *self.lengths))
        return ops.slice(whole, starts=(0,) * whole.ndim, steps=(1, 1, *sliding.strides), shape=self.y)

    def filters(self, x: Expr, y: Expr) -> Expr:
        image = self._tile_spectra(x, CHANNELS, self.sizes, self.sliding.padding)
        slopes = self._tile_spectra(_spread(y, self.sliding.strides), FILTERS, self.steps, (0,) * len(self.steps))
        result = self._values(self._correlated(image, slopes, self.tiles, [CHANNELS]), self.taps, self.spans)
        whole = result.ordered([GROUPS, FILTERS, CHANNELS, *self.taps]).array.reshape((*self.w[:2], *self.spans))
        return ops.slice(whole, starts=(0,) * whole.ndim, steps=(1, 1, *self.sliding.dilations), shape=self.w)

    def _correlated(self, image: Named, other: Named, summed: Sequence[Hashable], kept: Sequence[Hashable]) -> Named:
        """The sums of `image` times the conjugate of `other`, which has the filters."""
        lead, (frequencies, _, *rest) = [_FREQUENCIES, _PARTS], other.array.shape

        def product(a: Named, part: int) -> Named:
            factors = ops.slice_axis(other.array, 1, part, 1).reshape((frequencies, *rest))
            b = Named(factors, [_FREQUENCIES, *other.axes[2:]])
            if self.along_groups:
                return sum_of_products(a, b, [*lead, FILTERS, CHANNELS, *self.tiles, GROUPS], summed)
            left = _matrices(b, [_FREQUENCIES, GROUPS], [FILTERS], summed)
            right = _matrices(a, [*lead, GROUPS], summed, kept)
            result = ops.dot(left.expand((frequencies, 2, *left.shape[1:]), [1]), right)
            return Named(result.reshape((*result.shape[:-1], *map(a.size, kept))), [*lead, GROUPS, FILTERS, *kept])

        first, axes = product(image, 0)
        second, _ = product(Named(fourier.swapped(image.array, 1), image.axes), 1)
        signs = first.builder.constant(np.array([1, -1], first.dtype))
        return Named(first + second * signs.expand(first.shape, [0, *range(2, first.ndim)]), axes)


def _matrices(x: Named, batch: Sequence[Hashable], rows: Sequence[Hashable], columns: Sequence[Hashable]) -> Expr:
    sides = (ops.element_count(x.array.builder, [*map(x.size, axes)]) for axes in (rows, columns))
    return x.ordered([*batch, *rows, *columns]).array.reshape((*map(x.size, batch), *sides))
