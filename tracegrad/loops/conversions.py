"""How each dtype is held in registers, and NumPy's `astype` between them."""

from __future__ import annotations

import numpy as np

from tracegrad.loops.llvm import BOOL, F16, F32, F64, I32, I64, U16, U32, Function, Kind, Reg, Ty, ty
from tracegrad.loops.math.floats import absolute, bits_of, copysign, from_bits, select

_KINDS: dict[str, Kind] = {"i": "int", "u": "uint", "f": "float"}
_REBIAS = (127 - 15) << 23  # from float16's exponent field to float32's


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.name in ("float16", "bfloat16")


def register_type(dtype: np.dtype) -> Ty:
    """The type of one lane. The 16-bit floats are held as bit patterns."""
    if dtype.kind == "b":
        return BOOL
    if is_half(dtype):
        return U16
    if dtype.kind not in _KINDS or dtype.itemsize > 8:
        raise TypeError(f"compiled code does not support the dtype {dtype}")
    return ty(_KINDS[dtype.kind], 8 * dtype.itemsize, 1)


def convert(fn: Function, x: Reg, source: np.dtype, target: np.dtype) -> Reg:
    if source == target:
        return x
    if is_half(source):
        x = _from_float16(x) if source.kind == "f" else from_bits(x.to(U32) << 16)
    if is_half(target):
        narrow = _narrow_for_rounding(x)
        return _to_float16(narrow) if target.kind == "f" else _to_bfloat16(narrow)
    result = register_type(target)
    if result is BOOL:
        return x != 0
    if x.ty.kind == "float" and result.kind != "float":
        return _to_integer(x, result)
    return x.to(result)


def _to_integer(x: Reg, target: Ty) -> Reg:
    """Out of range, this follows x86: the most negative int32 or int64, wrapped to the target."""
    if target.kind == "uint" and target.bits == 64:
        upper = x >= 2.0**63
        low_bits = _to_integer(select(upper, x - 2.0**63, x), I64).to(target)
        return select(upper, low_bits ^ (1 << 63), low_bits)
    signed = I32 if target.bits < 32 or target is I32 else I64
    limit = 2.0 ** (signed.bits - 1)
    return select(absolute(x) < limit, x, -limit).to(signed).to(target)


def _narrow_for_rounding(x: Reg) -> Reg:
    """A float32 that rounds to either 16-bit format as x does."""
    if x.ty.scalar is F32 or x.ty.bits < 32:
        return x.to(F32)
    if x.ty.kind != "float" and x.ty.bits == 64:
        x = select(absolute(x.to(F64)) < 2.0**53, x, _round_to_odd(x, 11))
    # Thirteen bits are two more than float16 has, and few enough to fit among float32's subnormals.
    return from_bits(_round_to_odd(bits_of(x.to(F64)), 53 - 13)).to(F32)


def _round_to_odd(bits: Reg, count: int) -> Reg:
    """Clears the low `count` bits and, if any was set, sets the next: a later, coarser rounding sees no false tie."""
    dropped = (1 << count) - 1
    return (bits | ((bits & dropped) + dropped)) & ~dropped


def _shift_to_nearest_even(bits: Reg, count: int) -> Reg:
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _to_bfloat16(x: Reg) -> Reg:
    bits = bits_of(x)
    return select(x != x, (bits >> 16) | 0x40, _shift_to_nearest_even(bits, 16)).to(U16)


def _converts_float16(x: Reg) -> bool:
    return not x.fn.module.features.isdisjoint(("f16c", "neon"))


def _from_float16(pattern: Reg) -> Reg:
    if _converts_float16(pattern):
        return pattern.view(F16).to(F32)
    bits = pattern.to(I32)
    magnitude = bits & 0x7FFF
    normal = from_bits((magnitude << 13) + _REBIAS)
    not_finite = from_bits((magnitude << 13) | 0x7F800000)
    value = select(magnitude < 0x400, magnitude.to(F32) * 2.0**-24, select(magnitude < 0x7C00, normal, not_finite))
    return copysign(value, from_bits(bits << 16))


def _to_float16(x: Reg) -> Reg:
    if _converts_float16(x):
        return x.to(F16).view(U16)
    a = absolute(x)
    normal = x.fn.minimum(_shift_to_nearest_even(bits_of(a) - _REBIAS, 13), 0x7C00)
    subnormal = bits_of(a + 0.5) & 0x7FF  # beside 0.5, a float32's last bit is worth 2 ** -24
    magnitude = select(a < 2.0**-14, subnormal, select(x != x, 0x7E00, normal))
    return (magnitude | ((bits_of(x) >> 16) & 0x8000)).to(U16)
