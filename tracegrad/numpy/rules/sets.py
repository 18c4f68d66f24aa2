"""Distinct elements, membership and the operations on sets, all by sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL, INT64, is_inexact
from tracegrad.numpy.rules.operands import array, one_axis, promote
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.selection import flat_positions
from tracegrad.numpy.rules.shapes import flat, flipped
from tracegrad.numpy.rules.sizes import plus, product
from tracegrad.numpy.rules.sorting import lexical_order, neighbours, search, sorted_rows, sorting_order
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.ops.reduction import delayed
from tracegrad.trace import Form, wrap

_FEW = 16  # candidates, which are quicker to try in turn than to search


def _where(mask: Expr, x: Expr) -> Expr:
    return ops.gather(x, flat_positions(mask))


def _begins_run(ordered: Expr, equal_nan: bool = False) -> Expr:
    """Whether each item along the first axis differs from the one before it."""
    before = delayed(ordered, 0, 0, reverse=False)
    differs = ops.not_equal(ordered, before)
    if ordered.ndim > 1:
        differs = ops.reduce_max(differs, axes=tuple(range(1, ordered.ndim)))
    elif equal_nan and is_inexact(ordered.dtype):
        differs &= ~ops.isnan(before)
    return differs | (ordered.builder.iota(ordered.shape[0]) < 1)


@implements(np.unique, form=Form.ARRAY)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = array(ar)
    along = 0 if axis is None else one_axis(axis, x.ndim)
    items = flat(x) if axis is None else x.move_axis(along, 0)
    length = items.shape[0]
    if items.ndim > 1:
        order = lexical_order(flipped(items.reshape([length, product(items.shape[1:])]).transpose([1, 0]), [0]))
    else:
        order = sorting_order(items)  # dead code, unless it is asked for
    needs_order = return_index or return_inverse or items.ndim > 1
    ordered = ops.gather(items, order) if needs_order else sorted_rows(items)
    is_first = _begins_run(ordered, equal_nan)
    starts = flat_positions(is_first)
    results = [ops.gather(ordered, starts).move_axis(0, along)]
    if return_index:
        results.append(ops.gather(order, starts))
    if return_inverse:
        inverse = ops.scatter_add(ops.cumsum(is_first.astype(INT64), axis=0, reverse=False) - 1, order, shape=(length,))
        results.append(inverse.reshape(x.shape) if axis is None else inverse)
    if return_counts:
        ends = ops.slice_axis(ops.join([starts, x.builder.size(length).reshape([1])], 0), 0, 1, starts.shape[0])
        results.append(ends - starts)
    return tuple(results) if len(results) > 1 else results[0]


def _register_named_results(function: Callable[..., Any], **options: bool) -> None:
    named = type(function(np.zeros(0)))
    implements(function)(lambda x: named(*(wrap(y, Form.ARRAY) for y in unique(x, equal_nan=False, **options))))


_register_named_results(np.unique_all, return_index=True, return_inverse=True, return_counts=True)
_register_named_results(np.unique_counts, return_counts=True)
_register_named_results(np.unique_inverse, return_inverse=True)
implements(np.unique_values)(lambda x: unique(x, equal_nan=False))


@implements(np.isin, form=Form.ARRAY)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Expr:
    x, candidates = array(element), flat(array(test_elements))
    np.isin(np.zeros(1, x.dtype), np.zeros(1, candidates.dtype), kind=kind)  # for its errors
    (count,) = candidates.shape
    if isinstance(count, int) and count <= _FEW:
        found = x.builder.full(x.shape, False, BOOL)
        for i in range(count):
            found |= apply(np.equal, x, ops.slice_axis(candidates, 0, i, 1).reshape(()))
    else:
        table = sorted_rows(candidates)
        place = search(table, x)
        nearest = ops.gather(ops.pad_axis(table, 0, 0, plus(count, 1)), place)
        found = (place < x.builder.size(count)) & apply(np.equal, x, nearest)
    return ~found if invert else found


def _joined(*parts: Any) -> Expr:
    return ops.join(promote(*(flat(array(part)) for part in parts)), 0)


@implements(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Expr:
    return unique(_joined(ar1, ar2))


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    sets = [flat(array(x)) for x in (ar1, ar2)]
    if assume_unique:
        firsts = [x.builder.iota(x.shape[0]) for x in sets]
    elif return_indices:
        sets, firsts = map(list, zip(*(unique(x, return_index=True) for x in sets), strict=True))
    else:
        sets = list(map(unique, sets))
    both = _joined(*sets)
    order = sorting_order(both)
    before, after = neighbours(ops.gather(both, order))
    is_common = ops.equal(before, after)
    if not return_indices:
        return _where(is_common, before)
    origins = ops.gather(_joined(*firsts).fitted(both.shape), order)
    return tuple(_where(is_common, x.fitted(before.shape)) for x in (before, *neighbours(origins)))


@implements(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Expr:
    ordered = sorted_rows(_joined(*(x if assume_unique else unique(x) for x in (ar1, ar2))))
    is_first = _begins_run(ordered)
    return _where(is_first & delayed(is_first, True, 0, reverse=True), ordered)


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Expr:
    x = flat(array(ar1)) if assume_unique else unique(ar1)
    return _where(isin(x, ar2, invert=True), x)
