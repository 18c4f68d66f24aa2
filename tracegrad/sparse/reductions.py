"""Sums, means, extremes and counts. Results are dense; the matrix classes keep both axes, as in SciPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import INT64, canonical
from tracegrad.numpy.rules.operands import dtype_given_by, some_axes
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.sparse.entries import Entries, by_numpy
from tracegrad.sparse.products import matmul


def one_axis(axis: Any) -> int | None:
    axes = some_axes(axis, 2)
    if not axes:
        raise ValueError("a reduction of a sparse array needs at least one axis")
    return axes[0] if len(axes) == 1 else None


def _shaped(a: Entries, totals: Expr, axis: int) -> Expr:
    return totals.reshape(replaced(a.shape, axis, 1)) if a.layout.is_matrix else totals


def line_sums(a: Entries, axis: int | None) -> Expr:
    if axis is None:
        return by_numpy(lambda x: np.sum(x, dtype=x.dtype), a.data)
    return matmul(a if axis else a.T, a.data.builder.full((a.shape[axis],), 1, a.data.dtype))


def total(a: Entries, axis: Any = None, dtype: Any = None) -> Expr:
    axis, dtype = one_axis(axis), dtype_given_by(np.sum, a.data.dtype) if dtype is None else canonical(np.dtype(dtype))
    sums = line_sums(a.with_data(by_numpy(lambda x: x.astype(dtype), a.data)), axis)
    return sums if axis is None else _shaped(a, sums, axis)


def mean(a: Entries, axis: Any = None, dtype: Any = None) -> Expr:
    axis, wide = one_axis(axis), dtype_given_by(np.mean, a.data.dtype)
    count = a.shape[0] * a.shape[1] if axis is None else a.shape[axis]
    return by_numpy(lambda x: (x / float(count)).astype(dtype or wide), total(a, axis, wide))


def stored_counts(a: Entries, axis: Any) -> Expr:
    return line_sums(a.with_data(a.data.builder.full((a.size,), 1, INT64)), one_axis(axis))


def extreme(reduce: Any, a: Entries, axis: Any) -> Expr:
    """`np.max` or `np.min` of the whole matrix."""
    if one_axis(axis) is not None:
        raise NotImplementedError(
            f"{reduce.__name__} along an axis of a sparse array cannot be traced; use x.toarray()"
        )
    if 0 in a.shape:
        raise ValueError(f"{reduce.__name__} of a sparse array of shape {a.shape} has no value")
    builder, positions = a.data.builder, min(a.shape[0] * a.shape[1], 2**63 - 1)
    zeros = (builder.size(a.size) < positions).astype(INT64).value
    return by_numpy(reduce, ops.join([a.data, builder.full((zeros,), 0, a.data.dtype)], 0))
