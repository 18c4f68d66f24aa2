"""The ufuncs that are no primitive, as formulas on operands that already have the dtypes of NumPy's loop."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, is_complex, is_float, is_inexact, kind
from tracegrad.ops import Expr
from tracegrad.ops.special.defining import widened as widened

# Beyond this, repeated squaring rounds worse than the general power does.
_LARGEST_UNROLLED_EXPONENT = 64


def on_floats(primitive: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A rounding function, which leaves integers as they are."""
    return lambda x: primitive(x) if is_float(x.dtype) else x


def by_parts(function: Callable[[Expr], Expr], x: Expr) -> Expr:
    """`function` of a real array, or of each part of a complex one."""
    return ops.make_complex(function(x.real), function(x.imag)) if is_complex(x.dtype) else function(x)


def squared_size(x: Expr) -> Expr:
    """`abs(x) ** 2`, which is smooth at 0."""
    square = ops.integer_power(x.real, exponent=2)
    return square + ops.integer_power(x.imag, exponent=2) if is_complex(x.dtype) else square


def flat_at_zero(function: Callable[[Expr], Expr], x: Expr) -> Expr:
    """`function(x)`, for one that is 0 at 0 but infinitely steep there."""
    zero = ops.equal(x, 0)
    return ops.select(zero, 0, function(ops.select(zero, 1, x)))


def isnan(x: Expr) -> Expr:
    return ops.isnan(x) if is_inexact(x.dtype) else x.builder.full(x.shape, False, BOOL)


def isinf(x: Expr) -> Expr:
    if is_complex(x.dtype):
        return isinf(x.real) | isinf(x.imag)
    return ops.equal(abs(x), np.inf) if is_float(x.dtype) else x.builder.full(x.shape, False, BOOL)


def isfinite(x: Expr) -> Expr:
    if is_complex(x.dtype):
        return isfinite(x.real) & isfinite(x.imag)
    return abs(x) < np.inf if is_float(x.dtype) else x.builder.full(x.shape, True, BOOL)


def power(x: Expr, y: Expr) -> Expr:
    known = math.nan if y.ndim or y.uniform is None or y.uniform.imag else float(y.uniform.real)
    least = -_LARGEST_UNROLLED_EXPONENT if is_inexact(x.dtype) else 0
    if known.is_integer() and least <= known <= _LARGEST_UNROLLED_EXPONENT:
        return ops.integer_power(x, exponent=int(known))
    if known == 0.5 and x.ndim and x.dtype in (FLOAT32, FLOAT64):  # NumPy's loops have this shortcut too
        return ops.sqrt(x)
    if kind(y.dtype) == "int":
        y = ops.check(y, y >= 0, error=ValueError, message="Integers to negative integer powers are not allowed.")
    return ops.power(x, y)


def reciprocal(x: Expr) -> Expr:
    return 1 / x if is_inexact(x.dtype) else (1 / x.astype(FLOAT64)).astype(x.dtype)


def ignoring_nan(extremum: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def formula(x: Expr, y: Expr) -> Expr:
        if not is_inexact(x.dtype):
            return extremum(x, y)
        return ops.select(ops.isnan(y), x, ops.select(ops.isnan(x), y, extremum(x, y)))

    return formula


def heaviside(x: Expr, at_zero: Expr) -> Expr:
    return ops.select(ops.equal(x, 0), at_zero, ops.maximum(ops.sign(x), 0))


def logaddexp2(x: Expr, y: Expr) -> Expr:
    # Two smooth halves, and not max and abs, so that higher derivatives are right in a tie.
    larger, smaller = ops.select(x < y, y, x), ops.select(x < y, x, y)
    gap = ops.select(ops.equal(x, y) & isinf(x), 0, smaller - larger)
    return larger + ops.log1p(ops.exp2(gap)) * math.log2(math.e)


def modf(x: Expr) -> tuple[Expr, Expr]:
    whole = ops.trunc(x)
    fraction = ops.select(isinf(x), 0, x - whole)
    return ops.select(ops.equal(fraction, 0), ops.copysign(0, x), fraction), whole


def spacing(x: Expr) -> Expr:
    # NumPy steps away from zero, except in float16, where it always steps up.
    towards = np.inf if x.dtype == np.float16 else ops.select(x < 0, -np.inf, x.full_like(np.inf))
    return ops.select(isinf(x), np.nan, ops.nextafter(x, towards) - x)


def ldexp(x: Expr, exponent: Expr) -> Expr:
    # 2**exponent may be out of range when the product is not, so it is applied in three steps. The remainder goes
    # first: a step that makes the product subnormal is then the last that does not make it zero, and it rounds once.
    total = ops.minimum(ops.maximum(exponent.astype(INT64), -3000), 3000)
    last = ops.minimum(ops.maximum(total, -1000), 1000)
    middle = ops.minimum(ops.maximum(total - last, -1000), 1000)
    result = x.astype(FLOAT64)
    for step in (total - last - middle, middle, last):
        result = result * ops.exp2(step.astype(FLOAT64))
    return result.astype(x.dtype)


def frexp(x: Expr) -> tuple[Expr, Expr]:
    wide = x.astype(FLOAT64)
    ordinary = isfinite(wide) & ops.not_equal(wide, 0)
    size = ops.select(ordinary, abs(wide), 0.5)
    # Next to a power of two the logarithm can round to the wrong side, so this is within one of the answer.
    guess = ops.floor(ops.log2(size)).astype(INT64) + 1
    scaled = ldexp(size, -guess)
    exponent = guess + (scaled >= 1).astype(INT64) - (scaled < 0.5).astype(INT64)
    return ldexp(x, -exponent), exponent.astype(np.dtype(np.int32))


def _magnitude(x: Expr) -> Expr:
    """Unsigned, so that the least integer has one too."""
    return abs(x).astype(np.dtype(f"u{x.dtype.itemsize}"))


def gcd(x: Expr, y: Expr) -> Expr:
    a, b = _magnitude(x), _magnitude(y)
    # Euclid's algorithm, unrolled for its worst case: neighbouring Fibonacci numbers.
    for _ in range(math.ceil(8 * x.dtype.itemsize / math.log2((1 + math.sqrt(5)) / 2)) + 1):
        a, b = ops.select(ops.equal(b, 0), a, b), ops.remainder(a, b)
    return a.astype(x.dtype)


def lcm(x: Expr, y: Expr) -> Expr:
    a, b = _magnitude(x), _magnitude(y)
    return (ops.floor_divide(a, gcd(a, b)) * b).astype(x.dtype)


def bitwise_count(x: Expr) -> Expr:
    return ops.count_ones(_magnitude(x)).astype(np.dtype(np.uint8))
