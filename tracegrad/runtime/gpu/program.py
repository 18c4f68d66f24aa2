"""A plan that is loaded on a device: a function from arrays to new device arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tracegrad.codegen_ptx.plan import ALIGNMENT, MessageCall, Plan
from tracegrad.codegen_ptx.target import cached_ptx
from tracegrad.configuration import config
from tracegrad.cuda import transfers
from tracegrad.cuda.array import DeviceArray, moved
from tracegrad.cuda.contents import Contents
from tracegrad.cuda.devices import Device
from tracegrad.cuda.modules import Kernel, Module
from tracegrad.cuda.streams import Stream
from tracegrad.ir.dtypes import INT64
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import all_steps
from tracegrad.runtime.gpu.journal import Journal
from tracegrad.runtime.gpu.layout import Layout, aligned, fixed_launches
from tracegrad.runtime.gpu.library_calls import LibraryCalls
from tracegrad.runtime.gpu.memory import RECORD_BYTES, Memory
from tracegrad.runtime.gpu.outputs import FixedOutputs
from tracegrad.runtime.gpu.replay import MOST_LAUNCHES, Lodgings, Replays
from tracegrad.runtime.gpu.steps import Run

_SMALL = 1 << 16  # bytes; host arrays up to this size travel together
_NO_LODGINGS = Lodgings({}, 0)


class _Kernels(dict[str, Kernel]):
    def __init__(self, module: Module | None) -> None:
        self._module = module

    def __missing__(self, name: str) -> Kernel:
        assert self._module
        return self.setdefault(name, self._module.kernel(name))


def _packed(arrays: Iterable[np.ndarray]) -> tuple[np.ndarray, list[int]]:
    """Their bytes, and where each starts."""
    data, offsets = bytearray(), []
    for array in arrays:
        offsets.append(len(data))
        data += array.tobytes() + bytes(-array.nbytes % ALIGNMENT)
    return np.frombuffer(data, np.uint8), offsets


class Program:
    """The caller vouches for the types of the arrays. Threads may share it, since each call has its own memory."""

    def __init__(self, plan: Plan, device: Device, cudnn: str, title: str | None = "kernels") -> None:
        self.device = device
        self.library_calls = LibraryCalls(plan.steps, device, cudnn)
        self._layout, self._messages = Layout(plan), None
        if any(isinstance(step, MessageCall) for step in all_steps(plan.steps)):
            from tracegrad.runtime.gpu.messages import Messages

            self._messages = Messages(plan)
        ptx, self.is_from_disk = cached_ptx(plan.module, device.architecture, title) if plan.steps else ("", False)
        self._kernels = _Kernels(Module(device, ptx) if plan.steps else None)
        self._inputs, self._checks = plan.inputs, plan.checks
        self._dtypes = {x: plan.complex_dtypes.get(x, x.dtype) for x in (*plan.inputs, *plan.outputs)}
        self._outputs = list(zip(plan.outputs, plan.output_shapes, strict=True))
        self._numbers = [slot for slot, buffer in enumerate(plan.inputs) if (buffer.dtype, buffer.shape) == (INT64, ())]
        self._constants, self._constant_addresses = self._load_constants(plan.constants)

        self._fixed = FixedOutputs(plan.outputs)
        self._slots = [*plan.inputs, *self._fixed.buffers]

        launches, sizes = fixed_launches(plan.steps), [buffer.bytes for buffer in self._slots]
        dims = [dim for shape in plan.output_shapes for dim in shape]
        is_static = launches is not None and all(isinstance(number, int) for number in (*sizes, *dims))
        self._replays = None
        if is_static and launches and 1 < launches <= MOST_LAUNCHES:
            self._replays = Replays(sizes, len(plan.inputs), launches)  # type: ignore[arg-type]

    def _load_constants(self, buffers: list[Buffer]) -> tuple[Contents, dict[Buffer, int]]:
        """Before them is the error record of a program that has no checks."""
        arrays = [np.asarray(buffer.data, buffer.dtype) for buffer in buffers]
        data, (_, *offsets) = _packed([np.zeros(RECORD_BYTES, np.uint8), *arrays])
        contents = Contents.allocate(self.device.stream, data.nbytes)
        transfers.upload(contents.stream, contents.address, data)
        return contents, {buffer: contents.address + offset for buffer, offset in zip(buffers, offsets, strict=True)}

    def __call__(self, arrays: Sequence[Any], journal: Journal | None = None) -> list[DeviceArray]:
        """Returns once the work is queued, unless it has checks, whose verdict it waits for. May raise `Declined`."""
        device, replays, allow_tf32 = self.device, self._replays, config.allow_tf32
        stream, prepared = device.stream, self.library_calls.prepare(allow_tf32)
        addresses, residents, small = self._gather(arrays, stream)
        blocks = self._fixed.allocate(stream)
        addresses += [block.address for block in blocks]

        # The workspace holds the arena, the error record, cuDNN's scratch, the lodgings, and the small host arrays.
        lodgings = replays.lodgings if replays else _NO_LODGINGS
        to_scratch = self._layout.arena_bytes + (aligned(RECORD_BYTES) if self._checks else 0)
        to_lodgings = to_scratch + prepared.workspace_bytes
        to_small = to_lodgings + lodgings.nbytes
        data, offsets = _packed(small.values()) if small else (None, [])
        nbytes = to_small + (0 if data is None else data.nbytes)
        workspace = device.pool.allocate(nbytes, stream) if nbytes else None
        arena = workspace.address if workspace else 0
        for slot, offset in zip(small, offsets, strict=True):
            addresses[slot] = arena + to_small + offset
        if data is not None:
            transfers.upload(stream, arena + to_small, data)

        zeros = self._constants.read_on(stream)
        record = arena + self._layout.arena_bytes if self._checks else zeros
        memory = Memory(self._layout, stream, arena, record)
        memory.known.update((self._inputs[slot], int(small[slot])) for slot in self._numbers if slot in small)

        def issue(addresses: Sequence[int]) -> None:
            memory.addresses.update(self._constant_addresses)
            memory.addresses.update(zip(self._slots, addresses, strict=True))
            if self._checks:
                transfers.memset(stream, record, 0, RECORD_BYTES)
            call_library = partial(self.library_calls.run, prepared, arena + to_scratch)
            communicate = partial(self._messages.run, self._sent_so_far(journal)) if self._messages else None
            run = self._new_run(memory, self._kernels, allow_tf32, call_library, journal, communicate)
            run.block(self._layout.stages)

        try:
            if replays:
                replays.run(stream, addresses, lodgings, arena + to_lodgings, (arena, allow_tf32), issue)
            else:
                issue(addresses)
        finally:
            for contents in residents:
                if contents.partner is not None:
                    contents.hand_back(stream)
        if self._checks:
            memory.wait()
        memory.blocks.update(zip(self._fixed.buffers, blocks, strict=True))
        return [self._result(memory, buffer, shape) for buffer, shape in self._outputs]

    def _sent_so_far(self, journal: Journal | None) -> Journal | None:
        return journal

    def _new_run(self, *parts: Any) -> Run:
        return Run(*parts)

    def _gather(self, arrays: Sequence[Any], stream: Stream) -> tuple[list[int], list[Contents], dict[int, np.ndarray]]:
        """The address of each, the memory of those on the device, and by slot those that are still to be sent."""
        addresses, residents, small = [], [], {}
        for slot, array in enumerate(arrays):
            if type(array) is not DeviceArray and array.nbytes <= _SMALL:
                small[slot] = array.astype(self._dtypes[self._inputs[slot]], copy=False)
                addresses.append(0)
            else:
                residents.append(moved(array, self.device).contents)
                addresses.append(residents[-1].read_on(stream))
        return addresses, residents, small

    def _result(self, memory: Memory, buffer: Buffer, shape: tuple[Any, ...]) -> DeviceArray:
        if buffer not in memory.blocks:  # an empty output has no step
            memory.place([buffer])
        block = memory.blocks[buffer]
        return DeviceArray(Contents(block, block.address, memory.stream), self._dtypes[buffer], memory.shape(shape))
