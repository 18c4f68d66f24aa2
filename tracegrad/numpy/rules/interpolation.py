"""Piecewise linear interpolation."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import FLOAT64, is_complex
from tracegrad.numpy.rules.operands import array, cast, require_all
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.sizes import plus
from tracegrad.numpy.rules.sorting import search, sorting_order, vector
from tracegrad.ops import Expr


def _last_position(knots: Expr) -> Expr:
    count = knots.builder.size(knots.shape[0])
    return ops.check(count, count > 0, error=ValueError, message="interp needs at least one data point") - 1


def _unrolled(knots: Expr, values: Expr, period: Expr) -> list[Expr]:
    """One period's points in order, between the last of the period before and the first of the next."""
    knots, last = ops.remainder(knots, period), _last_position(knots)
    places = knots.builder.iota(plus(knots.shape[0], 2)) - 1
    order = ops.gather(sorting_order(knots), ops.remainder(places, last + 1))
    turns = ops.floor_divide(places, last + 1).astype(FLOAT64)
    return [ops.gather(knots, order) + ops.select(ops.equal(turns, 0), 0, turns * period), ops.gather(values, order)]


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Expr:
    if is_complex((given := array(fp)).dtype):

        def of(part: Callable[[Expr], Expr]) -> Expr:
            before, after = (None if end is None else part(array(end)) for end in (left, right))
            return interp(x, xp, part(given), before, after, period)

        return ops.make_complex(of(attrgetter("real")), of(attrgetter("imag")))
    x, knots, values = (each.astype(FLOAT64) for each in (array(x), vector(xp, "xp"), vector(fp, "fp")))
    if ops.common_shape(knots.shape, values.shape) is None:
        raise ValueError(f"xp of shape {knots.shape} and fp of shape {values.shape} differ in length")
    values = values.fitted(knots.shape)
    if 0 in x.shape:
        return x
    if period is not None:
        period = abs(cast(period, FLOAT64).broadcast_to(()))
        require_all(ops.not_equal(period, 0), ValueError, "period must not be zero")
        x, (knots, values), left, right = ops.remainder(x, period), _unrolled(knots, values, period), None, None
    last = _last_position(knots)
    first = ops.minimum(last, 0)  # zero, once it is known that there is such a point

    def point(position: Expr) -> tuple[Expr, Expr]:
        return ops.gather(knots, position), ops.gather(values, position)

    nearest = ops.maximum(search(knots, x, right=True) - 1, first)
    end = ops.minimum(nearest + 1, last)
    (x0, f0), (x1, f1), (anchor, height) = point(ops.maximum(end - 1, first)), point(end), point(nearest)
    (least, at_least), (most, at_most) = point(first), point(last)
    is_before, is_after = x < least, x > most
    is_outside = is_before | is_after
    slope = ops.select(is_outside, 0, f1 - f0) / ops.select(ops.equal(x0, x1), 1, x1 - x0)
    line = slope * ops.select(is_outside, 0, x - anchor) + height
    # An infinite value spoils the line from one end only.
    from_end = slope * ops.select(is_outside, 0, x - x1) + f1
    is_level = ops.equal(f0, f1) & ops.isnan(from_end) & (~ops.isnan(x) | (last < 1))
    line = ops.select(ops.isnan(line), ops.select(ops.equal(x, anchor) | is_level, height, from_end), line)
    before = at_least if left is None else cast(left, FLOAT64).broadcast_to(())
    after = at_most if right is None else cast(right, FLOAT64).broadcast_to(())
    return ops.select(is_after, after, ops.select(is_before, before, line))
