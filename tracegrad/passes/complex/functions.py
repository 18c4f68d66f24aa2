"""The elementary functions of a complex number. Zeros keep their signs, which pick the side of a branch cut."""

from __future__ import annotations

import math

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import COMPLEX128
from tracegrad.ops import Expr, copysign, equal, make_complex, select
from tracegrad.passes.rewrite import Rules

RULES = Rules()
_SATURATED = 20  # from here on, tanh is 1


def _largest(x: Expr) -> float:
    return float(np.finfo(x.dtype).max)


def _larger_part(z: Expr) -> Expr:
    return ops.maximum(abs(z.real), abs(z.imag))


def _swapped(z: Expr) -> Expr:
    return make_complex(z.imag, z.real)


def _times_i(z: Expr) -> Expr:
    return make_complex(-z.imag, z.real)


def _over_i(z: Expr) -> Expr:
    return make_complex(z.imag, -z.real)


def _scaled(z: Expr, factor: Expr | float) -> Expr:
    return make_complex(z.real * factor, z.imag * factor)


@RULES.on(ops.sqrt)
def sqrt(z: Expr) -> Expr:
    x, y = z.real, z.imag
    # The scale keeps the sum below from overflowing, and from being subnormal.
    root_scale = select(_larger_part(z) > 1, 0.5, x.full_like(2.0**30))
    within = _scaled(z, root_scale * root_scale)
    large = ops.sqrt(0.5 * (abs(within.real) + abs(within))) / root_scale
    small = abs(y) / select(equal(large, 0), 1, large + large)
    large, small = (select(equal(abs(y), math.inf), math.inf, part) for part in (large, small))
    return make_complex(select(x < 0, small, large), copysign(select(x < 0, large, small), y))


def _would_overflow(x: Expr) -> Expr:
    """Whether `exp(x)` must be two factors, since its product with a sine may still be in range."""
    return x > math.floor(math.log(_largest(x)))


def _product(size: Expr, sine: Expr, rest: Expr) -> Expr:
    """A sine of zero makes it zero, however large the other factors are."""
    return select(equal(sine, 0), copysign(1, size) * sine, size * sine * rest)


@RULES.on(ops.exp)
def exp(z: Expr) -> Expr:
    is_halved = _would_overflow(z.real)
    size = ops.exp(select(is_halved, 0.5 * z.real, z.real))
    rest = select(is_halved, size, 1)
    return make_complex(size * ops.cos(z.imag) * rest, _product(size, ops.sin(z.imag), rest))


@RULES.on(ops.exp2)
def exp2(z: Expr) -> Expr:
    limits = np.finfo(z.dtype)
    whole = ops.rint(ops.maximum(ops.minimum(z.real, limits.maxexp - 1), limits.minexp))
    return _scaled(exp(_scaled(make_complex(z.real - whole, z.imag), math.log(2))), ops.exp2(whole))


@RULES.on(ops.expm1)
def expm1(z: Expr) -> Expr:
    whole, half_sine = exp(z), ops.sin(0.5 * z.imag)
    near_zero = ops.expm1(z.real) * ops.cos(z.imag) - 2 * half_sine * half_sine
    return make_complex(select(z.real > 1, whole.real - 1, near_zero), whole.imag)


@RULES.on(ops.log)
def log(z: Expr) -> Expr:
    large, small = _larger_part(z), ops.minimum(abs(z.real), abs(z.imag))
    ratio = select(equal(large, small), 1, small / large)
    return make_complex(ops.log(large) + 0.5 * ops.log1p(ratio * ratio), ops.arctan2(z.imag, z.real))


RULES.on(ops.log2)(lambda z: _scaled(log(z), math.log2(math.e)))
RULES.on(ops.log10)(lambda z: _scaled(log(z), math.log10(math.e)))


@RULES.on(ops.log1p)
def log1p(z: Expr) -> Expr:
    x, y = z.real, z.imag
    whole = log(make_complex(1 + x, y))
    return make_complex(select(_larger_part(z) < 0.5, 0.5 * ops.log1p(x * (2 + x) + y * y), whole.real), whole.imag)


@RULES.on(ops.power)
def power(base: Expr, exponent: Expr) -> Expr:
    # The exponent multiplies the logarithm's rounding error, so single precision is not enough for that.
    general = exp(exponent.astype(COMPLEX128) * log(base.astype(COMPLEX128))).astype(base.dtype)
    of_zero = select(exponent.real > 0, 0, base.full_like(complex(math.nan, math.nan)))
    return select(equal(exponent, 0), 1, select(equal(base, 0), of_zero, general))


