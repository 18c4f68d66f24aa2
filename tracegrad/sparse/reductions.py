"""Sums, means, extremes and counts. Results are dense; the matrix classes keep both axes, as in SciPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import INT64, canonical, is_float
from tracegrad.numpy.rules.operands import dtype_given_by, some_axes
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.sparse.entries import Entries, by_numpy, summed_at
from tracegrad.sparse.products import matmul

_MOST_ONES = 1 << 16  # beyond this, a vector of ones could be far longer than the entries, as with hashed features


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
    if axis == (a.layout.format == "csr") and a.shape[axis] > _MOST_ONES:
        return summed_at(a.data, a.majors(), a.shape[1 - axis])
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


def extreme(is_max: bool, a: Entries, axis: Any) -> Expr:
    """The greatest or the least, with the absent entries counted as zeros."""
    axis, builder = one_axis(axis), a.data.builder
    length = min(a.shape[0] * a.shape[1], 2**63 - 1) if axis is None else a.shape[axis]
    if not length:
        raise ValueError(f"a sparse array of shape {a.shape} has no extreme along an empty axis")
    if axis is None:
        zeros = builder.full(((builder.size(a.size) < length).astype(INT64).value,), 0, a.data.dtype)
        return by_numpy(np.max if is_max else np.min, ops.join([a.data, zeros], 0))
    # The last write to each line stays, and NaN sorts last.
    order = by_numpy(np.argsort, a.data if is_max else -a.data if is_float(a.data.dtype) else ~a.data)
    lines, zeros = ops.gather(a.coordinates()[1 - axis], order), builder.full((a.shape[1 - axis],), 0, a.data.dtype)
    stored = ops.scatter(zeros, ops.gather(a.data, order), lines, unique=False)
    with_zero = by_numpy(np.maximum if is_max else np.minimum, stored, zeros)
    return _shaped(a, ops.select(stored_counts(a, axis) < length, with_zero, stored), axis)
