"""Functions that repeat or cycle elements: tile, repeat, resize, roll and rollaxis."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import INT64, is_float, is_integer
from tracegrad.numpy.rules.indexing import gather
from tracegrad.numpy.rules.joining import joined
from tracegrad.numpy.rules.lengths import as_value, at_least, longer
from tracegrad.numpy.rules.operands import array, frozen, holds, integer, integers, one_axis
from tracegrad.numpy.rules.registry import implements, traced
from tracegrad.numpy.rules.shapes import counts, flat, moveaxis, with_rank
from tracegrad.numpy.rules.sizes import fixed_or_traced, plus, product
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.trace import Form, Tracer, wrap


@implements(np.tile, form=Form.ARRAY)
def tile(A: Any, reps: Any) -> Expr:
    times = counts(reps)
    x = with_rank(array(A), len(times))
    pairs = list(zip((1,) * (x.ndim - len(times)) + times, x.shape, strict=True))
    tiles = x.expand(tuple(dim for pair in pairs for dim in pair), range(0, 2 * x.ndim, 2))
    return tiles.reshape(map(product, pairs))


def total_count(counts: Expr) -> Dim:
    """The sum of a vector, as a length. It is fixed where Python can know it."""
    return fixed_or_traced(wrap(counts.sum([0])))


def owners(counts: Expr, length: Dim) -> Expr:
    """Each position of `counts`, as many times as it says. They are not negative, and add up to `length`."""
    ends = ops.cumsum(counts, axis=0, reverse=False)
    # A sum that has wrapped around must not become an address.
    ends = ops.check(ends, (ends >= 0) & (ends <= as_value(length)), error=ValueError, message="array is too big")
    finished = ops.scatter_add(counts.full_like(1), ends, shape=(plus(length, 1),))
    return ops.cumsum(ops.slice_axis(finished, 0, 0, length), axis=0, reverse=False)


def _repeated_unevenly(x: Expr, repeats: Any, axis: int) -> Expr:
    times = array(repeats)
    if is_float(times.dtype) and times.shape != (0,):
        raise TypeError(f"repeats must be integers, not {times.dtype}")
    times = times.astype(INT64).broadcast_to((x.shape[axis],))
    times = ops.check(times, times >= 0, error=ValueError, message="repeats may not contain negative values: {}")
    length = total_count(times) if holds(repeats, Tracer) else int(np.sum(frozen(repeats)))
    return gather(x, [axis], [owners(times, at_least(length, 0, "repeats may not contain negative values"))], axis)


@implements(np.repeat, method="repeat")
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Expr:
    x = flat(array(a)) if axis is None else with_rank(array(a), 1)
    axis = one_axis(axis or 0, x.ndim)
    if np.iterable(repeats) and array(repeats).shape != (1,):
        return _repeated_unevenly(x, repeats, axis)
    (times,) = counts(repeats)
    copies = x.expand((*x.shape[: axis + 1], times, *x.shape[axis + 1 :]), [axis + 1])
    return copies.reshape(replaced(x.shape, axis, product([x.shape[axis], times])))


@implements(np.resize, form=Form.ARRAY)
def resize(a: Any, new_shape: Any) -> Expr:
    x, shape = flat(array(a)), counts(new_shape)
    cycle = longer(x.shape[0], 1)  # an empty array gives zeros
    sources = ops.remainder(x.builder.iota(product(shape)), as_value(cycle))
    return ops.gather(ops.pad_axis(x, 0, 0, cycle), sources).reshape(shape)


def _rolled(x: Expr, shift: Any, axis: int) -> Expr:
    size = x.shape[axis]
    if size == 0:
        return x
    if isinstance(size, int) and not holds(shift, Tracer | np.ndarray):
        moving = integer(shift) % size
        return joined([ops.slice_axis(x, axis, size - moving, moving), ops.slice_axis(x, axis, 0, size - moving)], axis)
    if not holds(shift, Tracer | np.ndarray):
        last = x.builder.dim(lambda n: ops.remainder(integer(shift), n), size)
        staying = x.builder.dim(lambda n, last: n - last, size, last)
        parts = ops.slice_axis(x, axis, staying, last), ops.slice_axis(x, axis, 0, staying)
        return ops.concatenate(*parts, axis=axis, shape=x.shape)
    shift = array(shift)
    if not is_integer(shift.dtype) or shift.ndim:
        raise TypeError(f"a shift must be an integer, not {shift.dtype} of shape {shift.shape}")
    length = x.builder.size(size)
    sources = x.builder.iota(size) - ops.remainder(shift.astype(INT64), length)
    return gather(x, [axis], [ops.select(sources < 0, sources + length, sources)], axis)


@implements(np.roll, form=Form.ARRAY)
def roll(a: Any, shift: Any, axis: Any = None) -> Expr:
    x = array(a)
    if axis is None:
        return roll(flat(x), shift, 0).reshape(x.shape)
    if isinstance(shift, np.ndarray):
        shift = traced(array(shift))
    shifts = list(shift) if np.iterable(shift) else [shift]
    axes = [one_axis(each, x.ndim) for each in integers(axis)]
    (count,) = np.broadcast_shapes(len(shifts), len(axes))
    for i in range(count):
        x = _rolled(x, shifts[i % len(shifts)], axes[i % len(axes)])
    return x


@implements(np.rollaxis)
def rollaxis(a: Tracer, axis: int, start: int = 0) -> Tracer:
    axis, start = one_axis(axis, a.ndim), integer(start)
    before = start if start == a.ndim else one_axis(start, a.ndim)
    return moveaxis(a, axis, before - (axis < before))
