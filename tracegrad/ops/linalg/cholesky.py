"""The Cholesky factorisation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ops.builder import Builder, Expr
from tracegrad.ops.elementwise import equal, select
from tracegrad.ops.linalg import small
from tracegrad.ops.linalg.matrices import (
    INT32,
    OnMatrices,
    adjoint,
    height,
    hermitian,
    lapack,
    require_matrices,
    triangle,
)
from tracegrad.ops.linalg.triangular import solve_triangular
from tracegrad.ops.products import dot
from tracegrad.ops.transcendental import sqrt


def _infer(a: Value) -> list[Type]:
    require_matrices(a, square=True)
    return [a.type, Type(INT32, a.shape[:-2])]


def _evaluate(a: np.ndarray) -> tuple[np.ndarray, int]:
    factor, status = lapack("potrf", a.dtype)(a.T, lower=False)
    return np.full_like(a, np.nan) if status else factor.T, status


def _at_once(a: np.ndarray) -> list[np.ndarray]:
    return [np.linalg.cholesky(a), np.zeros(a.shape[:-2], INT32)]


def _jvp(tangents: Sequence[Expr], outs: Sequence[Expr], a: Expr) -> list[Expr | None]:
    """From dA = dL L* + L dL*, the lower half of inv(L) dA inv(L*) is inv(L) dL."""
    factor = outs[0]
    once = solve_triangular(factor, hermitian(tangents[0]), lower=True)
    twice = solve_triangular(factor, adjoint(once), lower=True)
    half = select(equal(height(a), 0), twice * 0.5, triangle(twice, lower=True))
    return [triangle(dot(factor, half), lower=True), None]


def _written_out(builder: Builder, a: Expr) -> list[Expr] | None:
    if not small.is_small(a.shape[-1]):
        return None
    grid, status = small.elements(a), builder.full(a.shape[:-2], 0, INT32)
    for j, own in enumerate(grid):
        for row in grid[j:]:
            for k in range(j):
                row[j] -= row[k] * own[k].conj()
        status = select((own[j].real <= 0) & equal(status, 0), j + 1, status)
        root = sqrt(own[j].real)
        own[j:] = [root.astype(a.dtype), *(x.full_like(0) for x in own[j + 1 :])]
        for row in grid[j + 1 :]:
            row[j] /= own[j]
    return [small.matrix([[select(equal(status, 0), x, np.nan) for x in row] for row in grid]), status]


# Reads the lower triangle. Gives the lower factor and a status: 0, or else the order of a leading minor that is not
# positive, and then the factor is all NaN.
cholesky = OnMatrices("cholesky", _infer, _evaluate, jvp=_jvp, decompose=_written_out, at_once=_at_once)