def _hyperbolic(x: Expr) -> tuple[Expr, Expr, Expr]:
    """sinh and cosh, and a factor that both still lack."""
    is_halved = _would_overflow(abs(x))
    x = select(is_halved, 0.5 * x, x)
    return ops.sinh(x), ops.cosh(x), select(is_halved, 2 * ops.cosh(x), 1)


@RULES.on(ops.sinh)
def sinh(z: Expr) -> Expr:
    odd, even, rest = _hyperbolic(z.real)
    return make_complex(odd * ops.cos(z.imag) * rest, _product(even, ops.sin(z.imag), rest))


@RULES.on(ops.cosh)
def cosh(z: Expr) -> Expr:
    odd, even, rest = _hyperbolic(z.real)
    return make_complex(even * ops.cos(z.imag) * rest, _product(odd, ops.sin(z.imag), rest))


@RULES.on(ops.tanh)
def tanh(z: Expr) -> Expr:
    odd, cosine = ops.sinh(z.real), ops.cos(z.imag)
    divisor = odd * odd + cosine * cosine
    real = select(abs(z.real) > _SATURATED, copysign(1, z.real), odd * ops.sqrt(1 + odd * odd) / divisor)
    return make_complex(real, ops.sin(z.imag) * cosine / divisor)


RULES.on(ops.sin)(lambda z: _over_i(sinh(_times_i(z))))
RULES.on(ops.cos)(lambda z: cosh(_times_i(z)))
RULES.on(ops.tan)(lambda z: _over_i(tanh(_times_i(z))))


def _nearer(z: Expr) -> tuple[Expr, Expr]:
    """A number in the direction of `z` that is well short of overflow, and the logarithm of their ratio."""
    size, limit = _larger_part(z), _largest(z.real) / 16
    is_infinite, is_far = equal(size, math.inf), size > limit
    real, imag = (
        select(
            equal(abs(x), math.inf),
            copysign(limit, x),
            x * select(is_infinite, 0, select(is_far, 1 / 16, x.full_like(1))),
        )
        for x in (z.real, z.imag)
    )
    return make_complex(real, imag), select(is_infinite, math.inf, select(is_far, math.log(16), size.full_like(0)))


def _arcsinh_plus(x: Expr, extra: Expr) -> Expr:
    return ops.arcsinh(x) + copysign(extra, x)


# The next three are Kahan's formulas, from "Branch cuts for complex elementary functions".


@RULES.on(ops.arcsin)
def arcsin(z: Expr) -> Expr:
    z, extra = _nearer(z)
    below, above = sqrt(make_complex(1 - z.real, -z.imag)), sqrt(make_complex(1 + z.real, z.imag))
    return make_complex(ops.arctan2(z.real, (below * above).real), _arcsinh_plus((below.conj() * above).imag, extra))


@RULES.on(ops.arccos)
def arccos(z: Expr) -> Expr:
    z, extra = _nearer(z)
    below, above = sqrt(make_complex(1 - z.real, -z.imag)), sqrt(make_complex(1 + z.real, z.imag))
    return make_complex(2 * ops.arctan2(below.real, above.real), _arcsinh_plus((above.conj() * below).imag, extra))


@RULES.on(ops.arccosh)
def arccosh(z: Expr) -> Expr:
    z, extra = _nearer(z)
    below, above = sqrt(make_complex(z.real - 1, z.imag)), sqrt(make_complex(z.real + 1, z.imag))
    return make_complex(_arcsinh_plus((below.conj() * above).real, extra), 2 * ops.arctan2(below.imag, above.real))


@RULES.on(ops.arctanh)
def arctanh(z: Expr) -> Expr:
    limit = _largest(z.real) / 4
    x, y = ops.minimum(abs(z.real), limit), copysign(ops.minimum(abs(z.imag), limit), z.imag)
    distance = ops.hypot(1 - x, y)
    by_pole = 0.5 * (math.log(2) - ops.log(distance))
    real = select(distance < 1e-17, by_pole, 0.25 * ops.log1p(4 * (x / distance) / distance))
    scale = 1 / ops.maximum(ops.maximum(x, abs(y)), 1)
    angle = ops.arctan2(2 * (y * scale), (1 - x) * scale * (1 + x) - y * scale * y)
    return make_complex(copysign(select(equal(_larger_part(z), math.inf), 0, real), z.real), 0.5 * angle)


RULES.on(ops.arcsinh)(lambda z: _swapped(arcsin(_swapped(z))))
RULES.on(ops.arctan)(lambda z: _swapped(arctanh(_swapped(z))))
