"""NumPy's order of complex numbers: by the real part, and then by the imaginary part."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import INT64
from tracegrad.ops import Builder, Expr, Reduction, isnan, make_complex, select
from tracegrad.ops.reduction import identity
from tracegrad.passes.rewrite import Rules

RULES = Rules()


@RULES.on(ops.equal)
def equal(a: Expr, b: Expr) -> Expr:
    return ops.equal(a.real, b.real) & ops.equal(a.imag, b.imag)


@RULES.on(ops.not_equal)
def not_equal(a: Expr, b: Expr) -> Expr:
    return ops.not_equal(a.real, b.real) | ops.not_equal(a.imag, b.imag)


def _below(compare: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    by_real = (a.real < b.real) & ~isnan(a.imag) & ~isnan(b.imag)
    return by_real | (ops.equal(a.real, b.real) & compare(a.imag, b.imag))


def _extremum(op: Reduction, z: Expr, axes: tuple[int, ...]) -> Expr:
    """Where an element has a NaN, each part of the result is a NaN if any such part is."""
    real = op(z.real, axes=axes)
    counts = ops.equal(z.real, real.expand(z.shape, axes)) | isnan(z)
    return make_complex(real, op(select(counts, z.imag, identity(op.combine, real.dtype)), axes=axes))


for _op in (ops.less, ops.less_equal):
    RULES.on(_op)(partial(_below, _op))
for _reduction in (ops.reduce_max, ops.reduce_min):
    RULES.on(_reduction)(partial(_extremum, _reduction))
RULES.on(ops.maximum)(lambda a, b: select(isnan(a) | (a >= b), a, b))
RULES.on(ops.minimum)(lambda a, b: select(isnan(a) | (a <= b), a, b))


def _sorting_order(z: Expr) -> Expr:
    """Stable sorts by three keys. Those with a NaN come last: in the imaginary part, in the real part, then in both."""
    order = ops.ranked(ops.argsort, z.imag)
    for key in (z.real, 2 * isnan(z.real).astype(np.dtype(np.int32)) + isnan(z.imag).astype(np.dtype(np.int32))):
        order = ops.take_in_rows(order, ops.ranked(ops.argsort, ops.take_in_rows(key, order)))
    return order


@RULES.on(ops.argsort)
def argsort(builder: Builder, z: Expr, start: Expr, count: Expr, shape: Shape) -> list[Expr]:
    return [ops.take_in_rows(_sorting_order(z), (builder.iota(shape[-1]) + start).broadcast_to(shape))]


@RULES.on(ops.sort)
def sort(builder: Builder, z: Expr, start: Expr, count: Expr, shape: Shape) -> list[Expr]:
    return [ops.take_in_rows(z, *argsort(builder, z, start, count, shape))]


def _search(is_left: bool, builder: Builder, table: Expr, wanted: Expr) -> list[Expr]:
    """Sorts the two together, and counts the table's elements before each wanted one."""
    axis = table.ndim - 1
    first, second = (wanted, table) if is_left else (table, wanted)
    order, boundary = _sorting_order(ops.join([first, second], axis)), builder.size(first.shape[-1])
    counts = ops.cumsum((order >= boundary if is_left else order < boundary).astype(INT64), axis=axis, reverse=False)
    ranks = ops.slice_axis(ops.ranked(ops.argsort, order), axis, 0 if is_left else first.shape[-1], wanted.shape[-1])
    return [ops.take_in_rows(counts, ranks)]


RULES.on(ops.search_left)(partial(_search, True))
RULES.on(ops.search_right)(partial(_search, False))
