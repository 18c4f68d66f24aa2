"""The exponential and the square root of a matrix."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import FLOAT64, INT64
from tracegrad.linalg.arguments import inexact
from tracegrad.numpy.rules.matrices import square_stack
from tracegrad.numpy.rules.operands import array
from tracegrad.numpy.rules.reductions import reduce
from tracegrad.numpy.rules.spectra import hermitian_spectrum
from tracegrad.ops import Builder, Expr, spectral
from tracegrad.ops.linalg.matrices import adjoint, diagonal, height, identity, over_matrices, triangle
from tracegrad.ops.loop import run_scan
from tracegrad.ops.spectral.factorisation import as_row, resolution
from tracegrad.ops.vanishing import with_derivative_of
from tracegrad.trace import Tracer, traceable, wrap
from tracegrad.trace.linalg_errors import checked, handled_by

# Of the numerator of the Padé approximant of degree 13, whose denominator has the odd ones negated.
_COEFFICIENTS = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_REACH = 4.25  # the norm up to which it is exact in double precision, with a margin for its derivative
_FIRST_ERROR = math.factorial(13) ** 2 / (math.factorial(26) * math.factorial(27))  # the coefficient of a**27
_SAFE_BITS = 90  # in a norm whose tenth power is finite


def _norm(x: Expr) -> Expr:
    return reduce(np.maximum, abs(ops.stop_gradient(x)).sum([x.ndim - 2]), (x.ndim - 2,), initial=0)


def _whole(bits: Expr) -> Expr:
    """A number of halvings. A matrix that is not finite gets none."""
    return ops.select((bits > 0) & (bits < math.inf), ops.ceil(bits), 0)


def _halved(x: Expr, times: Expr) -> Expr:
    return x * over_matrices(ops.exp2(-times).astype(x.dtype), x.shape)


def _halvings(a: Expr, fourth: Expr, sixth: Expr) -> Expr:
    """As Al-Mohy and Higham choose them: from the norms of powers, since each needless squaring loses accuracy."""
    bits, four, six = (ops.log2(_norm(x)) for x in (a, fourth, sixth))
    for_truncation = ops.maximum(four / 4, (four + six) / 10) - math.log2(_REACH)

    # Powers that are small only because their terms cancel are not computed accurately.
    def step(builder: Builder, carries: list[Expr], _: list[Expr], consts: list[Expr]) -> list[Expr]:
        return [ops.dot(carries[0], consts[0])]

    sizes = _halved(abs(ops.stop_gradient(a)), bits)
    (sums,) = run_scan(a.builder, step, [as_row(sizes.sum([a.ndim - 2]))], [], [sizes], 26).carries
    for_rounding = bits + (ops.log2(_norm(sums)) + math.log2(_FIRST_ERROR) + 53) / 26
    return ops.maximum(_whole(for_truncation), _whole(for_rounding))


def _approximant(a: Expr, second: Expr, fourth: Expr, sixth: Expr) -> Expr:
    one = identity(a.builder, a.shape, a.dtype)

    def in_squares(c: list[float]) -> Expr:
        high = ops.dot(sixth, sixth * c[6] + fourth * c[5] + second * c[4])
        return high + sixth * c[3] + fourth * c[2] + second * c[1] + one * c[0]

    even, odd = in_squares(_COEFFICIENTS[::2]), ops.dot(a, in_squares(_COEFFICIENTS[1::2]))
    with handled_by("nan"):  # only a matrix that is not finite makes it singular
        return one + 2 * array(np.linalg.solve(wrap(even - odd), wrap(odd)))


@traceable
def expm(A: Any) -> Tracer:
    """The matrix exponential, by scaling and squaring a Padé approximant in double precision."""
    (given,) = inexact(A)
    given = square_stack(given.reshape((1, 1)) if given.shape in ((), (1,)) else given)
    whole = given.astype(np.promote_types(given.dtype, FLOAT64))
    early = _whole(ops.log2(_norm(whole)) - _SAFE_BITS)
    a = _halved(whole, early)
    second = ops.dot(a, a)
    fourth = ops.dot(second, second)
    sixth = ops.dot(fourth, second)
    late = _halvings(a, fourth, sixth)
    x = _approximant(*(_halved(power, late * k) for power, k in ((a, 1), (second, 2), (fourth, 4), (sixth, 6))))

    # The diagonal of a triangular matrix is known at every stage, which saves its small rates from its large ones.
    fixed = ops.stop_gradient(whole)
    is_upper, is_lower = (ops.equal(_norm(triangle(fixed, lower, strict=True)), 0) for lower in (True, False))

    def square(builder: Builder, carries: list[Expr], _: list[Expr], consts: list[Expr]) -> list[Expr]:
        (x, left), (rates, is_triangular) = carries, consts
        exact = as_row(ops.exp(_halved(rates, ops.maximum(left - 1, 0)))).broadcast_to(x.shape)
        going = over_matrices(left > 0, x.shape)
        factor = ops.select(going, x, 0)  # or the square of a finished matrix could overflow
        squared = ops.select(going, ops.dot(factor, factor), x)
        is_known = over_matrices(is_triangular, x.shape) & ops.equal(height(x), 0)
        return [with_derivative_of(ops.select(is_known, exact, squared), squared), left - 1]

    steps = reduce(np.maximum, (early + late).astype(INT64), tuple(range(late.ndim)), initial=0)
    consts = [diagonal(fixed), is_upper | is_lower]
    x, _ = run_scan(a.builder, square, [x, early + late], [], consts, steps.value).carries
    # In a diagonal matrix, an infinity must not spread.
    exact = ops.select(ops.equal(height(x), 0), as_row(ops.exp(diagonal(fixed))), 0)
    x = with_derivative_of(ops.select(over_matrices(is_upper & is_lower, x.shape), exact, x), x)
    return wrap(x.astype(given.dtype))


@traceable
def sqrtm(A: Any) -> Tracer:
    """The Hermitian square root of a positive semidefinite matrix. It fails for any other matrix."""
    a = square_stack(*inexact(A))
    w, v = hermitian_spectrum(ops.stop_gradient(a))
    is_hermitian = _norm(a - adjoint(a)) <= _norm(a) * float(np.finfo(a.dtype).eps) ** 0.5
    ok = is_hermitian & reduce(np.logical_and, w >= -resolution(w), (w.ndim - 1,))
    values = ops.sqrt(ops.maximum(w, 0))
    root = ops.dot(v * as_row(values).astype(v.dtype), adjoint(v))
    message = "sqrtm needs a symmetric or Hermitian matrix with no negative eigenvalue"
    return wrap(checked(ok, message, spectral.square_root(a, values, v, root))[0])
