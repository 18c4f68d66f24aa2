"""Makes sparse matrices: from dense ones, from the arrays of a format, from diagonals, and from blocks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import INT64, is_integer
from tracegrad.numpy.rules.operands import array, dims, fixed_size, promote
from tracegrad.numpy.rules.selection import true_positions
from tracegrad.ops import Expr
from tracegrad.ops.sparse import entry_rows
from tracegrad.sparse.entries import (
    INT32,
    Entries,
    by_numpy,
    from_pointers,
    from_sorted,
    from_triplets,
    index_dtype,
    nonzero,
    oriented,
    renamed,
)
from tracegrad.sparse.host import Layout


def checked_shape(shape: Any) -> tuple[int, int]:
    if shape is None:
        raise ValueError(
            "a sparse value has a fixed shape, which traced indices cannot give; pass shape=(rows, columns)"
        )
    sizes = tuple(map(operator.index, shape))
    if len(sizes) != 2 or min(sizes) < 0:
        raise ValueError(f"the shape of a sparse array must be two sizes that are not negative, not {sizes}")
    return sizes[0], sizes[1]


def checked_format(format: Any) -> str:
    if format not in ("csr", "csc"):
        raise ValueError(f"a traced sparse array has the format 'csr' or 'csc', not {format!r}")
    return format


def from_dense(format: str, is_matrix: bool, x: Expr, mask: Expr | None = None) -> Entries:
    """With the entries that `mask` selects, or else those that are not zero."""
    if x.ndim != 2:
        raise ValueError(f"a sparse array needs two axes, but the dense one has shape {x.shape}")
    layout, mask = Layout(format, is_matrix, checked_shape(dims(x))), nonzero(x) if mask is None else mask
    mask = mask.fitted(layout.shape)
    majors, minors = true_positions(mask if format == "csr" else ops.swap_last(mask))
    return from_sorted(layout, ops.gather(x, *oriented(layout, majors, minors)), majors, minors, INT32)


def _vectors(**named: Any) -> list[Expr]:
    """The data and then index arrays, of one length."""
    vectors = [array(x) for x in named.values()]
    shape = ops.common_shape(*(x.shape for x in vectors))
    if shape is None or len(shape) != 1:
        shapes = " and ".join(str(x.shape) for x in vectors)
        raise ValueError(f"{' and '.join(named)} must be vectors of one length, but have shapes {shapes}")
    return [x.fitted(shape) for x in vectors]


def _integers(x: Expr, name: str) -> Expr:
    if not is_integer(x.dtype) and x.shape != (0,):
        raise ValueError(f"{name} must be integers, not {x.dtype}")
    return x.astype(INT64)


def _within(x: Expr, size: int, name: str) -> Expr:
    x, message = _integers(x, name), f"{name} has {{}}, which is out of bounds for size {size}"
    return ops.check(x, (x >= 0) & (x < size), error=ValueError, message=message)


def from_coordinates(layout: Layout, data: Any, rows: Any, columns: Any) -> Entries:
    data, rows, columns = _vectors(data=data, row=rows, col=columns)
    dtype = INT32 if rows.dtype == columns.dtype == INT32 else INT64
    rows, columns = _within(rows, layout.shape[0], "row"), _within(columns, layout.shape[1], "col")
    return from_triplets(layout, data, rows, columns, dtype)


def from_compressed(layout: Layout, data: Any, indices: Any, indptr: Any) -> Entries:
    (data, indices), indptr, (majors, minors) = _vectors(data=data, indices=indices), array(indptr), layout.stored_shape
    if ops.common_shape(indptr.shape, (majors + 1,)) is None:
        raise ValueError(f"indptr must have shape ({majors + 1},) for a {layout}, but has shape {indptr.shape}")
    dtype = INT32 if indices.dtype == indptr.dtype == INT32 else INT64
    indptr, builder = _integers(indptr.fitted((majors + 1,)), "indptr"), data.builder
    turns, count = builder.iota(majors + 1), builder.size(data.shape[0])
    before = ops.gather(indptr, ops.maximum(turns - 1, 0))
    ends_right = ((turns > 0) | ops.equal(indptr, 0)) & ((turns < majors) | ops.equal(indptr, count))
    message = "indptr must rise from 0 to the number of entries, and {} breaks that"
    is_valid = ends_right & (indptr >= before) & (indptr >= 0) & (indptr <= count)
    indptr = ops.check(indptr, is_valid, error=ValueError, message=message)
    positions = oriented(layout, entry_rows(indptr, data.shape[0]), _within(indices, minors, "indices"))
    return from_triplets(layout, data, *positions, dtype)


def from_diagonals(format: str, diagonals: Sequence[Any], offsets: Sequence[int], shape: Any) -> Entries:
    values = promote(*diagonals)
    if len(values) != len(offsets) or len(set(offsets)) < len(offsets):
        raise ValueError(f"{len(values)} diagonals need as many distinct offsets, not {list(offsets)}")
    if shape is None and values[0].ndim:
        shape = (fixed_size(values[0], 0) + abs(offsets[0]),) * 2
    layout, builder = Layout(format, False, checked_shape(shape)), values[0].builder
    (majors, minors), sign = layout.stored_shape, 1 if format == "csr" else -1
    parts = []
    for value, offset in zip(values, offsets, strict=True):
        first, k = max(-sign * offset, 0), sign * offset
        length = min(majors - first, minors - first - k)
        if length < 0 or not (value.shape in ((), (1,)) or ops.common_shape(value.shape, (length,))):
            raise ValueError(f"a diagonal of shape {value.shape} does not fit offset {offset} of shape {layout.shape}")
        steps = builder.iota(length) + first
        parts.append((value.broadcast_to((length,)), steps, steps + k))
    data, along, across = (ops.join(list(part), 0) for part in zip(*parts, strict=True))
    if len(parts) > 1:
        order = ops.ranked(ops.argsort, along * minors + across)
        data, along, across = (ops.gather(x, order) for x in (data, along, across))
    return from_sorted(layout, data, along, across, INT32)


def with_diagonal(a: Entries, values: Any, k: int) -> Entries:
    """As SciPy's `setdiag`: a short vector sets the first elements, and what a long one has over is left out."""
    values, k = by_numpy(lambda x: x.astype(a.data.dtype), array(values)), operator.index(k)
    length = min(a.shape[0] + min(k, 0), a.shape[1] - max(k, 0))
    if (k and length <= 0) or values.ndim > 1:
        raise ValueError(f"values of shape {values.shape} do not fit diagonal {k} of shape {a.shape}")
    length = min(length, fixed_size(values, 0)) if values.ndim else length
    values = ops.slice_axis(values, 0, 0, length) if values.ndim else values.broadcast_to((length,))
    (rows, columns), steps = a.coordinates(), a.data.builder.iota(length)
    rest = a.kept(ops.not_equal(columns - rows, k) | (ops.minimum(rows, columns) >= length))
    new = values, steps + max(-k, 0), steps + max(k, 0)
    data, rows, columns = (ops.join(pair, 0) for pair in zip((rest.data, *rest.coordinates()), new, strict=True))
    return from_triplets(a.layout, data, renamed(rows, data.shape[0]), renamed(columns, data.shape[0]), a.indices.dtype)


