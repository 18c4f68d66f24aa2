"""The singular value decomposition.

With `k` values, `a = u @ (diag(s) + coupling) @ v.H + below @ v.H + u @ beside.H`. The last two couplings are what a
tall or a wide matrix gains outside the span of `u` or `v`, along the vectors of a singular value of zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Type
from tracegrad.ir.dtypes import DType, is_complex, real_dtype
from tracegrad.ops.elementwise import equal, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.linalg.matrices import adjoint, diagonal, height
from tracegrad.ops.products import dot, swap_last
from tracegrad.ops.spectral.complement import completed, leading
from tracegrad.ops.spectral.factorisation import (
    as_column,
    as_row,
    factorisation,
    gaps,
    phase_keeping_real,
    reciprocal_unless,
    resolution,
)
from tracegrad.ops.vanishing import dot_of_zeros


def _by_zero(x: Expr, coupling: Expr) -> Expr:
    return dot_of_zeros(x, coupling, second=True)


def _zero_by(coupling: Expr, x: Expr) -> Expr:
    return dot_of_zeros(coupling, x, first=True)


def _jvp(
    t: Expr, s: Expr, all_u: Expr, all_vh: Expr, coupling: Expr, below: Expr, beside: Expr, **_: Any
) -> Sequence[Expr | None]:
    (m, n), k, dtype, all_v = t.shape[-2:], s.shape[-1], t.dtype, adjoint(all_vh)
    u, v = leading(all_u, k), leading(all_v, k)
    null = s <= resolution(s)
    both_null, (tied, inverse_gaps) = as_row(null) & as_column(null), gaps(s)
    inverse_sums = reciprocal_unless(both_null, as_row(s) + as_column(s))
    inverses = as_row(reciprocal_unless(null, s)).astype(dtype)

    def turnings(change: Expr) -> tuple[Expr, Expr]:
        together = (change + adjoint(change)) * (inverse_gaps / 2).astype(dtype)
        apart = (change - adjoint(change)) * (inverse_sums / 2).astype(dtype)
        return together + apart, together - apart

    # The tangent within the vectors' spans, and outside them. Each is then rid of what the couplings' turning explains.
    moved = dot(t, v)
    change = dot(adjoint(u), moved)
    turn_u, turn_v = turnings(change)
    inside = change - _by_zero(turn_u, coupling) + _zero_by(coupling, turn_v)
    out_u = out_v = None
    if m != k:
        out_u = moved - dot(u, change)
        inside += _by_zero(adjoint(out_u * inverses), below)
        out_u = out_u - _by_zero(out_u * inverses, coupling) + _zero_by(below, turn_v)
    if n != k:
        out_v = dot(adjoint(t), u) - dot(v, adjoint(change))
        inside += _zero_by(adjoint(beside), out_v * inverses)
        out_v = out_v - _by_zero(out_v * inverses, adjoint(coupling)) + _zero_by(beside, turn_u)

    du, dv = (
        dot(basis, turn) if out is None else dot(basis, turn) + out * inverses
        for basis, turn, out in zip((u, v), turnings(inside), (out_u, out_v), strict=True)
    )
    unexplained = select(both_null, inside, select(tied, (inside + adjoint(inside)) / 2, 0))
    d_coupling = unexplained - select(equal(height(inside), 0), unexplained.real, 0).astype(dtype)
    outside = [
        None if out is None else select(as_row(null), out, 0) - _by_zero(basis, _by_zero(adjoint(out * inverses), part))
        for basis, out, part in ((u, out_u, below), (v, out_v, beside))
    ]
    if is_complex(dtype):
        rates = as_row(_phases(u, du, v, dv))
        du, dv, d_coupling = du + u * rates, dv + v * rates, d_coupling + coupling * (rates - swap_last(rates))
        outside = [None if d is None else d + part * rates for d, part in zip(outside, (below, beside), strict=True)]
    return diagonal(inside).real, completed(all_u, du), adjoint(completed(all_v, dv)), d_coupling, *outside


def _phases(u: Expr, du: Expr, v: Expr, dv: Expr) -> Expr:
    """LAPACK's first row of `v` is real, or for a wide matrix that of `u`."""
    builder = u.builder
    of_u, of_v = (
        phase_keeping_real(as_column(equal(builder.iota(x.shape[-2]), 0)), x, dx) for x, dx in ((u, du), (v, dv))
    )
    return select(builder.size(u.shape[-2]) < builder.size(v.shape[-2]), of_u, of_v)


def _types(dtype: DType, m: Dim, n: Dim, least: tuple[Dim], full: bool, vectors: bool) -> list[Type]:
    (k,) = least
    bases = [Type(dtype, (m, m if full else k)), Type(dtype, (n if full else k, n))]
    return [Type(real_dtype(dtype), (k,)), *(bases if vectors else [])]


def _couplings(dtype: DType, m: Dim, n: Dim, least: tuple[Dim], **_: Any) -> list[Type]:
    return [Type(dtype, (rows, *least)) for rows in (*least, m, n)]


def _evaluate(a: np.ndarray, least: tuple[int], full: bool, vectors: bool) -> Sequence[np.ndarray]:
    if not np.isfinite(a).all():  # LAPACK may never return from an infinity
        raise np.linalg.LinAlgError
    if not vectors:
        return [np.linalg.svd(a, compute_uv=False)]
    u, s, vh = np.linalg.svd(a, full)
    return s, u, vh


# Gives the descending values, of which there are `least`, and with `vectors` also `u` and `vh`, square if `full`.
svd = factorisation("svd", _types, _evaluate, _jvp, _couplings)
