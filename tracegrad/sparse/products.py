"""Matrix products with a sparse operand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import BOOL, INT64, accumulator, is_float
from tracegrad.numpy.rules.operands import array, promote
from tracegrad.ops import Expr, sparse
from tracegrad.sparse.entries import Entries, by_numpy, from_triplets, in_majors, index_dtype


def _bilinear(op: Callable[..., Expr], pattern: Entries, a: Expr, b: Expr, shape: Shape) -> Expr:
    """One of the primitives, for operands of any dtypes."""
    if "c" in (a.dtype.kind, b.dtype.kind):

        def parts(x: Expr) -> list[Expr]:
            return [by_numpy(np.real, x), by_numpy(np.imag, x)] if x.dtype.kind == "c" else [x]

        terms = [[_bilinear(op, pattern, x, y, shape) for y in parts(b)] for x in parts(a)]
        if len(terms) == len(terms[0]) == 2:
            return ops.make_complex(terms[0][0] - terms[1][1], terms[0][1] + terms[1][0])
        return ops.make_complex(*(term for row in terms for term in row))
    a, b = promote(a, b)
    wide = accumulator(a.dtype) if is_float(a.dtype) else INT64
    result = op(pattern.indices, pattern.indptr, a.astype(wide), b.astype(wide), shape=shape)
    return result > 0 if a.dtype == BOOL else result.astype(a.dtype)


def _require_inner(first: Shape, second: Shape, inner: tuple[Any, Any]) -> None:
    if ops.common_shape(inner[:1], inner[1:]) is None:
        raise ValueError(f"cannot multiply shapes {first} and {second}: {inner[0]} columns against {inner[1]} rows")


def _times_dense(a: Entries, x: Expr) -> Expr:
    """`x` has the axis to sum over first. Its others stay."""
    x, rest = x.fitted((a.shape[1], *x.shape[1:])), x.shape[1:]
    width = ops.element_count(x.builder, rest)
    op = sparse.csr_dot if a.layout.format == "csr" else sparse.csc_dot
    return _bilinear(op, a, a.data, x.reshape((a.shape[1], width)), (a.shape[0], width)).reshape((a.shape[0], *rest))


def _times_sparse(a: Entries, b: Entries) -> Entries:
    """Forms every term, and adds those that fall together."""
    layout = a.layout._replace(shape=(a.shape[0], b.shape[1]))
    if a.layout.format == "csc":
        return _times_sparse(b.as_format("csc").T, a.T).T._replace(layout=layout)
    b = b.as_format("csr")
    left, right, _ = in_majors(b, a.minors())
    terms = by_numpy(np.multiply, ops.gather(a.data, left), ops.gather(b.data, right))
    return from_triplets(layout, terms, ops.gather(a.majors(), left), ops.gather(b.minors(), right), index_dtype(a, b))


def matmul(a: Any, b: Any) -> Any:
    """A dense operand may be a vector, a matrix, or a stack of matrices."""
    a, b = (x if isinstance(x, Entries) else array(x) for x in (a, b))
    if not a.shape or not b.shape:
        raise ValueError("a matrix product takes no scalar; use * or multiply")
    inner = max(len(b.shape) - 2, 0)
    _require_inner(a.shape, b.shape, (a.shape[-1], b.shape[inner]))
    if not isinstance(a, Entries):
        return _times_dense(b.T, a.move_axis(a.ndim - 1, 0)).move_axis(0, a.ndim - 1)
    return _times_sparse(a, b) if isinstance(b, Entries) else _times_dense(a, b.move_axis(inner, 0)).move_axis(0, inner)


def sampled(pattern: Entries, left: Expr, right: Expr) -> Expr:
    """The elements of `left @ right` at the stored entries."""
    if left.ndim != 2 or right.ndim != 2 or ops.common_shape((left.shape[0], right.shape[1]), pattern.shape) is None:
        raise ValueError(f"the product of shapes {left.shape} and {right.shape} must have shape {pattern.shape}")
    _require_inner(left.shape, right.shape, (left.shape[1], right.shape[0]))
    y, x = (z.fitted((n, left.shape[1])) for z, n in zip((left, ops.swap_last(right)), pattern.shape, strict=True))
    y, x = (y, x) if pattern.layout.format == "csr" else (x, y)
    return _bilinear(sparse.sampled_dot, pattern, y, x, (pattern.size,))
