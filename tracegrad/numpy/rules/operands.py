"""From whatever NumPy takes as an operand to an `Expr`, with NumPy 2's promotion of dtypes and of Python numbers."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import (
    BOOL,
    FLOAT64,
    INT64,
    DType,
    bounds,
    canonical,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
)
from tracegrad.ops import Expr, indexing
from tracegrad.trace import Form, Tracer, as_array, current_trace, lift
from tracegrad.trace.tracer import Size

Ints: TypeAlias = tuple[int, ...]
# What an operand brings to promotion: a dtype, or the type `int`, `float` or `complex` for a Python number.
Promotable: TypeAlias = DType | type


def is_literal(x: Any) -> bool:
    return type(x) in (int, float, complex)


def is_weak(x: Any) -> bool:
    """Whether `x` is a Python number, or stands for one."""
    return x.form is Form.WEAK if isinstance(x, Tracer) else type(x) in (bool, int, float, complex)


def holds(x: Any, wanted: Any) -> bool:
    """Whether `x`, or anything in its nested lists, is an instance of `wanted`."""
    return any(holds(item, wanted) for item in x) if isinstance(x, list | tuple) else isinstance(x, wanted)


def array(x: Any) -> Expr:
    """As `np.asarray`: a Python number becomes int64 or float64."""
    if isinstance(x, Expr):
        return x
    if isinstance(x, list | tuple) and holds(x, Tracer | np.ndarray):
        items = promote(*map(array, x))
        shape = ops.common_shape(*(item.shape for item in items))
        if shape is None:
            raise ValueError(f"a list has items of different shapes: {' '.join(str(item.shape) for item in items)}")
        return ops.join([item.fitted(shape).reshape((1, *shape)) for item in items], 0)
    return lift(x)


def operand(x: Any) -> Any:
    """As `array`, but Python numbers, literal or traced, are left to take their dtype later."""
    return x if is_weak(x) else array(x)


def promotable(x: Any) -> Promotable:
    """For the result of `operand`."""
    if isinstance(x, Expr):
        return x.dtype
    if isinstance(x, Tracer):
        return BOOL if x.dtype == BOOL else float if is_float(x.dtype) else complex if is_complex(x.dtype) else int
    return BOOL if type(x) is bool else type(x)


def scalar(number: Any, dtype: DType) -> Expr:
    return current_trace().full((), number, dtype)


def converted(x: Any, dtype: DType) -> Expr:
    """A `cast` that the user asked for. It drops an array's imaginary part with a warning, as NumPy's does."""
    if is_weak(x):
        return cast(x, dtype)
    x = array(x)
    if is_complex(x.dtype) and not is_complex(dtype) and dtype != BOOL:
        file, line, *_ = x.builder.current_origin()
        message = "Casting complex values to real discards the imaginary part"
        warnings.warn_explicit(message, np.exceptions.ComplexWarning, file, line)
        x = x.real
    return x.astype(dtype)


def cast(x: Any, dtype: DType) -> Expr:
    """`x` as `dtype`. Arrays wrap around, but a Python integer must fit."""
    if not is_weak(x):
        return array(x).astype(dtype)
    if not isinstance(x, Tracer):
        return scalar(float(x) if is_float(dtype) else x, dtype)
    value = lift(x)
    if value.dtype == INT64 and is_integer(dtype) and dtype != INT64:
        least, greatest = bounds(dtype)
        fits = (value >= least) & (value <= min(greatest, bounds(INT64)[1]))
        value = ops.check(value, fits, error=OverflowError, message=f"Python integer {{}} out of bounds for {dtype}")
    return value.astype(dtype)


@cache
def common_dtype(*types: Promotable) -> DType:
    return canonical(np.result_type(*(each() if isinstance(each, type) else each for each in types)))


def promote(*values: Any) -> list[Expr]:
    operands = [operand(x) for x in values]
    dtype = common_dtype(*dict.fromkeys(map(promotable, operands)))
    return [cast(x, dtype) for x in operands]


@cache
def dtype_given_by(function: Callable[..., Any], *types: Promotable) -> DType:
    """Asks NumPy itself, on arrays of one element. It raises here what it would raise for these dtypes."""
    return as_array(function(*(each(1) if isinstance(each, type) else np.ones(1, each) for each in types))).dtype


def require_castable(source: DType, target: DType, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise TypeError(f"cannot cast {source} to {target} according to the rule {casting!r}")


def require_real(name: str, *operands: Expr) -> None:
    if any(is_complex(x.dtype) for x in operands):
        raise TypeError(f"{name} takes no complex numbers; take .real or abs() first")


def floating(x: Any) -> Expr:
    """Integers and booleans become float64. Complex numbers are refused: see `inexact`."""
    x = array(x)
    return x if is_float(x.dtype) else x.astype(FLOAT64)


def inexact(x: Any) -> Expr:
    """As `floating`, for a function that takes complex numbers too."""
    x = array(x)
    return x if is_inexact(x.dtype) else x.astype(FLOAT64)


def truth(x: Any) -> Expr:
    x = array(x)
    return x if x.dtype == BOOL else ops.not_equal(x, 0)


def boolean(mask: Any) -> Expr:
    """For `where=`, which takes no other array."""
    if isinstance(mask, Tracer | np.ndarray) and not is_weak(mask):
        require_castable(mask.dtype, BOOL, "safe")
    return truth(mask)


def fixed_size(x: Expr, axis: int) -> int:
    """For code that needs a plain integer. Under `jit`, each value of a run-time size then compiles on its own."""
    size = x.shape[axis]
    if isinstance(size, int):
        return size
    if not current_trace().knowledge.can_know(size):
        raise UnsupportedError(
            f"this function needs a size that is known while tracing, but axis {axis % x.ndim} of shape {x.shape} "
            "has a run-time size; if you know it, state it with x.reshape(...)"
        )
    return operator.index(Size(current_trace(), size, Form.WEAK))


def dims(x: Expr) -> Ints:
    return tuple(fixed_size(x, axis) for axis in range(x.ndim))


def require_all(ok: Expr, error: type[Exception], message: str) -> None:
    """Raises at run time unless `ok` holds everywhere."""
    everywhere = ops.reduce_min(ok, axes=tuple(range(ok.ndim))) if ok.ndim else ok
    ops.check(scalar(0, INT64), everywhere, error=error, message=message)


def frozen(x: Any) -> Any:
    """`x`, for when its contents fix a shape. If it is an ndarray, a call after a write to it traces again."""
    if isinstance(x, np.ndarray):
        current_trace().knowledge.ask(lift(x), "the contents of an array")
    return x


def integer(value: Any) -> int:
    return operator.index(frozen(value))


def integers(values: Any) -> Ints:
    """A shape or some axes, given as one integer or as a sequence."""
    return tuple(map(integer, frozen(values))) if np.iterable(values) else (integer(values),)


def one_axis(axis: Any, rank: int) -> int:
    return normalize_axis_index(integer(axis), rank)


def some_axes(axes: Any, rank: int) -> Ints:
    """In the order given; all of them for None."""
    if axes is None:
        return tuple(range(rank))
    result = tuple(normalize_axis_index(axis, rank) for axis in integers(axes))
    if len(set(result)) < len(result):
        raise ValueError(f"repeated axis in {axes}")
    return result


def along(vector: Expr, axis: int, shape: Shape) -> Expr:
    """`vector` laid along one axis of `shape`, and repeated along the others."""
    return vector.expand(shape, (other for other in range(len(shape)) if other != axis))


def positions(shape: Shape, axis: int, dtype: DType = INT64) -> Expr:
    return indexing.positions(current_trace(), shape, axis, dtype)
