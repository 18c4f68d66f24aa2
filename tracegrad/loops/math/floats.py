"""What every math function is built from: float formats, polynomials, exact products and powers of two."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from tracegrad.loops.llvm import F32, F64, U32, U64, Operand, Reg, Ty
from tracegrad.loops.math import avx512


@dataclass(frozen=True)
class Format:
    """An IEEE binary format."""

    real: Ty
    word: Ty
    fraction_bits: int
    bias: int

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def vanishing(self) -> int:
        """An n so large that 2 ** -n rounds to zero, even when tripled."""
        return self.bias + self.fraction_bits + 2

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, and leaves that integer in the sum's low bits."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def one(self) -> int:
        """The bits of 1.0."""
        return self.bias << self.fraction_bits


_FORMATS = {32: Format(F32, U32, 23, 127), 64: Format(F64, U64, 52, 1023)}


def format_of(x: Reg) -> Format:
    return _FORMATS[x.ty.bits]


def bits_of(x: Reg) -> Reg:
    return x.view(format_of(x).word)


def from_bits(bits: Reg) -> Reg:
    return bits.view(format_of(bits).real)


def select(condition: Reg, if_true: Operand, if_false: Operand) -> Reg:
    return condition.fn.select(condition, if_true, if_false)


def absolute(x: Reg) -> Reg:
    return x.fn.intrinsic("fabs", x)


def sqrt(x: Reg) -> Reg:
    return x.fn.intrinsic("sqrt", x)


def copysign(magnitude: Operand, sign: Reg) -> Reg:
    return sign.fn.intrinsic("copysign", magnitude, sign)


def with_sign_of(magnitude: Reg, sign: Reg) -> Reg:
    """`copysign` in fewer steps, for a magnitude that is not negative."""
    return from_bits(bits_of(magnitude) | (bits_of(sign) & (1 << (sign.ty.bits - 1))))


def signbit(x: Reg) -> Reg:
    """Also reads the sign of a float's bit pattern."""
    return x.view(x.ty.of_kind("int")) < 0


def at_most(x: Reg, limit: float) -> Reg:
    """NaN stays NaN."""
    return x.fn.minimum(limit, x)


def at_least(x: Reg, limit: float) -> Reg:
    """NaN stays NaN."""
    return x.fn.maximum(limit, x)


def in_float64(function: Callable[..., Reg], *operands: Reg) -> Reg:
    return function(*(x.to(F64) for x in operands)).to(operands[0].ty)


# Sums and products


def has_fma(x: Reg) -> bool:
    return not x.fn.module.features.isdisjoint(("fma", "neon"))


def mad(a: Reg, b: Operand, c: Operand) -> Reg:
    """a * b + c, rounded once where the target can."""
    return a.fn.intrinsic("fma", a, b, c) if has_fma(a) else a * b + c


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """Coefficients start at degree 0."""
    if len(coefficients) < 7:
        return _horner(x, coefficients)
    # A long chain of dependent products stalls the processor. Pair the higher terms, whose rounding matters least.
    first_paired = 2 + len(coefficients) % 2
    pairs = [mad(x, coefficients[i + 1], coefficients[i]) for i in range(first_paired, len(coefficients), 2)]
    return _horner(x, [*coefficients[:first_paired], _horner(x * x, pairs)])


def _horner(x: Reg, coefficients: Sequence[Operand]) -> Reg:
    total = mad(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = mad(x, total, coefficient)
    return total


def odd_series(x: Reg, square: Reg, coefficients: Sequence[float]) -> Reg:
    """x + x^3 P(x^2)."""
    return mad(polynomial(square, coefficients) * square, x, x)


def pieces(value: Fraction, *widths: int) -> list[float]:
    """Floats with so many significant bits each, whose sum approaches `value`."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        piece = round(value / unit) * unit
        result.append(float(piece))
        value -= piece
    return result


def halves(x: Reg) -> tuple[Reg, Reg]:
    """The upper half of x's significant bits, and the rest."""
    high = from_bits(bits_of(x) & -(1 << (format_of(x).fraction_bits // 2 + 1)))
    return high, x - high


def two_product(a: Reg, b: Operand) -> tuple[Reg, Reg]:
    """The rounded product and what the rounding lost."""
    a, b = a.fn.unify(a, b)
    product = a * b
    if has_fma(a):
        return product, mad(a, b, -product)
    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def ordered_two_sum(larger: Operand, smaller: Reg) -> tuple[Reg, Reg]:
    """The rounded sum and what the rounding lost. `larger` may also be zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


# Powers of two. Exponents are floats that hold integers: few targets convert vectors of 64-bit integers.


def nearest_integer(x: Reg, factor: float) -> Reg:
    """x * factor, rounded to an integer. It must be well below 2 ** fraction_bits."""
    rounder = format_of(x).rounder
    return (x + rounder if factor == 1 else mad(x, factor, rounder)) - rounder


def nearest_biased(x: Reg, factor: float, bias: int) -> tuple[Reg, Reg]:
    """`nearest_integer`, and a word whose low bits are that integer plus `bias`."""
    rounder = format_of(x).rounder + bias
    shifted = mad(x, factor, rounder)
    return shifted - rounder, bits_of(shifted)


def with_exponent_field(field: Reg) -> Reg:
    """2 ** (field - bias), or 0 if the field is. Only the word's low bits count."""
    return from_bits(field << format_of(field).fraction_bits)


def power_of_two(n: Reg) -> Reg:
    """2 ** n, for n from -bias, which gives 0, up to bias."""
    form = format_of(n)
    return with_exponent_field(bits_of(n + (form.rounder + form.bias)))


def scale(x: Reg, n: Reg) -> Reg:
    """x * 2 ** n, rounded once, for x near 1 and |n| up to twice the bias."""
    if avx512.is_present(x):
        return avx512.scale(x, n)
    form = format_of(x)
    return scale_twice(x, bits_of(n + (form.rounder + 2 * form.bias)))


def scale_twice(x: Reg, fields: Reg) -> Reg:
    """x times two powers of two, whose exponent fields add up to the low bits of `fields`."""
    half = fields >> 1
    return x * with_exponent_field(fields - half) * with_exponent_field(half)


def decompose(x: Reg) -> tuple[Reg, Reg]:
    """m in [0.75, 1.5) and k with x = m * 2 ** k. Where log(x) is not finite, k is log(x)."""
    if avx512.is_present(x):
        return avx512.decompose(x)
    form = format_of(x)
    subnormal = x < form.smallest_normal
    normal = select(subnormal, x * 2.0**form.fraction_bits, x)
    # Adding half a binade makes the exponent field step at 1.5 rather than at 2.
    half_binade = 1 << (form.fraction_bits - 1)
    shifted = bits_of(normal) + half_binade
    m = from_bits((shifted & (2 * half_binade - 1)) + (form.one - half_binade))

    rounder = x.fn.const(x.ty, form.rounder)
    biased = from_bits((shifted >> form.fraction_bits) | bits_of(rounder))
    k = biased - select(subnormal, rounder + (form.bias + form.fraction_bits), form.rounder + form.bias)
    not_positive = select(x == 0, x.fn.const(x.ty, -math.inf), math.nan)
    return m, select(x == math.inf, x, select(x > 0, k, not_positive))
