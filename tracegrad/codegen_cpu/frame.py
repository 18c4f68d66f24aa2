"""What generated code knows at one point of a function: where buffers lie, and the values of loop variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tracegrad.codegen_cpu.machine import Machine
from tracegrad.ir import Node
from tracegrad.ir.dtypes import BOOL, DType
from tracegrad.loops import index as ix
from tracegrad.loops.elementwise import register_type
from tracegrad.loops.index import Atom, Integer, Var
from tracegrad.loops.llvm import I64, U8, Function, Reg, Ty
from tracegrad.loops.scalars import Buffer


def memory_type(dtype: DType) -> Ty:
    return U8 if dtype == BOOL else register_type(dtype)


class Target(NamedTuple):
    """What a kernel is written for."""

    machine: Machine
    checks: list[Node]  # the program's, which it adds its own to
    repeated: bool = False  # whether it runs in a loop, and so should be fast however small it is


class Frame:
    """The code of one kernel."""

    def __init__(self, fn: Function, target: Target, addresses: dict[Buffer, Reg]) -> None:
        self.fn, self.context, self.addresses = fn, fn.args[0], addresses
        self.machine, self.checks, self.repeated = target
        self.registers: set[Buffer] = set()
        self.variables: dict[Var, Reg | int] = {}

    def atom(self, atom: Atom) -> Reg | int:
        if isinstance(atom, Var):
            return self.variables[atom]
        assert isinstance(atom, ix.Size)
        return self.fn.load(I64, self.addresses[atom.buffer])

    def integer(self, x: Integer) -> Reg | int:
        return evaluate(x, self.atom)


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
        dividend = divisor.fn.coerce(dividend, I64) if isinstance(dividend, int) else dividend
    if isinstance(dividend, int):
        return dividend // divisor, dividend % divisor
    unsigned = dividend.to(dividend.ty.of_kind("uint"))
    return (unsigned // divisor).to(I64), (unsigned % divisor).to(I64)


def _divide(atom: ix.Quotient | ix.Remainder, leaf: Callable[[Atom], Reg | int]) -> Reg | int:
    dividend, divisor = evaluate(atom.dividend, leaf), evaluate(atom.divisor, leaf)
    if isinstance(dividend, int) or ix.never_negative(atom.dividend):
        return divmod_unsigned(dividend, divisor)[isinstance(atom, ix.Remainder)]
    # Rounding down: for a negative n, n // d is ~(~n // d).
    sign = dividend >> 63
    quotient = sign ^ divmod_unsigned(dividend ^ sign, divisor)[0]
    return quotient if isinstance(atom, ix.Quotient) else dividend - quotient * divisor
