"""Rewrites of arithmetic. Those in `EXACT` keep every value, with NaN, infinity and the sign of zero."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL, DType, is_complex, is_float, is_integer, kind
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rules

EXACT = Rules()
FAST = Rules()  # for `fastmath`: true of real numbers only
CONTRACTION = Rules()  # for `fastmath` too; run last, since it hides the products that other rules look for


def _is_zero(x: Expr, negative: bool) -> bool:
    if (value := x.uniform) is None or is_complex(x.dtype):
        return False
    return value == 0 and (not is_float(x.dtype) or bool(np.signbit(value)) == negative)


@EXACT.on(ops.add)
def add_negative_zero(x: Expr, y: Expr) -> Expr | None:
    return x if _is_zero(y, negative=True) else y if _is_zero(x, negative=True) else None


@EXACT.on(ops.subtract)
def subtract_zero(x: Expr, y: Expr) -> Expr | None:
    return x if _is_zero(y, negative=False) else None


@EXACT.on(ops.subtract)
def subtract_itself(x: Expr, y: Expr) -> Expr | None:
    return x.full_like(0) if x.value is y.value and is_integer(x.dtype) else None


@EXACT.on(ops.equal)
def equal_to_itself(x: Expr, y: Expr) -> Expr | None:
    return x.builder.full(x.shape, True, BOOL) if x.value is y.value and is_integer(x.dtype) else None


@EXACT.on(ops.bitwise_and)
def and_true(x: Expr, y: Expr) -> Expr | None:
    return None if x.dtype != BOOL else x if y.uniform else y if x.uniform else None


@EXACT.on(ops.check)
def check_that_holds(x: Expr, ok: Expr, **_: Any) -> Expr | None:
    return x if ok.uniform else None


@EXACT.on(ops.add)
def add_negated(x: Expr, y: Expr) -> Expr | None:
    if negated := y.made_by(ops.negative):
        return x - negated[0]
    return y - negated[0] if (negated := x.made_by(ops.negative)) else None


@EXACT.on(ops.subtract)
def subtract_negated(x: Expr, y: Expr) -> Expr | None:
    return x + negated[0] if (negated := y.made_by(ops.negative)) else None


@EXACT.on(ops.negative)
def double_negation(x: Expr) -> Expr | None:
    return negated[0] if (negated := x.made_by(ops.negative)) else None


@EXACT.on(ops.multiply)
def multiply_by_one(x: Expr, y: Expr) -> Expr | None:
    for factor, other in ((x, y), (y, x)):
        if (number := factor.uniform) == 1 and not is_complex(x.dtype):
            return other
        if number == -1 and kind(x.dtype) in ("int", "float"):
            return -other
    return None


@EXACT.on(ops.divide)
def divide_by_power_of_two(x: Expr, y: Expr) -> Expr | None:
    if y.uniform is None or is_complex(y.dtype):
        return None
    fraction, exponent = math.frexp(float(y.uniform))
    # The inverse must be exact in half precision too.
    return x * (1 / float(y.uniform)) if abs(fraction) == 0.5 and abs(exponent) <= 14 else None


@EXACT.on(ops.select)
def select_known(condition: Expr, x: Expr, y: Expr) -> Expr | None:
    if x.value is y.value:
        return x
    return None if condition.uniform is None else x if condition.uniform else y


@EXACT.on(ops.select)
def select_again(condition: Expr, x: Expr, y: Expr) -> Expr | None:
    for side, branch in ((1, x), (2, y)):
        inner = branch.made_by(ops.select)
        if inner and inner[0].value is condition.value:
            return ops.select(condition, inner[1], y) if side == 1 else ops.select(condition, x, inner[2])
    return None


@EXACT.on(ops.convert)
def convert_back(x: Expr, dtype: DType) -> Expr | None:
    """A float that was widened converts from the original."""
    source = x.made_by(ops.convert)
    if source and is_float(x.dtype) and is_float(source[0].dtype) and source[0].dtype.itemsize < x.dtype.itemsize:
        return source[0] if source[0].dtype == dtype else None
    return x if x.dtype == dtype else None


@FAST.on(ops.add)
def add_any_zero(x: Expr, y: Expr) -> Expr | None:
    return x if y.uniform == 0 else y if x.uniform == 0 else None


@FAST.on(ops.divide)
def cancel_factor(x: Expr, y: Expr) -> Expr | None:
    factors = x.made_by(ops.multiply) or []
    return next((factors[1 - i] for i, factor in enumerate(factors) if factor.value is y.value), None)


@FAST.on(ops.subtract)
def cancel_term(x: Expr, y: Expr) -> Expr | None:
    terms = x.made_by(ops.add) or []
    return next((terms[1 - i] for i, term in enumerate(terms) if term.value is y.value), None)


@FAST.on(ops.divide)
def invert_repeated_divisor(x: Expr, y: Expr) -> Expr | None:
    repeated: Any = y.uniform is not None or y.made_by(ops.broadcast)
    return x * (1 / y) if repeated and x.uniform is None else None


def _factors(x: Expr) -> list[Expr] | None:
    return x.made_by(ops.multiply) if is_float(x.dtype) and x.dtype.itemsize >= 4 else None


@CONTRACTION.on(ops.add)
def contract_sum(x: Expr, y: Expr) -> Expr | None:
    if factors := _factors(y):
        return ops.multiply_add(*factors, x)
    return ops.multiply_add(*factors, y) if (factors := _factors(x)) else None


@CONTRACTION.on(ops.subtract)
def contract_difference(x: Expr, y: Expr) -> Expr | None:
    if factors := _factors(y):
        return ops.multiply_add(-factors[0], factors[1], x)
    return ops.multiply_add(*factors, -y) if (factors := _factors(x)) else None
