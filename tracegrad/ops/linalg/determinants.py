"""Determinants. Each primitive takes a matrix and the results of `lu`, as those of `factored` do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import INT64, is_complex, real_dtype
from tracegrad.ops.branch import cond
from tracegrad.ops.builder import Builder, Copy
from tracegrad.ops.complex import make_complex
from tracegrad.ops.elementwise import equal, not_equal, select, sign
from tracegrad.ops.expr import Expr
from tracegrad.ops.linalg import small
from tracegrad.ops.linalg.factored import Factored, inverse
from tracegrad.ops.linalg.lu import reordered, unit_lower
from tracegrad.ops.linalg.matrices import diagonal, height, identity, over_matrices, triangle
from tracegrad.ops.linalg.triangular import solve_triangular
from tracegrad.ops.markers import stop_gradient
from tracegrad.ops.products import dot, swap_last
from tracegrad.ops.reduction import cumsum, reduce_max, reduce_min, reduce_prod
from tracegrad.ops.transcendental import exp, log

_SIDES_BY_MINORS = range(1, 5)


def _last(x: Expr, count: int = 1) -> tuple[int, ...]:
    return tuple(range(x.ndim - count, x.ndim))


def _signed(x: Expr, pivots: Expr) -> Expr:
    """Negated for an odd number of exchanges."""
    exchanges = not_equal(pivots.astype(INT64), x.builder.iota(pivots.shape[-1])).astype(INT64).sum(_last(pivots))
    return select(over_matrices(equal(exchanges & 1, 1), x.shape), 0 - x, x)


def _sign_and_logarithm(builder: Builder, a: Expr, factors: Expr, pivots: Expr, order: Expr) -> list[Expr]:
    d = diagonal(factors)
    return [_signed(reduce_prod(sign(d), axes=_last(d)), pivots) + 0, log(abs(d)).sum(_last(d))]


def _slogdet_jvp(tangents: Sequence[Expr], outs: Sequence[Expr], a: Expr, *factors: Expr) -> list[Expr | None]:
    change = (swap_last(*inverse.results(a, *factors, method="lu")) * tangents[0]).sum(_last(a, 2))
    return [outs[0] * make_complex(0, change.imag) if is_complex(a.dtype) else None, change.real]


def _infer_slogdet(a: Value, *factors: Value) -> list[Type]:
    return [Type(a.dtype, a.shape[:-2]), Type(real_dtype(a.dtype), a.shape[:-2])]


slogdet = Factored("slogdet", _infer_slogdet, _sign_and_logarithm, jvp=_slogdet_jvp)


def _determinant(builder: Builder, a: Expr, factors: Expr, pivots: Expr, order: Expr) -> list[Expr]:
    """By logarithms where the product has left the range of its dtype, perhaps only on the way."""
    d = diagonal(factors)
    product = _signed(reduce_prod(d, axes=_last(d)), pivots)
    unit, logarithm = _sign_and_logarithm(builder, a, factors, pivots, order)
    is_normal = (abs(product) >= np.finfo(a.dtype).tiny) & (abs(product) < math.inf)
    return [select(is_normal, product, unit * exp(logarithm).astype(a.dtype))]


def _det_jvp(tangents: Sequence[Expr], outs: Sequence[Expr], a: Expr, *factors: Expr) -> list[Expr]:
    return [(cofactors.results(a, *factors)[0] * tangents[0]).sum(_last(a, 2))]


det = Factored("det", lambda a, *_: [Type(a.dtype, a.shape[:-2])], _determinant, jvp=_det_jvp)


def _adjugate_by_borders(factors: Expr) -> Expr:
    """Of U, with no division. A column u and a corner d take X to [[d X, -X u], [0, the determinant so far]]."""

    def border(x: Expr, minor: Expr, index: Expr, column: Expr, corner: Expr) -> list[Expr]:
        is_new, axis = equal(x.builder.iota(x.shape[-1]), index), x.ndim - 1
        above = (x * column.expand(x.shape, [axis - 1])).sum([axis])
        new = select(is_new, over_matrices(minor, above.shape), -above)
        return [select(is_new, new.expand(x.shape, [axis]), x * over_matrices(corner, x.shape)), minor * corner]

    start = [factors.full_like(0), factors.builder.full(factors.shape[:-2], 1, factors.dtype)]
    parts = (x.move_axis(x.ndim - 1, 0) for x in (triangle(factors, lower=False), diagonal(factors)))
    return small.for_each_index(border, start, *parts)[0]


def _adjugate_of_upper(builder: Builder, factors: Expr) -> Expr:
    if small.is_small(factors.shape[-1]):
        return _adjugate_by_borders(factors)
    d = diagonal(factors)
    product = reduce_prod(d, axes=_last(d))
    inverted = solve_triangular(factors, identity(builder, factors.shape, factors.dtype), lower=False)
    quick = inverted * over_matrices(product, factors.shape)
    is_good = reduce_min(abs(quick) < math.inf, axes=_last(quick, 2)) & (abs(product) >= np.finfo(d.dtype).tiny)
    operands = [*map(builder.size, dict.fromkeys(factors.value.type.sizes)), factors, quick, is_good]
    branches = []
    for mends in (True, False):
        inner = Builder(builder.origin)
        *_, own, result, good = Copy(inner).operands(operands)
        if mends:
            result = select(over_matrices(good, own.shape), result, _adjugate_by_borders(own))
        branches.append(inner.finish([result]))
    all_good = equal((~is_good).astype(INT64).sum(range(is_good.ndim)), 0)
    return builder.apply(cond, [all_good.astype(INT64), *operands], {"graphs": tuple(branches)})[0]


def _cofactors(builder: Builder, a: Expr, factors: Expr, pivots: Expr, order: Expr) -> list[Expr]:
    of_upper = swap_last(_adjugate_of_upper(builder, factors))
    of_product = solve_triangular(factors, of_upper, lower=True, transposed=True, unit=True)
    return [_signed(reordered(of_product, order, back=True), pivots)]


def _change_of_minors(t: Expr, a: Expr) -> Expr:
    """By Laplace's expansion: a polynomial, whose own derivatives hold at every rank."""
    x, dx, indices = small.elements(a), small.elements(t), range(len(small.unstacked(a)))

    @cache
    def minor(rows: tuple[int, ...], columns: tuple[int, ...]) -> tuple[Expr, Expr]:
        if len(rows) == 1:
            return x[rows[0]][columns[0]], dx[rows[0]][columns[0]]
        totals: list[Expr] = []
        for place, j in reversed([*enumerate(columns)]):
            rest, d_rest = minor(rows[1:], columns[:place] + columns[place + 1 :])
            terms = [x[rows[0]][j] * rest, dx[rows[0]][j] * rest + x[rows[0]][j] * d_rest]
            totals = [term - total for term, total in zip(terms, totals, strict=True)] if totals else terms
        return totals[0], totals[1]

    others = [tuple(j for j in indices if j != i) for i in indices]
    return small.matrix([[minor(others[i], others[j])[1] * (-1) ** (i + j) for j in indices] for i in indices])


