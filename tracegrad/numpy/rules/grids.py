"""Evenly spaced numbers, and coordinates in grids."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL, INT64, canonical, is_float, is_integer
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.lengths import as_value
from tracegrad.numpy.rules.operands import (
    along,
    array,
    cast,
    common_dtype,
    converted,
    integer,
    one_axis,
    operand,
    positions,
    promotable,
    require_all,
)
from tracegrad.numpy.rules.registry import implements, require_option, traced
from tracegrad.numpy.rules.repeating import owners, total_count
from tracegrad.numpy.rules.shapes import counts, flat, with_rank
from tracegrad.numpy.rules.sizes import product
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.trace import Tracer


def _ends(start: Any, stop: Any, *others: Any) -> tuple[Expr, Expr]:
    """As floats of one shape. `others` take part in promotion."""
    first, last = operand(start), operand(stop)
    dtype = common_dtype(promotable(first), promotable(last), float, *others)
    first, last = cast(first, dtype), cast(last, dtype)
    shape = first.builder.broadcast_shapes(first.shape, last.shape)
    return first.broadcast_to(shape), last.broadcast_to(shape)


def _pinned(samples: Expr, last: Expr) -> Expr:
    """With exactly `last` at the end, unless that is the start too."""
    place, final = positions(samples.shape, 0), as_value(samples.shape[0]) - 1
    return ops.select(ops.equal(place, final) & (final > 0), last, samples)


def _spaced(first: Expr, last: Expr, num: Any, endpoint: bool) -> tuple[Expr, Expr]:
    """The samples, along a new first axis, and their step."""
    (count,) = counts([num])
    gaps, rise = as_value(count) - int(bool(endpoint)), last - first
    divisor, place = ops.maximum(gaps, 1).astype(first.dtype), positions((count, *first.shape), 0).astype(first.dtype)
    step = rise / divisor
    # A step can underflow to zero when the rise has not.
    samples = ops.select(ops.equal(step, 0), place / divisor * rise, place * step) + first
    has_no_step = isinstance(count, int) and count <= bool(endpoint)
    step = array(np.nan) if has_no_step else ops.select(gaps > 0, step, np.nan)
    return _pinned(samples, last) if endpoint else samples, step


def _laid_out(samples: Expr, axis: int, dtype: Any) -> Expr:
    samples = samples.move_axis(0, one_axis(axis, samples.ndim))
    return samples if dtype is None else converted(samples, canonical(dtype))


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    require_option("device", device, None, "cpu")
    samples, step = _spaced(*_ends(start, stop), num, endpoint)
    rounds_down = dtype is not None and is_integer(canonical(dtype))
    samples = _laid_out(ops.floor(samples) if rounds_down else samples, axis, dtype)
    return (samples, step) if retstep else samples


@implements(np.logspace)
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Expr:
    rank = array(base).ndim
    # Beside an array of bases NumPy makes arrays of the ends, so Python's numbers are no longer weak.
    first, last = _ends(array(start), array(stop)) if rank else _ends(start, stop)
    exponents, _ = _spaced(with_rank(first, rank), with_rank(last, rank), num, endpoint)
    return _laid_out(apply(np.power, base, exponents), axis, dtype)


@implements(np.geomspace)
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Expr:
    first, last = _ends(array(start), array(stop), canonical(dtype))
    require_all(ops.not_equal(first, 0) & ops.not_equal(last, 0), ValueError, "a geometric sequence cannot include 0")
    sign = ops.sign(first)
    exponents, _ = _spaced(ops.log10(first * sign.conj()), ops.log10(last * sign.conj()), num, endpoint)
    samples = ops.select(ops.equal(positions(exponents.shape, 0), 0), first, sign * ops.power(10, exponents))
    return _laid_out(_pinned(samples, last * abs(sign).astype(last.dtype)) if endpoint else samples, axis, dtype)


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


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Any, ...]:
    def crossing(axis: int, given: Any) -> Any:
        vector = array(given)
        if vector.ndim != 1:
            raise ValueError(f"np.ix_ takes vectors, not shape {vector.shape}")
        if vector.dtype == BOOL:
            given = vector = array(np.flatnonzero(given))
        elif vector.shape == (0,) and isinstance(given, list | tuple):
            vector = vector.astype(INT64)
        column = vector.reshape(replaced((1,) * len(args), axis, vector.shape[0]))
        return view(given, column) if isinstance(given, Tracer | np.ndarray) else column

    return tuple(crossing(axis, given) for axis, given in enumerate(args))


def _integers(given: Any) -> Expr:
    x = array(given)
    if is_float(x.dtype):
        raise TypeError(f"indices must be integers, not {x.dtype}")
    return x.astype(INT64)


def _slowest_first(rank: int, order: str) -> range:
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    return range(rank)[:: 1 if order == "C" else -1]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Expr, ...]:
    rest, sizes = _integers(indices), counts(shape)
    inside = (rest >= 0) & (rest < as_value(product(sizes)))
    rest = ops.check(rest, inside, error=ValueError, message=f"index {{}} is out of bounds for shape {sizes}")
    coordinates = {}
    for axis in reversed(_slowest_first(len(sizes), order)):
        size = as_value(sizes[axis])
        rest, coordinates[axis] = ops.floor_divide(rest, size), ops.remainder(rest, size)
    return tuple(coordinates[axis] for axis in range(len(sizes)))


def brought_into_range(index: Expr, size: Expr, mode: str, message: str) -> Expr:
    """By one of NumPy's three modes, for the functions that never count from the end."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise":
        index = ops.remainder(index, size) if mode == "wrap" else ops.minimum(ops.maximum(index, 0), size - 1)
    return ops.check(index, (index >= 0) & (index < size), error=ValueError, message=message)


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Expr:
    coordinates, sizes = [_integers(each) for each in multi_index], counts(dims)
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    if not len(coordinates) == len(modes) == len(sizes):
        raise ValueError(f"shape {sizes} needs {len(sizes)} coordinates and modes")
    result = as_value(0)
    for axis in _slowest_first(len(sizes), order):
        size, message = as_value(sizes[axis]), f"coordinate {{}} is out of bounds for axis {axis} of shape {sizes}"
        result = result * size + brought_into_range(coordinates[axis], size, modes[axis], message)
    return result


