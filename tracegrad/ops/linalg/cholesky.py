"""The Cholesky factorisation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import equal, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.linalg import small
from tracegrad.ops.linalg.cholesky_derivatives import change_of_factor, pushforward
from tracegrad.ops.linalg.matrices import INT32, OnMatrices, lapack, require_matrices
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
    if small.is_small(a.shape[-1]):
        return [*change_of_factor(a.builder, outs[0], tangents[0]), None]
    return [*pushforward.results(outs[0], tangents[0]), None]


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
