"""`x[index] = value`, `ufunc.at`, `x.flat`, and the functions that write into an array."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import BOOL, INT64, DType, is_integer
from tracegrad.numpy.rules.aliasing import writable
from tracegrad.numpy.rules.indexing import getitem, mask_of, selected, take, take_along_axis
from tracegrad.numpy.rules.operands import (
    array,
    boolean,
    converted,
    holds,
    is_weak,
    operand,
    positions,
    promotable,
    require_all,
    truth,
)
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat
from tracegrad.numpy.rules.sizes import product
from tracegrad.numpy.rules.ufuncs import LOOPS, loop_dtypes
from tracegrad.ops import Builder, Expr
from tracegrad.ops.loop import run_scan
from tracegrad.trace import PROPERTIES, Tracer, current_trace, lift, wrap
from tracegrad.trace.storage import extended


def _converted(value: Any, dtype: DType) -> Expr:
    """As assignment casts: anything goes, but a Python integer must fit, in a list too."""
    if isinstance(value, list | tuple) and not holds(value, Tracer | np.ndarray):
        return current_trace().constant(np.array(value, dtype))
    return converted(value, dtype)


def _stretched(value: Expr, shape: Shape) -> Expr:
    """Broadcasts, and drops leading axes of size 1."""
    extra = max(value.ndim - len(shape), 0)
    try:
        if ops.common_shape(value.shape[:extra], (1,) * extra) is None:
            raise ValueError
        return value.fitted((1,) * extra + value.shape[extra:]).reshape(value.shape[extra:]).broadcast_to(shape)
    except ValueError:
        raise ValueError(f"could not broadcast input array from shape {value.shape} into shape {shape}") from None


def _has_elements(values: Expr) -> bool:
    return not current_trace().knowledge.has_value(product(values.shape), 0)


def _cycled(values: Expr, shape: Shape) -> Expr:
    """Repeated or cut short, to fill `shape`."""
    values = flat(values)
    if values.shape == (1,):
        return values.reshape(()).broadcast_to(shape)
    count = product(shape)
    if values.shape != (count,):
        values = take(values, values.builder.iota(count), mode="wrap")
    return values.reshape(shape)


def _store(target: Tracer, whole: Expr, part: Expr, new: Expr, unique: bool = False) -> None:
    """Assigns to the `part` that index maps and gathers have taken from the target's `whole`."""
    trace = current_trace()
    trace.store(target, new, extended(target.route, trace, whole.value, part.value), unique)


def _store_where(target: Tracer, mask: Expr, new: Expr) -> None:
    current_trace().store(target, ops.select(mask, new, lift(target)))


@implements(operator.setitem)
def setitem(a: Tracer, index: Any, value: Any) -> None:
    if (
        isinstance(value, Tracer)
        and value.subscript
        and value.subscript[0]() is a
        and _is_same(value.subscript[1], index)
    ):
        return  # the last step of `a[index] += x`, which has written through the view already
    x, new = lift(writable(a)), _converted(value, a.dtype)
    if isinstance(index, Tracer) and index.dtype == BOOL and new.ndim <= x.ndim - index.ndim:
        # One value for all needs no positions, and so has a fixed size and fuses.
        mask = mask_of(lift(index), x.shape[: index.ndim]).expand(x.shape, range(index.ndim, x.ndim))
        _store_where(a, mask, _stretched(new, x.shape[index.ndim :]))
        return
    part, unique = selected(x, index)
    _store(a, x, part, _stretched(new, part.shape), unique)


def _is_same(first: Any, second: Any) -> bool:
    """Dispatch rebuilds tuples and slices, so their parts are compared."""
    if type(first) is slice and type(second) is slice:
        first, second = ((x.start, x.stop, x.step) for x in (first, second))
    if type(first) is tuple and type(second) is tuple:
        return len(first) == len(second) and all(map(_is_same, first, second))
    return first is second and not isinstance(first, np.ndarray) and not (isinstance(first, Tracer) and first.storage)


class Flat:
    """`x.flat`: the elements in C order, whatever the layout."""

    def __init__(self, base: Tracer) -> None:
        self.base = base

    def copy(self) -> Tracer:
        return wrap(flat(lift(self.base)))

    def __len__(self) -> int:
        return len(self.copy())

    def __iter__(self) -> Iterator[Tracer]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Tracer:
        return wrap(array(getitem(self.copy(), index)))

    def __setitem__(self, index: Any, value: Any) -> None:
        x = lift(writable(self.base))
        part, unique = selected(flat(x), index)
        if _has_elements(new := _converted(value, x.dtype)):
            _store(self.base, x, part, _cycled(new, part.shape), unique)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.copy().__array__(dtype, copy)


PROPERTIES["flat"] = Flat


@implements(np.put, method="put")
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    x = lift(writable(a))
    part = take(x, flat(array(ind)) if np.ndim(ind) != 1 else ind, mode=mode)
    if _has_elements(new := _converted(v, x.dtype)):
        _store(a, x, part, _cycled(new, part.shape))


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    x = lift(writable(arr))
    part = take_along_axis(x, indices, axis)
    _store(arr, x, part, _stretched(_converted(values, x.dtype), part.shape))


