"""`reduce`, `accumulate` and `reduceat`, for every ufunc of two operands."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import INT64, accumulator, is_integer
from tracegrad.numpy.rules import folds
from tracegrad.numpy.rules.indexing import gather
from tracegrad.numpy.rules.lengths import as_value, at_least
from tracegrad.numpy.rules.operands import array, cast, one_axis
from tracegrad.numpy.rules.reductions import (
    ASSOCIATIVE,
    accumulate,
    in_loop_dtype,
    kept,
    reduce,
    reduced_axes,
    selected,
)
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.repeating import owners, total_count
from tracegrad.numpy.rules.ufuncs import LOOPS
from tracegrad.ops import Builder, Expr
from tracegrad.ops.loop import run_scan


def _reduce_in_order(ufunc: np.ufunc, a: Any, axis: Any, dtype: Any, keepdims: bool, initial: Any, where: Any) -> Expr:
    x = in_loop_dtype(ufunc.reduce, array(a), dtype)
    axes, name = reduced_axes(x, axis), ufunc.__name__
    if len(axes) > 1:
        raise ValueError(f"the result of {name}.reduce depends on the order, so it takes one axis only")
    if initial is None and where is not True:
        raise ValueError(f"{name} has no identity, so `where` needs an `initial`")
    rows, used = (
        each.move_axis(axes[0], 0) if axes else each.reshape((1, *x.shape)) for each in (x, selected(where, x))
    )
    if initial is None:
        at_least(rows.shape[0], 1, f"{name} has no identity, so it cannot reduce an empty axis of shape {x.shape}")
        return kept(folds.in_order(LOOPS[ufunc], rows)[0], axes, keepdims)

    def step(builder: Builder, carries: list[Expr], xs: list[Expr], _: list[Expr]) -> list[Expr]:
        (result,), (row, is_used) = carries, xs
        return [ops.select(is_used, LOOPS[ufunc](result, ops.select(is_used, row, 1)), result)]

    start = cast(initial, x.dtype).broadcast_to(rows.shape[1:])
    return kept(run_scan(x.builder, step, [start], [rows, used], [], rows.shape[0]).carries[0], axes, keepdims)


def _reduceat(ufunc: np.ufunc, a: Any, indices: Any, axis: int, dtype: Any) -> Expr:
    """The segments may overlap, so they are first laid end to end."""
    x, starts = in_loop_dtype(ufunc.reduce, array(a), dtype), array(indices)
    if x.ndim == 0 or not (is_integer(starts.dtype) or starts.shape == (0,)):
        raise TypeError(f"reduceat needs an array with an axis, and integers; not shape {x.shape} and {starts.dtype}")
    if starts.ndim != 1:
        raise ValueError(f"reduceat needs a vector of indices, not shape {starts.shape}")
    axis, starts = one_axis(axis, x.ndim), starts.astype(INT64)
    size, (count,) = as_value(x.shape[axis]), starts.shape
    message = f"index {{}} is out of bounds in {ufunc.__name__}.reduceat"
    starts = ops.check(starts, (starts >= 0) & (starts < size), error=IndexError, message=message)
    stops = ops.slice_axis(ops.join([starts, size.reshape((1,))], 0), 0, 1, count)
    lengths = ops.maximum(stops - starts, 1)
    ends = ops.cumsum(lengths, axis=0, reverse=False)
    segments = owners(lengths, total_count(lengths))
    within = x.builder.iota(segments.shape[0]) - ops.gather(ends - lengths, segments)
    rows = gather(x, [axis], [ops.gather(starts, segments) + within], 0)
    if ufunc is np.add:
        sums = ops.scatter_add(rows.astype(accumulator(x.dtype)), segments, shape=(count, *rows.shape[1:]))
        return sums.astype(x.dtype).move_axis(0, axis)
    return gather(folds.in_order(LOOPS[ufunc], rows, ops.equal(within, 0))[1], [0], [ends - 1], 0).move_axis(0, axis)


def _register(ufunc: np.ufunc) -> None:
    @implements((ufunc, "reduce"), accumulates=True)
    def reduce_method(
        array: Any, axis: Any = 0, dtype: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Expr:
        rule = reduce if ufunc in ASSOCIATIVE else _reduce_in_order
        return rule(ufunc, array, axis, dtype, keepdims, initial, where)

    @implements((ufunc, "accumulate"), accumulates=True)
    def accumulate_method(array: Any, axis: int = 0, dtype: Any = None) -> Expr:
        return accumulate(ufunc, array, axis, dtype)

    @implements((ufunc, "reduceat"), accumulates=True)
    def reduceat_method(array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Expr:
        return _reduceat(ufunc, array, indices, axis, dtype)


# NumPy has no loop of ldexp whose result can be its next operand.
for _ufunc in LOOPS:
    if _ufunc.nin == 2 and _ufunc.nout == 1 and _ufunc is not np.ldexp:
        _register(_ufunc)
