"""Polynomials through matrices: fitting one, and finding its roots."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import is_complex
from tracegrad.numpy.rules.least_squares import fit_as_numpy
from tracegrad.numpy.rules.lengths import as_value, at_least, excess
from tracegrad.numpy.rules.operands import array, inexact, integer, positions, truth
from tracegrad.numpy.rules.polynomials import vander
from tracegrad.numpy.rules.reductions import reduce
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import with_rank
from tracegrad.numpy.rules.sizes import plus
from tracegrad.numpy.rules.spectra import can_ask, complex_spectrum, real_if_all_are
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr, spectral
from tracegrad.ops.spectral.factorisation import as_column
from tracegrad.trace import wrap


def _one_a_point(values: Any, x: Expr, name: str, ranks: tuple[int, ...]) -> Expr:
    values = inexact(values)
    if values.ndim not in ranks or ops.common_shape(values.shape[:1], x.shape) is None:
        raise TypeError(
            f"expected x and {name} to have the same length, but their shapes are {x.shape}, {values.shape}"
        )
    return values.fitted((*x.shape, *values.shape[1:]))


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False) -> Any:
    x, terms = inexact(x), integer(int(deg) if isinstance(deg, float) else deg) + 1
    if terms < 1:
        raise ValueError(f"expected deg >= 0, not {deg}")
    if x.ndim != 1:
        raise TypeError(f"expected 1D vector for x, not shape {x.shape}")
    at_least(x.shape[0], 1, "expected non-empty vector for x", TypeError)
    y = _one_a_point(y, x, "y", (1, 2))
    a, b = vander(x, terms), as_column(y) if y.ndim == 1 else y
    if w is not None:
        weights = as_column(_one_a_point(w, x, "w", (1,)))
        a, b = (apply(np.multiply, side, weights).astype(side.dtype) for side in (a, b))
    scales = ops.sqrt((a * a).sum([0]))
    a = a / scales
    precision = np.finfo(x.dtype).eps
    default = as_value(x.shape[0]).astype(precision.dtype) * float(precision)
    cutoff = default if rcond is None else rcond
    # In double precision the default is that of `lstsq`, which knows that it drops only noise.
    found = fit_as_numpy(a, b, None if rcond is None and precision.dtype == float else cutoff)
    c = apply(np.divide, found.x, as_column(scales)).reshape((terms, *y.shape[1:]))
    if full:
        return c, found.residuals(a), found.rank, found.singular_values, cutoff
    if not cov:
        return c
    spread = array(np.linalg.inv(wrap(ops.dot(ops.swap_last(a), a)))) / (scales * as_column(scales))
    spread = spread if y.ndim == 1 else as_column(spread)
    if cov == "unscaled":
        return c, spread
    message = "the number of data points must exceed order to scale the covariance matrix, but there are {}"
    freedom = as_value(at_least(x.shape[0], terms + 1, message)) - terms
    return c, apply(np.multiply, spread, found.squares / freedom.astype(found.squares.dtype))


def _length(x: Expr) -> Dim:
    return integer(wrap(x)) if can_ask(x) else x.value


@implements(np.roots)
def roots(p: Any) -> Expr:
    p = with_rank(inexact(p), 1)
    if p.ndim != 1:
        raise ValueError(f"Input must be a rank-1 array, not of shape {p.shape}")
    builder, (terms,) = p.builder, p.shape
    places = builder.iota(terms)
    # Zeros in front lower the degree, and zeros behind are roots.
    count = _length(reduce(np.maximum, ops.select(truth(p), as_value(terms) - 1 - places, 0), (0,), initial=0))
    zeros = reduce(np.minimum, ops.select(truth(p), as_value(terms) - 1 - places, as_value(count)), (0,), initial=2**62)
    if count == 0:
        return builder.full((0,), 0, np.dtype(float))
    n, first = excess(count, _length(zeros)), excess(terms, count)
    top = -ops.slice_axis(p, 0, first, n) / ops.gather(ops.pad_axis(p, 0, 1, plus(terms, 1)), as_value(first))
    rows, columns = (positions((n, n), axis) for axis in (0, 1))
    companion = ops.select(ops.equal(rows, 0), top, ops.equal(rows, columns + 1).astype(p.dtype))
    (found,) = complex_spectrum(ops.stop_gradient(companion), vectors=False)
    (found,) = [found] if is_complex(p.dtype) else real_if_all_are(found)
    return spectral.polynomial_roots(p, ops.pad_axis(found, 0, 0, count))
