"""The derivative of a Cholesky factor, and its transpose. By blocks, that takes a sixth of the formula's products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import equal, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.linalg.factored import Factored
from tracegrad.ops.linalg.matrices import OnMatrices, adjoint, height, hermitian, triangle
from tracegrad.ops.linalg.triangular import solve_triangular, triangular_solve
from tracegrad.ops.products import dot


def change_of_factor(builder: Builder, factor: Expr, change: Expr) -> list[Expr]:
    """From dA = dL L* + L dL*, the lower half of inv(L) dA inv(L*) is inv(L) dL."""
    once = solve_triangular(factor, hermitian(change), lower=True)
    twice = solve_triangular(factor, adjoint(once), lower=True)
    half = select(equal(height(factor), 0), twice * 0.5, triangle(twice, lower=True))
    return [triangle(dot(factor, half), lower=True)]


def _less(tangent: Expr | None, share: Expr) -> Expr:
    return -share if tangent is None else tangent - share


def _pushforward_jvp(tangents: Sequence[Any], outs: Sequence[Expr], factor: Expr, change: Expr) -> list[Expr]:
    of_factor, moved = tangents
    if of_factor is not None:
        half = dot(outs[0], adjoint(of_factor))
        moved = _less(moved, half + adjoint(half))
    return pushforward.results(factor, moved)


# (factor, change of the matrix): the change of the factor.
pushforward: Factored = Factored(
    "cholesky_pushforward",
    lambda factor, change: [factor.type],
    change_of_factor,
    jvp=_pushforward_jvp,
    transpose=lambda cts, factor, change: [None, pullback.results(factor, cts[0].conj())[0].conj()],
)


def _evaluate_pullback(factor: np.ndarray, cotangent: np.ndarray) -> list[np.ndarray]:
    def halved(x: np.ndarray) -> np.ndarray:
        return np.tril(x, -1) + np.diag(x.diagonal().real / 2)

    half = halved(factor.conj().T @ np.tril(cotangent))
    whole = half + half.conj().T
    for _ in range(2):
        whole = triangular_solve.evaluate(factor, whole.conj(), lower=True, transposed=True, unit=False)[0].T
    return [halved(whole)]


def _pullback_jvp(tangents: Sequence[Any], outs: Sequence[Expr], factor: Expr, cotangent: Expr) -> list[Expr]:
    of_factor, moved = tangents
    if of_factor is not None:
        moved = _less(moved, dot(outs[0] + adjoint(outs[0]), of_factor))
    return pullback.results(factor, moved)


# (factor, cotangent): the conjugate transpose of `pushforward`. It reads and writes lower triangles.
pullback: OnMatrices = OnMatrices(
    "cholesky_pullback",
    lambda factor, cotangent: [factor.type],
    _evaluate_pullback,
    jvp=_pullback_jvp,
    transpose=lambda cts, factor, cotangent: [None, pushforward.results(factor, cts[0].conj())[0].conj()],
)