@implements(np.diag_indices_from)
def diag_indices_from(arr: Any) -> tuple[Expr, ...]:
    x = array(arr)
    side = ops.common_shape(*((size,) for size in x.shape)) if x.ndim > 1 else None
    if side is None:
        raise ValueError(f"a main diagonal needs two axes or more, all of one size, not shape {x.shape}")
    for size in x.shape:
        if size != side[0]:
            require_all(ops.equal(as_value(size), as_value(side[0])), ValueError, "the axes must all be of one size")
    return (x.builder.iota(side[0]),) * x.ndim


def _register_triangle(function: Callable[..., Any], of_sizes: Callable[..., Any], is_lower: bool) -> None:
    @implements(function)
    def indices_from(arr: Tracer, k: Any = 0) -> tuple[Any, ...]:
        x = array(arr)
        if x.ndim != 2:
            raise ValueError(f"{function.__name__} needs a matrix, not shape {x.shape}")
        if not x.value.type.sizes and not isinstance(k, Tracer):
            return of_sizes(x.shape[0], integer(k), x.shape[1])
        columns = as_value(x.shape[1])
        border = ops.minimum(ops.maximum(x.builder.iota(x.shape[0]) + _integers(k) + int(is_lower), 0), columns)
        lengths = border if is_lower else columns - border
        rows = owners(lengths, total_count(lengths))
        # A row's last place in the result holds the last column that the triangle has there.
        shifts = (border if is_lower else columns) - ops.cumsum(lengths, axis=0, reverse=False)
        return rows, x.builder.iota(rows.shape[0]) + ops.gather(shifts, rows)


_register_triangle(np.tril_indices_from, np.tril_indices, is_lower=True)
_register_triangle(np.triu_indices_from, np.triu_indices, is_lower=False)
