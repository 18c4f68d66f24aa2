"""The positions where a mask holds, and the functions that select by them. Their results have a run-time size."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ir.graph import as_dim
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.operands import array, one_axis, some_axes, truth
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat, with_rank
from tracegrad.ops import Builder, Expr
from tracegrad.ops.index_maps import without

# So that two selections by one mask have one size, and meet without a check.
_FOUND: weakref.WeakKeyDictionary[Builder, dict[Value, Value]] = weakref.WeakKeyDictionary()


def flat_positions(mask: Expr) -> Expr:
    """As `np.flatnonzero`, for a boolean `mask`."""
    builder, found = mask.builder, _FOUND.setdefault(mask.builder, {})
    if mask.value not in found:
        vector = flat(mask)
        count = vector.astype(INT64).sum([0])
        found[mask.value] = builder.apply(ops.nonzero, [vector, count], {"shape": (count.value,)})[0].value
    return Expr(builder, found[mask.value])


def true_positions(mask: Expr) -> list[Expr]:
    """As `np.nonzero`, for a boolean `mask`: a vector for each axis, or one if there is no axis."""
    rest, inner = flat_positions(mask), []
    for dim in reversed(mask.shape[1:]):
        size = mask.builder.size(dim)
        outer = ops.floor_divide(rest, size)
        inner.append(rest - outer * size)
        rest = outer
    return [rest, *reversed(inner)]


@implements(np.nonzero, method="nonzero")
def nonzero(a: Any) -> tuple[Expr, ...]:
    mask = truth(a)
    if not mask.ndim:
        raise ValueError("nonzero needs an array with at least one axis; use np.atleast_1d(x).nonzero()")
    return tuple(true_positions(mask))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Expr:
    return flat_positions(truth(a))


@implements(np.argwhere)
def argwhere(a: Any) -> Expr:
    mask = truth(a)
    columns = [found.reshape([*found.shape, 1]) for found in true_positions(mask)]
    return ops.slice_axis(ops.join(columns, 1), 1, 0, mask.ndim)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: None = None) -> Expr:
    mask, x = truth(condition), flat(array(a)) if axis is None else with_rank(array(a), 1)
    if mask.ndim != 1:
        raise ValueError(f"the condition must have one axis, but has shape {mask.shape}")
    axis, chosen = one_axis(0 if axis is None else axis, x.ndim), flat_positions(mask)
    if mask.shape[0] != x.shape[axis]:
        message = f"index {{}} is out of bounds for axis {axis} of shape {x.shape}"
        chosen = ops.check(chosen, chosen < x.builder.size(x.shape[axis]), error=IndexError, message=message)
    return ops.gather(x.move_axis(axis, 0), chosen).move_axis(0, axis)


implements(method="compress")(lambda a, condition, axis=None, out=None: compress(condition, a, axis))


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Expr:
    return compress(flat(array(condition)), arr)


@implements(np.trim_zeros)
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    ends = trim.lower()
    if ends not in ("f", "b", "fb", "bf"):
        raise ValueError(f"trim must be 'f', 'b' or 'fb', not {trim!r}")
    x = array(filt)
    builder, mask = x.builder, truth(x)
    for each in some_axes(axis, x.ndim):
        others = without(range(x.ndim), [each])
        used = ops.reduce_max(mask, axes=others) if others else mask
        places, length = builder.iota(x.shape[each]), builder.size(x.shape[each])
        stop = ops.maximum(ops.reduce_max(ops.select(used, places + 1, 0), axes=(0,)), 0)
        start = ops.minimum(ops.reduce_min(ops.select(used, places, length), axes=(0,)), stop)
        first = start if "f" in ends else builder.size(0)
        last = stop if "b" in ends else ops.select(stop > 0, length, 0)
        x = ops.slice_axis(x, each, as_dim(first.value), (last - first).value)
    return view(filt, x)
