"""What singular values decide: pseudoinverses, least squares, ranks and condition numbers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from tracegrad import ops
from tracegrad.ir.dtypes import FLOAT64, INT64, DType, real_dtype
from tracegrad.numpy.rules.lengths import as_value, at_least, longer
from tracegrad.numpy.rules.matrices import linalg_dtype, square_stack, stack
from tracegrad.numpy.rules.operands import array, cast, truth
from tracegrad.numpy.rules.reductions import reduce
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.spectra import hermitian_spectrum, singular_factors, singular_values
from tracegrad.ops import Expr, spectral
from tracegrad.ops.linalg import matrices
from tracegrad.ops.linalg.matrices import INT32, adjoint
from tracegrad.ops.spectral.factorisation import as_column, as_row, reciprocal_unless
from tracegrad.trace import Form, current_trace, wrap
from tracegrad.trace.linalg_errors import handled_by

_UNSET: Any = np._NoValue


class Cutoff(NamedTuple):
    """Singular values up to `absolute + relative * largest` count as zero. None stands for `max(m, n) * eps`."""

    relative: Any = None
    absolute: Any = 0

    def drops(self, a: Expr, sizes: Expr) -> Expr:
        dtype = sizes.dtype
        rounding = as_value(longer(*a.shape[-2:])).astype(dtype) * float(np.finfo(dtype).eps)
        relative = rounding if self.relative is None else cast(self.relative, dtype)
        largest = reduce(np.maximum, sizes, (sizes.ndim - 1,), initial=0)
        return sizes <= as_column(cast(self.absolute, dtype) + relative * largest)

    def is_rounding(self, dtype: DType) -> bool:
        """Whether what it drops is certain to be noise. If not, the derivative must allow for the dropped part."""
        relative, absolute = 0 if self.relative is None else self.relative, self.absolute
        is_plain = isinstance(relative, int | float | np.floating) and isinstance(absolute, int | float)
        return is_plain and absolute == 0 and bool(relative <= 64 * np.finfo(dtype).eps)


def _rank(dropped: Expr) -> Expr:
    return (~dropped).astype(INT64).sum([dropped.ndim - 1])


def pseudoinverse(a: Expr, cutoff: Cutoff, hermitian: bool = False) -> tuple[Expr, Expr]:
    """Gives the rank too."""
    if hermitian:
        s, u = hermitian_spectrum(a := square_stack(a))
        a, v = matrices.hermitian(a), u
    else:
        s, u, vh = singular_factors(a)
        v = adjoint(vh)
    dropped = cutoff.drops(a, abs(s))
    scaled = as_column(reciprocal_unless(dropped, s)).astype(a.dtype) * adjoint(u)
    inverse = ops.dot(v.broadcast_to((*scaled.shape[:-2], *v.shape[-2:])), scaled)
    if cutoff.is_rounding(a.dtype):
        inverse = spectral.pseudoinverse(a, ops.stop_gradient(inverse))
    return inverse, _rank(dropped)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Expr:
    if rcond is not None and rtol is not _UNSET:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    relative = rcond if rcond is not None else 1e-15 if rtol is _UNSET else rtol
    return pseudoinverse(stack(a), Cutoff(relative), hermitian)[0]


class Fit(NamedTuple):
    x: Expr
    squares: Expr  # the sum of each column's squared residuals
    rank: Expr
    singular_values: Expr

    def residuals(self, a: Expr) -> Expr:
        """`squares`, but empty unless the system has full rank and more rows than columns.

        In a loop or under `vmap` the rank cannot decide a shape, so there it does not.
        """
        (m, n), last = a.shape[-2:], self.squares.ndim - 1
        if isinstance(m, int) and isinstance(n, int) and m <= n:
            return ops.slice_axis(self.squares, last, 0, 0)
        is_full = reduce(np.logical_and, ops.equal(self.rank.astype(INT64), as_value(n)), tuple(range(last)))
        is_given = as_value(m) > as_value(n)
        if current_trace().knowledge.can_know(is_full.value):
            is_given &= is_full
        elif isinstance(m, int) and isinstance(n, int):
            return self.squares
        count = ops.select(is_given, as_value(self.squares.shape[-1]), 0)
        return ops.slice_axis(self.squares, last, 0, count.value)


def fit(a: Expr, b: Expr, cutoff: Cutoff) -> Fit:
    """For stacks of matrices with the same dtype and leading axes."""
    if (rows := ops.common_shape(a.shape[-2:-1], b.shape[-2:-1])) is None:
        raise LinAlgError(f"Incompatible dimensions: a has {a.shape[-2]} rows, and b has {b.shape[-2]}")
    a, b = (x.fitted((*x.shape[:-2], *rows, x.shape[-1])) for x in (a, b))
    s, u, vh = singular_factors(a)
    dropped = cutoff.drops(a, s)
    scaled = adjoint(vh) * as_row(reciprocal_unless(dropped, s)).astype(a.dtype)
    x = ops.dot(scaled, ops.dot(adjoint(u), b))
    if cutoff.is_rounding(a.dtype):
        inverse = spectral.pseudoinverse(a, ops.stop_gradient(ops.dot(scaled, adjoint(u))))
        x = spectral.least_squares(a, b, inverse, ops.stop_gradient(x))
    residuals = b - ops.dot(a, x)
    return Fit(x, (residuals * residuals.conj()).real.sum([b.ndim - 2]), _rank(dropped), s)


def fit_as_numpy(a: Expr, b: Expr, rcond: Any) -> Fit:
    """In double precision, whatever the results' dtype. LAPACK takes a cutoff outside (0, 1) for its own precision."""
    dtype, least = linalg_dtype(a, b), 2.0**-53
    if isinstance(rcond, int | float | np.floating):
        rcond = rcond if 0 < rcond < 1 else least
    elif rcond is not None:
        rcond = cast(rcond, FLOAT64)
        rcond = ops.select((rcond > 0) & (rcond < 1), rcond, least)
    double = np.promote_types(dtype, FLOAT64)
    x, squares, rank, s = fit(a.astype(double), b.astype(double), Cutoff(rcond))
    return Fit(x.astype(dtype), squares.astype(real_dtype(dtype)), rank.astype(INT32), s.astype(real_dtype(dtype)))


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Expr, ...]:
    a, b = array(a), array(b)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise LinAlgError(f"lstsq needs a matrix, and a vector or a matrix, not shapes {a.shape} and {b.shape}")
    found = fit_as_numpy(a, as_column(b) if b.ndim == 1 else b, rcond)
    return found.x.reshape(found.x.shape[: b.ndim]), found.residuals(a), found.rank, found.singular_values


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    a = array(A)
    if a.ndim < 2:
        return wrap(reduce(np.logical_or, truth(a), tuple(range(a.ndim))).astype(INT64), Form.WEAK)
    return _rank((Cutoff(rtol) if tol is None else Cutoff(0, tol)).drops(a, singular_values(a, hermitian)))


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Expr:
    x = stack(x)
    for side in x.shape[-2:]:
        at_least(side, 1, "cond is not defined on empty arrays", LinAlgError)
    if p is None or p in (2, -2):
        s = singular_values(x)
        largest, least = (reduce(extreme, s, (s.ndim - 1,)) for extreme in (np.maximum, np.minimum))
        ratio = least / largest if p == -2 else largest / least
    else:
        with handled_by("nan"):
            sizes = [np.linalg.matrix_norm(y, ord=p) for y in (wrap(x), np.linalg.inv(wrap(x)))]
        ratio = array(sizes[0] * sizes[1])
    has_nan = reduce(np.logical_or, ops.isnan(x), (x.ndim - 2, x.ndim - 1))
    return ops.select(ops.isnan(ratio) & ~has_nan, np.inf, ratio)
