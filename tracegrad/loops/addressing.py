"""Emits the arithmetic of indices, in whatever integer type their variables have."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.ir.dtypes import BOOL, DType
from tracegrad.loops import index as ix
from tracegrad.loops.elementwise import register_type
from tracegrad.loops.index import Atom, Integer
from tracegrad.loops.llvm import U8, Reg, Ty


def memory_type(dtype: DType) -> Ty:
    return U8 if dtype == BOOL else register_type(dtype)


def evaluate(x: Integer, leaf: Callable[[Atom], Reg | int]) -> Reg | int:
    """Emits an index. `leaf` gives the variables, sizes and data in it, as scalars or vectors."""
    if isinstance(x, int):
        return x
    values: list[Reg | int] = []
    for monomial, coefficient in x.terms.items():
        value: Reg | int = coefficient
        for atom in monomial:
            value = times(value, _divide(atom, leaf) if isinstance(atom, ix.Quotient | ix.Remainder) else leaf(atom))
        values.append(value)
    # Scalars first, so that they are added before they are spread.
    values.sort(key=lambda value: value.ty.lanes if isinstance(value, Reg) else 1.5)
    total: Reg | int = 0
    for value in values:
        total = plus(total, value)
    return total


def times(a: Reg | int, b: Reg | int) -> Reg | int:
    for constant, other in ((a, b), (b, a)):
        if isinstance(constant, int) and constant in (0, 1):
            return other if constant else 0
    return a * b


def plus(a: Reg | int, b: Reg | int) -> Reg | int:
    return b if isinstance(a, int) and a == 0 else a if isinstance(b, int) and b == 0 else a + b


def divmod_unsigned(dividend: Reg | int, divisor: Reg | int) -> tuple[Reg | int, Reg | int]:
    """For a dividend that is not negative. A run-time divisor of 0 belongs to a loop that never runs."""
    if isinstance(divisor, Reg):
        divisor = divisor.fn.maximum(divisor, 1)
        dividend = divisor.fn.coerce(dividend, divisor.ty) if isinstance(dividend, int) else dividend
    if isinstance(dividend, int):
        return dividend // divisor, dividend % divisor
    unsigned = dividend.to(dividend.ty.of_kind("uint"))
    return (unsigned // divisor).to(dividend.ty), (unsigned % divisor).to(dividend.ty)


def _divide(atom: ix.Quotient | ix.Remainder, leaf: Callable[[Atom], Reg | int]) -> Reg | int:
    dividend, divisor = evaluate(atom.dividend, leaf), evaluate(atom.divisor, leaf)
    if isinstance(dividend, int) or ix.never_negative(atom.dividend):
        return divmod_unsigned(dividend, divisor)[isinstance(atom, ix.Remainder)]
    # Rounding down: for a negative n, n // d is ~(~n // d).
    sign = dividend >> (dividend.ty.bits - 1)
    quotient = sign ^ divmod_unsigned(dividend ^ sign, divisor)[0]
    return quotient if isinstance(atom, ix.Quotient) else dividend - quotient * divisor
