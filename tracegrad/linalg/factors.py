"""The Cholesky and LU factorisations."""

from __future__ import annotations

from typing import Any

from tracegrad import ops
from tracegrad.ir.dtypes import real_dtype
from tracegrad.linalg.arguments import inexact, with_scipy_options
from tracegrad.numpy.rules import solving
from tracegrad.numpy.rules.matrices import stack
from tracegrad.ops.linalg.lu import block, factorize, reordered, unit_lower
from tracegrad.ops.linalg.matrices import INT32, identity, triangle
from tracegrad.trace import Tracer, wrap


@with_scipy_options
def cholesky(a: Any, *, lower: bool) -> Tracer:
    """The Cholesky factor of a positive definite matrix, of which the same triangle is read.

    `lower` has no default, since NumPy's factor is the lower one and SciPy's the upper.
    """
    return wrap(solving.cholesky(*inexact(a), upper=not lower))


@with_scipy_options
def cho_factor(a: Any, lower: bool = False) -> tuple[Tracer, bool]:
    """The Cholesky factor and `lower`, for `cho_solve`."""
    return cholesky(a, lower=lower), bool(lower)


@with_scipy_options
def lu_factor(a: Any) -> tuple[Tracer, Tracer]:
    """L and U in one matrix, and the row that each row was exchanged with in turn, for `lu_solve`."""
    factors, pivots, _ = factorize(stack(*inexact(a)))
    return wrap(factors), wrap(pivots)


@with_scipy_options
def lu(a: Any, permute_l: bool = False, *, p_indices: bool = False) -> tuple[Tracer, ...]:
    """P, L and U with `a = P @ L @ U`, for a matrix of any shape or rank.

    With `p_indices`, P is a vector and `a = L[P] @ U`. With `permute_l`, the results are `P @ L` and U.
    """
    a = stack(*inexact(a))
    factors, pivots, order = factorize(a)
    (*batch, m, n), k, builder = a.shape, pivots.shape[-1], a.builder
    rows = builder.iota(m).broadcast_to(order.shape)
    order = ops.select(builder.size(k) > 0, order, rows)  # an empty matrix is not looked at
    lower, upper = unit_lower(block(factors, (0, 0), (m, k))), triangle(block(factors, (0, 0), (k, n)), lower=False)
    if permute_l:
        return wrap(reordered(lower, order, back=True)), wrap(upper)
    if p_indices:
        p = reordered(rows.reshape((*batch, m, 1)), order, back=True).reshape(order.shape).astype(INT32)
    else:
        p = reordered(identity(builder, (*batch, m, m), real_dtype(a.dtype)), order, back=True)
    return wrap(p), wrap(lower), wrap(upper)