def stack(blocks: Sequence[Any], axis: int, format: str | None) -> Entries:
    """Along the compressed axis this only joins the arrays."""
    given = [x for x in blocks if isinstance(x, Entries)]
    if not given:
        raise ValueError("stacking needs at least one sparse block; for dense ones use np.hstack or np.vstack")
    own, is_matrix = ("csr", "csc")[axis], all(x.layout.is_matrix for x in given)
    format = checked_format(format or (given[0].layout.format if len({x.layout.format for x in given}) == 1 else own))
    parts = [x if isinstance(x, Entries) else from_dense(own, is_matrix, array(np.atleast_2d(x))) for x in blocks]
    if len({x.shape[1 - axis] for x in parts}) > 1:
        shapes = ", ".join(str(x.shape) for x in parts)
        raise ValueError(f"blocks must have equally many {('columns', 'rows')[axis]}, but have shapes {shapes}")
    *starts, total = accumulate((x.shape[axis] for x in parts), initial=0)
    layout = Layout(format, is_matrix, (parts[0].shape[0], total) if axis else (total, parts[0].shape[1]))
    parts = [x.as_format(format) for x in parts]
    data, dtype = ops.join(promote(*(x.data for x in parts)), 0), index_dtype(*parts)

    def joined(vectors: Any) -> Expr:
        return renamed(ops.join(list(vectors), 0), data.shape[0])

    if format == own:
        before = accumulate((data.builder.size(x.size) for x in parts), initial=data.builder.size(0))
        ends = [
            ops.slice_axis(x.indptr, 0, 1, x.shape[axis]).astype(INT64) + n for x, n in zip(parts, before, strict=False)
        ]
        indptr = ops.join([data.builder.full((1,), 0, INT64), *ends], 0)
        return from_pointers(layout, data, joined(x.minors() for x in parts), indptr, dtype)
    majors, minors = (
        joined(x.majors() for x in parts),
        joined(x.minors() + n for x, n in zip(parts, starts, strict=True)),
    )
    order = ops.ranked(ops.argsort, majors)
    data, majors, minors = (ops.gather(x, order) for x in (data, majors, minors))
    return from_sorted(layout, data, majors, minors, dtype)


def reshaped(a: Entries, shape: Sequence[int], order: str) -> Entries:
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    sizes = checked_shape(np.broadcast_to(False, a.shape).reshape(shape).shape)
    if order == "F":
        return reshaped(a.T, sizes[::-1], "C").T
    rows = a.as_format("csr")
    keys, width = rows.keys(), max(sizes[1], 1)
    positions = ops.floor_divide(keys, width), ops.remainder(keys, width)
    by_rows = from_sorted(rows.layout._replace(shape=sizes), rows.data, *positions, a.indices.dtype)
    return by_rows.as_format(a.layout.format)
