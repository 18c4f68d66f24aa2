"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import BOOL, FLOAT64, INT64, bounds, is_complex, is_float, is_inexact, is_integer
from tracegrad.numpy.rules.aliasing import overwrite
from tracegrad.numpy.rules.formulas import by_parts
from tracegrad.numpy.rules.operands import (
    array,
    cast,
    dtype_given_by,
    floating,
    integer,
    is_weak,
    operand,
    promotable,
    promote,
    truth,
)
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.selection import nonzero
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer, wrap


@implements(np.where, form=Form.ARRAY, typed=3)
def where(condition: Any, *branches: Any) -> Any:
    if not branches:
        return nonzero(condition)
    if len(branches) != 2:
        raise ValueError("either both or neither of x and y should be given")
    return ops.select(truth(condition), *promote(*branches))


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


@implements(np.clip, method="clip", typed=3)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: None = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Expr:
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ValueError("a bound was given twice")
    x = array(a)
    low = _within_dtype(min if a_min is None else a_min, x, is_upper=False)
    high = _within_dtype(max if a_max is None else a_max, x, is_upper=True)
    if low is None or high is None or dtype is not None or casting != "same_kind":
        if low is None and high is None:
            return apply(np.positive, x, dtype=dtype, casting=casting)
        x = x if low is None else apply(np.maximum, x, low, dtype=dtype, casting=casting)
        return x if high is None else apply(np.minimum, x, high, dtype=dtype, casting=casting)
    low, high = operand(low), operand(high)
    dtype = dtype_given_by(np.clip, x.dtype, promotable(low), promotable(high))
    return ops.minimum(ops.maximum(x.astype(dtype), cast(low, dtype)), cast(high, dtype))


@implements(np.round, np.around, method="round")
def around(a: Any, decimals: int = 0, out: None = None) -> Expr:
    x, decimals = array(a), integer(decimals)
    if is_complex(x.dtype):
        return by_parts(lambda part: around(part, decimals), x)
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
    whole = ops.rint(x.astype(FLOAT64)) if is_inexact(x.dtype) else x
    fits = apply(np.greater_equal, whole, -(2**63)) & apply(np.less, whole, 2**63)
    message = "a rounded number does not fit in int64"
    return wrap(ops.check(whole.astype(INT64), fits, error=OverflowError, message=message), Form.WEAK)


implements(np.fix)(lambda x, out=None: apply(np.trunc, x))
implements(np.isposinf)(lambda x, out=None: apply(np.isinf, x) & ~apply(np.signbit, x))
implements(np.isneginf)(lambda x, out=None: apply(np.isinf, x) & apply(np.signbit, x))


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not copy and isinstance(x, Tracer) and x.form is Form.ARRAY:
        return overwrite(x, nan_to_num(x, True, nan, posinf, neginf)) if is_inexact(x.dtype) else x
    x = result = array(x)
    if is_complex(x.dtype):
        return by_parts(lambda part: nan_to_num(part, True, nan, posinf, neginf), x)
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
