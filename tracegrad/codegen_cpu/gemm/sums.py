"""One tile of a product, whose sums stay in registers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tracegrad.codegen_cpu.gemm.geometry import Geometry
from tracegrad.loops.llvm import Function, Reg, Variable


class Sums:
    def __init__(self, fn: Function, geometry: Geometry, height: int, vectors: int) -> None:
        self.fn, self.geometry = fn, geometry
        self.columns = range(0, vectors * geometry.lanes, geometry.lanes)
        self._rows = [[fn.variable(geometry.vector, 0) for _ in self.columns] for _ in range(height)]

    def load_row(self, row: Reg) -> list[Reg]:
        return [
            self.fn.load(self.geometry.vector, row.offset(column, self.geometry.element)) for column in self.columns
        ]

    def add_products(self, a_column: Iterable[Reg], b_vectors: Sequence[Reg]) -> None:
        """`a_column` has the address of an element for each of the first rows."""
        self.add_steps([(a_column, b_vectors)])

    def add_steps(self, steps: Iterable[tuple[Iterable[Reg], Sequence[Reg]]]) -> None:
        """`add_products` several times, in fewer lines."""
        sums: dict[Variable, Reg] = {}
        for a_column, b_vectors in steps:
            for address, totals in zip(a_column, self._rows, strict=False):
                factor = self.fn.load(self.geometry.element, address).splat(self.geometry.lanes)
                for total, b_vector in zip(totals, b_vectors, strict=True):
                    before = sums[total] if total in sums else total.get()
                    sums[total] = self.fn.intrinsic("fmuladd", factor, b_vector, before)
        for total, value in sums.items():
            total.set(value)

    def repeat_row(self, row: int) -> None:
        """Gives its sums to the rows below it."""
        for totals in self._rows[row + 1 :]:
            for total, original in zip(totals, self._rows[row], strict=True):
                total.set(original.get())

    def store(self, c_rows: Sequence[Reg], accumulates: Reg, last_mask: Reg | None = None) -> None:
        fn, geometry = self.fn, self.geometry
        masks = [*[None] * (len(self.columns) - 1), last_mask]
        c_vectors = [
            (total, row.offset(column, geometry.element), mask)
            for row, totals in zip(c_rows, self._rows, strict=True)
            for total, column, mask in zip(totals, self.columns, masks, strict=True)
        ]
        with fn.when(accumulates):
            for total, address, mask in c_vectors:
                total.set(total.get() + fn.load(geometry.vector, address, mask))
        for total, address, mask in c_vectors:
            fn.store(total.get(), address, mask)
