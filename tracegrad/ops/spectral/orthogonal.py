"""The QR factorisation, by Householder's reflections."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Type
from tracegrad.ir.dtypes import DType
from tracegrad.ops.elementwise import select
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import pad_axis, slice_axis
from tracegrad.ops.linalg.matrices import adjoint, height
from tracegrad.ops.linalg.triangular import solve_triangular
from tracegrad.ops.no_derivative import missing_tangents
from tracegrad.ops.products import dot, swap_last
from tracegrad.ops.spectral.complement import completed, leading
from tracegrad.ops.spectral.factorisation import factorisation


def _jvp(t: Expr, all_r: Expr, all_q: Expr, least: tuple[Dim], full: bool, vectors: bool) -> Sequence[Expr]:
    (k,), rows = least, t.ndim - 2
    q, r = leading(all_q, k), slice_axis(all_r, rows, 0, k)
    # The first k columns alone decide q.
    moved = swap_last(solve_triangular(leading(r, k), swap_last(leading(t, k)), lower=False, transposed=True))
    change = dot(adjoint(q), moved)
    below = select(height(change) < 0, change, select(height(change) > 0, 0, change / 2))
    turning = below - adjoint(below)
    dq = dot(q, turning) if t.shape[-2] == k else moved - dot(q, change - turning)
    dr = dot(change - turning, r) if t.shape[-1] == k else dot(adjoint(q), t) - dot(turning, r)
    return pad_axis(select(height(dr) < 0, 0, dr), rows, 0, all_r.shape[-2]), completed(all_q, dq)


def _types(dtype: DType, m: Dim, n: Dim, least: tuple[Dim], full: bool, vectors: bool) -> list[Type]:
    inner = m if full else least[0]
    return [Type(dtype, (inner, n)), Type(dtype, (m, inner))][: 1 + vectors]


def _evaluate(a: np.ndarray, least: tuple[int], full: bool, vectors: bool) -> Sequence[Any]:
    if vectors:
        return np.linalg.qr(a, "complete" if full else "reduced")[::-1]
    return [np.triu(np.linalg.qr(a, "raw")[0].mT) if full else np.linalg.qr(a, "r")]


# Gives `r` and, with `vectors`, `q`. They share `least` rows and columns, unless `q` is `full`.
qr = factorisation("qr", _types, _evaluate, _jvp)


_RAW = "the reflectors of a QR factorisation in mode 'raw' have no derivative; use another mode"

# Gives the transpose of LAPACK's packed factors, and the reflectors' `least` scales.
reflectors = factorisation(
    "reflectors",
    lambda dtype, m, n, least: [Type(dtype, (n, m)), Type(dtype, least)],
    lambda a, least: np.linalg.qr(a, "raw"),
    lambda t, *results, least: missing_tangents(results, [t], _RAW),
)
