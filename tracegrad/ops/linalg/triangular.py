"""Solves with a triangular matrix, which every other solve comes down to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ops.builder import Builder
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import element_count
from tracegrad.ops.linalg import small
from tracegrad.ops.linalg.matrices import OnMatrices, over_matrices, require_matrices, triangle
from tracegrad.ops.primitive import Instances, Linear, require
from tracegrad.ops.products import dot, swap_last


def solve_triangular(a: Expr, b: Expr, lower: bool, transposed: bool = False, unit: bool = False) -> Expr:
    """The x of `a @ x = b`, or of `a.T @ x = b`. One triangle of `a` is read; with `unit`, not even its diagonal."""
    return triangular_solve.results(a, b, lower=lower, transposed=transposed, unit=unit)[0]


def _infer(a: Value, b: Value, lower: bool, transposed: bool, unit: bool) -> list[Type]:
    require_matrices(a, square=True)
    require(a.dtype == b.dtype and a.shape[:-1] == b.shape[:-1], "a solve's operands do not line up")
    return [b.type]


def _evaluate(a: np.ndarray, b: np.ndarray, lower: bool, transposed: bool, unit: bool) -> list[np.ndarray]:
    from scipy.linalg import get_blas_funcs

    trsm = get_blas_funcs("trsm", dtype=a.dtype)  # LAPACK reads our rows as its columns
    return [trsm(1, a.T, b.T, side=1, lower=not lower, trans_a=transposed, diag=unit).T]


def _jvp(
    tangents: Sequence[Any], outs: Sequence[Expr], a: Expr, b: Expr, lower: bool, transposed: bool, unit: bool
) -> list[Expr]:
    ta, tb = tangents
    if ta is not None:
        read = triangle(ta, lower, strict=unit)
        moved = dot(swap_last(read) if transposed else read, outs[0])
        tb = -moved if tb is None else tb - moved
    return [solve_triangular(a, tb, lower, transposed, unit)]


def _transpose(cts: Sequence[Expr], a: Expr, b: Linear, lower: bool, transposed: bool, unit: bool) -> list[Expr | None]:
    return [None, solve_triangular(a, cts[0], lower, not transposed, unit)]


def side_by_side(solve: Callable[[Expr], Expr], b: Expr) -> Expr:
    """One solve for the right-hand sides of all instances, which share its matrix."""
    size, *rows, columns = b.shape
    joined = b.move_axis(0, len(rows)).reshape([*rows, element_count(b.builder, (size, columns))])
    return solve(joined).reshape([*rows, size, columns]).move_axis(len(rows), 0)


def _batch(instances: Instances, a: Expr, b: Expr, **params: bool) -> list[Expr]:
    if instances.batched[0]:
        return triangular_solve.on_all_instances(instances, a, b, **params)
    return [side_by_side(lambda joined: solve_triangular(a, joined, **params), b)]


def _written_out(builder: Builder, a: Expr, b: Expr, lower: bool, transposed: bool, unit: bool) -> list[Expr] | None:
    if not small.is_small(a.shape[-1]):
        return None
    grid, rows = small.elements(a), small.unstacked(b, -2)
    order = range(len(rows))[:: 1 if lower != transposed else -1]
    for count, i in enumerate(order):
        for j in order[:count]:
            rows[i] -= over_matrices(grid[j][i] if transposed else grid[i][j], rows[j].shape) * rows[j]
        if not unit:
            rows[i] /= over_matrices(grid[i][i], rows[i].shape)
    return [small.stacked(rows, -2)]


# A zero on the diagonal gives infinity or NaN.
triangular_solve: OnMatrices = OnMatrices(
    "triangular_solve", _infer, _evaluate, jvp=_jvp, transpose=_transpose, decompose=_written_out, batch=_batch
)
