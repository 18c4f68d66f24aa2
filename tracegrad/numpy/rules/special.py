"""Special functions of NumPy's own, and its questions about complex numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import is_complex
from tracegrad.numpy.rules.operands import array, dtype_given_by, floating, inexact
from tracegrad.numpy.rules.registry import implements
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer


@implements(np.sinc)
def sinc(x: Any) -> Expr:
    angle = inexact(x) * math.pi
    # The derivatives of sin(angle) / angle cancel near zero, where its series is exact.
    small = abs(angle) < 0.25
    square, away = ops.integer_power(ops.select(small, angle, 0), exponent=2), ops.select(small, 1, angle)
    series = square.full_like(1)
    for n in range(14, 0, -2):
        series = 1 - square / (n * (n + 1)) * series
    return ops.select(small, series, ops.sin(away) / away)


@implements(np.i0, form=Form.ARRAY)
def i0(x: Any) -> Expr:
    return ops.special.i0(floating(x))


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Expr:
    x = array(z)
    if is_complex(x.dtype):
        is_zero = ops.equal(x, 0)  # where it has gradient 0
        radians = ops.arctan2(x.imag, ops.select(is_zero, ops.copysign(1, x.real), x.real))
        radians = ops.select(is_zero, ops.stop_gradient(radians), radians)
        return radians * (180 / math.pi) if deg else radians
    x = x.astype(dtype_given_by(np.angle, x.dtype))
    half_turn = x.full_like(180 if deg else math.pi)
    return ops.select(ops.isnan(x), np.nan, ops.select(ops.signbit(x), half_turn, 0))


implements(np.isreal)(lambda x: ops.equal(array(x).imag, 0))
implements(np.iscomplex)(lambda x: ops.not_equal(array(x).imag, 0))


@implements(np.real_if_close, form=Form.ARRAY)
def real_if_close(a: Tracer, tol: Any = 100) -> Any:
    if is_complex(a.dtype):  # the dtype depends on the values, as a branch in Python does
        limit = tol * np.finfo(a.dtype).eps if tol > 1 else tol
        a = a.real if np.all(np.abs(a.imag) < limit) else a
    return a if a.form is Form.ARRAY else array(a)


@implements(np.common_type)
def common_type(*arrays: Any) -> Any:
    return np.common_type(*(np.empty(0, x.dtype) for x in arrays))
