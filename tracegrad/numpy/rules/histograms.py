"""Counts, or sums of weights, by bin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import BOOL, FLOAT64, INT64, is_float
from tracegrad.numpy.rules.bin_edges import bin_edges, items
from tracegrad.numpy.rules.operands import along, array, promote
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import counts, flat
from tracegrad.numpy.rules.sizes import plus
from tracegrad.numpy.rules.sorting import neighbours, search, vector
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import span
from tracegrad.trace import Tracer, wrap

_TOO_LARGE = 2**62  # for memory, but not to add one to


def _amounts(weights: Any, shape: Shape) -> Expr:
    """What each element adds to its bin."""
    if weights is None:
        return array(1).broadcast_to(shape)
    weights = array(weights)
    if ops.common_shape(weights.shape, shape) is None:
        raise ValueError(f"weights of shape {weights.shape} do not match data of shape {shape}")
    return weights.fitted(shape)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Expr:
    bins = vector(x, "x")
    if is_float(bins.dtype):
        raise TypeError(f"bincount counts integers, not {bins.dtype}")
    bins, amounts = bins.astype(INT64), _amounts(weights, bins.shape)
    bins = ops.check(bins, bins >= 0, error=ValueError, message="bincount cannot count the negative number {}")
    (least,) = counts([minlength])
    size = ops.maximum(ops.minimum(ops.reduce_max(bins, axes=(0,)), _TOO_LARGE) + 1, bins.builder.size(least))
    return ops.scatter_add(amounts if weights is None else amounts.astype(FLOAT64), bins, shape=(size.value,))


def _totals(columns: Sequence[Expr], edges: Sequence[Expr], amounts: Expr) -> Expr:
    """Sums by bin. Each axis has two more at first, for what lies outside."""
    places = []
    for column, own in zip(columns, edges, strict=True):
        x, table = promote(column, own)
        is_on_last_edge = ops.equal(x, ops.reduce_max(table, axes=(0,)))
        places.append(ops.maximum(search(table, x, right=True) - is_on_last_edge.astype(INT64), 0))
    wide = amounts.astype(FLOAT64) if is_float(amounts.dtype) else amounts
    totals = ops.scatter_add(wide, *places, shape=tuple(plus(own.shape[0], 1) for own in edges))
    ones, inner = (1,) * len(edges), tuple(span(amounts.builder, 1, own.shape[0]) for own in edges)
    return ops.slice(totals, starts=ones, steps=ones, shape=inner).astype(amounts.dtype)


def _density(totals: Expr, edges: Sequence[Expr]) -> Expr:
    result = totals.astype(FLOAT64)
    whole = result.sum(range(result.ndim))
    for axis, own in enumerate(edges):
        lower, upper = neighbours(own)
        result = result / along(
            (upper - lower).astype(FLOAT64).fitted(totals.shape[axis : axis + 1]), axis, totals.shape
        )
    return result / whole


def _data(a: Any) -> Expr:
    x = flat(array(a))
    return x.astype(np.dtype(np.uint8)) if x.dtype == BOOL else x


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Expr:
    if isinstance(bins, str) and weights is not None:
        raise TypeError("the number of bins cannot be estimated for weighted data")
    _amounts(weights, array(a).shape)  # for its errors
    return bin_edges(_data(a), bins, range, like_data=True)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> tuple[Expr, Expr]:
    x, edges = _data(a), histogram_bin_edges(a, bins, range, weights)
    totals = _totals([x], [edges], _amounts(weights, array(a).shape).reshape(x.shape))
    return _density(totals, [edges]) if density else totals, edges


def _is_sequence(x: Any) -> bool:
    return isinstance(x, list | tuple | range) or np.ndim(x) > 0


def _columns(sample: Any) -> list[Expr]:
    """An array has a point in each row, and a sequence a coordinate in each item."""
    x = array(sample)
    if x.ndim == 1:
        return [x]
    if x.ndim != 2:
        raise ValueError(f"a sample must have one axis or two, but has shape {x.shape}")
    return list(map(array, wrap(x if isinstance(sample, list | tuple) else x.transpose([1, 0]))))


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Expr, list[Tracer]]:
    columns = _columns(sample)
    bins = items(bins) if _is_sequence(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if range is None else items(range)
    if not len(bins) == len(ranges) == len(columns):
        raise ValueError(f"`bins` and `range` need an entry for each of the sample's {len(columns)} coordinates")
    if any(isinstance(each, str) for each in bins):
        raise TypeError("only np.histogram estimates the number of bins")
    edges = [bin_edges(*each, like_data=False) for each in zip(columns, bins, ranges, strict=True)]
    totals = _totals(columns, edges, _amounts(weights, columns[0].shape).astype(FLOAT64))
    return _density(totals, edges) if density else totals, list(map(wrap, edges))


@implements(np.histogram2d)
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if _is_sequence(bins) and len(bins) > 2:
        bins = [bins, bins]
    totals, edges = histogramdd([wrap(vector(x, "x")), wrap(vector(y, "y"))], bins, range, density, weights)
    return totals, *edges
