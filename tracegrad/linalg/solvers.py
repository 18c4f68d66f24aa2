"""Linear systems, inverses and determinants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import FLOAT64, INT64, is_integer
from tracegrad.linalg.arguments import inexact, with_scipy_options
from tracegrad.numpy.rules import solving
from tracegrad.numpy.rules.matrices import square_stack
from tracegrad.numpy.rules.operands import array
from tracegrad.numpy.rules.solving import invertible, regular_factors, solved, solved_with
from tracegrad.ops import Expr
from tracegrad.ops.linalg import factored, triangular
from tracegrad.ops.linalg.lu import places_after
from tracegrad.ops.linalg.matrices import diagonal, height, hermitian, identity
from tracegrad.trace import Tracer, wrap

_SHORT_NAMES = {None: "general", "gen": "general", "sym": "symmetric", "her": "hermitian", "pos": "positive definite"}
# The matrix that `a` stands for, given whether its lower triangle is the one to read.
_READINGS: dict[str, Callable[[Expr, bool], Expr]] = {
    "general": lambda a, lower: a,
    "banded": lambda a, lower: a,
    "toeplitz": lambda a, lower: a,
    "tridiagonal": lambda a, lower: ops.select(abs(height(a)) <= 1, a, 0),
    "symmetric": lambda a, lower: ops.select(height(a) <= 0 if lower else height(a) >= 0, a, ops.swap_last(a)),
    "hermitian": hermitian,
    "positive definite": hermitian,
}
_STRUCTURES = (*_READINGS, "lower triangular", "upper triangular", "diagonal")


def _structure(assume_a: Any) -> str:
    name = _SHORT_NAMES.get(assume_a, str(assume_a).replace("_", " "))
    if name not in _STRUCTURES:
        raise ValueError(f"assume_a must be one of {', '.join(map(repr, _STRUCTURES))}, not {assume_a!r}")
    return name


def _factored(a: Expr, structure: str, lower: bool) -> tuple[Expr, list[Expr], str]:
    whole = _READINGS[structure](a, lower)
    if structure != "positive definite":
        return whole, regular_factors(whole), "lu"
    return whole, [solving.cholesky(ops.stop_gradient(a if lower else ops.swap_last(a).conj()))], "cholesky"


def _triangular(a: Expr, b: Expr, lower: bool, transposed: bool, unit: bool = False) -> Expr:
    a = a if unit else invertible(a, diagonal(a))
    return solved(lambda b, a: triangular.solve_triangular(a, b, lower, transposed, unit), b, a)


def _solve(a: Expr, b: Expr, structure: str, lower: bool, transposed: bool = False) -> Expr:
    if structure == "diagonal":
        d = invertible(diagonal(a), diagonal(a))
        return solved(lambda b, a, d: b / d.expand(b.shape, [d.ndim]), b, a, d)
    if structure.endswith("triangular"):
        return _triangular(a, b, structure == "lower triangular", transposed)
    whole, factors, method = _factored(a, structure, lower)
    return solved_with(whole, b, factors, method, transposed)


@with_scipy_options
def solve(a: Any, b: Any, lower: bool = False, *, assume_a: str | None = None, transposed: bool = False) -> Tracer:
    """The x of `a @ x = b`, or with `transposed` of `a.T @ x = b`. `b` is one vector, or matrices.

    assume_a: "general" (or None), "symmetric", "hermitian", "positive definite", "lower triangular",
        "upper triangular", "diagonal", "tridiagonal", "banded" or "toeplitz"; or "gen", "sym", "her" or "pos"
    lower: which triangle is read of a matrix that is symmetric, Hermitian or positive definite
    """
    a, b = inexact(a, b)
    return wrap(_solve(square_stack(a), b, _structure(assume_a), bool(lower), bool(transposed)))


@with_scipy_options
def inv(a: Any, *, assume_a: str | None = None, lower: bool = False) -> Tracer:
    """The inverse of a matrix. The options are those of `solve`."""
    a, structure = square_stack(*inexact(a)), _structure(assume_a)
    if structure not in _READINGS:
        return wrap(_solve(a, identity(a.builder, a.shape, a.dtype), structure, bool(lower)))
    whole, factors, method = _factored(a, structure, bool(lower))
    return wrap(factored.inverse.results(whole, *factors, method=method)[0])


@with_scipy_options
def det(a: Any) -> Tracer:
    """The determinant, which as in SciPy is always in double precision."""
    (a,) = inexact(a)
    return wrap(solving.det(a.astype(np.promote_types(a.dtype, FLOAT64))))


def _system(solve: Callable[[Expr, bool], Expr], b: Expr, trans: Any) -> Tracer:
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0 or 'N', 1 or 'T' (transposed), or 2 or 'C' (conjugated too), not {trans!r}")
    return wrap(solve(b.conj(), True).conj() if trans in (2, "C") else solve(b, trans in (1, "T")))


@with_scipy_options
def solve_triangular(a: Any, b: Any, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False) -> Tracer:
    """The x of `a @ x = b`, for the matrix in one triangle of `a`.

    `trans` 1 or "T" transposes that matrix, and 2 or "C" conjugates it too.
    """
    a, b = inexact(a, b)
    a = square_stack(a)
    return _system(lambda b, transposed: _triangular(a, b, bool(lower), transposed, bool(unit_diagonal)), b, trans)


@with_scipy_options
def cho_solve(c_and_lower: tuple[Any, bool], b: Any) -> Tracer:
    """The x of `a @ x = b`, given what `cho_factor` made of `a`."""
    factor, lower = c_and_lower
    factor, b = inexact(factor, b)
    return wrap(solved(lambda b, c: factored.solve_by_cholesky(c, b, bool(lower)), b, square_stack(factor)))


@with_scipy_options
def lu_solve(lu_and_piv: tuple[Any, Any], b: Any, trans: int | str = 0) -> Tracer:
    """The x of `a @ x = b`, given what `lu_factor` made of `a`. `trans` is that of `solve_triangular`."""
    factors, pivots = lu_and_piv
    (factors, b), pivots = inexact(factors, b), array(pivots)
    factors = square_stack(factors)
    rows = factors.shape[:-1]
    if not is_integer(pivots.dtype) or ops.common_shape(pivots.shape, rows) is None:
        raise ValueError(f"piv must be integers of shape {rows}, not {pivots.dtype} of shape {pivots.shape}")
    pivots = pivots.fitted(rows).astype(INT64)
    is_row = (pivots >= 0) & (pivots < pivots.builder.size(rows[-1]))
    pivots = ops.check(pivots, is_row, error=IndexError, message=f"pivot {{}} is out of bounds for {rows[-1]} rows")
    operands = invertible(factors, diagonal(factors)), places_after(pivots, rows)

    def solve(b: Expr, transposed: bool) -> Expr:
        return solved(lambda b, lu, places: factored.solve_by_lu(lu, places, b, transposed, back=True), b, *operands)

    return _system(solve, b, trans)