def _cofactors_jvp(
    tangents: Sequence[Expr], outs: Sequence[Expr], a: Expr, factors: Expr, pivots: Expr, order: Expr
) -> list[Expr | None]:
    """The formula needs an inverse. But along a change of one pivot, cofactors are affine in the matrix.

    So they are the mean of those of two matrices, in which a pivot that vanishes has been moved to either side.
    """
    if a.shape[-1] in _SIDES_BY_MINORS:
        return [None if a.shape[-1] == 1 else _change_of_minors(tangents[0], a)]
    if 0 in a.shape:
        return [None]
    scale = reduce_max(abs(stop_gradient(a)), axes=(a.ndim - 2,))
    vanishes = abs(diagonal(factors)) <= scale * math.sqrt(np.finfo(a.dtype).eps)
    is_first = vanishes & equal(cumsum(vanishes.astype(INT64), axis=a.ndim - 2, reverse=False), 1)
    step = select(is_first, select(equal(scale, 0), 1, scale), 0).astype(a.dtype).expand(a.shape, [a.ndim - 2])
    of_factors, of_matrix = select(equal(height(a), 0), step, 0), reordered(unit_lower(factors) * step, order, True)
    halves = []
    for side in (1, -1):
        moved = a + of_matrix * side, factors + of_factors * side, pivots, order
        (own,), turned = cofactors.results(*moved), swap_last(*inverse.results(*moved, method="lu"))
        growth = over_matrices((turned * tangents[0]).sum(_last(a, 2)), a.shape)
        halves.append((own * growth - dot(dot(own, swap_last(tangents[0])), turned)) * 0.5)
    return [halves[0] + halves[1]]


# The gradient of the determinant, which is finite at a singular matrix too.
cofactors: Factored = Factored("cofactors", lambda a, *_: [a.type], _cofactors, jvp=_cofactors_jvp)
