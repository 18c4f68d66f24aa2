"""Solves and inverses that are given their matrix's factors, and so have derivatives that factorise nothing.

The value is computed from the factors alone, and the derivative is by the matrix alone. The factors are those of `lu`
(with `method="lu"`), or the lower one of `cholesky` (with `method="cholesky"`).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tracegrad.ir import Graph, Type
from tracegrad.ir.graph import Params
from tracegrad.ir.interpreter import interpret
from tracegrad.ops.builder import Builder
from tracegrad.ops.effects import ManyResults
from tracegrad.ops.expr import Expr
from tracegrad.ops.linalg.lu import reordered
from tracegrad.ops.linalg.matrices import identity
from tracegrad.ops.linalg.triangular import side_by_side, solve_triangular
from tracegrad.ops.primitive import Instances, Linear
from tracegrad.ops.products import dot, swap_last


class Factored(ManyResults):
    """On stacks of matrices. It is evaluated by the formula that it decomposes to."""

    def __init__(self, name: str, infer: Any, formula: Any, **rules: Any) -> None:
        super().__init__(name, infer, self._evaluate, decompose=formula, **{"batch": self.on_all_instances, **rules})

    def _evaluate(self, *arrays: np.ndarray, **params: Params) -> list[np.ndarray]:
        return interpret(_formula(self, *(Type(x.dtype, x.shape) for x in arrays), **params), arrays)


@lru_cache(maxsize=256)
def _formula(op: Factored, *types: Type, **params: Any) -> Graph:
    assert op.decompose
    builder = Builder()
    return builder.finish(op.decompose(builder, *map(builder.input, types), **params))


def solve_by_lu(factors: Expr, order: Expr, b: Expr, transposed: bool, back: bool = False) -> Expr:
    """With `back`, `order` is the inverse of that of the rows."""
    if transposed:
        half = solve_triangular(factors, b, lower=False, transposed=True)
        return reordered(solve_triangular(factors, half, lower=True, transposed=True, unit=True), order, not back)
    half = solve_triangular(factors, reordered(b, order, back), lower=True, unit=True)
    return solve_triangular(factors, half, lower=False)


def solve_by_cholesky(factor: Expr, b: Expr, lower: bool = True) -> Expr:
    if lower:
        return solve_triangular(factor, solve_triangular(factor, b, True).conj(), True, transposed=True).conj()
    return solve_triangular(factor, solve_triangular(factor, b.conj(), False, transposed=True).conj(), False)


def _solution(builder: Builder, a: Expr, b: Expr, *factors: Expr, method: str, transposed: bool) -> list[Expr]:
    if method == "lu":
        return [solve_by_lu(factors[0], factors[2], b, transposed)]
    return [solve_by_cholesky(factors[0], b.conj()).conj() if transposed else solve_by_cholesky(factors[0], b)]


def _solve_jvp(
    tangents: Sequence[Any], outs: Sequence[Expr], a: Expr, b: Expr, *factors: Expr, method: str, transposed: bool
) -> list[Expr]:
    ta, tb = tangents[:2]
    if ta is not None:
        moved = dot(swap_last(ta) if transposed else ta, outs[0])
        tb = -moved if tb is None else tb - moved
    return solve.results(a, tb, *factors, method=method, transposed=transposed)


def _transpose_solve(
    cts: Sequence[Expr], a: Expr, b: Linear, *factors: Expr, method: str, transposed: bool
) -> list[Expr | None]:
    return [None, *solve.results(a, cts[0], *factors, method=method, transposed=not transposed), *[None] * len(factors)]


def _batch_solve(instances: Instances, a: Expr, b: Expr, *factors: Expr, **params: Any) -> list[Expr]:
    if instances.batched[0] or any(instances.batched[2:]):
        return solve.on_all_instances(instances, a, b, *factors, **params)
    return [side_by_side(lambda joined: solve.results(a, joined, *factors, **params)[0], b)]


# (a, b, *factors): the x of `a @ x = b`, or of `a.T @ x = b`.
solve: Factored = Factored(
    "solve", lambda a, b, *_, **__: [b.type], _solution, jvp=_solve_jvp, transpose=_transpose_solve, batch=_batch_solve
)


def _inverse(builder: Builder, a: Expr, *factors: Expr, method: str) -> list[Expr]:
    return _solution(builder, a, identity(builder, a.shape, a.dtype), *factors, method=method, transposed=False)


def _inverse_jvp(tangents: Sequence[Expr], outs: Sequence[Expr], *_: Expr, method: str) -> list[Expr]:
    return [-dot(dot(outs[0], tangents[0]), outs[0])]


# (a, *factors)
inverse = Factored("inverse", lambda a, *_, method: [a.type], _inverse, jvp=_inverse_jvp)
