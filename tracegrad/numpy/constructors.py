"""New arrays inside a trace. They are formulas, not stored data, so their sizes may be huge or known only later."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import FLOAT64, INT64, accumulator, canonical, is_float, is_integer
from tracegrad.numpy.array_api import require_host
from tracegrad.numpy.calls import REPLACEMENTS, by_rule, float_or, leaves, replaces, unreplaced
from tracegrad.numpy.conversion import array, natural_dtype
from tracegrad.numpy.rules.attributes import in_order
from tracegrad.numpy.rules.operands import cast, common_dtype, frozen, is_weak, positions, require_all
from tracegrad.numpy.rules.registry import require_option
from tracegrad.numpy.rules.shapes import counts
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer, current_trace, lift, wrap
from tracegrad.trace.tracer import Size

_ZERO_STEP = "a range cannot have a step of zero"


@replaces(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None
) -> Tracer:
    require_host(device, like)
    require_option("order", order or "C", "C", "F")
    filling, shape = lift(array(fill_value, dtype)), counts(shape)
    while filling.ndim > len(shape) and filling.shape[0] == 1:
        filling = filling.reshape(filling.shape[1:])
    return wrap(in_order(filling.broadcast_to(shape), order or "C", filling), Form.ARRAY)


def _register_filled(function: Callable[..., Any], element: int) -> None:
    @replaces(function)
    def filled(shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None) -> Tracer:
        return full(shape, element, float_or(dtype), order, device=device, like=like)


_register_filled(np.zeros, 0)
_register_filled(np.empty, 0)
_register_filled(np.ones, 1)


def _beyond_diagonal(rows: Any, columns: Any, k: Any) -> Expr:
    """How far to the right of diagonal `k` each element of a matrix is."""
    shape = counts((rows, rows if columns is None else columns))
    return positions(shape, 1) - positions(shape, 0) - cast(k, INT64)


@replaces(np.eye)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None
) -> Tracer:
    require_host(device, like)
    require_option("order", order or "C", "C", "F")
    matrix = ops.equal(_beyond_diagonal(N, M, k), 0).astype(float_or(dtype))
    return wrap(in_order(matrix, order or "C", matrix))


@replaces(np.identity)
def identity(n: Any, dtype: Any = None, *, like: Any = None) -> Tracer:
    return eye(n, dtype=dtype, like=like)


@replaces(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, like: Any = None) -> Tracer:
    require_host(like=like)
    return wrap((_beyond_diagonal(N, M, k) <= 0).astype(float_or(dtype)))


@replaces(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape, dtype = counts(tuple(dimensions)), canonical(dtype)
    axes = range(len(shape))
    if sparse:
        thin = [tuple(size if other == axis else 1 for other, size in enumerate(shape)) for axis in axes]
        return tuple(wrap(positions(thin[axis], axis).astype(dtype)) for axis in axes)
    return array([wrap(positions(shape, axis)) for axis in axes], dtype)


@replaces(np.fromfunction)
def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = None, like: Any = None, **kwargs: Any
) -> Any:
    require_host(like=like)
    shape, dtype = counts(tuple(shape)), float_or(dtype)
    return function(*(wrap(positions(shape, axis).astype(dtype)) for axis in range(len(shape))), **kwargs)


def steps_between(start: Any, stop: Any, step: Any) -> Dim:
    """The length of a range."""
    if not any(isinstance(x, Tracer) for x in (start, stop, step)):
        if step == 0:
            raise ZeroDivisionError(_ZERO_STEP)
        quotient = (stop - start) / step
        if not abs(quotient) < 2**63:
            raise ValueError(f"a range from {start} to {stop} in steps of {step} has no length that fits in int64")
        has_start = stop > start if step > 0 else stop < start  # even if the quotient is rounded to 0
        return max(math.ceil(quotient), int(has_start))
    if isinstance(stop, Size) and type(start) is type(step) is int and (start, step) == (0, 1):
        return counts(stop)[0]
    require_all(lift(step != 0), ZeroDivisionError, _ZERO_STEP)
    if is_integer(natural_dtype((start, stop, step))):
        start, stop, step = (wrap(cast(x, INT64)) for x in (start, stop, step))
        count = -((start - stop) // step)
    else:
        count = np.ceil((stop - start) / step)
        require_all(lift(abs(count) < 2.0**63), ValueError, "a range has no length that fits in int64")
    return counts(np.maximum(count, 0).astype(INT64))[0]


def range_dtype(*bounds: Any) -> Any:
    """int64 or float64, with `default_float` for Python's floats."""
    dtype = common_dtype(INT64, natural_dtype(bounds))
    return natural_dtype(bounds) if is_float(dtype) and all(map(is_weak, bounds)) else dtype


@replaces(np.arange)
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Tracer:
    require_host(device, like)
    if start is None and stop is None:
        raise TypeError("arange() needs a stop")
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    bounds = [frozen(x)[()] if isinstance(x, np.ndarray) else x for x in (start, stop, 1 if step is None else step)]
    start, stop, step = bounds
    if any(map(np.ndim, bounds)):
        raise ValueError("the bounds and the step of a range must be scalars")
    result = range_dtype(*bounds) if dtype is None else canonical(dtype)
    if not is_float(result) and not is_integer(result):
        raise UnsupportedError(f"a range of dtype {result} cannot be traced")
    # Unless a dtype is asked for, floats are computed in float64, and then rounded to `default_float`.
    dtype = FLOAT64 if dtype is None and is_float(result) else result
    count = steps_between(start, stop, step)
    at = current_trace().iota(count)
    if type(start) is type(step) is int and (start, step) == (0, 1):
        return wrap(at.astype(result))
    # NumPy rounds the first two elements, and goes on in steps of their difference.
    following = start if count in (0, 1) else start + step
    first, second = (cast(x, dtype).astype(accumulator(dtype)) for x in (start, following))
    values = first + at.astype(first.dtype) * (second - first)
    return wrap((ops.select(ops.equal(at, 1), second, values) if is_float(dtype) else values).astype(result))


def _register_spaced(function: Callable[..., Any], dtype_position: int) -> None:
    """Between Python's numbers, the points are rounded to `default_float`."""

    def spaced(*args: Any, **kwargs: Any) -> Any:
        require_host(kwargs.get("device"))
        ends = (args[:2], kwargs.get("start", 0), kwargs.get("stop", 0))
        if len(args) <= dtype_position and kwargs.get("dtype") is None and all(map(is_weak, leaves(ends))):
            kwargs["dtype"] = natural_dtype((ends, 0.0))
        return (by_rule if function is np.linspace else unreplaced)(function, args, kwargs)

    REPLACEMENTS[function] = spaced


_register_spaced(np.linspace, 5)
_register_spaced(np.logspace, 5)
_register_spaced(np.geomspace, 4)
