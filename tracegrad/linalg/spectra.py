"""Eigenvalues, singular values, QR, and least squares."""

from __future__ import annotations

from typing import Any

from tracegrad import ops
from tracegrad.linalg.arguments import inexact, with_scipy_options
from tracegrad.numpy.rules import least_squares, solving, spectra
from tracegrad.numpy.rules.least_squares import Cutoff
from tracegrad.numpy.rules.lengths import as_value, at_least
from tracegrad.numpy.rules.matrices import broadcast_stacks, square_stack, stack
from tracegrad.numpy.rules.operands import integer, integers
from tracegrad.numpy.rules.registry import traced
from tracegrad.ops import Expr
from tracegrad.ops.linalg.matrices import adjoint, hermitian, identity
from tracegrad.ops.linalg.triangular import solve_triangular
from tracegrad.ops.spectral.factorisation import as_column
from tracegrad.trace import Tracer, wrap


def _generalised(a: Expr, b: Expr, lower: bool, kind: int, vectors: bool) -> list[Expr]:
    """Through the Cholesky factor of `b`, as in LAPACK."""
    a, b = square_stack(a), square_stack(b)
    if (sides := ops.common_shape(a.shape[-2:], b.shape[-2:])) is None:
        raise ValueError(f"a and b must be matrices of one size, but their shapes are {a.shape} and {b.shape}")
    a, b = broadcast_stacks(*(x.fitted((*x.shape[:-2], *sides)) for x in (a, b)))
    a, factor = hermitian(a, lower), solving.cholesky(b if lower else adjoint(b))
    if kind == 1:
        plain = solve_triangular(factor, adjoint(solve_triangular(factor, a, lower=True)), lower=True)
    else:
        plain = ops.dot(adjoint(factor), ops.dot(a, factor))
    w, *found = spectra.hermitian_spectrum(plain, lower, vectors)
    # A product, unlike a solve, lets `passes.couple` follow the vectors.
    back = factor if kind == 3 else adjoint(solve_triangular(factor, identity(a.builder, a.shape, a.dtype), lower=True))
    return [w, *(ops.dot(back, v) for v in found)]


@with_scipy_options
def eigh(
    a: Any, b: Any = None, *, lower: bool = True, eigvals_only: bool = False, type: int = 1, subset_by_index: Any = None
) -> Any:
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors in columns.

    With a positive definite `b`, the problem of `type` 1, 2 or 3 is `a @ v = w * b @ v`, `a @ b @ v = w * v` or
    `b @ a @ v = w * v`. `subset_by_index` gives the first and the last index to keep.
    """
    if type not in (1, 2, 3):
        raise ValueError(f"type must be 1, 2 or 3, not {type!r}")
    if b is None:
        results = spectra.hermitian_spectrum(inexact(a)[0], lower=bool(lower), vectors=not eigvals_only)
    else:
        a, b = inexact(a, b)
        results = _generalised(a, b, bool(lower), type, not eigvals_only)
    if subset_by_index is not None:
        first, last = integers(subset_by_index)
        if not 0 <= first <= last:
            raise ValueError(f"subset_by_index needs 0 <= first <= last, not {first} and {last}")
        at_least(results[0].shape[-1], last + 1, f"subset_by_index ends at {last}, but there are {{}} eigenvalues")
        results = [ops.slice_axis(x, x.ndim - 1, first, last + 1 - first) for x in results]
    return traced(results[0] if eigvals_only else tuple(results))


@with_scipy_options
def eigvalsh(a: Any, b: Any = None, *, lower: bool = True, type: int = 1, subset_by_index: Any = None) -> Tracer:
    """The ascending eigenvalues of a Hermitian matrix. The options are those of `eigh`."""
    return eigh(a, b, lower=lower, eigvals_only=True, type=type, subset_by_index=subset_by_index)


@with_scipy_options
def eig(a: Any) -> tuple[Tracer, Tracer]:
    """The eigenvalues of a square matrix, and its right eigenvectors in columns. Both are always complex."""
    return traced(tuple(spectra.complex_spectrum(inexact(a)[0], vectors=True)))


@with_scipy_options
def eigvals(a: Any) -> Tracer:
    """The eigenvalues of a square matrix, which are always complex."""
    return wrap(spectra.complex_spectrum(inexact(a)[0], vectors=False)[0])


@with_scipy_options
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition `(u, s, vh)`, with `s` descending; or without `compute_uv`, `s` alone."""
    s, *bases = spectra.singular_factors(inexact(a)[0], full=bool(full_matrices), vectors=bool(compute_uv))
    return traced((bases[0], s, bases[1]) if bases else s)


@with_scipy_options
def svdvals(a: Any) -> Tracer:
    """The singular values, in descending order."""
    return svd(a, compute_uv=False)


@with_scipy_options
def qr(a: Any, *, mode: str = "full") -> tuple[Any, ...]:
    """The QR factorisation of a matrix.

    It is `(q, r)` in the modes "full" and "economic", `(r,)` in "r", and `((reflectors, scales), r)` in "raw".
    """
    if mode not in ("full", "economic", "r", "raw"):
        raise ValueError(f"mode must be 'full', 'economic', 'r' or 'raw', not {mode!r}")
    a = stack(*inexact(a))
    factors = spectra.qr_factors(a, full=mode in ("full", "r"), vectors=mode in ("full", "economic"))
    if mode != "raw":
        return traced(tuple(factors[::-1]))
    packed, scales = spectra.reflectors(a)
    return traced(((ops.swap_last(packed), scales), *factors))


@with_scipy_options
def pinv(a: Any, *, atol: Any = None, rtol: Any = None, return_rank: bool = False) -> Any:
    """The pseudoinverse, for which singular values up to `atol + rtol * largest` count as zero."""
    for tolerance in (atol, rtol):
        if isinstance(tolerance, int | float) and tolerance < 0:
            raise ValueError(f"atol and rtol cannot be negative: {tolerance}")
    inverse, rank = least_squares.pseudoinverse(stack(*inexact(a)), Cutoff(rtol, 0 if atol is None else atol))
    return traced((inverse, rank) if return_rank else inverse)


@with_scipy_options
def lstsq(a: Any, b: Any, cond: Any = None) -> tuple[Tracer, ...]:
    """The shortest `x` that brings `a @ x` nearest to `b`; the squared residuals, the rank, and the singular values.

    `b` is a vector if it has one axis. Singular values up to `cond * largest` count as zero. There are no
    residuals unless `a` is tall and has full rank.
    """
    a, b = inexact(a, b)
    a, columns = broadcast_stacks(stack(a), stack(as_column(b) if b.ndim == 1 else b))
    found = least_squares.fit(a, columns, Cutoff(cond))
    x, residuals = found.x, found.residuals(a)
    if b.ndim == 1:
        x, count = x.reshape(x.shape[:-1]), as_value(residuals.shape[-1])
        if not spectra.can_ask(count) or integer(wrap(count)):
            residuals = found.squares.reshape(x.shape[:-1])
    return traced((x, residuals, found.rank, found.singular_values))
