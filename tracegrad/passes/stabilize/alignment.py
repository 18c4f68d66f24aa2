"""Tells whether a reduction, once moved about, still lines up with the rows that it was taken over."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Dim, Node, Shape, Value
from tracegrad.ops import Builder, Expr
from tracegrad.ops.index_maps import without
from tracegrad.ops.reduction import Axes
from tracegrad.passes.stabilize.reading import Seen, see

# For each axis of an array that is longer than 1, the axis that it has become. None if it was cut, picked or merged.
Places = list[int | None]


def long_axes(shape: Shape) -> Places:
    return [axis for axis, dim in enumerate(shape) if dim != 1]


def follow(places: Places, moves: Sequence[Node]) -> Places:
    for move in moves:
        destinations = _destinations(move)
        places = [destinations.get(place) for place in places]
    return places


def after_reducing(places: Places, axes: Axes) -> Places:
    return [None if place is None or place in axes else place - sum(a < place for a in axes) for place in places]


def _destinations(move: Node) -> dict[int | None, int | None]:
    before, after, params = move.inputs[0].shape, move.outputs[0].shape, move.params
    if move.op is ops.broadcast:
        return dict(enumerate(without(range(len(after)), params["axes"])))
    if move.op is ops.transpose:
        return {axis: place for place, axis in enumerate(params["order"])}
    if move.op is ops.slice:
        return {axis: axis for axis, dim in enumerate(before) if dim == after[axis] and params["steps"][axis] == 1}
    if move.op is ops.gather:
        indices = move.inputs[1:]
        counted = [_counting_axis(index, dim) for index, dim in zip(indices, before, strict=False)]
        return dict(enumerate([*counted, *range(len(indices[0].shape), len(after))]))
    if [dim for dim in before if dim != 1] == [dim for dim in after if dim != 1]:
        return dict(zip(long_axes(before), long_axes(after), strict=True))
    return {}


def _counting_axis(index: Value, length: Dim) -> int | None:
    """The axis along which `index` is `arange(length)`, if there is one."""
    seen = see(Expr(Builder(), index))
    core = seen.core.value
    for axis, dim in enumerate(core.shape):
        if dim == length and (seen.op is ops.iota or (isinstance(core, Constant) and _counts(core.array, axis))):
            return follow([axis], seen.moves)[0]
    return None


def _counts(array: np.ndarray, axis: int) -> bool:
    return bool((np.moveaxis(array, axis, -1) == np.arange(array.shape[axis])).all())


def pick_of(x: Seen, logits: Seen, reduced: Seen) -> Callable[[Expr], Expr] | None:
    """The moves that take `logits` to `x`, if each element of `x` meets its own row's entry of `reduced`.

    `reduced` is a reduction of an array that is shaped like `logits`.
    """
    if x.key[: len(logits.key)] != logits.key:
        return None
    pick = x._replace(moves=x.moves[len(logits.moves) :])
    axes, shape = reduced.core.params["axes"], reduced.source.shape
    rows: Places = [axis for axis in long_axes(shape) if axis not in axes]
    places = follow(rows, pick.moves)
    return pick.carry if None not in places and places == follow(after_reducing(rows, axes), reduced.moves) else None
