"""Eigenvalues and eigenvectors, of Hermitian matrices and of general ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Type
from tracegrad.ir.dtypes import DType, complex_dtype, is_complex, real_dtype
from tracegrad.ops.elementwise import equal, not_equal, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.linalg.factored import solve
from tracegrad.ops.linalg.lu import factorize
from tracegrad.ops.linalg.matrices import adjoint, diagonal, height, hermitian
from tracegrad.ops.markers import stop_gradient
from tracegrad.ops.products import dot
from tracegrad.ops.reduction import reduce_max
from tracegrad.ops.spectral.factorisation import as_column, as_row, factorisation, gaps, phase_keeping_real
from tracegrad.ops.vanishing import dot_of_zeros


def _turning(change: Expr, values: Expr, coupling: Expr) -> tuple[Expr, Expr]:
    """From the matrix's tangent in the basis of its eigenvectors: theirs in that basis, and the coupling's."""
    tied, inverse_gaps = gaps(values)
    inverse_gaps = inverse_gaps.astype(change.dtype)
    first = change * inverse_gaps
    rest = change - dot_of_zeros(first, coupling, second=True) + dot_of_zeros(coupling, first, first=True)
    return rest * inverse_gaps, select(tied & not_equal(height(change), 0), change, 0)


def _rescaled(rates: Expr, vectors: Expr, d_vectors: Expr, coupling: Expr, d_coupling: Expr) -> tuple[Expr, Expr]:
    return d_vectors + vectors * as_row(rates), d_coupling + coupling * (as_row(rates) - as_column(rates))


def _eigh_jvp(t: Expr, w: Expr, v: Expr, coupling: Expr, lower: bool, vectors: bool) -> Sequence[Expr]:
    change = dot(adjoint(v), dot(hermitian(t, lower), v))
    turning, d_coupling = _turning(change, w, coupling)
    dv = dot(v, turning)
    if is_complex(v.dtype):
        builder, n = v.builder, v.shape[-1]
        anchors = as_column(equal(builder.iota(n), 0 if lower else builder.size(n) - 1))
        dv, d_coupling = _rescaled(phase_keeping_real(anchors, v, dv), v, dv, coupling, d_coupling)
    return diagonal(change).real, dv, d_coupling


def _eigh_types(dtype: DType, m: Dim, n: Dim, lower: bool, vectors: bool) -> list[Type]:
    return [Type(real_dtype(dtype), (n,)), Type(dtype, (n, n))][: 1 + vectors]


def _eigh(a: np.ndarray, lower: bool, vectors: bool) -> Sequence[np.ndarray]:
    triangle: Any = "L" if lower else "U"
    return np.linalg.eigh(a, triangle) if vectors else [np.linalg.eigvalsh(a, triangle)]


# Gives ascending eigenvalues and, with `vectors`, the eigenvectors in columns. It reads the `lower` or upper triangle.
eigh = factorisation("eigh", _eigh_types, _eigh, _eigh_jvp, lambda dtype, m, n, **_: [Type(dtype, (n, n))])


def _eig_jvp(t: Expr, w: Expr, v: Expr, coupling: Expr, vectors: bool) -> Sequence[Expr]:
    factors = factorize(stop_gradient(v))
    (change,) = solve.results(v, dot(t.astype(v.dtype), v), *factors, method="lu", transposed=False)
    turning, d_coupling = _turning(change, w, coupling)
    dv, rows = dot(v, turning), v.ndim - 2
    # Each vector has length 1, and its largest element is real.
    real_sizes = select(equal(v.imag, 0), abs(v.real), 0)
    anchors = equal(real_sizes, as_row(reduce_max(real_sizes, axes=(rows,))))
    rates = phase_keeping_real(anchors, v, dv) - (v.conj() * dv).real.sum([rows]).astype(v.dtype)
    return diagonal(change), *_rescaled(rates, v, dv, coupling, d_coupling)


def _eig_types(dtype: DType, m: Dim, n: Dim, vectors: bool) -> list[Type]:
    return [Type(complex_dtype(dtype), (n,)), Type(complex_dtype(dtype), (n, n))][: 1 + vectors]


# Gives complex eigenvalues and, with `vectors`, the right eigenvectors in columns.
eig = factorisation(
    "eig",
    _eig_types,
    lambda a, vectors: np.linalg.eig(a) if vectors else [np.linalg.eigvals(a)],
    _eig_jvp,
    lambda dtype, m, n, **_: [Type(complex_dtype(dtype), (n, n))],
)
