"""What the sparse products share: their arguments, the cut of rows by stored entries, and panels of dense columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.loops.bisection import bisect
from tracegrad.loops.llvm import I32, I64, PTR, Reg, Ty

_PANELS = (8, 4, 2, 1)  # vectors


class Arguments(Words):
    INDICES = 0
    INDPTR = 1
    A = 2
    B = 3
    RESULT = 4
    ENTRIES = 5
    ROWS = 6  # that `indptr` describes
    RESULT_ROWS = 7
    WIDTH = 8  # of the dense operands


def multiply_add(a: Reg, b: Reg, total: Reg) -> Reg:
    return a.fn.intrinsic("fmuladd", a, b, total) if a.ty.kind == "float" else a * b + total


def lane_sum(x: Reg) -> Reg:
    while (half := x.ty.lanes // 2) > 0:
        x = x.shuffle(range(half)) + x.shuffle(range(half, 2 * half))
    return x


class Panel(NamedTuple):
    """Some adjacent dense columns: so many `vectors` from `start`, under a `mask` if they are the last few."""

    start: Reg | int
    vector: Ty
    vectors: int
    mask: Reg | None = None

    def addresses(self, row: Reg) -> list[Reg]:
        first = row.offset(self.start, self.vector)
        return [first.offset(i * self.vector.lanes, self.vector) for i in range(self.vectors)]

    def load(self, row: Reg) -> list[Reg]:
        return [row.fn.load(self.vector, address, self.mask) for address in self.addresses(row)]

    def store(self, values: list[Reg], row: Reg) -> None:
        for value, address in zip(values, self.addresses(row), strict=True):
            row.fn.store(value, address, self.mask)


class Problem:
    """One call's arguments, in the function that is being written."""

    def __init__(self, arguments: Reg, element: Ty, index: Ty, machine: Machine) -> None:
        self.fn, self.element, self.index = arguments.fn, element, index
        self.vector = element.vector(machine.vector_bytes // element.bytes)
        self.indices, self.indptr, self.a, self.b, self.result = (x.load(arguments, PTR) for x in list(Arguments)[:5])
        self.entries, self.rows, self.result_rows, self.width = (x.load(arguments) for x in list(Arguments)[5:])

    def column(self, entry: Reg) -> Reg:
        return self.fn.load(self.index, self.indices.offset(entry, self.index)).to(I64)

    def columns(self, entry: Reg, count: int) -> list[Reg]:
        """Those of some adjacent entries, read a word at a time."""
        if self.index is I64:
            return [self.column(entry + i) for i in range(count)]
        first = self.indices.offset(entry, self.index)
        words = [self.fn.load(I64, first.offset(i, I64)) for i in range(count // 2)]
        return [half for word in words for half in (word & 0xFFFFFFFF, word >> 32)]

    def pointer(self, row: Reg) -> Reg:
        return self.fn.load(self.index, self.indptr.offset(row, self.index)).to(I64)

    def value(self, entry: Reg) -> Reg:
        return self.fn.load(self.element, self.a.offset(entry, self.element))

    def row(self, matrix: Reg, row: Reg) -> Reg:
        return matrix.offset(row * self.width, self.element)

    def nanoseconds(self) -> Reg:
        return (self.entries + self.rows) * (1 + self.width * self.element.bytes // 32)

    def share(self, part: Reg, parts: Reg) -> tuple[Reg, Reg]:
        """The rows of one of some parts that have about as many entries and rows each."""
        each = (self.entries + self.rows) // parts + 1

        def first_row(number: Reg) -> Reg:
            return bisect(self.fn, 0, self.rows, lambda row: self.pointer(row) + row < number * each)

        return first_row(part), first_row(part + 1)

    def first_lanes(self, count: Reg) -> Reg:
        lanes = self.vector.lanes
        return self.fn.constants(I32, range(lanes)) < self.fn.minimum(count, lanes).to(I32)

    def for_panels(self, write: Callable[[Panel], None]) -> None:
        """Covers the dense columns, the widest panels first."""
        fn, done = self.fn, self.fn.const(I64, 0)
        for count in _PANELS:
            step = count * self.vector.lanes
            stop = self.width & -step
            with fn.loop(done, stop, step) as start:
                write(Panel(start, self.vector, count))
            done = stop
        with fn.when(done < self.width):
            write(Panel(done, self.vector, 1, self.first_lanes(self.width - done)))
