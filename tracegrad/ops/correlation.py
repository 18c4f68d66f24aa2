"""The sliding dot product of two vectors. Its derivatives and transposes are sliding dot products too."""

from __future__ import annotations

import operator
from itertools import pairwise
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Shape, Type, Value
from tracegrad.ir.dtypes import BOOL, accumulator
from tracegrad.ops.elementwise import select
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import join, pad_axis, slice_axis, span
from tracegrad.ops.indexing import gather
from tracegrad.ops.primitive import Linear, Primitive, batch_first, bilinear_jvp, require
from tracegrad.ops.reduction import reduce_max

_FEW_TAPS = 12  # up to here, joining three stretches would cost more than it saves


def _infer(x: Value, taps: Value, starts: Shape, shape: Shape) -> Type:
    require(x.dtype == taps.dtype and x.shape[:-1] == taps.shape[:-1] == shape[:-1], "operands do not line up")
    return Type(x.dtype, shape)


def _slide(x: np.ndarray, taps: np.ndarray, first: int, count: int) -> Any:
    before, needed = max(-first, 0), first + count + len(taps) - 1
    if np.isfinite(taps).all():  # zeros around `x` then change nothing
        return np.correlate(np.pad(x, (before, max(needed - len(x), 0)))[first + before : needed + before], taps.conj())
    overlaps = (x[max(start, 0) : start + len(taps)] for start in range(first, first + count))
    return [part @ taps[max(-start, 0) :][: len(part)] for start, part in enumerate(overlaps, first)]


def _evaluate(x: np.ndarray, taps: np.ndarray, starts: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    wide, result = accumulator(x.dtype), np.zeros(shape, x.dtype)
    for row in np.ndindex(shape[:-1]):
        result[row] = _slide(x[row].astype(wide), taps[row].astype(wide), starts[-1], shape[-1])
    return result


def _backwards(x: Expr) -> Expr:
    return slice_axis(x, x.ndim - 1, x.builder.dim(lambda n: n - 1, x.shape[-1]), x.shape[-1], step=-1)


def _transpose(ct: Expr, x: Any, taps: Any, starts: Shape, shape: Shape) -> list[Expr | None]:
    if isinstance(taps, Linear):
        return [None, correlate(x, ct, starts=starts, shape=taps.shape)]
    start = ct.builder.dim(lambda width, first: 1 - width - first, taps.shape[-1], starts[-1])
    return [correlate(ct, _backwards(taps), starts=(*starts[:-1], start), shape=x.shape), None]


def _sums(x: Expr, taps: Expr, first: Dim, count: Dim) -> Expr:
    """Over the taps, of shifted reads. Where one falls outside `x` its term is dropped, even an infinite one."""
    builder, last, size, width = x.builder, x.ndim - 1, x.shape[-1], taps.shape[-1]
    reach = builder.dim(lambda count, width: count + width - 1, count, width)
    before, after = span(builder, first, 0), span(builder, size, builder.dim(operator.add, first, reach))
    if overhangs := before != 0 or after != 0:
        x = pad_axis(x, last, before, builder.dim(lambda a, b, c: a + b + c, before, size, after))
    x, grid = slice_axis(x, last, span(builder, 0, first), reach), (count, width)
    offsets = builder.iota(count).expand(grid, [1]) + builder.iota(width).expand(grid, [0])
    windows = gather(x.move_axis(last, 0), offsets).transpose([*range(2, last + 2), 0, 1])
    terms = windows * taps.expand(windows.shape, [last])
    if overhangs:
        terms = select(
            (offsets >= builder.size(before)) & (offsets < builder.size(size) - builder.size(first)), terms, 0
        )
    return reduce_max(terms, axes=(last + 1,)) if x.dtype == BOOL else terms.sum([last + 1])


def _in_stretches(x: Expr, taps: Expr, first: Any, count: Any) -> Expr:
    size, width = x.shape[-1], taps.shape[-1]
    if not (isinstance(size, int) and isinstance(width, int) and isinstance(first, int) and isinstance(count, int)):
        return _sums(x, taps, first, count)
    if size < width:  # the shorter one is the better one to slide
        return _backwards(_in_stretches(taps, x, 1 - first - count, count))
    if width <= _FEW_TAPS:
        return _sums(x, taps, first, count)
    # Only the two ends need to drop terms, which doubles the work.
    cuts = sorted({0, count, *(min(max(cut, 0), count) for cut in (-first, size - width + 1 - first))})
    stretches = [_sums(x, taps, first + start, stop - start) for start, stop in pairwise(cuts)]
    return join(stretches, x.ndim - 1) if len(stretches) > 1 else stretches[0]


def _decompose(x: Expr, taps: Expr, starts: Shape, shape: Shape) -> Expr:
    wide = accumulator(x.dtype)
    return _in_stretches(x.astype(wide), taps.astype(wide), starts[-1], shape[-1]).astype(x.dtype)


# Along the last axis, result[i] is the sum of x[starts[-1] + i + j] * taps[j] over the j that fall inside x. Nothing is
# empty. The other axes are a batch, and their starts are 0.
correlate: Primitive = Primitive(
    "correlate",
    _infer,
    _evaluate,
    bilinear_jvp("correlate"),
    _transpose,
    decompose=_decompose,
    batch=batch_first("correlate"),
)
