"""The Cholesky factorisation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ops.builder import Expr
from tracegrad.ops.elementwise import equal, select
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


# Reads the lower triangle. Gives the lower factor and a status: 0, or else the order of a leading minor that is not
# positive, and then the factor is all NaN.
cholesky = OnMatrices("cholesky", _infer, _evaluate, jvp=_jvp, at_once=_at_once)