def _mask_for(x: Expr, mask: Any) -> Expr:
    given = flat(truth(mask))
    if ops.common_shape(given.shape, flat(x).shape) is None:
        raise ValueError(f"a mask of {given.shape[0]} elements does not fit an array of shape {x.shape}")
    return given.fitted(flat(x).shape).reshape(x.shape)


def _safely_converted(values: Any, dtype: DType) -> Expr:
    if isinstance(values, Tracer | np.ndarray) and not is_weak(values) and not np.can_cast(values.dtype, dtype):
        raise TypeError(f"cannot cast {values.dtype} to {dtype} according to the rule 'safe'")
    return _converted(values, dtype)


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    x = lift(writable(a))
    chosen, new = _mask_for(x, mask), _safely_converted(values, x.dtype)
    if _has_elements(new):
        _store_where(a, chosen, _cycled(new, x.shape))


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    x = lift(writable(arr))
    chosen, new = flat(_mask_for(x, mask)), flat(_safely_converted(vals, x.dtype))
    if new.shape == (0,):
        require_all(~chosen, ValueError, "cannot insert from an empty array")
        return
    turn = ops.cumsum(chosen.astype(INT64), axis=0, reverse=False) - 1
    _store_where(arr, chosen.reshape(x.shape), take(new, turn, mode="wrap").reshape(x.shape))


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    x, given = lift(writable(dst)), promotable(operand(src))
    source = np.result_type(x.dtype, given()) if isinstance(given, type) else given
    if not np.can_cast(source, x.dtype, casting):
        raise TypeError(f"cannot cast {source} to {x.dtype} according to the rule {casting!r}")
    new = _stretched(_converted(src, x.dtype), x.shape)
    if where is True:
        current_trace().store(dst, new)
    else:
        _store_where(dst, boolean(where).broadcast_to(x.shape), new)


@implements(method="fill")
def fill(a: Tracer, value: Any) -> None:
    if (new := _converted(value, a.dtype)).ndim:
        raise ValueError(f"fill takes a scalar, not an array of shape {new.shape}")
    current_trace().store(writable(a), new.broadcast_to(lift(a).shape))


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    """By selection, so that a NaN or an infinite slope which it overwrites stays out of gradients."""
    x = lift(writable(a))
    if x.ndim < 2:
        raise ValueError("array must be at least 2-d")
    if x.ndim > 2 and ops.common_shape(*((size,) for size in x.shape)) is None:
        raise ValueError("all dimensions of the array must be of equal length")
    rows, *others = (positions(x.shape, axis) for axis in range(x.ndim))
    new, turn = _converted(val, x.dtype), rows
    if wrap and x.ndim == 2:
        width = x.builder.size(x.shape[1])
        rows, turn = ops.remainder(rows, width + 1), rows - ops.floor_divide(rows, width + 1)
    if _has_elements(new):
        on_diagonal = reduce(operator.and_, (ops.equal(rows, other) for other in others))
        _store_where(a, on_diagonal, take(new, turn, mode="wrap") if new.ndim else new)


def _register_at(ufunc: np.ufunc) -> None:
    @implements((ufunc, "at"))
    def at(a: Any, indices: Any, *given: Any) -> None:
        x = lift(writable(a))
        part = selected(x, indices)[0]
        others = [array(b).broadcast_to(part.shape) for b in given]
        dtypes = loop_dtypes(ufunc, (x.dtype, *(b.dtype for b in others)))
        is_sum = ufunc in (np.add, np.subtract) and x.dtype != BOOL
        if is_sum and (dtypes[0] == x.dtype or (is_integer(x.dtype) and is_integer(dtypes[0]))):
            terms = others[0].astype(x.dtype)
            result = _added(x, indices, part, terms if ufunc is np.add else -terms)
        else:
            result = _one_by_one(ufunc, flat(x), _places(x, indices), [*map(flat, others)]).reshape(x.shape)
        current_trace().store(a, result)


def _places(x: Expr, indices: Any) -> Expr:
    """Where in the flattened array each indexed element lies."""
    return flat(selected(x.builder.iota(product(x.shape)).reshape(x.shape), indices)[0])


def _added(x: Expr, indices: Any, part: Expr, terms: Expr) -> Expr:
    source, *rows = part.made_by(ops.gather) or [part]
    if rows and source.value is x.value:
        return ops.scatter_onto(x, terms, *rows)
    places = _places(x, indices)
    return ops.scatter_onto(flat(x), terms.reshape(places.shape), places).reshape(x.shape)


def _one_by_one(ufunc: np.ufunc, x: Expr, places: Expr, others: list[Expr]) -> Expr:
    dtypes = loop_dtypes(ufunc, (x.dtype, *(b.dtype for b in others)))

    def step(builder: Builder, carries: list[Expr], rows: list[Expr], consts: list[Expr]) -> list[Expr]:
        (now,), (place, *given) = carries, rows
        new = converted(LOOPS[ufunc](*map(Expr.astype, [ops.gather(now, place), *given], dtypes)), x.dtype)
        return [ops.scatter(now, new, place, unique=True)]

    rows = [places, *(b.reshape(places.shape) for b in others)]
    return run_scan(x.builder, step, [x], rows, [], places.shape[0]).carries[0]


for _ufunc in LOOPS:
    if _ufunc.nout == 1:
        _register_at(_ufunc)
