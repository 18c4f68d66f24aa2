"""Sorting along any axis, and searching what is sorted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL, INT64, is_float, is_integer
from tracegrad.numpy.rules.operands import (
    array,
    dtype_given_by,
    one_axis,
    positions,
    promote,
    require_all,
    require_real,
)
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat, flipped, with_rank
from tracegrad.numpy.rules.sizes import product
from tracegrad.ops import Builder, Expr
from tracegrad.ops.index_maps import span
from tracegrad.ops.loop import run_scan
from tracegrad.trace import Tracer, wrap


def on_rows(function: Callable[[Expr], Expr], x: Expr, axis: Any) -> Expr:
    """`function` of the last axis, applied along `axis`; to all the elements for None."""
    if axis is None:
        return function(flat(x))
    axis, last = one_axis(axis, x.ndim), x.ndim - 1
    return function(x.move_axis(axis, last)).move_axis(last, axis)


def sorting_order(x: Expr) -> Expr:
    return ops.ranked(ops.argsort, x)


def sorted_rows(x: Expr, stable: bool = False) -> Expr:
    if stable and is_float(x.dtype):  # only the signs of zeros could tell
        return ops.take_in_rows(x, sorting_order(x))
    return ops.ranked(ops.sort, x)


def _is_stable(kind: Any, order: Any, stable: Any) -> bool:
    np.sort(np.zeros(1), kind=kind, order=order, stable=stable)  # for its errors
    return bool(stable) or (kind is not None and kind[0].lower() in "sm")


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Expr:
    return on_rows(lambda x: sorted_rows(x, stable=_is_stable(kind, order, stable)), array(a), axis)


@implements(np.sort_complex)
def sort_complex(a: Any) -> Expr:
    x = sort(a)
    return x.astype(dtype_given_by(np.sort_complex, x.dtype))


@implements(np.argsort, method="argsort")
def argsort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Expr:
    _is_stable(kind, order, stable)
    return on_rows(sorting_order, with_rank(array(a), 1), axis)


def _refined(order: Expr, key: Expr) -> Expr:
    return ops.take_in_rows(order, sorting_order(ops.take_in_rows(key, order)))


def lexical_order(keys: Expr) -> Expr:
    """Sorts rows by each of the keys along the first axis in turn, so that the last of them counts most."""

    def step(builder: Builder, order: Sequence[Expr], key: Sequence[Expr], _: Sequence[Expr]) -> list[Expr]:
        return [_refined(*order, *key)]

    unsorted = positions(keys.shape[1:], keys.ndim - 2)
    return run_scan(keys.builder, step, [unsorted], [keys], [], keys.shape[0]).carries[0]


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Expr:
    # Keys that come in a sequence keep their own dtypes.
    parts = list(map(array, keys)) if isinstance(keys, list | tuple) else []
    if parts and parts[0].ndim:
        shape = ops.common_shape(*(key.shape for key in parts))
        if shape is None:
            raise ValueError(f"keys must have one shape, not {' '.join(str(key.shape) for key in parts)}")
        axis, last = one_axis(axis, len(shape)), len(shape) - 1
        first, *others = (key.fitted(shape).move_axis(axis, last) for key in parts)
        return reduce(_refined, others, sorting_order(first)).move_axis(last, axis)
    x = array(keys)
    if x.shape[:1] in ((), (0,)):
        raise TypeError("lexsort needs a sequence of at least one key")
    if x.ndim == 1:
        return array(0)
    axis = one_axis(axis, x.ndim - 1)
    return lexical_order(x.move_axis(axis + 1, x.ndim - 1)).move_axis(x.ndim - 2, axis)


def _partitioning(arrange: Callable[[Expr], Expr], kth: Any, kind: Any, order: Any) -> Callable[[Expr], Expr]:
    """A sorted row is partitioned at every rank. Where only a slice is read, `passes.narrow_sorts` saves the rest."""
    np.partition(np.zeros(1), 0, kind=kind, order=order)  # for its errors
    ranks = array(kth)
    if ranks.dtype == BOOL or ranks.ndim > 1:
        raise ValueError("kth must be an integer or a sequence of integers")
    if not is_integer(ranks.dtype):
        raise TypeError(f"kth must be an integer, not {ranks.dtype}")

    def partitioned(x: Expr) -> Expr:
        rank, length = ranks.astype(INT64), x.builder.size(x.shape[-1])
        fits = ((rank >= -length) & (rank < length)) | ops.equal(x.builder.size(product(x.shape)), 0)
        ops.check(rank, fits, error=ValueError, message=f"kth(={{}}) is out of bounds for rows of shape {x.shape}")
        return arrange(x)

    return partitioned


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Expr:
    return on_rows(_partitioning(sorted_rows, kth, kind, order), array(a), axis)


@implements(np.argpartition, method="argpartition")
def argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Expr:
    return on_rows(_partitioning(sorting_order, kth, kind, order), with_rank(array(a), 1), axis)


@implements(method="sort")
def sort_in_place(a: Tracer, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> None:
    a[...] = wrap(sort(a, one_axis(axis, a.ndim), kind, order, stable=stable))


@implements(method="partition")
def partition_in_place(a: Tracer, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> None:
    a[...] = wrap(partition(a, kth, one_axis(axis, a.ndim), kind, order))


def vector(x: Any, name: str) -> Expr:
    x = array(x)
    if x.ndim != 1:
        raise ValueError(f"{name} must have one axis, but has shape {x.shape}")
    return x


def search(table: Expr, wanted: Expr, right: bool = False) -> Expr:
    """As `np.searchsorted`, in a vector."""
    table, wanted = promote(table, wanted)
    (found,) = table.builder.apply(ops.search_right if right else ops.search_left, [table, flat(wanted)], {})
    return found.reshape(wanted.shape)


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Expr:
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    table = vector(a, "the sorted array")
    if sorter is not None:
        order = array(sorter)
        if not is_integer(order.dtype) or order.ndim != 1:
            raise TypeError(f"sorter must be a vector of integers, not {order.dtype} of shape {order.shape}")
        if ops.common_shape(order.shape, table.shape) is None:
            raise ValueError(f"a sorter of shape {order.shape} does not match an array of shape {table.shape}")
        order = order.fitted(table.shape).astype(INT64)
        fits = (order >= 0) & (order < order.builder.size(table.shape[0]))
        table = ops.gather(table, ops.check(order, fits, error=ValueError, message="sorter index {} is out of range"))
    return search(table, array(v), side == "right")


def neighbours(x: Expr) -> tuple[Expr, Expr]:
    """`x[:-1]` and `x[1:]`, with one size."""
    count = span(x.builder, 1, x.shape[0])
    return ops.slice_axis(x, 0, 0, count), ops.slice_axis(x, 0, 1, count)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Expr:
    edges = vector(bins, "bins")
    require_real("digitize", edges, array(x))
    before, after = neighbours(edges)
    rises, falls = (ops.reduce_max(step, axes=(0,)) for step in (before < after, before > after))
    require_all(~(rises & falls), ValueError, "bins must be monotonically increasing or decreasing")
    found = search(ops.select(falls, flipped(edges, [0]), edges), array(x), not right)
    return ops.select(falls, edges.builder.size(edges.shape[0]) - found, found)
