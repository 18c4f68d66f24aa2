"""Tells whether a reduction, once moved about, still lines up with the rows that it was taken over."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Dim, Node, Value
from tracegrad.ops import Builder, Expr
from tracegrad.ops.index_maps import long_axes, without
from tracegrad.ops.reduction import Axes
from tracegrad.passes.stabilize.reading import Seen, see

# For each axis of an array that is longer than 1, the axis that it has become. None if it was cut, picked or merged.
Places = Sequence[int | None]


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
    seen = _unchecked(see(Expr(Builder(), index)))
    core = seen.core.value
    for axis, dim in enumerate(core.shape):
        if dim == length and (seen.op is ops.iota or (isinstance(core, Constant) and counts(core.array, axis))):
            return follow([axis], seen.moves)[0]
    return None


def _unchecked(index: Seen) -> Seen:
    """An index before it was checked and its negative entries wrapped around. Neither changes an `arange`."""
    if index.op is ops.select:
        negative, _, given = index.inputs
        match negative.made_by(ops.less):
            case [x, zero] if x.value is given.value and zero.uniform == 0:
                index = index.operands[2]
    return index.operands[0] if index.op is ops.check else index


def counts(array: np.ndarray, axis: int) -> bool:
    return bool((array.swapaxes(axis, -1) == np.arange(array.shape[axis])).all())


def normalised(op: ops.Primitive, x: Seen, logits: Seen, reduced: Seen) -> Expr | None:
    """The elements of `op(logits)`, a softmax or its logarithm, that `x` picks from the logits.

    `reduced` is a reduction over an array shaped like `logits`. None unless each element of `x` meets its own row's.
    """
    if x.core.value is not logits.core.value:
        return None
    shared = sum(1 for _ in takewhile(bool, map(operator.eq, x.key[1:], logits.key[1:])))
    common, pick = x._replace(moves=x.moves[:shared]), x._replace(moves=x.moves[shared:])
    rearranged, reduced_axes = logits.moves[shared:], reduced.core.params["axes"]
    places = dict(zip(long_axes(common.shape), follow(long_axes(common.shape), rearranged), strict=True))
    if None in places.values() or any(move.op not in (ops.transpose, ops.reshape) for move in rearranged):
        return None
    axes = tuple(axis for axis, place in places.items() if place in reduced_axes) if rearranged else reduced_axes
    rows = [axis for axis in places if axis not in axes]
    picked_rows = follow(rows, pick.moves)
    reduced_rows = follow(after_reducing([places[row] for row in rows], reduced_axes), reduced.moves)
    if not axes or None in picked_rows or picked_rows != reduced_rows:
        return None
    return pick.carry(op(common.build(), axes=axes))
