"""Sorting, searching and compressing, along the last axis. NaN is above every number, and equal to itself.

A sort gives a window of consecutive ranks, so it is also the selection under medians and top-k. Every result is fixed
by the operands alone, whatever algorithm a target uses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Shape, Type, Value
from tracegrad.ir.dtypes import BOOL, FLOAT32, INT64, DType, accumulator, bounds, is_float, kind
from tracegrad.ops.builder import Builder
from tracegrad.ops.effects import External
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import element_count, without
from tracegrad.ops.indexing import gather
from tracegrad.ops.primitive import Instances, require


class OnRows(External):
    """Compiles to a call of `tg_<name>_<dtype>`, which is given each operand that has axes as a matrix of its rows."""


def take_in_rows(x: Expr, indices: Expr) -> Expr:
    """`x[..., indices]`, each row by its own indices, which are in range."""
    shape, axes = indices.shape, range(x.ndim)
    return gather(x, *(x.builder.iota(shape[axis]).expand(shape, without(axes, [axis])) for axis in axes[:-1]), indices)


# Targets need code for four dtypes only: int32, int64, float32 and float64.


def _stand_in(dtype: DType) -> DType:
    return np.promote_types(accumulator(dtype), FLOAT32) if is_float(dtype) else np.dtype(f"i{max(dtype.itemsize, 4)}")


def _converted(x: Expr, dtype: DType) -> Expr:
    """To the stand-in or back from it, keeping the order."""
    if kind(dtype) == kind(x.dtype) or dtype.itemsize != x.dtype.itemsize:
        return x.astype(dtype)
    signed = _stand_in(dtype)
    return (x.astype(signed) ^ bounds(signed)[0]).astype(dtype)


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(accumulator(x.dtype), copy=False)


def _ranking(name: str, arrange: Callable[[np.ndarray], np.ndarray], dtype: DType | None, jvp: Any = None) -> OnRows:
    def infer(x: Value, start: Value, count: Value, shape: Shape) -> list[Type]:
        require(bool(x.shape) and x.shape[:-1] == shape[:-1], f"{name} keeps all axes but the last")
        require(start.type == count.type == Type(INT64), "a window of ranks is two int64 scalars")
        return [Type(dtype or x.dtype, shape)]

    def evaluate(x: np.ndarray, start: np.ndarray, count: np.ndarray, shape: Shape) -> list[np.ndarray]:
        return [arrange(_widened(x))[..., int(start) : int(start + count)].astype(dtype or x.dtype, copy=False)]

    def decompose(builder: Builder, x: Expr, *window: Expr, shape: Shape) -> list[Expr] | None:
        if x.dtype == _stand_in(x.dtype):
            return None
        (result,) = builder.apply(op, [_converted(x, _stand_in(x.dtype)), *window], {"shape": shape})
        return [result if dtype else _converted(result, x.dtype)]

    def batch(instances: Instances, x: Expr, start: Expr, count: Expr, shape: Shape) -> list[Expr]:
        shape = (instances.size, *shape)
        if not instances.batched[1]:
            return x.builder.apply(op, [instances.stacked([x, start, count])[0], start, count], {"shape": shape})
        whole = ranked(op, x)
        ranks = start.expand(shape, range(1, len(shape))) + x.builder.iota(shape[-1])
        return [take_in_rows(whole if instances.batched[0] else instances.repeat(whole), ranks)]

    op = OnRows(name, infer, evaluate, jvp=jvp, decompose=decompose, batch=batch)
    return op


def _sorted_values(x: np.ndarray) -> np.ndarray:
    ordered = np.sort(x)
    if not is_float(x.dtype):
        return ordered
    negatives = (np.signbit(x) & (x == x)).sum(-1, keepdims=True)
    return np.where(np.arange(x.shape[-1]) < negatives, -np.abs(ordered), np.abs(ordered))


def _sort_jvp(tangents: Sequence[Expr], outs: Sequence[Expr], *operands: Expr, shape: Shape) -> list[Expr]:
    return [take_in_rows(tangents[0], *outs[0].builder.apply(argsort, operands, {"shape": shape}))]


# (x, start, count): the elements of ranks `start` to `start + count`, which are in range. -0.0 comes before 0.0.
sort = _ranking("sort", _sorted_values, None, _sort_jvp)
# (x, start, count): their positions. Equal elements, as -0.0 and 0.0 are here, keep their order.
argsort = _ranking("argsort", lambda x: np.argsort(x, kind="stable"), INT64)


def ranked(op: OnRows, x: Expr, start: Dim = 0, count: Dim | None = None) -> Expr:
    """Applies `sort` or `argsort`; by default for all ranks."""
    builder, count = x.builder, x.shape[-1] if count is None else count
    return builder.apply(op, [x, builder.size(start), builder.size(count)], {"shape": (*x.shape[:-1], count)})[0]


def _search(side: Any) -> OnRows:
    def infer(table: Value, wanted: Value) -> list[Type]:
        require(bool(table.shape and wanted.shape) and table.shape[:-1] == wanted.shape[:-1], "rows do not pair up")
        require(table.dtype == wanted.dtype, "a search compares one dtype")
        return [Type(INT64, wanted.shape)]

    def evaluate(table: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
        found = np.empty(wanted.shape, INT64)
        for row in np.ndindex(table.shape[:-1]):
            found[row] = np.searchsorted(_widened(table[row]), _widened(wanted[row]), side)
        return [found]

    def decompose(builder: Builder, *operands: Expr) -> list[Expr] | None:
        dtype = _stand_in(operands[0].dtype)
        return None if dtype == operands[0].dtype else builder.apply(op, [_converted(x, dtype) for x in operands], {})

    def batch(instances: Instances, table: Expr, wanted: Expr) -> list[Expr]:
        builder, last = table.builder, table.ndim - 1
        if instances.batched[0]:
            return builder.apply(op, instances.stacked([table, wanted]), {})
        wanted = wanted.move_axis(0, last)
        joined = wanted.reshape([*table.shape[:-1], element_count(builder, wanted.shape[last:])])
        return [builder.apply(op, [table, joined], {})[0].reshape(wanted.shape).move_axis(last, 0)]

    op = OnRows(f"search_{side}", infer, evaluate, decompose=decompose, batch=batch)
    return op


# (table, wanted): how many elements of each ascending row of `table` are below each element in that row of `wanted`;
# or, on the right, not above it. For a row that does not ascend, it is some number from 0 to the row's length.
search_left, search_right = _search("left"), _search("right")


def _infer_nonzero(mask: Value, count: Value, shape: Shape) -> list[Type]:
    require(mask.dtype == BOOL and len(mask.shape) == len(shape) == 1, "nonzero needs a vector of booleans")
    return [Type(INT64, shape)]


# (mask, count): the positions of the true elements, of which there are `count`.
nonzero = OnRows("nonzero", _infer_nonzero, lambda mask, count, shape: [np.flatnonzero(mask).astype(INT64, copy=False)])
