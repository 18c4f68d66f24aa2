"""What generated code knows at one point of a function: where buffers lie, and the values of loop variables."""

from __future__ import annotations

from typing import NamedTuple

from tracegrad.codegen_cpu.machine import Machine
from tracegrad.ir import Node
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import evaluate
from tracegrad.loops.index import Atom, Integer, Var
from tracegrad.loops.llvm import I64, Function, Reg
from tracegrad.loops.scalars import Buffer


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
