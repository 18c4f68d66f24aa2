"""The order of `ops.sorting` as that of signed integers."""

from __future__ import annotations

from tracegrad.loops.llvm import Reg, Ty


def greatest(key: Ty) -> int:
    return (1 << (key.bits - 1)) - 1


def _flip_negatives(bits: Reg) -> Reg:
    return bits ^ ((bits >> (bits.ty.bits - 1)) & greatest(bits.ty))


def comparison_key(x: Reg) -> Reg:
    """The same for both zeros, and for all NaNs."""
    if x.ty.kind != "float":
        return x
    bits = x.view(x.ty.of_kind("int"))
    magnitude = bits & greatest(bits.ty)
    return x.fn.select(x != x, greatest(bits.ty), x.fn.select(bits < 0, -magnitude, magnitude))


def lossless_key(x: Reg) -> Reg:
    """`from_key` gives `x` back, but for the sign of a NaN."""
    if x.ty.kind != "float":
        return x
    bits = x.view(x.ty.of_kind("int"))
    return x.fn.select(x != x, bits & greatest(bits.ty), _flip_negatives(bits))


def from_key(key: Reg, element: Ty) -> Reg:
    return _flip_negatives(key).view(element) if element.kind == "float" else key
