"""Diagonals and triangles of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.indexing import gather
from tracegrad.numpy.rules.lengths import excess, shorter
from tracegrad.numpy.rules.operands import along, array, integer, positions, some_axes
from tracegrad.numpy.rules.reductions import reduce
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat, moved
from tracegrad.numpy.rules.sizes import plus
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.trace import Tracer


def diagonal_of(x: Expr, axis1: int, axis2: int, offset: int = 0) -> Expr:
    """The two axes are replaced by one, which comes last."""
    if x.ndim < 2:
        raise ValueError(f"a diagonal needs two axes or more, not shape {x.shape}")
    x = moved(x, some_axes((axis1, axis2), x.ndim), [x.ndim - 2, x.ndim - 1])
    *batch, rows, columns = x.shape
    top, left = max(-offset, 0), max(offset, 0)
    length = shorter(excess(rows, top), excess(columns, left))
    if not (isinstance(columns, int) and isinstance(rows, int)):
        steps = x.builder.iota(length)
        return gather(x, [x.ndim - 2, x.ndim - 1], [steps + top, steps + left], len(batch))
    # In a flattened matrix, a diagonal has every (columns + 1)-th element.
    start = top * columns + left if length else 0
    return ops.slice_axis(x.reshape([*batch, rows * columns]), len(batch), start, length, columns + 1)


@implements(np.diagonal, method="diagonal")
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    return view(a, diagonal_of(array(a), axis1, axis2, integer(offset)), read_only="a diagonal")


@implements(np.trace, method="trace", accumulates=True)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None) -> Expr:
    return reduce(np.add, diagonal_of(array(a), axis1, axis2, integer(offset)), -1, dtype)


implements(np.linalg.diagonal)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Expr:
    x, k = flat(array(v)), integer(k)
    side = plus(x.shape[0], abs(k))
    shape, entries = (side, side), ops.pad_axis(x, 0, max(-k, 0), side)
    return ops.select(ops.equal(positions(shape, 1) - positions(shape, 0), k), along(entries, 0, shape), 0)


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Expr | Tracer:
    x = array(v)
    if x.ndim not in (1, 2):
        raise ValueError(f"np.diag needs a vector or a matrix, not shape {x.shape}")
    return diagflat(x, k) if x.ndim == 1 else diagonal(v, k)


def _triangle(m: Any, k: Any, keeps: np.ufunc) -> Expr:
    x = array(m)
    if x.ndim == 0:
        raise TypeError("a triangle needs a vector or a matrix, not a scalar")
    shape = x.shape[-2:] if x.ndim > 1 else x.shape * 2
    return ops.select(apply(keeps, positions(shape, 1) - positions(shape, 0), k), x, 0)


implements(np.tril)(lambda m, k=0: _triangle(m, k, np.less_equal))
implements(np.triu)(lambda m, k=0: _triangle(m, k, np.greater_equal))
