"""What a thread knows at one point of a kernel: where buffers lie, and the values of loop variables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tracegrad.codegen_ptx.plan import ALIGNMENT
from tracegrad.codegen_ptx.threads import Threads
from tracegrad.ir import Node
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import divmod_unsigned, evaluate, memory_type, plus, times
from tracegrad.loops.index import Atom, Integer, Var
from tracegrad.loops.llvm import I32, I64, Module, Reg
from tracegrad.loops.nest import Loop, Nest, outermost_cut
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Step

_MOST_FOR_32_BITS = 1 << 30  # leaves room for a counter to step past its end


class Context(NamedTuple):
    """What the kernels of one program share."""

    module: Module
    may_fail: bool  # if not, no kernel need wait to read the error record
    checks: list[Node]
    alignments: dict[Buffer, int]  # in bytes, of those that have less than the usual
    sources: dict[object, Step] | None = None  # see `generate`

    def alignment(self, buffer: Buffer) -> int:
        return self.alignments.get(buffer, ALIGNMENT)


class Axis(NamedTuple):
    """Loops that one counter runs through. If they are `cut` into rows, it runs through one row's part."""

    loops: tuple[Loop, ...]
    extent: Integer
    cut: bool = False

    @classmethod
    def of(cls, *loops: Loop) -> Axis:
        return cls(loops, ix.product(loop.extent for loop in loops))

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset(var for loop in self.loops for var in loop.variables)


def count(axes: Iterable[Axis]) -> Integer:
    return ix.product(axis.extent for axis in axes)


def cut_into(nest: Nest, rows: Integer) -> list[Axis] | None:
    """The axes of one row. The first is the cut one, even if nothing is left of it."""
    loops = nest.loops()
    if not (cut := outermost_cut(loops, rows)):
        return None
    taken, per_row = cut
    return [Axis(tuple(loops[:taken]), per_row, cut=True), *map(Axis.of, loops[taken:])]


def _fits_32_bits(buffers: Sequence[Buffer], nests: Sequence[Nest]) -> bool:
    """Indices count too: one may reach far into an array that is never stored, such as an `arange`."""
    counts = [*(buffer.size for buffer in buffers), *(nest.elements for nest in nests)]
    are_few = all(isinstance(x, int) and x < _MOST_FOR_32_BITS for x in counts)
    return are_few and all(_reach(index) < 2**31 for nest in nests for index in nest.indices())


def _reach(x: Integer) -> float:
    """A bound on an index's magnitude, or infinity if a part of it may need more than 32 bits."""

    def of_atom(atom: Atom) -> float:
        if isinstance(atom, ix.Quotient | ix.Remainder):
            dividend, divisor = _reach(atom.dividend), _reach(atom.divisor)
            if max(dividend, divisor) >= 2**31:
                return math.inf
            return divisor if isinstance(atom, ix.Remainder) else dividend / max(divisor, 1) + 1
        return math.inf if isinstance(atom, ix.Size) else max(_reach(atom.extent), 1)

    return sum(abs(factor) * math.prod(map(of_atom, monomial)) for monomial, factor in ix.terms(x).items())


class Frame:
    """A buffer that is `local` holds one row, and is addressed as if that were row 0."""

    def __init__(self, context: Context, buffers: Sequence[Buffer], nests: Sequence[Nest], threads: int) -> None:
        self.context, self.buffers = context, list(buffers)
        self.fn = Threads(context.module, len(buffers), 0, threads)
        self.addresses: dict[Buffer, Reg] = dict(zip(buffers, self.fn.addresses, strict=True))
        self.word = I32 if _fits_32_bits(buffers, nests) else I64
        self.local: dict[Buffer, int] = {}  # with their alignments
        self.registers: set[Buffer] = set()
        self.sizes: dict[Buffer, Reg] = {}
        self.row: Reg | int = 0
        self.variables: dict[Var, Reg | int] = {}
        self.in_row_zero: dict[Var, Reg | int] = {}
        if context.may_fail:
            self.fn.leave_if_failed()

    def load_sizes(self, sizes: Iterable[Buffer]) -> None:
        """Once and for all, for those that the kernel does not write."""
        self.sizes.update({size: self.size(size) for size in sizes})

    def size(self, buffer: Buffer) -> Reg:
        return self.sizes[buffer] if buffer in self.sizes else self.fn.load(I64, self.addresses[buffer]).to(self.word)

    def atom(self, atom: Atom, variables: Mapping[Var, Reg | int]) -> Reg | int:
        if isinstance(atom, Var):
            return variables[atom]
        assert isinstance(atom, ix.Size)
        return self.size(atom.buffer)

    def integer(self, x: Integer) -> Reg | int:
        return evaluate(x, lambda atom: self.atom(atom, self.variables))

    def as_word(self, x: Reg | int) -> Reg:
        return self.fn.const(self.word, x) if isinstance(x, int) else x.to(self.word)

    def element(self, buffer: Buffer, offset: Reg | int) -> Reg:
        return self.addresses[buffer].offset(offset, memory_type(buffer.dtype))

    def set(self, var: Var, value: Reg | int) -> None:
        self.variables[var] = self.in_row_zero[var] = value

    def bind(self, axes: Sequence[Axis], counter: Reg | int) -> None:
        """Sets the variables of axes that one counter runs through together, the last fastest."""
        for position, axis in reversed(list(enumerate(axes))):
            own = counter
            if position:
                counter, own = self._divided(counter, axis.extent)
            self._bind_loops(self.in_row_zero, axis.loops, own)
            if axis.cut:
                self._bind_loops(self.variables, axis.loops, plus(times(self.row, self.integer(axis.extent)), own))
            else:
                self.variables.update({var: self.in_row_zero[var] for var in axis.variables})

    def _bind_loops(self, variables: dict[Var, Reg | int], loops: Sequence[Loop], counter: Reg | int) -> None:
        for position, loop in reversed(list(enumerate(loops))):
            variables.update(dict.fromkeys(loop.variables, 0))
            variables[loop.variables[-1]] = counter
            if position:
                counter, variables[loop.variables[-1]] = self._divided(counter, loop.extent)

    def _divided(self, counter: Reg | int, extent: Integer) -> tuple[Reg | int, Reg | int]:
        return (counter, 0) if extent == 1 else divmod_unsigned(counter, self.integer(extent))
