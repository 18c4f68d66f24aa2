"""Eigenvalues, singular values and QR."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import is_complex
from tracegrad.numpy.rules.lengths import shorter
from tracegrad.numpy.rules.matrices import square_stack, stack
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flipped
from tracegrad.ops import Expr, OnMatrices, spectral
from tracegrad.ops.linalg.matrices import adjoint
from tracegrad.ops.spectral.factorisation import as_row
from tracegrad.trace import current_trace, wrap
from tracegrad.trace.linalg_errors import require_success

EigResult, EighResult, SVDResult, QRResult = (
    getattr(np.linalg._linalg, f"{name}Result") for name in ("Eig", "Eigh", "SVD", "QR")
)


def _factors(op: OnMatrices, a: Expr, failure: str, **params: Any) -> list[Expr]:
    *factors, status = op.results(a, **params)
    require_success(ops.equal(status, 0), failure)
    return factors


def hermitian_spectrum(a: Any, lower: bool = True, vectors: bool = True) -> list[Expr]:
    return _factors(spectral.eigh, square_stack(a), "Eigenvalues did not converge", lower=lower, vectors=vectors)


def complex_spectrum(a: Any, vectors: bool) -> list[Expr]:
    failure = "Array must not contain infs or NaNs, or its eigenvalues did not converge"
    return _factors(spectral.eig, square_stack(a), failure, vectors=vectors)


def singular_factors(a: Any, full: bool = False, vectors: bool = True) -> list[Expr]:
    """The values, and then any vectors."""
    a = stack(a)
    least = (shorter(*a.shape[-2:]),)
    return _factors(spectral.svd, a, "SVD did not converge", least=least, full=full and vectors, vectors=vectors)


def singular_values(a: Any, hermitian: bool = False) -> Expr:
    if not hermitian:
        return singular_factors(a, vectors=False)[0]
    (w,) = hermitian_spectrum(a, vectors=False)
    return flipped(ops.ranked(ops.sort, abs(w)), [w.ndim - 1])


def qr_factors(a: Expr, full: bool, vectors: bool = True) -> list[Expr]:
    """`r`, and then any `q`."""
    return spectral.qr.results(a, least=(shorter(*a.shape[-2:]),), full=full, vectors=vectors)[:-1]


def reflectors(a: Expr) -> list[Expr]:
    return spectral.reflectors.results(a, least=(shorter(*a.shape[-2:]),))[:-1]


def can_ask(x: Expr) -> bool:
    """Whether `x` has one value in this call, which is certain to be computed."""
    return not current_trace().is_lazy and current_trace().knowledge.can_know(x.value)


def real_if_all_are(values: Expr, *others: Expr) -> list[Expr]:
    """As NumPy's results, whose dtype depends on the values. Where those cannot be known, all stay complex."""
    is_real = ~(abs(values.imag) > 0)
    is_real = ops.reduce_min(is_real, axes=tuple(range(is_real.ndim)))
    if can_ask(is_real) and current_trace().knowledge.ask(is_real, "whether all eigenvalues are real"):
        return [x.real for x in (values, *others)]
    return [values, *others]


def _general_spectrum(a: Any, vectors: bool) -> list[Expr]:
    results = complex_spectrum(a := square_stack(a), vectors)
    return results if is_complex(a.dtype) else real_if_all_are(*results)


implements(np.linalg.eig)(lambda a: EigResult(*map(wrap, _general_spectrum(a, vectors=True))))
implements(np.linalg.eigvals)(lambda a: _general_spectrum(a, vectors=False)[0])


def _is_lower(triangle: str) -> bool:
    if triangle.upper() not in ("L", "U"):
        raise ValueError(f"UPLO argument must be 'L' or 'U', not {triangle!r}")
    return triangle.upper() == "L"


implements(np.linalg.eigh)(lambda a, UPLO="L": EighResult(*map(wrap, hermitian_spectrum(a, _is_lower(UPLO)))))
implements(np.linalg.eigvalsh)(lambda a, UPLO="L": hermitian_spectrum(a, _is_lower(UPLO), vectors=False)[0])


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if not compute_uv:
        return singular_values(a, hermitian)
    if hermitian:
        w, v = hermitian_spectrum(a)
        order = flipped(ops.ranked(ops.argsort, abs(w)), [w.ndim - 1])
        w, u = ops.take_in_rows(w, order), ops.take_in_rows(v, as_row(order).broadcast_to(v.shape))
        signs = ops.copysign(1, w)
        s, vh = w * signs + 0.0, adjoint(u * as_row(signs).astype(u.dtype))
    else:
        s, u, vh = singular_factors(a, bool(full_matrices))
    return SVDResult(wrap(u), wrap(s), wrap(vh))


implements(np.linalg.svdvals)(lambda x: singular_values(x))

_OLD_MODES = {"f": "reduced", "full": "reduced", "e": "economic", "economic": "economic"}


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode in _OLD_MODES:
        warnings.warn(f"The {mode!r} option is deprecated.", DeprecationWarning, stacklevel=2)
        mode = _OLD_MODES[mode]
    elif mode not in ("reduced", "complete", "r", "raw"):
        raise ValueError(f"Unrecognized mode {mode!r}; use 'reduced', 'complete', 'r' or 'raw'")
    a = stack(a)
    if mode in ("raw", "economic"):
        packed, scales = reflectors(a)
        return (packed, scales) if mode == "raw" else ops.swap_last(packed)
    r, *q = qr_factors(a, full=mode == "complete", vectors=mode != "r")
    return QRResult(wrap(q[0]), wrap(r)) if q else r
