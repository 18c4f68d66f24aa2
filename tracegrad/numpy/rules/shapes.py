"""Functions that rearrange axes. In NumPy nearly all of them give views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim, Shape
from tracegrad.numpy.rules.aliasing import view, view_or_copy
from tracegrad.numpy.rules.operands import array, dims, integers, one_axis, some_axes
from tracegrad.numpy.rules.registry import implements, require_option
from tracegrad.numpy.rules.sizes import given_shape, product, uncancelled, window
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import without
from tracegrad.trace import PROPERTIES, Form, Tracer, current_trace

_BACKWARDS = slice(None, None, -1)


def flat(x: Expr) -> Expr:
    return x.reshape([product(x.shape)])


def with_unit_axes(x: Expr, axes: Sequence[int]) -> Expr:
    """`axes` are positions in the result."""
    sizes = iter(x.shape)
    return x.reshape(1 if axis in axes else next(sizes) for axis in range(x.ndim + len(axes)))


def with_rank(x: Expr, rank: int) -> Expr:
    return with_unit_axes(x, range(rank - x.ndim))


def moved(x: Expr, sources: Sequence[int], destinations: Sequence[int]) -> Expr:
    order = list(without(range(x.ndim), sources))
    for destination, source in sorted(zip(destinations, sources, strict=True)):
        order.insert(destination, source)
    return x.transpose(order)


def flipped(x: Expr, axes: Sequence[int]) -> Expr:
    starts = tuple(window(size, _BACKWARDS).start if axis in axes else 0 for axis, size in enumerate(x.shape))
    return ops.slice(x, starts=starts, steps=tuple(-1 if axis in axes else 1 for axis in range(x.ndim)), shape=x.shape)


def _is_negative(size: Dim) -> bool:
    return isinstance(size, int) and size < 0


def counts(shape: Any) -> Shape:
    sizes = given_shape(shape)
    if any(map(_is_negative, sizes)):
        raise ValueError(f"negative dimensions are not allowed: {sizes}")
    return sizes


def _quotient(factors: Sequence[Dim], divisor: Dim) -> Dim:
    """Rounded down; 0 for a divisor of 0."""
    fixed = product(size for size in factors if isinstance(size, int))
    if isinstance(fixed, int) and isinstance(divisor, int) and divisor and fixed % divisor == 0:
        return product([fixed // divisor, *(size for size in factors if not isinstance(size, int))])
    return current_trace().dim(
        lambda a, b: a // max(b, 1) if isinstance(a, int) else ops.floor_divide(a, b), product(factors), divisor
    )


def _refilled(x: Expr, sizes: Sequence[Dim]) -> Expr:
    """A reshape whose number of elements is checked at run time, unless it is plainly the same."""
    have, need = uncancelled(x.shape, sizes)
    return (x if product(have) == product(need) else flat(x).fitted((product(sizes),))).reshape(sizes)


def _reshaped(x: Expr, shape: Any, order: str | None) -> Expr:
    # "A" and "K" depend on the layout in memory, which a traced array does not have.
    require_option("order", order or "C", "C", "F")
    wanted = given_shape(shape)
    known = [size for size in wanted if not _is_negative(size)]
    have, need = uncancelled(x.shape, known)
    unknown, total, taken = len(wanted) - len(known), product(have), product(need)
    rest = _quotient(have, taken) if unknown else 1
    is_wrong = isinstance(total, int) and isinstance(taken, int) and product([rest, taken]) != total
    if unknown > 1 or (unknown and taken == 0) or (is_wrong and len(have) == x.ndim):
        raise ValueError(f"cannot reshape an array of shape {x.shape} into shape {wanted}")
    sizes = [rest if _is_negative(size) else size for size in wanted]
    if order == "F":
        return _refilled(x.transpose(reversed(range(x.ndim))), sizes[::-1]).transpose(reversed(range(len(sizes))))
    return _refilled(x, sizes)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    result = _reshaped(array(a), shape, order)
    return current_trace().laid_out(result, order or "C") if copy else view_or_copy(a, result, False, copy)


@implements(method="reshape")
def _reshape_method(a: Any, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
    return reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@implements(np.ravel, method="ravel")
def ravel(a: Any, order: str = "C") -> Tracer:
    return view_or_copy(a, flatten(a, order), dense=True)


@implements(method="flatten")
def flatten(a: Any, order: str = "C") -> Expr:
    x = array(a)
    require_option("order", order or "C", "C", "F")
    return flat(x.transpose(reversed(range(x.ndim))) if order == "F" else x)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Tracer:
    x = array(a)
    order = range(x.ndim)[::-1] if axes is None else some_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"axes {axes} do not match an array of shape {x.shape}")
    return view(a, x.transpose(order))


@implements(method="transpose")
def _transpose_method(a: Any, *axes: Any) -> Tracer:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(a: Any) -> Tracer:
    x = array(a)
    if x.ndim < 2:
        raise ValueError(f"a matrix transpose needs two axes or more, not shape {x.shape}")
    return view(a, ops.swap_last(x))


PROPERTIES.update(T=transpose, mT=matrix_transpose)


@implements(np.swapaxes, method="swapaxes")
def swapaxes(a: Any, axis1: int, axis2: int) -> Tracer:
    x = array(a)
    first, second = one_axis(axis1, x.ndim), one_axis(axis2, x.ndim)
    return view(a, x.transpose({first: second, second: first}.get(axis, axis) for axis in range(x.ndim)))


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Tracer:
    x = array(a)
    sources, destinations = some_axes(integers(source), x.ndim), some_axes(integers(destination), x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"source {source} and destination {destination} must have the same number of axes")
    return view(a, moved(x, sources, destinations))


@implements(np.squeeze, method="squeeze")
def squeeze(a: Any, axis: Any = None) -> Tracer:
    x = array(a)
    axes = [i for i, size in enumerate(dims(x)) if size == 1] if axis is None else some_axes(axis, x.ndim)
    units = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    if ops.common_shape(x.shape, units) is None:
        raise ValueError(f"cannot squeeze axis {axis} of shape {x.shape}: its size is not 1")
    return view(a, x.fitted(units).reshape(without(x.shape, axes)))


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tracer:
    x, axes = array(a), integers(axis)
    return view(a, with_unit_axes(x, some_axes(axes, x.ndim + len(axes))))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Tracer:
    return _stretched(array, counts(shape))


def _stretched(a: Any, shape: Shape) -> Tracer:
    return view(a, array(a).broadcast_to(shape), Form.ARRAY, read_only="a broadcast array")


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Tracer, ...]:
    shape = current_trace().broadcast_shapes(*(array(a).shape for a in args))
    return tuple(view(a, x, Form.ARRAY) if (x := array(a)).shape == shape else _stretched(a, shape) for a in args)


def at_least_3d(x: Expr) -> Expr:
    return x if x.ndim >= 3 else with_unit_axes(with_rank(x, 2), [2])


def _register_at_least(function: Callable[..., Any], raised: Callable[[Expr], Expr]) -> None:
    @implements(function)
    def at_least(*arrays: Any) -> Any:
        results = tuple(view(a, raised(array(a))) for a in arrays)
        return results[0] if len(results) == 1 else results


_register_at_least(np.atleast_1d, lambda x: with_rank(x, 1))
_register_at_least(np.atleast_2d, lambda x: with_rank(x, 2))
_register_at_least(np.atleast_3d, at_least_3d)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    x = array(m)
    axes = some_axes(axis, x.ndim)
    return view(m, flipped(x, axes)) if x.ndim else x


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Tracer:
    x = array(m)
    first, second = some_axes(axes, x.ndim)
    for _ in range(k % 4):
        x = moved(flipped(x, [second]), [first, second], [second, first])
    return view(m, x)
