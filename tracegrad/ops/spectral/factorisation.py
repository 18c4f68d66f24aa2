"""What the spectral factorisations share.

Where values are repeated, their vectors have no derivative, but the space that they span has one. So the rules follow
`a = vectors @ (diag(values) + coupling) @ inverse(vectors)`, in which the vectors of a repeated value never turn into
each other. The coupling takes up what that leaves out. It is zero, but its derivative is not, and derivatives of the
second order need it, as do the formulas that `passes.couple` finds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import FLOAT64, is_complex, real_dtype
from tracegrad.ir.graph import Params
from tracegrad.ops.builder import Builder
from tracegrad.ops.complex import make_complex
from tracegrad.ops.elementwise import select, sign
from tracegrad.ops.expr import Expr
from tracegrad.ops.linalg.matrices import INT32, OnMatrices, require_matrices
from tracegrad.ops.markers import stop_gradient
from tracegrad.ops.reduction import reduce_max


class Factorisation(OnMatrices):
    """Factors matrices in double precision, as NumPy does. The last result is a status: 0, or else all factors are NaN.

    With the parameter `coupled`, the couplings come before the status. They are dropped before code is generated.
    """

    def run(self, arrays: Sequence[np.ndarray], params: Params) -> Sequence[np.ndarray]:
        return self.evaluate(*arrays, **params)  # on the whole stack, since even an empty matrix has a full basis


def factorisation(
    name: str,
    types: Callable[..., list[Type]],
    by_numpy: Callable[..., Sequence[np.ndarray]],
    jvp: Callable[..., Sequence[Expr | None]],
    couplings: Callable[..., list[Type]] | None = None,
) -> Factorisation:
    """`types(dtype, m, n, **params)` and `couplings` give the types for one matrix."""

    def per_matrix(a: Value | np.ndarray, coupled: bool = False, **params: Any) -> list[Type]:
        dtype, (m, n) = a.dtype, a.shape[-2:]
        extra = couplings(dtype, m, n, **params) if coupled and couplings else []
        return [*types(dtype, m, n, **params), *extra, Type(INT32)]

    def infer(a: Value, **params: Any) -> list[Type]:
        require_matrices(a)
        return [Type(dtype, (*a.shape[:-2], *shape)) for dtype, shape in per_matrix(a, **params)]

    def evaluate(a: np.ndarray, coupled: bool = False, **params: Any) -> list[np.ndarray]:
        batch, count = a.shape[:-2], len(per_matrix(a, **params)) - 1
        wanted: list[Any] = per_matrix(a, coupled, **params)
        results = [np.zeros((*batch, *shape), dtype) for dtype, shape in wanted]

        def fill(index: tuple[int, ...]) -> None:
            try:
                for result, part in zip(results, by_numpy(a[index], **params), strict=False):
                    result[index] = part
            except np.linalg.LinAlgError:
                if len(index) < len(batch):  # which of them failed?
                    for position in np.ndindex(batch):
                        fill(position)
                    return
                for result in results[:count]:
                    result[index] = np.nan
                results[-1][index] = 1

        fill(())
        return results

    def decompose(builder: Builder, a: Expr, coupled: bool = False, **params: Any) -> list[Expr] | None:
        double = np.promote_types(a.dtype, FLOAT64)
        if a.dtype == double and not coupled:
            return None
        *factors, status = builder.apply(op, [a.astype(double)], params)
        wanted = infer(a.value, coupled=coupled, **params)[:-1]
        zeros = [builder.full(shape, 0, dtype) for dtype, shape in wanted[len(factors) :]]
        return [*(x.astype(type.dtype) for x, type in zip(factors, wanted, strict=False)), *zeros, status]

    def derive(tangents: Sequence[Expr], outs: Sequence[Expr], a: Expr, **params: Any) -> list[Expr | None]:
        count = len(outs) - 1
        if "vectors" in params:
            params = {**params, "vectors": True, **({"coupled": True} if couplings else {})}
            outs = outs if params == outs[0].params else a.builder.apply(op, [a], params)
        params.pop("coupled", None)
        return [*jvp(tangents[0], *outs[:-1], **params)[:count], None]

    op = Factorisation(name, infer, evaluate, jvp=derive, decompose=decompose)
    return op


def as_row(x: Expr) -> Expr:
    return x.reshape((*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Expr) -> Expr:
    return x.reshape((*x.shape, 1))


def resolution(values: Expr) -> Expr:
    """How far rounding can part equal values: that of the matrix as given, and that of LAPACK. It has their shape."""
    sizes, last = abs(stop_gradient(values)), values.ndim - 1
    error = values.builder.size(values.shape[-1]).astype(sizes.dtype) * 2.0**-52 + float(np.finfo(sizes.dtype).eps)
    return reduce_max(sizes, axes=(last,)).expand(sizes.shape, [last]) * (8 * error)


def reciprocal_unless(negligible: Expr, x: Expr) -> Expr:
    return select(negligible, 0, 1 / select(negligible, 1, x))


def gaps(values: Expr) -> tuple[Expr, Expr]:
    """Which pairs are one repeated value; and `1 / (values[j] - values[i])` for the others."""
    differences = as_row(values) - as_column(values)
    tied = abs(differences) <= as_row(resolution(values))
    return tied, reciprocal_unless(tied, differences)


def phase_keeping_real(anchors: Expr, vectors: Expr, tangent: Expr) -> Expr:
    """The rate at which each complex vector must turn for its elements at `anchors` to stay real, as LAPACK has them.

    An element that is nearly zero does not fix a phase, and would blow up the rounding in a loss that needs none.
    """
    assert is_complex(vectors.dtype)
    rows, signs = [vectors.ndim - 2], select(anchors, sign(vectors.real), 0)
    size, drift = (signs * vectors.real).sum(rows), (signs * tangent.imag).sum(rows)
    least = float(np.finfo(real_dtype(vectors.dtype)).eps) ** (1 / 3)
    return make_complex(0, -drift * reciprocal_unless(size < least, size))
