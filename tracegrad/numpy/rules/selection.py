"""The positions where a mask holds, and the functions that select by them. Their results have a run-time size."""

from __future__ import annotations

import weakref

from tracegrad import ops
from tracegrad.ir import Value
from tracegrad.ir.dtypes import INT64
from tracegrad.numpy.rules.shapes import flat
from tracegrad.ops import Builder, Expr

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
