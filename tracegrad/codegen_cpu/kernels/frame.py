"""What generated code knows at one point of a function: where buffers lie, and the values of loop variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tracegrad.codegen_cpu.machine import Machine
from tracegrad.ir import Node
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import evaluate
from tracegrad.loops.index import Atom, Integer, Var
from tracegrad.loops.llvm import F64, I64, Function, Reg
from tracegrad.loops.scalars import Buffer

LARGEST = 2**62  # sizes and estimates are cut off here, so that the sum of two does not wrap
_BEYOND_MEMORY = 2.0**60


class Target(NamedTuple):
    """What a kernel is written for."""

    machine: Machine
    checks: list[Node]  # the program's, which it adds its own to
    repeated: bool = False  # whether it runs in a loop, and so should be fast however small it is
    is_spread: bool = False  # whether other threads run other steps of that loop


class Frame:
    """The code of one kernel."""

    def __init__(self, fn: Function, target: Target, addresses: dict[Buffer, Reg]) -> None:
        self.fn, self.context, self.addresses = fn, fn.args[0], addresses
        self.machine, self.checks, self.repeated, _ = target
        self.is_inline = True  # in the program's own function, whose registers it shares
        self.registers: set[Buffer] = set()
        self.variables: dict[Var, Reg | int] = {}
        self.sizes: dict[Buffer, Reg] = {}  # loaded ahead, since LLVM would not move a load out of a loop

    def atom(self, atom: Atom) -> Reg | int:
        if isinstance(atom, Var):
            return self.variables[atom]
        assert isinstance(atom, ix.Size)
        return self.sizes[atom.buffer] if atom.buffer in self.sizes else self.fn.load(I64, self.addresses[atom.buffer])

    def integer(self, x: Integer) -> Reg | int:
        return evaluate(x, self.atom)


def saturated(fn: Function, x: Integer, leaf: Callable[[Atom], Reg | int]) -> Reg:
    """A count of elements, bytes or work, which does not wrap around where it is too large to be real."""
    total = fn.const(F64, 0)
    for monomial, coefficient in ix.terms(x).items():
        term = fn.const(F64, float(min(coefficient, _BEYOND_MEMORY)))
        for atom in monomial:
            term = term * fn.coerce(leaf(atom), I64).to(F64)
        total = total + term
    return fn.maximum(fn.minimum(total, _BEYOND_MEMORY), -1).to(I64)
