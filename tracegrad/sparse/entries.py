"""A sparse matrix as values of the innermost trace, and the few steps that all operations on patterns are made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import BOOL, INT64, DType
from tracegrad.numpy.rules.selection import flat_positions
from tracegrad.ops import Expr
from tracegrad.ops.sparse import entry_rows, row_pointers
from tracegrad.sparse.host import Layout
from tracegrad.trace import lift, wrap

INT32 = np.dtype(np.int32)
_MOST_INT32 = 2**31 - 1


class Entries(NamedTuple):
    """Always canonical: the indices ascend strictly in each row of a CSR matrix, and in each column of a CSC one."""

    layout: Layout
    data: Expr
    indices: Expr
    indptr: Expr

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @property
    def size(self) -> Dim:
        return self.data.shape[0]

    @property
    def T(self) -> Entries:
        format = "csc" if self.layout.format == "csr" else "csr"
        return self._replace(layout=self.layout._replace(format=format, shape=self.shape[::-1]))

    def with_data(self, data: Expr) -> Entries:
        return self._replace(data=data)

    def majors(self) -> Expr:
        """Each entry's place on the compressed axis."""
        return entry_rows(self.indptr, self.size)

    def minors(self) -> Expr:
        return renamed(self.indices, self.size).astype(INT64)

    def coordinates(self) -> tuple[Expr, Expr]:
        """Each entry's row and column."""
        return oriented(self.layout, self.majors(), self.minors())

    def keys(self) -> Expr:
        return key(self.layout, *self.coordinates())

    def shares_pattern(self, other: Entries) -> bool:
        """Whether that is plain while tracing."""
        same_arrays = self.indices.value is other.indices.value and self.indptr.value is other.indptr.value
        return same_arrays and (self.layout.format, self.shape) == (other.layout.format, other.shape)

    def kept(self, mask: Expr) -> Entries:
        positions = flat_positions(mask)
        majors, minors, data = (ops.gather(x, positions) for x in (self.majors(), self.minors(), self.data))
        return from_sorted(self.layout, data, majors, minors, self.indices.dtype)

    def as_format(self, format: str) -> Entries:
        if format == self.layout.format:
            return self
        order = ops.ranked(ops.argsort, renamed(self.indices, self.size))
        data, majors, minors = (ops.gather(x, order) for x in (self.data, self.minors(), self.majors()))
        return from_sorted(self.layout._replace(format=format), data, majors, minors, self.indices.dtype)

    def dense(self) -> Expr:
        zeros = self.data.builder.full(self.shape, 0, self.data.dtype)
        return ops.scatter(zeros, self.data, *self.coordinates(), unique=True)


def renamed(vector: Expr, size: Dim) -> Expr:
    """A vector that is known to have this length."""
    return vector if vector.shape == (size,) else ops.slice_axis(vector, 0, 0, size)


def oriented(layout: Layout, first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """From a row and a column to the compressed axis and the other, or back."""
    return (first, second) if layout.format == "csr" else (second, first)


def key(layout: Layout, rows: Expr, columns: Expr) -> Expr:
    """Numbers that ascend in the order of storage."""
    if layout.shape[0] * layout.shape[1] >= 2**63:
        raise ValueError(f"this operation needs fewer than 2**63 positions, but the shape is {layout.shape}")
    majors, minors = oriented(layout, rows, columns)
    return majors * layout.stored_shape[1] + minors


def by_numpy(function: Callable[..., Any], *operands: Any) -> Expr:
    """A function of arrays, with NumPy's promotion."""
    return lift(function(*(wrap(x) if isinstance(x, Expr) else x for x in operands)))


def nonzero(x: Expr) -> Expr:
    return x if x.dtype == BOOL else by_numpy(np.not_equal, x, 0)


def summed_at(values: Expr, places: Expr, count: Dim) -> Expr:
    """For booleans, whether any is true."""
    if values.dtype == BOOL:
        return summed_at(values.astype(INT64), places, count) > 0
    return ops.scatter_add(values, places, shape=(count, *values.shape[1:]))


def index_dtype(*matrices: Entries) -> DType:
    return np.result_type(*(x.indices.dtype for x in matrices))


def from_sorted(layout: Layout, data: Expr, majors: Expr, minors: Expr, dtype: DType) -> Entries:
    """From entries that are distinct, and in the order of storage."""
    return from_pointers(layout, data, minors, row_pointers(majors, layout.stored_shape[0]), dtype)


def from_pointers(layout: Layout, data: Expr, minors: Expr, indptr: Expr, dtype: DType) -> Entries:
    """`dtype` is for the indices, if the shape allows."""
    if dtype == INT32 and max(layout.shape) <= _MOST_INT32:
        message = "{} stored entries are too many for int32 indices; give an operand int64 ones"
        indptr = ops.check(indptr, indptr <= _MOST_INT32, error=OverflowError, message=message)
        return Entries(layout, data, minors.astype(INT32), indptr.astype(INT32))
    return Entries(layout, data, minors, indptr)


def distinct(keys: Expr) -> tuple[Expr, Expr]:
    """For each distinct key, in ascending order, a position that has it; and for each position, its key's number."""
    order = ops.ranked(ops.argsort, keys)
    ordered, turns = ops.gather(keys, order), keys.builder.iota(keys.shape[0])
    is_first = ops.equal(turns, 0) | ops.not_equal(ordered, ops.gather(ordered, ops.maximum(turns - 1, 0)))
    numbers = ops.cumsum(is_first.astype(INT64), axis=0, reverse=False) - 1
    return ops.gather(order, flat_positions(is_first)), ops.scatter(order.full_like(0), numbers, order, unique=True)


def merged(layout: Layout, rows: Expr, columns: Expr, dtype: DType) -> tuple[Entries, Expr]:
    """The pattern that has these positions, with no data of use; and the entry that each of them falls on."""
    firsts, slots = distinct(key(layout, rows, columns))
    majors, minors = (ops.gather(x, firsts) for x in oriented(layout, rows, columns))
    return from_sorted(layout, firsts, majors, minors, dtype), slots


def from_triplets(layout: Layout, data: Expr, rows: Expr, columns: Expr, dtype: DType) -> Entries:
    """The positions are in range, in any order. Entries at one position add up."""
    pattern, slots = merged(layout, rows, columns, dtype)
    return pattern.with_data(summed_at(data, slots, pattern.size))


def runs(starts: Expr, lengths: Expr) -> tuple[Expr, Expr, Expr]:
    """Some ranges end to end: the range that each element comes from, the element, and where each range begins."""
    builder = starts.builder
    pointers = ops.cumsum(ops.join([builder.full((1,), 0, INT64), lengths], 0), axis=0, reverse=False)
    total = lengths.sum([0]).value
    owners = entry_rows(pointers, total)
    return owners, builder.iota(total) + ops.gather(starts, owners) - ops.gather(pointers, owners), pointers


def in_majors(a: Entries, majors: Expr) -> tuple[Expr, Expr, Expr]:
    """`runs`, for the entries at these places of the compressed axis."""
    starts, stops = (ops.gather(a.indptr, majors + i).astype(INT64) for i in (0, 1))
    return runs(starts, stops - starts)
