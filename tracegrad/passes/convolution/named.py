"""Arrays whose axes go by name, for rules that move many axes about."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import without
from tracegrad.passes.convolution.direct import fixed

# Besides these, an axis is ("position", i) or ("tap", i), or ("block", axis) once that has been split.
IMAGES, GROUPS, FILTERS, CHANNELS = "images", "groups", "filters", "channels"


def positions_and_taps(rank: int) -> tuple[list[Hashable], list[Hashable]]:
    return [("position", i) for i in range(rank)], [("tap", i) for i in range(rank)]


def blocks(x: Expr, length: Dim, size: int) -> tuple[Dim, Dim]:
    """How many blocks of `size` cover a length, and their own length."""
    if size == 1:
        return length, length
    if isinstance(length, int):
        return -(-length // size), length + -length % size
    count = ops.floor_divide(x.builder.size(length) + (size - 1), size).value
    return count, ops.element_count(x.builder, (count, size))


class Named(NamedTuple):
    array: Expr
    axes: Sequence[Hashable]

    def size(self, axis: Hashable) -> Dim:
        return self.array.shape[self.axes.index(axis)]

    def ordered(self, axes: Sequence[Hashable]) -> Named:
        own = [axis for axis in axes if axis in self.axes]
        return Named(self.array.transpose(map(self.axes.index, own)), own)

    def split(self, axis: Hashable, size: int, count: Dim) -> Named:
        """Into `count` blocks of `size`."""
        x, at = self.array, self.axes.index(axis)
        parts = ops.windows(x, axis=at, stride=size, dilation=1, shape=(*x.shape[:at], count, size, *x.shape[at + 1 :]))
        return Named(parts, [*self.axes[:at], ("block", axis), *self.axes[at:]])

    def joined(self, axis: Hashable, length: Dim) -> Named:
        """The first `length` elements of an axis that was split."""
        block, axes = ("block", axis), [other for other in self.axes if other != ("block", axis)]
        at = axes.index(axis)
        x = self.ordered([*axes[:at], block, *axes[at:]]).array
        whole = ops.element_count(x.builder, x.shape[at : at + 2])
        return Named(ops.slice_axis(x.reshape((*x.shape[:at], whole, *x.shape[at + 2 :])), at, 0, length), axes)


def sum_of_products(
    a: Named, b: Named, order: Sequence[Hashable], summed: Sequence[Hashable], written_out: bool = False
) -> Named:
    """The terms have their axes in the given `order`."""
    order = [axis for axis in order if axis in a.axes or axis in b.axes]
    shape = tuple((a if axis in a.axes else b).size(axis) for axis in order)
    left, right = (
        x.ordered(order).array.expand(shape, [i for i, axis in enumerate(order) if axis not in x.axes]) for x in (a, b)
    )
    axes, kept = [order.index(axis) for axis in summed], [axis for axis in order if axis not in summed]
    if not written_out:
        return Named((left * right).sum(sorted(axes)), kept)
    total = left.builder.full(without(shape, axes), 0, left.dtype)
    for term in itertools.product(*(range(size) for size in fixed(tuple(shape[axis] for axis in axes)))):
        factors = [left, right]
        for axis, index in zip(axes, term, strict=True):
            factors = [ops.slice_axis(x, axis, index, 1) for x in factors]
        total = ops.multiply_add(*(x.reshape(total.shape) for x in factors), total)
    return Named(total, kept)
