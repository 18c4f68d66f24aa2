"""Special functions of NumPy's own, and what it says of real numbers as complex ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL
from tracegrad.numpy.rules.formulas import widened
from tracegrad.numpy.rules.operands import array, dtype_given_by, floating
from tracegrad.numpy.rules.registry import implements
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer

# Above this, the asymptotic series of I0 gets down to the rounding error before it diverges.
_BESSEL_SWITCH = 17.0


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


def _bessel_i0(x: Expr) -> Expr:
    small = abs(x) < _BESSEL_SWITCH
    near, far = ops.select(small, x, 0), ops.select(small, _BESSEL_SWITCH, abs(x))
    quarter_square, inverse = near * near / 4, 1 / far
    series = asymptotic = x.full_like(1)
    for k in range(31, 0, -1):
        series = 1 + quarter_square * (1 / k**2) * series
        asymptotic = 1 + inverse * ((2 * k - 1) ** 2 / (8 * k)) * asymptotic
    return ops.select(small, series, ops.exp(far) * (asymptotic / ops.sqrt(2 * math.pi * far)))


@implements(np.i0, form=Form.ARRAY)
def i0(x: Any) -> Expr:
    return widened(_bessel_i0)(floating(x))


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Expr:
    x = array(z)
    x = x.astype(dtype_given_by(np.angle, x.dtype))
    half_turn = x.full_like(180 if deg else math.pi)
    return ops.select(ops.isnan(x), np.nan, ops.select(ops.signbit(x), half_turn, 0))


implements(np.isreal)(lambda x: array(x).astype(BOOL).full_like(True))
implements(np.iscomplex)(lambda x: array(x).astype(BOOL).full_like(False))


@implements(np.real_if_close, form=Form.ARRAY)
def real_if_close(a: Tracer, tol: Any = 100) -> Any:
    return a if a.form is Form.ARRAY else array(a)


@implements(np.common_type)
def common_type(*arrays: Any) -> Any:
    return np.common_type(*(np.empty(0, x.dtype) for x in arrays))
