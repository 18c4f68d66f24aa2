"""The LU factorisation with partial pivoting, and the permutations of rows that go with it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad.ir import Shape, Type, Value
from tracegrad.ir.dtypes import INT64, is_complex
from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import equal, minimum, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import pad, slice, span
from tracegrad.ops.indexing import gather, scatter_add
from tracegrad.ops.linalg import small
from tracegrad.ops.linalg.matrices import INT32, OnMatrices, identity, lapack, over_matrices, require_matrices, triangle
from tracegrad.ops.linalg.triangular import solve_triangular
from tracegrad.ops.products import dot, swap_last


def factorize(a: Expr) -> list[Expr]:
    """The results of `lu`."""
    rows, columns = a.shape[-2:]
    shorter = a.builder.dim(lambda m, n: min(m, n) if isinstance(m, int) else minimum(m, n), rows, columns)
    return lu.results(a, steps=(rows if rows == columns else shorter,))


def reordered(b: Expr, order: Expr, back: bool = False) -> Expr:
    """Row `i` of the result is row `order[i]` of `b`; or with `back`, the other way around."""
    if small.is_small(b.shape[-2]):
        rows, sources = small.unstacked(b, -2), small.unstacked(order)
        moved = [rows[0]] * len(rows)
        for i in range(len(rows)):
            for j in range(1, len(rows)):
                is_source = equal(sources[j], i) if back else equal(sources[i], j)
                moved[i] = select(over_matrices(is_source, rows[j].shape), rows[j], moved[i])
        return small.stacked(moved, -2)
    axes = range(order.ndim)
    stack = [b.builder.iota(order.shape[i]).expand(order.shape, (j for j in axes if j != i)) for i in axes[:-1]]
    return scatter_add(b, *stack, order, shape=b.shape) if back else gather(b, *stack, order)


def places_after(pivots: Expr, rows: Shape) -> Expr:
    """Where the exchanges take each row, which is the inverse of their order. `rows` is the result's shape."""

    def exchange(places: Expr, row: Expr, pivot: Expr) -> list[Expr]:
        pivot = over_matrices(pivot, places.shape)
        return [select(equal(places, row), pivot, select(equal(places, pivot), row, places))]

    start = pivots.builder.iota(rows[-1]).broadcast_to(rows)
    return small.for_each_index(exchange, [start], pivots.astype(INT64).move_axis(pivots.ndim - 1, 0))[0]


def block(x: Expr, corner: Shape, sides: Shape) -> Expr:
    return slice(x, starts=(0,) * (x.ndim - 2) + corner, steps=(1,) * x.ndim, shape=x.shape[:-2] + sides)


def placed(x: Expr, corner: Shape, sides: Shape) -> Expr:
    """`x` as a block of matrices of zeros."""
    return pad(x, starts=(0,) * (x.ndim - 2) + corner, steps=(1,) * x.ndim, shape=x.shape[:-2] + sides)


def unit_lower(x: Expr) -> Expr:
    return triangle(x, lower=True, strict=True) + identity(x.builder, x.shape, x.dtype)


def _infer(a: Value, steps: Shape) -> list[Type]:
    require_matrices(a)
    return [a.type, Type(INT32, a.shape[:-2] + steps), Type(INT64, a.shape[:-1])]


def _evaluate(a: np.ndarray, steps: Shape) -> tuple[np.ndarray, np.ndarray, list[int]]:
    factors, pivots, _ = lapack("getrf", a.dtype)(a)
    order = list(range(len(a)))
    for i, j in enumerate(pivots.tolist()):
        order[i], order[j] = order[j], order[i]
    return factors, pivots, order


def _over_upper(b: Expr, factors: Expr) -> Expr:
    """`b @ inv(U)`"""
    return swap_last(solve_triangular(factors, swap_last(b), lower=False, transposed=True))


def _jvp(tangents: Sequence[Expr], outs: Sequence[Expr], a: Expr, steps: Shape) -> list[Expr | None]:
    """In the leading square, inv(L) P dA inv(U) is inv(L) dL below the diagonal, and dU inv(U) elsewhere."""
    (factors, _, order), (k,), (m, n) = outs, steps, a.shape[-2:]
    moved = reordered(tangents[0], order)
    square, t = (x if m == n else block(x, (0, 0), (k, k)) for x in (factors, moved))
    mixed = _over_upper(solve_triangular(square, t, lower=True, unit=True), square)
    of_lower = triangle(dot(unit_lower(square), triangle(mixed, lower=True, strict=True)), lower=True, strict=True)
    of_upper = triangle(dot(triangle(mixed, lower=False), triangle(square, lower=False)), lower=False)
    total = of_lower + of_upper if m == n else placed(of_lower + of_upper, (0, 0), (m, n))
    if k != m:
        below, t = (block(x, (k, 0), (span(a.builder, k, m), k)) for x in (factors, moved))
        total += placed(_over_upper(t - dot(below, of_upper), square), (k, 0), (m, n))
    if k != n:
        beside, t = (block(x, (0, k), (k, span(a.builder, k, n))) for x in (factors, moved))
        total += placed(solve_triangular(square, t - dot(of_lower, beside), lower=True, unit=True), (0, k), (m, n))
    return [total, None, None]


def _written_out(builder: Builder, a: Expr, steps: Shape) -> list[Expr] | None:
    """Picks the pivots that LAPACK would. Each row carries its first place along, as one more element."""
    if not small.is_small(*a.shape[-2:]):
        return None
    rows = [[*row, builder.full(a.shape[:-2], i, INT64)] for i, row in enumerate(small.elements(a))]
    pivots = []
    for k in range(min(len(rows), len(rows[0]) - 1)):
        sizes = [abs(row[k].real) + abs(row[k].imag) if is_complex(a.dtype) else abs(row[k]) for row in rows]
        best, largest = builder.full(a.shape[:-2], k, INT64), sizes[k]
        for i in range(k + 1, len(rows)):
            best, largest = select(sizes[i] > largest, i, best), select(sizes[i] > largest, sizes[i], largest)
        pivots.append(best.astype(INT32))
        old = rows[k]
        for i in range(k + 1, len(rows)):
            rows[k] = [select(equal(best, i), x, y) for x, y in zip(rows[i], rows[k], strict=True)]
            rows[i] = [select(equal(best, i), x, y) for x, y in zip(old, rows[i], strict=True)]
        divisor = select(equal(rows[k][k], 0), 1, rows[k][k])
        for row in rows[k + 1 :]:
            row[k] /= divisor
            for j in range(k + 1, len(row) - 1):
                row[j] -= row[k] * rows[k][j]
    return [small.matrix([row[:-1] for row in rows]), small.stacked(pivots), small.stacked([row[-1] for row in rows])]


# Gives L and U in one matrix, without L's diagonal of ones; the row that each row was exchanged with in turn; and the
# order that this leaves them in: `a[order] = L @ U`. `steps` holds the shorter side. A singular matrix has factors too.
lu: OnMatrices = OnMatrices("lu", _infer, _evaluate, jvp=_jvp, decompose=_written_out)
