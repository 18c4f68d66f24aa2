"""Functions that repeat or cycle elements: tile, repeat, meshgrid, roll and pad."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import INT64, is_integer
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.indexing import gather
from tracegrad.numpy.rules.joining import joined
from tracegrad.numpy.rules.operands import along, array, fixed_size, frozen, holds, integer, integers, one_axis
from tracegrad.numpy.rules.registry import implements, require_option, traced
from tracegrad.numpy.rules.shapes import counts, flat, with_rank
from tracegrad.numpy.rules.sizes import plus, product
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.trace import Form, Tracer


def _picked(x: Expr, axis: int, indices: np.ndarray) -> Expr:
    return gather(x, [axis], [x.builder.constant(indices.astype(INT64))], axis)


@implements(np.tile, form=Form.ARRAY)
def tile(A: Any, reps: Any) -> Expr:
    times = counts(reps)
    x = with_rank(array(A), len(times))
    pairs = list(zip((1,) * (x.ndim - len(times)) + times, x.shape, strict=True))
    tiles = x.expand(tuple(dim for pair in pairs for dim in pair), range(0, 2 * x.ndim, 2))
    return tiles.reshape(map(product, pairs))


@implements(np.repeat, method="repeat")
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Expr:
    x = flat(array(a)) if axis is None else with_rank(array(a), 1)
    axis, times = one_axis(axis or 0, x.ndim), counts(repeats)
    if len(times) != 1:
        return _picked(x, axis, np.repeat(np.arange(fixed_size(x, axis)), np.array(integers(repeats), INT64)))
    copies = x.expand((*x.shape[: axis + 1], times[0], *x.shape[axis + 1 :]), [axis + 1])
    return copies.reshape(replaced(x.shape, axis, product([x.shape[axis], times[0]])))


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tracer, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    vectors, axes = [flat(array(x)) for x in xi], list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple(vectors[axis].shape[0] for axis in axes)
    grids = [
        along(vector, axis, replaced((1,) * len(shape), axis, shape[axis]) if sparse else shape)
        for vector, axis in zip(vectors, axes, strict=True)
    ]
    return traced(tuple(grids)) if copy else tuple(map(view, xi, grids))


def _rolled(x: Expr, shift: Any, axis: int) -> Expr:
    size = x.shape[axis]
    if size == 0:
        return x
    if isinstance(size, int) and not holds(shift, Tracer | np.ndarray):
        moving = integer(shift) % size
        return joined([ops.slice_axis(x, axis, size - moving, moving), ops.slice_axis(x, axis, 0, size - moving)], axis)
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


def _pad_widths(pad_width: Any, rank: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = {one_axis(axis, rank): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(rank)]
    widths = np.asarray(frozen(pad_width))
    if widths.dtype.kind not in "iu":
        raise TypeError(f"pad_width must be integers, not {widths.dtype}")
    if (widths < 0).any():
        raise ValueError(f"pad_width must not be negative: {widths.tolist()}")
    return np.broadcast_to(widths, (rank, 2)).tolist()


def _pad_with_constants(x: Expr, widths: list[list[int]], values: Expr) -> Expr:
    if values.uniform is not None and not any(values.uniform.tobytes()):
        shape = tuple(plus(size, before + after) for size, (before, after) in zip(x.shape, widths, strict=True))
        return ops.pad(x, starts=tuple(before for before, _ in widths), steps=(1,) * x.ndim, shape=shape)
    values = values.astype(x.dtype).broadcast_to((x.ndim, 2))
    for axis, pair in enumerate(widths):
        fills = [ops.slice(values, starts=(axis, side), steps=(1, 1), shape=(1, 1)).reshape(()) for side in (0, 1)]
        before, after = (fill.broadcast_to(replaced(x.shape, axis, n)) for fill, n in zip(fills, pair, strict=True))
        x = joined([before, x, after], axis)
    return x


@implements(np.pad, form=Form.ARRAY)
def pad(
    a: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None, reflect_type: Any = None
) -> Expr:
    require_option("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap")
    require_option("reflect_type", reflect_type or "even", "even")
    if (constant_values is not None and mode != "constant") or (reflect_type and mode not in ("reflect", "symmetric")):
        raise ValueError(f"a keyword was given that mode {mode!r} does not use")
    x = array(a)
    widths = _pad_widths(pad_width, x.ndim)
    if mode == "constant":
        return _pad_with_constants(x, widths, array(0 if constant_values is None else constant_values))
    for axis, (before, after) in enumerate(widths):
        if before == after == 0:
            continue
        # Padding the positions themselves tells where each new element comes from.
        sources = np.pad(np.arange(fixed_size(x, axis)), (before, after), mode)
        x = joined([_picked(x, axis, sources[:before]), x, _picked(x, axis, sources[len(sources) - after :])], axis)
    return x
