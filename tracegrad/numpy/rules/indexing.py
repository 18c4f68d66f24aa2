"""`x[index]` in NumPy's full generality, and the functions that pick elements by integer arrays."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import BOOL, INT64, is_integer, kind
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.operands import array, frozen, holds, one_axis, positions
from tracegrad.numpy.rules.recipes import indexed
from tracegrad.numpy.rules.registry import implements, require_option
from tracegrad.numpy.rules.selection import true_positions
from tracegrad.numpy.rules.shapes import flat, moved
from tracegrad.numpy.rules.sizes import Window, window
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.trace import Form, Tracer, current_trace, wrap

_ARRAY_LIKE = np.ndarray | np.bool_ | bool | list | tuple | range
_INVALID = "only integers, slices (`:`), ellipsis (`...`), None and integer or boolean arrays are valid indices"


def _out_of_bounds(axis: int, size: Dim) -> str:
    extent = f"size {size}" if isinstance(size, int) else "a run-time size"
    return f"index {{}} is out of bounds for axis {axis} with {extent}"


def in_range(index: Expr, axis: int, size: Dim) -> Expr:
    """`index` as checked, non-negative int64."""
    signed, index = kind(index.dtype) == "int", index.astype(INT64)
    length = size if isinstance(size, int) else index.builder.size(size)
    ok = (index >= (-length if signed else 0)) & (index < length)
    index = ops.check(index, ok, error=IndexError, message=_out_of_bounds(axis, size))
    return ops.select(index < 0, index + length, index) if signed else index


def gather(x: Expr, axes: Sequence[int], indices: Sequence[Expr], destination: int) -> Expr:
    """Picks along `axes` by indices that are in range. Their common shape goes to `destination` in the result."""
    try:
        shape = x.builder.broadcast_shapes(*(index.shape for index in indices))
    except ValueError:
        shapes = " ".join(str(index.shape) for index in indices)
        raise IndexError(f"index arrays could not be broadcast together with shapes {shapes}") from None
    picked = ops.gather(moved(x, axes, range(len(axes))), *(index.broadcast_to(shape) for index in indices))
    return moved(picked, range(len(shape)), range(destination, destination + len(shape)))


def _index_array(item: Any) -> Expr:
    index = array(item)
    return index.astype(INT64) if isinstance(item, list | tuple | range) and 0 in index.shape else index


def _parse(item: Any) -> Any:
    """One of: None, Ellipsis, a slice, an int, an `Expr` of integers, or a mask as an `Expr` or an ndarray."""
    if item is None or item is Ellipsis:
        return item
    if isinstance(item, slice):
        return slice(frozen(item.start), frozen(item.stop), frozen(item.step))
    if not isinstance(item, Tracer | _ARRAY_LIKE):
        if not hasattr(item, "__index__"):
            raise IndexError(_INVALID)
        return operator.index(item)
    index = _index_array(item)
    if is_integer(index.dtype):
        return index
    if index.dtype != BOOL:
        raise IndexError(f"arrays used as indices must be of integer or boolean type, not {index.dtype}")
    return index if holds(item, Tracer) else frozen(item) if isinstance(item, np.ndarray) else np.asarray(item)


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray | Expr) and item.dtype == BOOL


def _is_basic(item: Any) -> bool:
    """NumPy gives a view if every item of the index is."""
    if isinstance(item, Tracer):
        return item.form is not Form.ARRAY and item.dtype != BOOL
    return not isinstance(item, _ARRAY_LIKE)


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else item.ndim if _is_mask(item) else 1


def mask_of(mask: Expr, shape: Shape) -> Expr:
    """For axes of this shape."""
    try:
        if ops.common_shape(mask.shape, shape) is None:
            raise ValueError
        return mask.fitted(shape)
    except ValueError:
        raise IndexError(f"a boolean index of shape {mask.shape} does not match axes of shape {shape}") from None


def _mask_positions(mask: np.ndarray | Expr, shape: Shape) -> list[Expr]:
    if isinstance(mask, np.ndarray) and mask.shape == shape:
        return [current_trace().constant(found.astype(INT64)) for found in np.atleast_1d(mask).nonzero()]
    return true_positions(mask_of(array(mask), shape))


def _position(index: int, axis: int, size: Dim) -> Dim:
    limit = size if isinstance(size, int) else 2**63
    if not -limit <= index < limit:
        raise IndexError(_out_of_bounds(axis, size).format(index))
    return index % size if isinstance(size, int) else in_range(array(index), axis, size).value


class _Selection:
    """An index, read from left to right into a window, a reshape of that window, and index arrays into the result."""

    def __init__(self, whole: Shape, gathers: bool) -> None:
        self.whole, self.gathers = whole, gathers
        self.window: list[Window] = []  # one for each axis read so far
        self.shape: list[Dim] = []
        self.indices: dict[int, Expr] = {}  # by axis of `shape`

    def add(self, item: Any) -> None:
        axis = len(self.window)
        if item is None:
            self.shape.append(1)
        elif isinstance(item, slice):
            self.window.append(window(self.whole[axis], item))
            self.shape.append(self.window[-1].length)
        elif isinstance(item, int):
            self.window.append(Window(_position(item, axis, self.whole[axis]), 1, 1))
        elif _is_mask(item):
            for index in _mask_positions(item, self.whole[axis : axis + item.ndim]):
                self._add_array(index, slice(None) if item.ndim else None)
        elif self.gathers:
            self._add_array(in_range(item, axis, self.whole[axis]), slice(None))
        else:
            self.window.append(Window(in_range(item, axis, self.whole[axis]).value, 1, 1))

    def _add_array(self, index: Expr, over: slice | None) -> None:
        self.indices[len(self.shape)] = index
        self.add(over)

    def windowed(self, x: Expr) -> Expr:
        if self.window != [Window(0, 1, size) for size in self.whole]:
            starts, steps, lengths = zip(*self.window, strict=True)
            x = ops.slice(x, starts=starts, steps=steps, shape=lengths)
        return x.reshape(self.shape)


def selected(x: Expr, index: Any) -> tuple[Expr, bool]:
    """`x[index]`, as one chain of nodes from `x`; and whether it is certain to have no element twice."""
    items = [_parse(item) for item in (index if isinstance(index, tuple) else (index,))]
    used, ellipses = sum(map(_axes_used, items)), sum(item is Ellipsis for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > x.ndim:
        raise IndexError(f"too many indices for an array of shape {x.shape}: {used} were given")
    arrays = [item for item in items if _is_mask(item) or (isinstance(item, Expr) and item.ndim)]
    # Traced integers are a gather where that is all there is to do, since an index is cheaper than a run-time start.
    selection = _Selection(x.shape, bool(arrays) or all(isinstance(item, int | Expr) for item in items))
    has_traced = any(isinstance(item, Expr) for item in items)
    for item in items if ellipses else [*items, Ellipsis]:
        if isinstance(item, int) and has_traced and selection.gathers and not arrays:
            item = x.builder.size(max(min(item, 2**62), -(2**62)))
        for part in [slice(None)] * (x.ndim - used) if item is Ellipsis else [item]:
            selection.add(part)
    result = selection.windowed(x)
    if selection.indices:
        # The picked axes stay in place only if all arrays, and all integers too, stand side by side in the index.
        places = [place for place, item in enumerate(items) if isinstance(item, int | Expr | np.ndarray)]
        axes = list(selection.indices)
        destination = axes[0] if places[-1] - places[0] < len(places) else 0
        result = gather(result, axes, list(selection.indices.values()), destination)
    return result, all(map(_is_mask, arrays)) and len(arrays) <= 1


@implements(operator.getitem)
def getitem(a: Tracer, index: Any) -> Any:
    given = index if isinstance(index, tuple) else (index,)
    result = indexed(a, given, lambda a, items: selected(array(a), items)[0])
    if not (result.ndim or any(item is Ellipsis for item in given)):
        return result
    if not all(map(_is_basic, given)):
        return wrap(result, Form.ARRAY)
    part = view(a, result, Form.ARRAY)
    part.subscript = (weakref.ref(a), index)
    return part


def _integer_array(indices: Any) -> Expr:
    index = _index_array(indices)
    if kind(index.dtype) == "float":
        raise TypeError(f"indices must be integers, not {index.dtype}")
    return index


@implements(np.take, method="take")
def take(a: Any, indices: Any, axis: int | None = None, out: None = None, mode: str = "raise") -> Expr:
    require_option("mode", mode, "raise", "wrap", "clip")
    x = flat(array(a)) if axis is None else array(a)
    axis = one_axis(axis or 0, x.ndim)
    index, size = _integer_array(indices), x.shape[axis]
    if mode == "raise" or size == 0:
        return gather(x, [axis], [in_range(index, axis, size)], axis)
    index, length = index.astype(INT64), x.builder.size(size)
    index = ops.remainder(index, length) if mode == "wrap" else ops.minimum(ops.maximum(index, 0), length - 1)
    return gather(x, [axis], [index if isinstance(size, int) else in_range(index, axis, size)], axis)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Expr:
    x, index = flat(array(arr)) if axis is None else array(arr), array(indices)
    axis = one_axis(axis or 0, x.ndim)
    if not is_integer(index.dtype):
        raise IndexError(f"indices must be integers, not {index.dtype}")
    if index.ndim != x.ndim:
        raise ValueError(f"indices of shape {index.shape} and an array of shape {x.shape} differ in rank")
    indices = [positions(replaced((1,) * x.ndim, other, size), other) for other, size in enumerate(x.shape)]
    indices[axis] = in_range(index, axis, x.shape[axis])
    return gather(x, range(x.ndim), indices, 0)
