"""`array`, `asarray` and their kin inside a trace. They copy where NumPy does, and only there."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import FLOAT64, DType, canonical, complex_dtype, is_complex
from tracegrad.numpy.array_api import require_host
from tracegrad.numpy.calls import (
    REPLACEMENTS,
    SEQUENCES,
    captured,
    float_or,
    fresh,
    leaves,
    replaces,
    tracers_in,
    unreplaced,
)
from tracegrad.numpy.rules.attributes import in_order
from tracegrad.numpy.rules.operands import common_dtype, converted, integer, is_weak, require_all
from tracegrad.numpy.rules.registry import require_option
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer, lift, wrap

_LITERALS = (*SEQUENCES, range, int, float, complex, np.generic)


def _holds_arrays(x: Any) -> bool:
    return any(not isinstance(leaf, _LITERALS) for leaf in leaves(x))


def natural_dtype(x: Any) -> DType:
    """That of `np.array(x)`, except that Python's floats, and the parts of its complex numbers, are `default_float`."""
    numbers: set[DType] = set()
    dtypes: set[DType] = set()
    for leaf in leaves(x):
        dtype = leaf.dtype if isinstance(leaf, Tracer) else np.asarray(leaf).dtype
        (numbers if is_weak(leaf) else dtypes).add(canonical(dtype))
    if numbers:
        dtype = common_dtype(*numbers)
        dtypes.add(
            float_or(None) if dtype == FLOAT64 else complex_dtype(float_or(None)) if is_complex(dtype) else dtype
        )
    return common_dtype(*dtypes) if dtypes else float_or(None)


def _assembled(x: Any, dtype: DType) -> Expr:
    if not _holds_arrays(x):
        return lift(fresh(np.array(x, dtype)))
    if not isinstance(x, SEQUENCES):
        return converted(x if isinstance(x, Tracer) else np.asarray(x), dtype)
    items = [_assembled(item, dtype) for item in x]
    shape = ops.common_shape(*(item.shape for item in items))
    if shape is None:
        raise ValueError(f"a list has items of different shapes: {' '.join(str(item.shape) for item in items)}")
    return ops.join([item.fitted(shape).reshape((1, *shape)) for item in items], 0)


def _as_it_is(x: Any, dtype: DType, order: Any) -> Tracer | None:
    """The traced array that shares memory with `x`, if NumPy would need no copy."""
    if isinstance(x, Tracer):
        if x.form is not Form.ARRAY or x.dtype != dtype:
            return None
        # `ravel` copies in just the cases where these orders need a copy.
        return x.ravel(order).reshape(x.shape, order=order) if order in ("C", "F") else x
    if isinstance(x, _LITERALS):
        return None
    plain = np.asarray(x)
    return captured(plain) if np.asarray(plain, dtype, order) is plain else None


@replaces(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
) -> Tracer:
    require_host(like=like)
    require_option("order", order or "K", "K", "A", "C", "F")
    require_option("ndmax", ndmax, 0)
    if subok and isinstance(object, np.ndarray) and type(object) is not np.ndarray:
        raise UnsupportedError(f"a {type(object).__name__} cannot be traced")
    dtype = natural_dtype(object) if dtype is None else canonical(dtype)
    result = None if copy else _as_it_is(object, dtype, order)
    if result is None:
        if copy is not None and not copy:
            raise ValueError("copy=False was given, but this array cannot be made without a copy")
        contents = _assembled(object, dtype)
        order = "C" if isinstance(object, SEQUENCES) and order != "F" else order
        result = wrap(in_order(contents, order, contents), Form.ARRAY)
    missing = integer(ndmin) - result.ndim
    return result[(None,) * missing] if missing > 0 else result


def _register_conversion(function: Any, subok: bool) -> None:
    @replaces(function)
    def convert(
        a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None, like: Any = None
    ) -> Tracer:
        require_host(device)
        return array(a, dtype, copy=copy, order=order, subok=subok, like=like)


def _register_layout(function: Any, order: str) -> None:
    @replaces(function)
    def laid_out(a: Any, dtype: Any = None, *, like: Any = None) -> Tracer:
        return array(a, dtype, copy=None, order=order, ndmin=1, like=like)


_register_conversion(np.asarray, subok=False)
_register_conversion(np.asanyarray, subok=True)
_register_layout(np.ascontiguousarray, "C")
_register_layout(np.asfortranarray, "F")


@replaces(np.asarray_chkfinite)
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Tracer:
    result = array(a, dtype, copy=None, order=order)
    require_all(lift(np.isfinite(result)), ValueError, "the array holds an infinity or a NaN")
    return result


@replaces(np.require)
def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Tracer:
    np.require(np.empty(0), None, requirements)  # for its errors
    flags = {flag[0].upper() for flag in requirements or ()}
    order = "F" if "F" in flags else "C" if "C" in flags else "A"
    if not tracers_in(a) and flags & {"O", "W"}:
        raise UnsupportedError("only NumPy knows whether a plain array must be copied")
    result = array(a, dtype, copy=None, order=order, subok="E" not in flags, like=like)
    is_view = isinstance(a, Tracer) and a.route is not None
    must_copy = is_view and ("O" in flags or ("W" in flags and a.route.read_only))
    return array(result, order=order) if must_copy else result


def _register_converting(function: Callable[..., Any]) -> None:
    """For rules that count on a traced array, since NumPy gives them nothing else."""

    def converting(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], SEQUENCES) and tracers_in(args[0]):
            args = (array(args[0]), *args[1:])
        return unreplaced(function, args, kwargs)

    REPLACEMENTS[function] = converting


for _function in (np.shape, np.real, np.imag, np.real_if_close, np.isrealobj, np.iscomplexobj, np.linalg.matrix_power):
    _register_converting(_function)


@replaces(np.from_dlpack)
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tracer:
    require_host(device)
    return array(x if isinstance(x, Tracer) else np.from_dlpack(x), copy=copy)


@replaces(np.fromiter)
def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, *, like: Any = None) -> Tracer:
    dtype, count = canonical(dtype), integer(count)  # before any item is taken, in case NumPy must take over
    items = list(iter if count < 0 else islice(iter, count))
    if len(items) < count:
        raise ValueError(f"the iterator gave {len(items)} items, not {count}")
    result = array(items, dtype, like=like)
    if result.ndim != 1:
        raise ValueError(f"the iterator must give scalars, not arrays of shape {result.shape[1:]}")
    return result
