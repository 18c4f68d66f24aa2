"""The sizes of tiles and blocks for one element type on one machine, and the strided matrices they are cut from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tracegrad.codegen_cpu.machine import Machine, l2_bytes
from tracegrad.loops.llvm import I32, I64, PTR, U64, Reg, Ty

LINE_BYTES = 64
TILE_ROWS = 6  # few enough to be read in place: each takes an address register and, at worst, one way of L1
MATRIX_PARAMETERS = (PTR, I64, I64)


@dataclass(frozen=True)
class Geometry:
    element: Ty
    machine: Machine

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.element.bytes

    @property
    def vector(self) -> Ty:
        return self.element.vector(self.lanes)

    @property
    def line(self) -> int:
        """The elements in a cache line."""
        return LINE_BYTES // self.element.bytes

    @property
    def panel_vectors(self) -> int:
        return self.machine.panel_vectors

    @property
    def panel_columns(self) -> int:
        return self.panel_vectors * self.lanes

    @property
    def l2_elements(self) -> int:
        """How much one operand may keep in the L2 cache: about half of it."""
        return min(max(l2_bytes() // 2, 256 << 10), 1 << 20) // self.element.bytes

    def spaced(self, count: Reg) -> Reg:
        """Room for this many elements in an odd number of cache lines, which spreads rows over the cache's sets."""
        return round_up(count, self.line) | self.line

    def mask(self, count: Reg) -> Reg:
        """Selects the first `count` lanes."""
        return count.fn.constants(I32, range(self.lanes)) < count.to(I32)


@dataclass(frozen=True)
class Matrix:
    """An address with the strides, in elements, from one row and from one column to the next."""

    element: Ty
    address: Reg
    row_stride: Reg
    column_stride: Reg

    @staticmethod
    def of_rows(element: Ty, address: Reg, row_stride: Reg) -> Matrix:
        return Matrix(element, address, row_stride, address.fn.const(I64, 1))

    @property
    def arguments(self) -> tuple[Reg, Reg, Reg]:
        return self.address, self.row_stride, self.column_stride

    @property
    def transposed(self) -> Matrix:
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)

    def from_row(self, row: Reg | int) -> Matrix:
        return replace(self, address=self.address.offset(row * self.row_stride, self.element))

    def from_column(self, column: Reg | int) -> Matrix:
        return replace(self, address=self.address.offset(column * self.column_stride, self.element))

    def unless(self, condition: Reg, other: Matrix) -> Matrix:
        pairs = zip(other.arguments, self.arguments, strict=True)
        return Matrix(self.element, *(condition.fn.select(condition, *pair) for pair in pairs))


def divide(count: Reg, size: Reg | int) -> Reg:
    """Counts are never negative, and unsigned division takes less code."""
    if isinstance(size, int) and size.bit_count() == 1:
        return count >> (size.bit_length() - 1)  # which unoptimised code would not find
    return (count.to(U64) // size).to(I64)


def divide_with_rest(count: Reg, size: Reg) -> tuple[Reg, Reg]:
    quotient = divide(count, size)
    return quotient, count - quotient * size


def divide_up(count: Reg, size: Reg | int) -> Reg:
    return divide(count + (size - 1), size)


def round_up(count: Reg, size: Reg | int) -> Reg:
    return divide_up(count, size) * size
