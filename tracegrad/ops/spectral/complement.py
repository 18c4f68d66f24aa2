"""The columns that complete an orthonormal basis. The matrix fixes the space that they span, but not them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import INT64
from tracegrad.ops.effects import check
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import concatenate, slice_axis, span
from tracegrad.ops.linalg.matrices import adjoint
from tracegrad.ops.primitive import Primitive, batch_first
from tracegrad.ops.products import dot, swap_last
from tracegrad.ops.spectral.factorisation import as_column
from tracegrad.ops.transcendental import sin, sqrt

_NO_DERIVATIVE = (
    "this gradient depends on which columns complete an orthonormal basis, and that choice has no derivative; use only "
    "the space that they span, or leave them out with full_matrices=False or mode='reduced'"
)


def leading(basis: Expr, count: Dim) -> Expr:
    return basis if basis.shape[-1] == count else slice_axis(basis, basis.ndim - 1, 0, count)


def _trailing(basis: Expr, skipped: Dim) -> Expr:
    return slice_axis(basis, basis.ndim - 1, skipped, span(basis.builder, skipped, basis.shape[-1]))


def completed(basis: Expr, tangent: Expr) -> Expr:
    """The tangent of all columns, from that of the first ones. The others turn no more than they must."""
    count = tangent.shape[-1]
    if basis.shape[-1] == count:
        return tangent
    rest = -dot(leading(basis, count), dot(adjoint(tangent), _trailing(basis, count)))
    return any_complement(concatenate(tangent, rest, axis=basis.ndim - 1, shape=basis.shape), basis, kept=(count,))


def _length(x: Expr) -> Expr:
    return sqrt((x * x.conj()).real.sum([x.ndim - 2, x.ndim - 1]))


def _transpose(ct: Expr, tangent: Any, basis: Expr, kept: tuple[Dim]) -> list[Expr | None]:
    """A loss of the span alone makes `extra.T @ ct` Hermitian. That is tried on one vector, since it may be vast."""
    extra, builder = _trailing(basis, *kept), ct.builder
    pulled = slice_axis(ct, ct.ndim - 1, *kept, extra.shape[-1])
    steps = builder.iota(extra.shape[-1]).astype(ct.real.dtype) + 1
    probe = as_column(sin(steps * steps).astype(ct.dtype)).broadcast_to((*ct.shape[:-2], extra.shape[-1], 1))
    skew = dot(swap_last(extra), dot(pulled, probe)) - dot(adjoint(pulled), dot(extra.conj(), probe))
    turns = _length(skew) > _length(ct) * float(np.finfo(ct.dtype).eps) ** 0.5
    check(builder.full(turns.shape, 0, INT64), ~turns, error=UnsupportedError, message=_NO_DERIVATIVE)
    return [ct, None]


# (tangent, basis): the tangent. Its transpose raises if the cotangent would turn the columns after those `kept`.
any_complement: Primitive = Primitive(
    "any_complement",
    lambda tangent, basis, kept: tangent.type,
    lambda tangent, basis, kept: tangent,
    jvp=lambda tangents, *_, kept: tangents[0],
    transpose=_transpose,
    decompose=lambda tangent, basis, kept: tangent,
    batch=batch_first("any_complement"),
)
