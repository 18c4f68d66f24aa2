"""Functions that are smooth where the factors that they are computed from are not.

Each takes its finished value as a last operand, and only supplies the derivative, in terms of itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import equal, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import pad_axis, slice_axis
from tracegrad.ops.linalg.matrices import adjoint, height, over_matrices
from tracegrad.ops.loop import run_scan
from tracegrad.ops.primitive import Primitive, batch_first
from tracegrad.ops.products import dot, swap_last
from tracegrad.ops.reduction import cumprod
from tracegrad.ops.spectral.factorisation import as_column, as_row, reciprocal_unless


def _given(name: str, jvp: Callable[..., Expr | None]) -> Primitive:
    def last(*operands: Any) -> Any:
        return operands[-1]

    return Primitive(name, lambda *xs: xs[-1].type, last, jvp=jvp, decompose=last, batch=batch_first(name))


def _moved_solution(t: Expr, a: Expr, inverse: Expr, x: Expr, pulled_residual: Expr) -> Expr:
    """Golub and Pereyra's derivative of `x = inverse @ b` at constant rank, given `t.H @ (b - a @ x)`."""
    sideways = dot(adjoint(t), dot(adjoint(inverse), x))
    return sideways + dot(inverse, dot(adjoint(inverse), pulled_residual) - dot(t, x) - dot(a, sideways))


def _pseudoinverse_jvp(tangents: Sequence[Expr | None], x: Expr, a: Expr, _: Expr) -> Expr | None:
    """The same formula for `b = I`, in an order that forms no square of the longer side."""
    if (t := tangents[0]) is None:
        return None
    th, xh, (m, n) = adjoint(t), adjoint(x), a.shape[-2:]
    if isinstance(n, int) and (not isinstance(m, int) or n <= m):
        along_range = dot(dot(x, xh), th - dot(dot(th, a), x))
        sideways = dot(th, xh)
        return along_range + dot(sideways - dot(dot(x, a), sideways) - dot(x, t), x)
    flipped = dot(th - dot(x, dot(a, th)), dot(xh, x))
    sideways = dot(xh, th)
    return flipped + dot(x, sideways - dot(sideways, dot(a, x)) - dot(t, x))


# (a, its pseudoinverse)
pseudoinverse = _given("pseudoinverse", _pseudoinverse_jvp)


def _least_squares_jvp(tangents: Sequence[Any], x: Expr, a: Expr, b: Expr, inverse: Expr, _: Expr) -> Expr | None:
    ta, tb = tangents[:2]
    shares = [] if tb is None else [dot(inverse, tb)]
    shares += [] if ta is None else [_moved_solution(ta, a, inverse, x, dot(adjoint(ta), b - dot(a, x)))]
    return sum(shares[1:], shares[0]) if shares else None


# (a, b, the pseudoinverse of a, the shortest x that brings a @ x nearest to b)
least_squares = _given("least_squares", _least_squares_jvp)


def _roots_jvp(tangents: Sequence[Any], roots: Expr, p: Expr, _: Expr) -> Expr | None:
    if tangents[0] is None:
        return None
    builder, last = p.builder, p.ndim - 1
    exponents, shape = builder.size(p.shape[-1]) - 1 - builder.iota(p.shape[-1]), (*roots.shape, p.shape[-1])

    def at_roots(coefficients: Expr, powers_below: int) -> Expr:
        factors = select(exponents > powers_below, roots.expand(shape, [last + 1]), 1)
        powers = cumprod(factors, axis=last + 1, reverse=True)
        return (powers * as_row(coefficients.astype(roots.dtype))).sum([last + 1])

    slopes = at_roots(p * exponents.astype(p.dtype), 1)
    return at_roots(tangents[0], 0) * -reciprocal_unless(equal(slopes, 0), slopes)


# (coefficients, their roots). Unlike the companion matrix, this also knows the zeros at either end of the coefficients.
polynomial_roots = _given("polynomial_roots", _roots_jvp)


def _characteristic_jvp(tangents: Sequence[Any], c: Expr, a: Expr, _: Expr) -> Expr | None:
    """By Jacobi's formula. Horner's rule gives the coefficients of the adjugate of `x * I - a`."""
    if tangents[0] is None:
        return None

    def step(builder: Builder, carries: list[Expr], xs: list[Expr], consts: list[Expr]) -> list[Expr]:
        (last,), (coefficient,) = carries, xs
        current = dot(consts[0], last) + select(equal(height(last), 0), over_matrices(coefficient, last.shape), 0)
        return [current, current]

    n, stack = a.shape[-1], a.ndim - 2
    leading = slice_axis(c, stack, 0, n).move_axis(stack, 0)
    (adjugates,) = run_scan(a.builder, step, [a.full_like(0)], [leading], [a], n).ys
    rates = -(adjugates * swap_last(tangents[0])).sum([stack + 1, stack + 2])
    return pad_axis(rates.move_axis(0, stack), stack, 1, c.shape[-1])


# (a, the coefficients of its characteristic polynomial)
characteristic = _given("characteristic", _characteristic_jvp)


def _square_root_jvp(tangents: Sequence[Any], root: Expr, a: Expr, values: Expr, vectors: Expr, _: Expr) -> Expr | None:
    return None if tangents[0] is None else lyapunov(tangents[0], root, values, vectors)


# (a, the eigenvalues and eigenvectors of its Hermitian square root, that root)
square_root = _given("square_root", _square_root_jvp)


def _lyapunov(c: Expr, root: Expr, values: Expr, v: Expr) -> Expr:
    sums = (as_row(values) + as_column(values)).astype(c.dtype)
    return dot(dot(v, dot(dot(adjoint(v), c), v) / sums), adjoint(v))


def _evaluate_lyapunov(c: np.ndarray, root: np.ndarray, values: np.ndarray, v: np.ndarray) -> np.ndarray:
    vh = v.conj().mT
    return v @ (vh @ c @ v / (values[..., None] + values[..., None, :])) @ vh


def _lyapunov_jvp(tangents: Sequence[Any], x: Expr, c: Expr, root: Expr, *spectrum: Expr) -> Expr | None:
    tc, t_root = tangents[:2]
    if t_root is not None:
        moved = dot(t_root, x) + dot(x, t_root)
        tc = -moved if tc is None else tc - moved
    return None if tc is None else lyapunov(tc, root, *spectrum)


# (c, root, its eigenvalues, its eigenvectors): the x for which root @ x + x @ root is c.
lyapunov: Primitive = Primitive(
    "lyapunov",
    lambda c, *_: c.type,
    _evaluate_lyapunov,
    jvp=_lyapunov_jvp,
    transpose=lambda ct, c, root, w, v: [lyapunov(ct, swap_last(root), w, v.conj()), None, None, None],
    decompose=_lyapunov,
    batch=batch_first("lyapunov"),
)
