"""Polynomials as vectors of coefficients, the highest power first."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import FLOAT32, FLOAT64, INT64, is_complex, real_dtype
from tracegrad.numpy.rules.convolution import convolve
from tracegrad.numpy.rules.joining import concatenate
from tracegrad.numpy.rules.lengths import as_value, at_least, excess, longer
from tracegrad.numpy.rules.matrices import square_stack
from tracegrad.numpy.rules.operands import along, array, common_dtype, inexact, integer, positions, promote
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import counts, flipped, with_rank
from tracegrad.numpy.rules.sizes import fixed_or_traced, is_one, plus
from tracegrad.numpy.rules.spectra import complex_spectrum
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Builder, Expr, spectral
from tracegrad.ops.loop import run_scan
from tracegrad.ops.reduction import delayed
from tracegrad.trace import wrap

# Up to this degree Horner's rule is written out, so that it fuses with what is around it.
_LARGEST_UNROLLED = 32


def _coefficients(p: Any) -> Expr:
    x = with_rank(array(p), 1)
    if x.ndim != 1:
        raise ValueError(f"a polynomial is a vector of coefficients, not of shape {x.shape}")
    return x


def _no_poly1d(*polynomials: Any) -> None:
    if any(isinstance(p, np.poly1d) for p in polynomials):
        raise UnsupportedError("a np.poly1d cannot hold traced coefficients; pass its .coeffs")


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Expr:
    _no_poly1d(x)
    coefficients, x = promote(array(p), array(x))
    if coefficients.ndim == 0:
        raise TypeError("np.polyval needs a vector of coefficients, not a scalar")
    terms, rest = coefficients.shape[0], coefficients.shape[1:]
    result = x.builder.full(x.builder.broadcast_shapes(x.shape, rest), 0, x.dtype)
    if isinstance(terms, int) and terms <= _LARGEST_UNROLLED:
        for i in range(terms):
            result = result * x + ops.slice_axis(coefficients, 0, i, 1).reshape(rest)
        return result

    def step(builder: Builder, carries: list[Expr], xs: list[Expr], consts: list[Expr]) -> list[Expr]:
        return [carries[0] * consts[0] + xs[0]]

    return run_scan(x.builder, step, [result], [coefficients], [x], terms).carries[0]


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Expr:
    x = array(x)
    if x.ndim != 1:
        raise ValueError(f"np.vander needs a vector, not shape {x.shape}")
    shape = (*x.shape, *(x.shape if N is None else counts([N])))
    factors = ops.select(ops.equal(positions(shape, 1), 0), 1, along(x.astype(common_dtype(x.dtype, INT64)), 0, shape))
    powers = ops.cumprod(factors, axis=1, reverse=False)
    return powers if increasing else flipped(powers, [1])


@implements(np.poly)
def poly(seq_of_zeros: Any) -> Any:
    roots = with_rank(array(seq_of_zeros), 1)
    matrix = None
    if roots.ndim == 2 and 0 not in roots.shape and ops.common_shape(roots.shape[:1], roots.shape[1:]):
        matrix = square_stack(roots)
        (roots,) = complex_spectrum(ops.stop_gradient(matrix), vectors=False)
    roots = _coefficients(roots).astype(roots.dtype if real_dtype(roots.dtype) in (FLOAT32, FLOAT64) else FLOAT64)
    if roots.shape == (0,):
        return 1.0

    def step(builder: Builder, carries: list[Expr], xs: list[Expr], _: list[Expr]) -> list[Expr]:
        (product,), (root, done) = carries, xs
        is_reached = (builder.iota(product.shape[0]) <= done + 1) & (builder.iota(product.shape[0]) > 0)
        return [ops.select(is_reached, product - root * delayed(product, 0, 0, False), product)]

    (degree,) = roots.shape
    one = ops.equal(roots.builder.iota(plus(degree, 1)), 0).astype(roots.dtype)
    result = run_scan(roots.builder, step, [one], [roots, roots.builder.iota(degree)], [], degree).carries[0]
    if matrix is not None:
        result = spectral.characteristic(matrix, result if is_complex(matrix.dtype) else result.real)
    # Roots in conjugate pairs give a real dtype, which depends on the values as a branch in Python does.
    is_paired = is_complex(result.dtype) and np.all(np.sort(wrap(roots)) == np.sort(wrap(roots.conj())))
    return result.real if is_paired else result


def _register_sum(function: Any, ufunc: np.ufunc) -> None:
    @implements(function)
    def combine(a1: Any, a2: Any) -> Expr:
        _no_poly1d(a1, a2)
        a, b = _coefficients(a1), _coefficients(a2)
        terms = longer(a.shape[0], b.shape[0])
        return apply(ufunc, *(ops.pad_axis(x, 0, excess(terms, x.shape[0]), terms) for x in (a, b)))


_register_sum(np.polyadd, np.add)
_register_sum(np.polysub, np.subtract)


def _trimmed(p: Expr, negligible: Expr) -> Expr:
    """Without the leading terms that are `negligible`, but with one at least."""
    (terms,) = p.shape
    dropped = ops.select(negligible, as_value(terms) - 1, p.builder.iota(terms))
    first = fixed_or_traced(wrap(ops.minimum(ops.reduce_min(dropped, axes=(0,)), as_value(terms) - 1)))
    return ops.slice_axis(p, 0, first, excess(terms, first))


@implements(np.polymul)
def polymul(a1: Any, a2: Any) -> Expr:
    _no_poly1d(a1, a2)
    factors = [ops.pad_axis(p, 0, 0, longer(p.shape[0], 1)) for p in map(_coefficients, (a1, a2))]
    a, b = (_trimmed(p, ops.equal(p, 0)) for p in factors)
    return convolve(a, b)


@implements(np.polydiv)
def polydiv(u: Any, v: Any) -> tuple[Expr, Expr]:
    _no_poly1d(u, v)
    dividend, divisor = promote(*(inexact(_coefficients(p)) for p in (u, v)))
    steps = excess(plus(dividend.shape[0], 1), divisor.shape[0])
    terms, width = (at_least(p.shape[0], 1, "a polynomial has no terms", IndexError) for p in (dividend, divisor))
    dividend, divisor = ops.slice_axis(dividend, 0, 0, terms), ops.slice_axis(divisor, 0, 0, width)

    def step(builder: Builder, carries: list[Expr], xs: list[Expr], consts: list[Expr]) -> list[Expr]:
        (rest,), (place,), (divisor,) = carries, xs, consts
        factor = ops.gather(rest, place) * (1 / ops.slice_axis(divisor, 0, 0, 1).reshape(()))
        return [rest - ops.pad_axis(factor * divisor, 0, place.value, rest.shape[0]), factor]

    _, (rest,), (factors,) = run_scan(
        dividend.builder, step, [dividend], [dividend.builder.iota(steps)], [divisor], steps
    )
    return ops.pad_axis(factors, 0, 0, longer(steps, 1)), _trimmed(rest, abs(rest) <= 1e-8)


def _order(m: Any) -> int:
    if (order := integer(m)) < 0:
        raise ValueError(f"the order of a derivative or an integral cannot be negative: {order}")
    return order


def _powers(terms: Any) -> Expr:
    """terms, terms - 1, ..., 1."""
    return as_value(terms) - as_value(terms).builder.iota(terms)


@implements(np.polyder)
def polyder(p: Any, m: int = 1) -> Expr:
    x = _coefficients(p)
    for _ in range(_order(m)):
        terms = excess(x.shape[0], 1)
        x = apply(np.multiply, ops.slice_axis(x, 0, 0, terms), _powers(terms))
    return x


@implements(np.polyint)
def polyint(p: Any, m: int = 1, k: Any = None) -> Expr:
    x, order = _coefficients(p), _order(m)
    constants = _coefficients(0.0 if k is None else k)
    if not (is_shared := is_one(constants.shape[0])):
        at_least(constants.shape[0], order, f"an integral of order {order} needs as many constants, not {{}}")
    for i in range(order):
        constant = wrap(constants)[0 if is_shared else i]
        x = concatenate([apply(np.divide, x, _powers(x.shape[0])), with_rank(array(constant), 1)])
    return x
