"""For training in low precision: compensated sums, stochastic rounding, and histograms of exponents."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import INT64, DType, accumulator, canonical, is_float
from tracegrad.nn.masks import drawn
from tracegrad.numpy.rules.operands import cast, floating, integer
from tracegrad.numpy.rules.shapes import flat
from tracegrad.ops import Expr
from tracegrad.random.continuous import unit_uniform
from tracegrad.trace import Tracer, traceable, wrap

_LIFT = 64  # doublings that make any subnormal number normal


def _format(dtype: DType) -> tuple[int, int]:
    """The bits of the mantissa, and the exponent of the least normal number."""
    return (7, -126) if dtype.name == "bfloat16" else (np.finfo(dtype).nmant, np.finfo(dtype).minexp)


def _bits(x: Expr) -> Expr:
    return ops.reinterpret(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))


def straight_through(value: Expr, smooth: Expr) -> Expr:
    """`value`, with the derivatives of `smooth`."""
    return ops.perturb(ops.stop_gradient(value), smooth)


def nearest_exponent(x: Expr) -> Expr:
    """`round(log2(abs(x)))` of a float32 or float64, from its bits: a rounded logarithm errs next to the halves.

    Zero gets less than any number does. Infinity and NaN get no less.
    """
    digits, least = _format(x.dtype)
    size = abs(ops.stop_gradient(x))
    is_subnormal = size < 2.0**least
    normal = ops.reinterpret(ops.select(is_subnormal, size * 2.0**_LIFT, size), dtype=np.dtype(f"u{x.dtype.itemsize}"))
    # Added to the mantissa, this carries into the exponent from just above the square root of 2.
    carry = (2 << digits) - math.isqrt(2 << 2 * digits) - 1
    exponent = _bits(ops.right_shift(normal + carry, digits)) + (least - 1)
    return ops.select(is_subnormal, exponent - _LIFT, exponent)


def power_of_two(exponent: Expr, dtype: DType) -> Expr:
    """For a result of `nearest_exponent` in `dtype`, short of overflow. That of zero gives 0."""
    digits, least = _format(dtype)
    is_subnormal = exponent < least
    normal = ops.left_shift(ops.select(is_subnormal, exponent + _LIFT, exponent) + (1 - least), digits)
    power = ops.reinterpret(normal, dtype=dtype)
    return ops.select(is_subnormal, power * 2.0**-_LIFT, power)


@traceable
def compensated_add(
    total: Any, compensation: Any, term: Any, *, term_scale: Any = 1.0, compensation_scale: Any = 1.0
) -> tuple[Tracer, Tracer]:
    """One step of Kahan's summation. Gives the new `total` and `compensation`, each in its own dtype.

    The compensation starts at 0, and is how much too large the rounded total is. It is 0 once the total is not finite,
    and has no derivative. `fastmath` does not cancel it.
    """
    total, compensation = floating(total), floating(compensation)
    wide = np.promote_types(accumulator(total.dtype), accumulator(compensation.dtype))
    change = cast(term_scale, wide) * cast(term, wide) - cast(compensation_scale, wide) * compensation.astype(wide)
    stored = (total.astype(wide) + change).astype(total.dtype)
    # Read back from its bits, it is no sum to the rewrite that makes y of (s + y) - s.
    rounded = ops.reinterpret(_bits(ops.stop_gradient(stored)), dtype=total.dtype).astype(wide)
    excess = ops.select(abs(rounded) < math.inf, (rounded - total.astype(wide)) - change, 0)
    return wrap(stored), wrap(ops.stop_gradient(excess).astype(compensation.dtype))


def stochastic_round(key: Any, x: Any, bits: int | None = None, *, dtype: Any = None) -> Any:
    """Rounds each element to one of its two neighbours, at random, so that the expected result is `x`.

    The result has `bits` bits of mantissa, or all those of `dtype`, which is by default that of `x`. With neither,
    `bits` is 10. Beyond the largest such number lies infinity, as the next neighbour. The derivative is 1.
    `key` may be a `RandomStreams`.
    """
    if bits is not None and integer(bits) < 0:
        raise ValueError(f"the number of mantissa bits must be at least 0, not {bits}")
    if dtype is not None and not is_float(canonical(dtype)):
        raise TypeError(f"stochastic_round rounds to a float dtype, not {canonical(dtype)}")
    return _stochastic_round(drawn(key), x, 10 if bits is None and dtype is None else bits, dtype)


@traceable
def _stochastic_round(key: Any, x: Any, bits: int | None, dtype: Any) -> Tracer:
    x = floating(x)
    target = x.dtype if dtype is None else canonical(dtype)
    digits, least = _format(target)
    digits = digits if bits is None else min(integer(bits), digits)
    wide = ops.stop_gradient(x).astype(np.promote_types(accumulator(x.dtype), accumulator(target)))
    size = abs(wide)
    binade = ops.reinterpret(_bits(size) & -(1 << _format(wide.dtype)[0]), dtype=wide.dtype)
    spacing = ops.maximum(binade, 2.0**least) * 2.0**-digits
    # Every step is exact, since the spacing is a power of two.
    steps = size / spacing
    below = ops.floor(steps)
    goes_up = unit_uniform(key, x.shape, wide.dtype) < steps - below
    rounded = ops.select(size < math.inf, ops.copysign((below + goes_up.astype(wide.dtype)) * spacing, wide), wide)
    return wrap(straight_through(rounded.astype(target), x.astype(target)))


@traceable
def exponent_histogram(x: Any, bins: int = 64, offset: int = -48) -> Tracer:
    """How many elements fall in each bin `clip(round(log2(abs(x))) - offset, 0, bins - 1)`, as int64.

    The logarithm is exact. Zero counts in the first bin, and infinity and NaN in the last.
    """
    x, bins = flat(floating(x)), integer(bins)
    if bins < 1:
        raise ValueError(f"a histogram needs at least 1 bin, not {bins}")
    x = x.astype(accumulator(x.dtype))
    place = ops.minimum(ops.maximum(nearest_exponent(x).astype(INT64) - integer(offset), 0), bins - 1)
    place = ops.select(ops.equal(x, 0), 0, ops.select(abs(x) < math.inf, place, bins - 1))
    return wrap(ops.scatter_add(place.full_like(1), place, shape=(bins,)))
