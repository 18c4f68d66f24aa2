"""Parts of a sparse matrix: slices, lists of rows or columns, elements, and diagonals."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import BOOL, INT64, is_integer
from tracegrad.numpy.rules.operands import array, fixed_size
from tracegrad.numpy.rules.selection import flat_positions
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.sparse.entries import Entries, from_pointers, in_majors, key, summed_at


def _is_major(a: Entries, axis: int) -> bool:
    return a.layout.format == ("csr", "csc")[axis]


def take(a: Entries, positions: Expr, axis: int) -> Entries:
    """These rows or columns, which are in range. Along the compressed axis it costs only what it takes."""
    if not _is_major(a, axis):
        return take(a.as_format(("csr", "csc")[axis]), positions, axis).as_format(a.layout.format)
    count = fixed_size(positions, 0)
    _, picked, indptr = in_majors(a, positions.fitted((count,)))
    layout, minors = a.layout._replace(shape=replaced(a.shape, axis, count)), ops.gather(a.indices, picked)
    return from_pointers(layout, ops.gather(a.data, picked), minors.astype(INT64), indptr, a.indices.dtype)


def _sliced(a: Entries, item: slice, axis: int) -> Entries:
    span = range(a.shape[axis])[item]
    if span == range(a.shape[axis]):
        return a
    if _is_major(a, axis) or span.step < 0:
        return take(a, a.data.builder.iota(len(span)) * span.step + span.start, axis)
    offsets = a.minors() - span.start
    part = a.kept((offsets >= 0) & (offsets < span.stop - span.start) & ops.equal(ops.remainder(offsets, span.step), 0))
    minors = ops.floor_divide(part.minors() - span.start, span.step).astype(part.indices.dtype)
    return part._replace(layout=a.layout._replace(shape=replaced(a.shape, axis, len(span))), indices=minors)


def _positions(item: Any, size: int, axis: int) -> Expr:
    if isinstance(item, int | np.integer) and not -size <= item < size:
        raise IndexError(f"index {item} is out of bounds for axis {axis} with size {size}")
    index = array(np.zeros(0, INT64) if isinstance(item, list | range) and not item else item)
    if index.dtype == BOOL:
        if ops.common_shape(index.shape, (size,)) is None:
            raise IndexError(f"a mask of shape {index.shape} does not fit axis {axis} with size {size}")
        return flat_positions(index.fitted((size,)))
    if not is_integer(index.dtype):
        raise IndexError(f"indices must be integers, slices or masks, not {index.dtype}")
    index, message = index.astype(INT64), f"index {{}} is out of bounds for axis {axis} with size {size}"
    index = ops.check(index, (index >= -size) & (index < size), error=IndexError, message=message)
    return ops.select(index < 0, index + size, index)


def elements(a: Entries, rows: Expr, columns: Expr) -> Expr:
    """A dense array, with the shape that the positions broadcast to."""
    builder, wanted = a.data.builder, key(a.layout, rows, columns)
    flat, keys = wanted.reshape([ops.element_count(builder, wanted.shape)]), a.keys()
    (found,) = builder.apply(ops.search_left, [keys, flat], {})
    keys, data = (ops.join([x, builder.full((1,), end, x.dtype)], 0) for x, end in ((keys, -1), (a.data, 0)))
    is_stored = ops.equal(ops.gather(keys, found), flat)
    return ops.gather(data, ops.select(is_stored, found, builder.size(a.size))).reshape(wanted.shape)


def _two_items(index: Any) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [i for i, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1 or len(items) - len(gaps) > 2 or any(item is None for item in items):
        raise IndexError("a sparse array has two axes, and takes one index for each, with no None")
    at = gaps[0] if gaps else len(items)
    return [*items[:at], *[slice(None)] * (2 + len(gaps) - len(items)), *items[at + 1 :]]


def getitem(a: Entries, index: Any) -> Any:
    if isinstance(index, Entries):
        raise UnsupportedError("a sparse mask cannot be an index here; use x[mask.nonzero()]")
    items = [x if isinstance(x, slice) else _positions(x, a.shape[i], i) for i, x in enumerate(_two_items(index))]
    rows, columns = items
    if isinstance(rows, Expr) and isinstance(columns, Expr):
        is_grid = rows.ndim == 2 and rows.shape[1] == 1 and columns.ndim and columns.shape[:-1] in ((), (1,))
        is_line_of_matrix = a.layout.is_matrix and {rows.ndim, columns.ndim} == {0, 1}
        if is_grid:  # as `np.ix_` gives
            items = [rows.reshape(rows.shape[:1]), columns.reshape(columns.shape[-1:])]
        elif not is_line_of_matrix:
            picked = elements(a, rows, columns)
            return picked.reshape((1, *picked.shape)) if a.layout.is_matrix and picked.ndim == 1 else picked
    for axis in sorted(range(2), key=lambda axis: not _is_major(a, axis)):
        item = items[axis]
        if isinstance(item, slice):
            a = _sliced(a, item, axis)
        elif item.ndim == 1 or (item.ndim == 0 and a.layout.is_matrix):
            a = take(a, item.reshape(item.shape or (1,)), axis)
        else:
            raise UnsupportedError(
                "this index would give a sparse array that does not have two axes; write x[[i], :] or x[:, [j]]"
            )
    return a


def diagonal(a: Entries, k: int) -> Expr:
    k = operator.index(k)
    length = max(min(a.shape[0] + min(k, 0), a.shape[1] - max(k, 0)), 0)
    rows, columns = a.coordinates()
    places = ops.select(ops.equal(columns - rows, k), ops.minimum(rows, columns), length)
    return ops.slice_axis(summed_at(a.data, places, length + 1), 0, 0, length)
