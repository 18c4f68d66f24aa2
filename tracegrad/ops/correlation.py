"""The sliding dot product of two vectors. Its derivatives and transposes are sliding dot products too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Shape, Type, Value
from tracegrad.ir.dtypes import BOOL, accumulator
from tracegrad.ops.builder import Expr
from tracegrad.ops.elementwise import select
from tracegrad.ops.index_maps import pad_axis, slice_axis, span
from tracegrad.ops.indexing import gather
from tracegrad.ops.primitive import Linear, Primitive, batch_first, require
from tracegrad.ops.reduction import reduce_max


def _infer(x: Value, taps: Value, starts: Shape, shape: Shape) -> Type:
    require(x.dtype == taps.dtype and x.shape[:-1] == taps.shape[:-1] == shape[:-1], "operands do not line up")
    return Type(x.dtype, shape)


def _slide(x: np.ndarray, taps: np.ndarray, first: int, count: int) -> Any:
    before, needed = max(-first, 0), first + count + len(taps) - 1
    if np.isfinite(taps).all():  # zeros around `x` then change nothing
        return np.correlate(np.pad(x, (before, max(needed - len(x), 0)))[first + before : needed + before], taps)
    overlaps = (x[max(start, 0) : start + len(taps)] for start in range(first, first + count))
    return [part @ taps[max(-start, 0) :][: len(part)] for start, part in enumerate(overlaps, first)]


def _evaluate(x: np.ndarray, taps: np.ndarray, starts: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    wide, result = accumulator(x.dtype), np.zeros(shape, x.dtype)
    for row in np.ndindex(shape[:-1]):
        result[row] = _slide(x[row].astype(wide), taps[row].astype(wide), starts[-1], shape[-1])
    return result


def _jvp(tangents: Sequence[Any], out: Expr, x: Expr, taps: Expr, **params: Any) -> Expr:
    pairs = [(tangents[0], taps), (x, tangents[1])]
    first, *rest = (correlate(a, b, **params) for a, b in pairs if a is not None and b is not None)
    return sum(rest, first)


def _transpose(ct: Expr, x: Any, taps: Any, starts: Shape, shape: Shape) -> list[Expr | None]:
    if isinstance(taps, Linear):
        return [None, correlate(x, ct, starts=starts, shape=taps.shape)]
    builder, width = ct.builder, taps.shape[-1]
    backwards = slice_axis(taps, taps.ndim - 1, builder.dim(lambda n: n - 1, width), width, step=-1)
    start = builder.dim(lambda n, first: 1 - n - first, width, starts[-1])
    return [correlate(ct, backwards, starts=(*starts[:-1], start), shape=x.shape), None]


def _decompose(x: Expr, taps: Expr, starts: Shape, shape: Shape) -> Expr:
    """A sum over the taps, of shifted reads. Where one falls outside `x` its term is dropped, even an infinite one."""
    builder, last, dtype = x.builder, x.ndim - 1, x.dtype
    size, width, first, count = x.shape[-1], taps.shape[-1], starts[-1], shape[-1]
    x, taps = x.astype(accumulator(dtype)), taps.astype(accumulator(dtype))
    needed = builder.dim(lambda first, count, width: first + count + width - 1, first, count, width)
    before, after = span(builder, first, 0), span(builder, size, needed)
    if overhangs := before != 0 or after != 0:
        x = pad_axis(x, last, before, builder.dim(lambda a, b, c: a + b + c, before, size, after))
    grid = (count, width)
    offsets = builder.iota(count).expand(grid, [1]) + builder.iota(width).expand(grid, [0])
    x = slice_axis(
        x, last, builder.dim(lambda a, b: a + b, first, before), builder.dim(lambda a, b: a - b, needed, first)
    )
    windows = gather(x.move_axis(last, 0), offsets).transpose([*range(2, last + 2), 0, 1])
    terms = windows * taps.expand(windows.shape, [last])
    if overhangs:
        places = offsets + builder.size(first)
        terms = select((places >= 0) & (places < builder.size(size)), terms, 0)
    return reduce_max(terms, axes=(last + 1,)) if dtype == BOOL else terms.sum([last + 1]).astype(dtype)


# Along the last axis, result[i] is the sum of x[starts[-1] + i + j] * taps[j] over the j that fall inside x. Neither is
# empty, and there is such a j for every i. The other axes are a batch, and their starts are 0.
correlate: Primitive = Primitive(
    "correlate", _infer, _evaluate, _jvp, _transpose, decompose=_decompose, batch=batch_first("correlate")
)
