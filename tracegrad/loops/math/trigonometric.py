"""Sine, cosine and tangent of arguments of any size, and their inverses."""

from __future__ import annotations

import math
from fractions import Fraction

from tracegrad.loops.llvm import F64, I64, U64, Operand, Reg, ty
from tracegrad.loops.math import rare
from tracegrad.loops.math.coefficients import ARCSIN, ARCTAN, COS, SIN, TWO_OVER_PI
from tracegrad.loops.math.floats import (
    absolute,
    bits_of,
    copysign,
    format_of,
    from_bits,
    has_fma,
    in_float64,
    mad,
    odd_series,
    ordered_two_sum,
    pieces,
    polynomial,
    select,
    signbit,
    sqrt,
)

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")
# Below the limit, a quadrant count times each of float64's short pieces is exact. Float32 relies on fused products.
_REDUCTION_LIMIT = {32: 2.0**17, 64: 2.0**20}
_HALF_PI_PIECES = {32: pieces(_HALF_PI, 24, 24, 24), 64: pieces(_HALF_PI, 33, 33, 33, 53)}
_U128 = ty("uint", 128, 1)


def _reduce(a: Reg) -> tuple[Reg, Reg]:
    """|r| <= pi / 4 and an integer q, right in its low two bits, with a = q pi / 2 + r. `a` is not negative."""
    rounder = format_of(a).rounder
    quadrant = mad(a, 2 / math.pi, rounder)
    n = quadrant - rounder
    first, second, third, *rest = _HALF_PI_PIECES[a.ty.bits]
    r = mad(n, -first, a)
    if rest:
        r, lost = ordered_two_sum(r, n * -second)
        r = mad(n, -rest[0], r + mad(n, -third, lost))
    else:
        r = mad(n, -third, mad(n, -second, r))
    r, quadrant = rare.patch([r, quadrant], a > _REDUCTION_LIMIT[a.ty.bits], _reduce_huge, [a, rounder])
    return r, bits_of(quadrant)


def _reduce_huge(a: Reg, rounder: Reg) -> list[Reg]:
    """Payne and Hanek's reduction: multiplies by only those bits of 2 / pi that matter modulo 4."""
    fn = a.fn
    significand = ((bits_of(a) & (2**52 - 1)) | 2**52).to(_U128)
    exponent = (bits_of(a) >> 52).to(I64) - (1023 + 52)
    # The window opens at the bit worth 2 ** (1 - exponent); the table's first bit is worth 2 ** 63.
    start = fn.maximum(exponent + 62, 0).to(U64)
    fn.module.table("math.two_over_pi", U64, TWO_OVER_PI)
    address = fn.symbol("math.two_over_pi").offset(start >> 6, U64)
    words = [fn.load(U64, address.offset(i, U64)) for i in range(4)]
    high, middle, low = (significand * fn.intrinsic("fshl", words[i], words[i + 1], start).to(_U128) for i in range(3))
    turns = (high << 64) + middle + (low >> 64)  # two bits of quadrant, then the fraction
    quadrant = ((turns + (1 << 125)) >> 126).to(U64)

    fraction = turns << 2
    negative = signbit(fraction)
    magnitude = select(negative, -fraction, fraction)
    zeros = fn.call("llvm.ctlz.i64", U64, (magnitude >> 64).to(U64), fn.const(negative.ty, False))
    leading = (magnitude << zeros.to(_U128)) >> 64
    radians = ((leading * round(_HALF_PI * 2**63)) >> 64).to(U64).to(F64) * from_bits((1023 - 63 - zeros) << 52)
    return [select(a < math.inf, select(negative, -radians, radians), math.nan), quadrant.to(F64) + rounder]


def sine_and_cosine(r: Reg) -> tuple[Reg, Reg]:
    square = r * r
    return odd_series(r, square, SIN[r.ty.bits]), polynomial(square, (1, *COS[r.ty.bits]))


def _sine_in_quadrant(r: Reg, quadrant: Reg) -> Reg:
    sine, cosine = sine_and_cosine(r)
    return _flip_sign(select((quadrant & 1) == 0, sine, cosine), quadrant << (r.ty.bits - 2))


def _flip_sign(x: Reg, bits: Reg) -> Reg:
    """Negates x where the top one of `bits` is set."""
    return from_bits(bits_of(x) ^ (bits & (1 << (x.ty.bits - 1))))


def sin(x: Reg) -> Reg:
    if x.ty.bits == 32 and not has_fma(x):
        return in_float64(sin, x)
    return _flip_sign(_sine_in_quadrant(*_reduce(absolute(x))), bits_of(x))


def cos(x: Reg) -> Reg:
    if x.ty.bits == 32 and not has_fma(x):
        return in_float64(cos, x)
    r, quadrant = _reduce(absolute(x))
    return _sine_in_quadrant(r, quadrant + 1)


def tan(x: Reg) -> Reg:
    if x.ty.bits == 32:
        return in_float64(tan, x)
    r, quadrant = _reduce(absolute(x))
    sine, cosine = sine_and_cosine(r)
    even = (quadrant & 1) == 0
    return _flip_sign(select(even, sine, -cosine) / select(even, cosine, sine), bits_of(x))


def _subtract_from(quarter_turns: int, angle: Reg) -> Reg:
    """quarter_turns * pi / 2 - angle."""
    high, low = pieces(quarter_turns * _HALF_PI, *[format_of(angle).fraction_bits + 1] * 2)
    return high - (angle - low)


def _arcsin_reduced(a: Reg) -> tuple[Reg, Reg]:
    """Whether a is small; and arcsin(a) if so, or else arccos(a), which is 2 arcsin(sqrt((1 - a) / 2))."""
    small = a <= 0.5
    square = select(small, a * a, mad(a, -0.5, 0.5))
    return small, odd_series(select(small, a, 2 * sqrt(square)), square, ARCSIN[a.ty.bits])


def arcsin(x: Reg) -> Reg:
    small, angle = _arcsin_reduced(absolute(x))
    return copysign(select(small, angle, _subtract_from(1, angle)), x)


def arccos(x: Reg) -> Reg:
    small, angle = _arcsin_reduced(absolute(x))
    return select(small, _subtract_from(1, copysign(angle, x)), select(x < 0, _subtract_from(2, angle), angle))


def _octant_angle(rise: Reg, run: Operand) -> tuple[Reg, Reg]:
    """Whether a direction in the first quadrant is steep, and its angle to the nearer axis."""
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    return steep, odd_series(slope, slope * slope, ARCTAN[rise.ty.bits])


def arctan(x: Reg) -> Reg:
    steep, angle = _octant_angle(absolute(x), 1)
    return copysign(select(steep, _subtract_from(1, angle), angle), x)


def arctan2(y: Reg, x: Reg) -> Reg:
    rise, run = absolute(y), absolute(x)
    steep, angle = _octant_angle(rise, run)
    # Two zeros or two infinities have no quotient.
    angle = select(rise == run, select(rise == 0, rise, math.pi / 4), angle)
    shallow = select(signbit(x), _subtract_from(2, angle), angle)
    return copysign(select(steep, _subtract_from(1, copysign(angle, x)), shallow), y)
