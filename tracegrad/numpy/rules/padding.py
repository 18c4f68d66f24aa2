"""`np.pad`, one axis after another. Widths may be run-time sizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import BOOL, INT64, is_float, is_integer
from tracegrad.numpy.rules.joining import joined
from tracegrad.numpy.rules.lengths import as_value, shorter, total
from tracegrad.numpy.rules.operands import along, array, frozen, inexact, one_axis, require_all
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import counts, flipped
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.trace import Form, wrap


class Side(NamedTuple):
    """One end of one axis. That axis comes first in `rows`, and counts inwards from this end."""

    rows: Expr
    width: Dim

    @property
    def length(self) -> Expr:
        return as_value(self.rows.shape[0])

    @property
    def steps_out(self) -> Expr:
        """0 for the new row next to the edge."""
        return self.rows.builder.iota(self.width)

    def picked(self, positions: Expr) -> Expr:
        message = "an empty axis can be padded only in the modes 'constant' and 'empty'"
        positions = positions.broadcast_to((self.width,))
        ok = (self.length > 0).broadcast_to((self.width,))
        return ops.gather(self.rows, ops.check(positions, ok, error=ValueError, message=message))

    def spread(self, x: Expr) -> Expr:
        """Over the new rows, from one number for each."""
        return along(x, 0, (self.width, *self.rows.shape[1:]))


# Given the value of its keyword, a mode makes the new rows of a side, counting outwards.
Mode: TypeAlias = Callable[[Side, Any], Expr]


def _constant(side: Side, value: Any) -> Expr:
    return array(value).astype(side.rows.dtype).broadcast_to((side.width, *side.rows.shape[1:]))


def _edge(side: Side, _: Any = None) -> Expr:
    return side.picked(as_value(0))


def _wrap(side: Side, _: Any) -> Expr:
    return side.picked(ops.remainder(-1 - side.steps_out, side.length))


def _mirror(skip: int, side: Side, reflect_type: str) -> Expr:
    """The rows are walked there and back, in legs. `skip` is 1 if the row at a turn is not repeated."""
    stride = ops.maximum(side.length - skip, 1)
    leg, along_leg = ops.floor_divide(side.steps_out, stride), ops.remainder(side.steps_out, stride)
    inwards = ops.equal(leg & 1, 0)
    positions = ops.minimum(ops.select(inwards, along_leg + skip, stride - 1 - along_leg), side.length - 1)
    mirrored = side.picked(positions)
    if reflect_type != "odd":
        return mirrored
    if mirrored.dtype == BOOL:
        raise UnsupportedError("booleans have no odd reflection; convert them to numbers")
    # Each mirror also turns the values over, so every second one shifts them by twice the rise of the whole axis.
    near, far = _edge(side), side.picked(side.length - 1)
    turned = ops.select(side.spread(inwards & (side.length > 1)), 2 * near - mirrored, mirrored)
    shifts = side.spread(ops.right_shift(leg + 1, 1) * (side.length > 1).astype(INT64))
    return ops.select(shifts > 0, turned + shifts.astype(near.dtype) * (2 * (near - far)), turned)


def _linear_ramp(side: Side, end_value: Any) -> Expr:
    edge = inexact(_edge(side))
    end = array(end_value).astype(edge.dtype)
    step = (edge - end) / as_value(side.width).astype(edge.dtype)
    ramp = side.spread(as_value(side.width) - 1 - side.steps_out).astype(edge.dtype) * step + end
    return (ops.floor(ramp) if is_integer(side.rows.dtype) else ramp).astype(side.rows.dtype)


def _statistic(function: Callable[..., Any], side: Side, stat_length: Any) -> Expr:
    rows = side.rows
    require_all((side.length > 0) | ops.equal(as_value(side.width), 0), ValueError, "an empty axis has no statistic")
    if stat_length is not None:
        rows = ops.slice_axis(rows, 0, 0, shorter(counts(stat_length)[0], rows.shape[0]))
    value = array(function(wrap(rows), axis=0))
    return _constant(side, apply(np.rint, value) if is_float(value.dtype) and is_integer(rows.dtype) else value)


# Each with its keyword and that keyword's default.
_MODES: dict[str, tuple[Mode, str, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (_constant, "", 0),
    "edge": (_edge, "", None),
    "wrap": (_wrap, "", None),
    "reflect": (partial(_mirror, 1), "reflect_type", "even"),
    "symmetric": (partial(_mirror, 0), "reflect_type", "even"),
    "linear_ramp": (_linear_ramp, "end_values", 0),
    "maximum": (partial(_statistic, np.max), "stat_length", None),
    "minimum": (partial(_statistic, np.min), "stat_length", None),
    "mean": (partial(_statistic, np.mean), "stat_length", None),
    "median": (partial(_statistic, np.median), "stat_length", None),
}


def _for_each_side(given: Any, rank: int) -> list[tuple[Any, Any]]:
    """`given`, broadcast to a pair for each axis. Its items may be traced, so NumPy is handed their numbers."""
    items: list[Any] = []

    def numbered(nest: Any) -> Any:
        if np.iterable(nest) and not isinstance(nest, str):
            return [numbered(item) for item in nest]
        items.append(nest)
        return len(items) - 1

    return [(items[before], items[after]) for before, after in np.broadcast_to(numbered(given), (rank, 2))]


def _widths(pad_width: Any, rank: int) -> list[tuple[Dim, ...]]:
    if isinstance(pad_width, dict):
        by_axis = {one_axis(axis, rank): _for_each_side(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(rank)]
    return [counts(pair) for pair in _for_each_side(frozen(pad_width), rank)]


@implements(np.pad, form=Form.ARRAY)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    if callable(mode):
        return _padded_by(mode, array, pad_width, kwargs)
    if mode not in _MODES:
        raise ValueError(f"mode {mode!r} is not one of {', '.join(_MODES)}")
    new_rows, keyword, default = _MODES[mode]
    if unused := kwargs.keys() - {keyword}:
        raise ValueError(f"mode {mode!r} does not use {' or '.join(sorted(unused))}")
    return _padded(array, pad_width, new_rows, kwargs.get(keyword, default))


def _padded_by(function: Callable[..., Any], a: Any, pad_width: Any, kwargs: dict[str, Any]) -> Any:
    """`function` fills in the ends of one vector, in place."""

    def filled(vector: Any, widths: Any, axis: int) -> Any:
        vector = vector.copy()
        function(vector, widths, axis, kwargs)
        return vector

    x: Any = wrap(_padded(a, pad_width, _constant, 0), Form.ARRAY)
    for axis, pair in enumerate(_widths(pad_width, x.ndim)):
        widths = tuple(width if isinstance(width, int) else wrap(as_value(width), Form.WEAK) for width in pair)
        x = np.apply_along_axis(partial(filled, widths=widths, axis=axis), axis, x)
    return x


def _padded(a: Any, pad_width: Any, new_rows: Mode, option: Any) -> Expr:
    x = array(a)
    widths = _widths(pad_width, x.ndim)
    if new_rows is _constant and type(option) is int and option == 0:
        shape = tuple(total(size, *pair) for size, pair in zip(x.shape, widths, strict=True))
        return ops.pad(x, starts=tuple(before for before, _ in widths), steps=(1,) * x.ndim, shape=shape)
    # An array's elements are read when the program runs, since they may have changed by then.
    options = _for_each_side(wrap(array(option)) if isinstance(option, np.ndarray) else option, x.ndim)
    for axis, ((before, after), (first, last)) in enumerate(zip(widths, options, strict=True)):
        rows = x.move_axis(axis, 0)
        head = [flipped(new_rows(Side(rows, before), first), [0])] if before != 0 else []
        tail = [new_rows(Side(flipped(rows, [0]), after), last)] if after != 0 else []
        x = joined([part.move_axis(0, axis) for part in head] + [x] + [part.move_axis(0, axis) for part in tail], axis)
    return x
