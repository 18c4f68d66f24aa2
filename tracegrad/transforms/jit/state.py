"""The cells that a specialisation uses. Their arrays are hidden inputs, and those that it writes are hidden outputs.

A call that writes keeps all its cells locked until it has stored them. One that only reads lets go once it has them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tracegrad.ir import Type
from tracegrad.runtime.watches import OnDeath
from tracegrad.trace import Cell
from tracegrad.trace.cells import locked, locks_of, store, substitutes

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.entry import Register, TableWriter


class StateChanged(Exception):
    """Another thread has reshaped a cell since the specialisation was chosen."""


class State:
    """Holds its cells weakly. `written` has the positions among them of those that the last outputs replace."""

    def __init__(self, cells: Mapping[Cell, Type], writes: Sequence[Any], on_death: OnDeath) -> None:
        positions = {cell: position for position, cell in enumerate(cells)}
        self.written = [positions[cell] for cell in writes if isinstance(cell, Cell)]
        self._cells = [weakref.ref(cell, on_death) for cell in cells]
        self._types = list(cells.values())
        self._locks = locks_of(cells)

    def cells(self) -> list[Cell] | None:
        """None if one has died, or no longer has the dtype and shape that were traced."""
        cells = [cell for weak in self._cells if (cell := weak()) is not None]
        return cells if self._fits([cell.array for cell in cells]) else None

    def _fits(self, arrays: Sequence[np.ndarray]) -> bool:
        return [(array.dtype, array.shape) for array in arrays] == self._types

    def around(self, run: Callable[[list[np.ndarray]], list[Any]]) -> list[Any]:
        """Calls `run` with the cells' arrays, stores its last outputs, and gives the others."""
        if not self._cells:
            return run([])
        cells = [cell for weak in self._cells if (cell := weak()) is not None]
        with locked(cells):
            arrays = [cell.array for cell in cells]
            if not self._fits(arrays):
                raise StateChanged
            if self.written:
                outputs = run(arrays)
                count = len(outputs) - len(self.written)
                news = zip((cells[position] for position in self.written), outputs[count:], strict=True)
                store({cell: cell.kept(new) for cell, new in news})
                return outputs[:count]
        return run(arrays)

    def write_reads(self, table: TableWriter) -> tuple[list[Register], list[Register]]:
        """Adds the steps that lock, read and check the cells. Gives the registers of the cells and of their arrays."""
        if not self._cells:
            return [], []
        table.require_unset(substitutes)
        cells = [table.referent(weak) for weak in self._cells]
        table.lock(self._locks)
        arrays = [table.attribute(cell, "contents") for cell in cells]
        if not self.written:
            table.unlock()
        for array, (dtype, shape) in zip(arrays, self._types, strict=True):
            table.require_type(array, np.ndarray)
            table.require_layout(array, dtype, shape)  # type: ignore[arg-type]
        return cells, arrays

    def write_stores(self, table: TableWriter, cells: Sequence[Register], arrays: Sequence[Register]) -> None:
        for position, array in zip(self.written, arrays, strict=True):
            table.set_attribute(cells[position], "contents", array)
        if self.written:
            table.unlock()
