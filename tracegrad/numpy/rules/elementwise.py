"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import BOOL, FLOAT64, INT64, bounds, is_float, is_integer
from tracegrad.numpy.rules import formulas
from tracegrad.numpy.rules.operands import (
    array,
    cast,
    common_dtype,
    dims,
    dtype_given_by,
    floating,
    integer,
    is_weak,
    operand,
    promotable,
    promote,
    truth,
)
from tracegrad.numpy.rules.reductions import reduce
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.selection import nonzero
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer, wrap


@implements(np.where, form=Form.ARRAY)
def where(condition: Any, *branches: Any) -> Any:
    if not branches:
        return nonzero(condition)
    if len(branches) != 2:
        raise ValueError("either both or neither of x and y should be given")
    return ops.select(truth(condition), *promote(*branches))


@implements(np.select, form=Form.ARRAY)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Expr:
    if len(condlist) != len(choicelist):
        raise ValueError(f"there are {len(condlist)} conditions for {len(choicelist)} choices")
    result, *choices = promote(default, *choicelist)
    for condition, choice in reversed(list(zip(map(array, condlist), choices, strict=True))):
        if condition.dtype != BOOL:
            raise TypeError(f"conditions must be boolean, not {condition.dtype}")
        result = ops.select(condition, choice, result)
    return result


def _within_dtype(bound: Any, x: Expr, is_upper: bool) -> Any:
    """A Python integer that lies beyond all of an integer dtype is no limit, and no overflow either."""
    if bound is None or not (is_integer(x.dtype) and is_weak(bound) and promotable(bound) is int):
        return bound
    least, greatest = bounds(x.dtype)
    if not isinstance(bound, Tracer):
        return min(bound, greatest) if is_upper else max(bound, least)
    value = array(bound)
    return wrap(
        ops.minimum(value, min(greatest, bounds(INT64)[1])) if is_upper else ops.maximum(value, least), Form.WEAK
    )


@implements(np.clip, method="clip")
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: None = None, *, min: Any = None, max: Any = None) -> Expr:
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ValueError("a bound was given twice")
    x = array(a)
    low = _within_dtype(min if a_min is None else a_min, x, is_upper=False)
    high = _within_dtype(max if a_max is None else a_max, x, is_upper=True)
    if low is None or high is None:
        x = x if low is None else apply(np.maximum, x, low)
        return x if high is None else apply(np.minimum, x, high)
    low, high = operand(low), operand(high)
    dtype = dtype_given_by(np.clip, x.dtype, promotable(low), promotable(high))
    return ops.minimum(ops.maximum(x.astype(dtype), cast(low, dtype)), cast(high, dtype))


@implements(np.round, np.around, method="round")
def around(a: Any, decimals: int = 0, out: None = None) -> Expr:
    x, decimals = array(a), integer(decimals)
    if is_integer(x.dtype) and decimals >= 0:
        return x
    if decimals == 0:
        return apply(np.rint, x)
    if x.dtype == BOOL:
        raise TypeError("a boolean array cannot be rounded to decimals")
    scale = 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    rounded = ops.rint(floating(x) * scale) / scale if decimals > 0 else ops.rint(floating(x) / scale) * scale
    return rounded.astype(x.dtype)


@implements(round)
def _round_builtin(number: Tracer, ndigits: int | None = None) -> Any:
    if number.form is Form.ARRAY:
        raise TypeError("an array has no __round__ method; use np.round")
    if ndigits is not None:
        if is_weak(number):
            raise UnsupportedError("round(x, ndigits) of a Python number cannot be traced; use np.round")
        return around(number, ndigits)
    x = array(number)
    whole = ops.rint(x.astype(FLOAT64)) if is_float(x.dtype) else x
    fits = apply(np.greater_equal, whole, -(2**63)) & apply(np.less, whole, 2**63)
    message = "a rounded number does not fit in int64"
    return wrap(ops.check(whole.astype(INT64), fits, error=OverflowError, message=message), Form.WEAK)


implements(np.fix)(lambda x, out=None: apply(np.trunc, x))
implements(np.isposinf)(lambda x, out=None: apply(np.isinf, x) & apply(np.greater, x, 0))
implements(np.isneginf)(lambda x, out=None: apply(np.isinf, x) & apply(np.less, x, 0))


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Expr:
    if not copy:
        raise UnsupportedError("nan_to_num cannot write in place; drop copy=False and use its result")
    x = result = array(x)
    if not is_float(x.dtype):
        return x
    largest = float(np.nextafter(np.array(np.inf, x.dtype), np.array(0, x.dtype)))
    for found, replacement in (
        (ops.isnan(x), nan),
        (ops.equal(x, np.inf), largest if posinf is None else posinf),
        (ops.equal(x, -np.inf), -largest if neginf is None else neginf),
    ):
        result = ops.select(found, cast(replacement, x.dtype).broadcast_to(x.shape), result)
    return result


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Expr:
    a, b = operand(a), operand(b)
    if is_weak(b):
        # The tolerance is worked out in Python's floats, and only then rounded to the dtype of `a`.
        b = b * 1.0
        tolerance = atol + rtol * abs(b)
    else:
        b = b.astype(common_dtype(b.dtype, float))
        tolerance = apply(np.add, atol, apply(np.multiply, rtol, abs(b)))
    near = apply(np.less_equal, abs(apply(np.subtract, a, b)), tolerance) & apply(np.isfinite, b)
    close = near | apply(np.equal, a, b)
    return close | (apply(np.isnan, a) & apply(np.isnan, b)) if equal_nan else close


@implements(np.allclose, form=Form.WEAK)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Expr:
    return reduce(np.logical_and, isclose(a, b, rtol, atol, equal_nan), None)


@implements(np.array_equal, form=Form.WEAK)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Expr | bool:
    a, b = array(a1), array(a2)
    if a.shape != b.shape and (ops.common_shape(a.shape, b.shape) is None or dims(a) != dims(b)):
        return False
    same = apply(np.equal, a, b)
    return reduce(np.logical_and, same | (formulas.isnan(a) & formulas.isnan(b)) if equal_nan else same, None)


@implements(np.sinc)
def sinc(x: Any) -> Expr:
    angle = floating(x) * math.pi
    # The derivatives of sin(angle) / angle cancel near zero, where its series is exact.
    small = abs(angle) < 0.25
    square, away = ops.integer_power(ops.select(small, angle, 0), exponent=2), ops.select(small, 1, angle)
    series = square.full_like(1)
    for n in range(14, 0, -2):
        series = 1 - square / (n * (n + 1)) * series
    return ops.select(small, series, ops.sin(away) / away)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Expr:
    coefficients, x = p if isinstance(p, Tracer) else wrap(array(p)), array(x)
    result = x.full_like(0)
    for coefficient in coefficients:
        result = apply(np.add, apply(np.multiply, result, x), coefficient)
    return result
