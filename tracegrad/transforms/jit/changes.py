"""The arguments that a specialisation writes to. Their new contents are hidden outputs, copied back after the run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.runtime.captures import Capture
from tracegrad.trace import Recording
from tracegrad.trace.layout import UNCERTAIN, has_c_order
from tracegrad.trace.write_back import Argument, require_writable

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.entry import Register, TableWriter


class Changes(NamedTuple):
    """Arguments go by their positions among the inputs. Some must lie in C order, for a reshape to be what it was."""

    positions: list[int]
    in_c_order: tuple[tuple[int, bool], ...]

    @classmethod
    def of(cls, recording: Recording) -> Changes:
        return cls([x.position for x in recording.writes if isinstance(x, Argument)], recording.in_c_order)

    def __bool__(self) -> bool:
        return bool(self.positions or self.in_c_order)

    def require_possible(self, inputs: Sequence[Any]) -> None:
        for position in self.positions:
            require_writable(inputs[position], [*inputs[:position], *inputs[position + 1 :]])
        if not all(has_c_order(np.asarray(inputs[position]), dense) for position, dense in self.in_c_order):
            raise UnsupportedError(UNCERTAIN)

    def carry_out(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for position, new in zip(self.positions, outputs[len(outputs) - len(self.positions) :], strict=True):
            inputs[position][...] = new

    def write_checks(
        self,
        table: TableWriter,
        arrays: Mapping[int, Register],
        count: int,
        captures: Sequence[Capture],
        state: Sequence[Register],
    ) -> None:
        """Of `count` arguments, these are the `arrays`. A call that cannot be made is left to Python, to explain."""

        def is_possible(inputs: list[Any]) -> bool:
            try:
                self.require_possible([*inputs, *(capture() for capture in captures)])
            except (ValueError, UnsupportedError):
                return False
            return True

        if self:
            nothing = table.constant(None)
            inputs = table.sequence(list, [*(arrays.get(position, nothing) for position in range(count)), *state])
            table.require_value(table.apply(is_possible, inputs), True)

    def write_stores(self, table: TableWriter, arrays: Mapping[int, Register], outputs: Sequence[Register]) -> None:
        for position, new in zip(self.positions, outputs[len(outputs) - len(self.positions) :], strict=True):
            table.overwrite(arrays[position], new)
