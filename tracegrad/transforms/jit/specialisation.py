"""A jitted function as it was traced for one kind of arguments: how Python runs it, and how the native entry does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from tracegrad import tree
from tracegrad.configuration import config
from tracegrad.cuda.array import DeviceArray
from tracegrad.cuda.devices import Device
from tracegrad.ir import Graph
from tracegrad.runtime import captures, watches
from tracegrad.runtime.residence import by_way_of_host, on_host
from tracegrad.trace import Form, Path, Recording, as_array, call, user_errors
from tracegrad.trace.inspection import Subject, inspector
from tracegrad.trace.recording import HOLE, delivered, in_forms
from tracegrad.trace.stack import innermost
from tracegrad.transforms.jit import settings
from tracegrad.transforms.jit.arguments import Arguments
from tracegrad.transforms.jit.changes import Changes
from tracegrad.transforms.jit.selection import Selection
from tracegrad.transforms.jit.state import State, StateChanged

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.entry import Register, Spare, Table, TableWriter
    from tracegrad.runtime.executable import Executable
    from tracegrad.runtime.gpu.executable import GpuExecutable


class Specialisation:
    """Valid while its watches hold and its state fits. The inputs are the arguments, the captures and the state."""

    def __init__(
        self,
        program: Executable | GpuExecutable | Graph,
        device: Device | None,
        settings_key: str,
        recording: Recording,
        path: Path,
        watches: list[watches.Watch],
        captures: list[captures.Capture],
        state: State,
    ) -> None:
        self.program, self.watches, self.captures, self.state = program, watches, captures, state
        self.results, self.forms, self.answers = recording.results, recording.forms, path.answers
        self.changes = Changes.of(recording)
        self.device, self.settings_key = device, settings_key
        self.table: Table | None = None
        self.last_used = 0
        self.subject: Subject | None = None  # kept only if it was traced in a debugging block

    def check(self) -> list[Any] | None:
        """If it is valid: the objects that must stay alive while it runs."""
        watched, cells = watches.check(self.watches), self.state.cells()
        return None if watched is None or cells is None else [*watched, *cells]

    def reads_gpu(self, arguments: Arguments) -> bool:
        return DeviceArray in map(type, [*arguments.values, *(capture() for capture in self.captures)])

    def run(self, values: Sequence[Any]) -> Any:
        arrays = [value if type(value) in (np.ndarray, DeviceArray) else as_array(value) for value in values]
        captured = [capture() for capture in self.captures]

        def outputs_from(state: list[np.ndarray]) -> list[Any]:
            if self.changes:
                self.changes.require_possible([*values, *captured, *state])
            if self.subject and (inspect := inspector.get()):
                outputs = inspect(self.subject, [*arrays, *captured, *state], self._outputs)
                return delivered(outputs, self.device, self.forms)
            return self._outputs([*arrays, *captured, *state])

        outputs = self.state.around(outputs_from)
        self.changes.carry_out(values, outputs)
        return self.results.fill(outputs)

    def _outputs(self, arrays: list[np.ndarray]) -> list[Any]:
        if not isinstance(self.program, Graph):
            return in_forms(self.program(arrays), self.forms)
        interpreted = partial(call, self.program, forms=self.forms)
        return by_way_of_host(interpreted, self.device)(arrays) if self.device else interpreted([*map(on_host, arrays)])

    def _write_assumptions(self, table: TableWriter, any_mode: bool) -> None:
        table.require_unset(innermost)
        watches.Equal(self.settings_key).write(table, table.entry(table.constant(settings.current), "key"), ())
        if not any_mode:
            watches.Equal("compile").write(table, table.entry(table.constant(vars(config)), "mode"), ())
        watches.write(self.watches, table)

    def write_gpu_table(self, arguments: Arguments, any_mode: bool) -> Table:
        """The native entry only recognises the call. Python queues the work."""
        from tracegrad.codegen_cpu.entry import TableWriter

        table = TableWriter(arguments.positional, arguments.keywords)
        leaves, values_of = arguments.write_for_gpu(table)
        self._write_assumptions(table, any_mode)
        boxed = table.apply(partial(_run_if_suited, weakref.ref(self), values_of), leaves)
        table.require_type(boxed, tuple)
        return table.finish(table.element(boxed, 0))

    def write_table(self, executable: Executable, arguments: Arguments, donated: Selection, any_mode: bool) -> Table:
        from tracegrad.codegen_cpu.entry import TableWriter

        table = TableWriter(arguments.positional, arguments.keywords)
        bindings, arrays, gifts = arguments.write(table, donated)
        self._write_assumptions(table, any_mode)
        bindings += [captures.binding(table, capture) for capture in self.captures]
        cells, state = self.state.write_reads(table)
        bindings += [partial(table.bind_array, source=array) for array in state]

        self.changes.write_checks(table, arrays, len(arguments.values), self.captures, state)
        gifts = {} if self.changes else gifts

        pairs = zip(self.forms, executable.outputs, strict=True)
        as_scalar = [form is not Form.ARRAY and not type.shape for form, type in pairs]
        spares = self._spares(executable, gifts, state, as_scalar)
        outputs = executable.write_call(table, bindings, as_scalar, spares, misses=True)
        count = len(outputs) - len(self.state.written)
        self.state.write_stores(table, cells, outputs[count:])
        self.changes.write_stores(table, arrays, outputs[:count])
        return table.finish(self._write_result(table, outputs[: count - len(self.changes.positions)]))

    def _spares(
        self, executable: Executable, gifts: Mapping[int, Register], state: list[Register], as_scalar: list[bool]
    ) -> dict[int, Spare]:
        """By output. A result may take a donated argument, and a cell's new contents its old ones: never crosswise."""
        from tracegrad.codegen_cpu.entry import Spare

        first_cell, first_write = len(executable.inputs) - len(state), len(as_scalar) - len(self.state.written)
        updates = {(first_cell + cell, output) for output, cell in enumerate(self.state.written, first_write)}
        unused, spares = dict(gifts), {}
        for slot, output in executable.overwritable:
            if (slot, output) in updates:
                spares[output] = Spare(slot, state[slot - first_cell], is_state=True)
            elif slot in unused and output < first_write and output not in spares and not as_scalar[output]:
                spares[output] = Spare(slot, unused.pop(slot), is_state=False)
        return spares

    def _write_result(self, table: TableWriter, outputs: list[Register]) -> Register:
        if not _is_built_natively(self.results.structure):
            return table.apply(self.results.fill, table.sequence(list, outputs))
        remaining = iter(outputs)
        leaves = (next(remaining) if leaf is HOLE else table.constant(leaf) for leaf in self.results.leaves)
        return _build(table, self.results.structure, leaves)


def _run_if_suited(weak: weakref.ref[Specialisation], values_of: Callable[..., Any], leaves: list[Any]) -> Any:
    """The result in a tuple, or None."""
    with user_errors(), suppress(StateChanged):
        if (specialisation := weak()) and (values := values_of(leaves)) is not None:
            return (specialisation.run(values),)
    return None


def _is_built_natively(structure: tree.Structure) -> bool:
    return structure.kind in (None, NoneType, tuple, list, dict) and all(map(_is_built_natively, structure.children))


def _build(table: TableWriter, structure: tree.Structure, leaves: Iterator[Register]) -> Register:
    if structure.kind is None:
        return next(leaves)
    if structure.kind is NoneType:
        return table.constant(None)
    parts = [_build(table, child, leaves) for child in structure.children]
    if structure.kind is not dict:
        return table.sequence(structure.kind, parts)
    keys = structure.data[0]
    by_key = dict(zip(tree.leaf_order(keys), parts, strict=True))
    return table.dictionary({key: by_key[key] for key in keys})
