"""Puts a plan's steps on a stream. The host drives the loops and branches, and the data stays on the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tracegrad.codegen_ptx.plan import Launch, MessageCall, Routine, UserLaunch
from tracegrad.cuda import transfers
from tracegrad.cuda.modules import Kernel
from tracegrad.errors import locate
from tracegrad.ir import Type
from tracegrad.ir.interpreter import run_on_host
from tracegrad.loops.steps import Branch, HostCall, LibraryCall, Product, Repeat, Rows
from tracegrad.ops.foreign import argument_count
from tracegrad.runtime.gpu.journal import Journal
from tracegrad.runtime.gpu.layout import Stage, numbers
from tracegrad.runtime.gpu.memory import Memory
from tracegrad.runtime.gpu.products import multiply


class Run:
    def __init__(
        self,
        memory: Memory,
        kernels: Mapping[str, Kernel],
        allow_tf32: bool,
        call_library: Callable[[Memory, LibraryCall], None],
        journal: Journal | None,
        communicate: Callable[[Memory, MessageCall], None] | None = None,
    ) -> None:
        self._call_library, self._journal, self._communicate = call_library, journal, communicate
        self._memory, self._stream, self._kernels, self._allow_tf32 = memory, memory.stream, kernels, allow_tf32

    def block(self, stages: Sequence[Stage]) -> None:
        memory = self._memory
        for step, born, dead, blocks, is_fixed in stages:
            memory.place(born)
            if not is_fixed and isinstance(step, Product | Repeat | LibraryCall):
                memory.vouch_for((step, memory.shape(numbers(step))))
            self._step(step, blocks)
            memory.release(dead)

    def _step(self, step: Any, blocks: Sequence[Sequence[Stage]]) -> None:
        memory = self._memory
        if isinstance(step, Launch):
            self._launch(step)
        elif isinstance(step, Product):
            multiply(memory, step, self._allow_tf32)
        elif isinstance(step, Routine):
            for launch in step.launches(memory.integer):
                self._launch(launch)
        elif isinstance(step, Branch):
            chosen = memory.read(step.index) if len(blocks) > 1 else 0  # a checkpoint is a branch with one block
            self.block(blocks[min(max(chosen, 0), len(blocks) - 1)])
        elif isinstance(step, Repeat):
            self._repeat(step, *blocks)
        elif isinstance(step, UserLaunch):
            self._launch_users(step)
        elif isinstance(step, MessageCall):
            assert self._communicate
            self._communicate(memory, step)
        elif isinstance(step, LibraryCall):
            self._call_library(memory, step)
        else:
            memory.wait()
            self._upload(step, self._call_host(step, self._download(step)))

    def _launch(self, launch: Launch) -> None:
        memory = self._memory
        addresses = map(memory.addresses.__getitem__, launch.buffers)
        arguments = [memory.record, *addresses, *map(memory.integer, launch.integers)]
        blocks = launch.blocks(memory.integer(launch.items))
        self._kernels[launch.name].launch(self._stream, blocks, launch.threads, arguments)

    def _launch_users(self, call: UserLaunch) -> None:
        memory, node = self._memory, call.node
        count = argument_count(node.inputs, node.params["results"])
        addresses = [memory.addresses[buffer] for buffer in (*call.operands[:count], *call.results)]
        arrays = zip((*node.inputs[:count], *node.outputs), (*call.shapes[:count], *call.result_shapes), strict=True)
        types = [Type(value.dtype, memory.shape(shape)) for value, shape in arrays]
        try:
            node.params["function"].launch(self._stream, memory.record, addresses, types[:count], types[count:])
        except Exception as error:
            locate(error, str(node.origin))
            raise

    def _repeat(self, loop: Repeat, body: Sequence[Stage]) -> None:
        memory, at = self._memory, self._memory.addresses
        length, done, capacity = memory.integer(loop.length), 0, 0
        turns = [(at[carry.result], at[carry.result if carry.in_place else carry.next]) for carry in loop.carries]
        rows = [(whole, row, memory.integer(row.bytes)) for whole, row in (*loop.reads, *loop.writes)]
        tape = loop.writes if loop.stop else []
        self._grow(tape, 0, 0)
        while done < length:
            if tape and done == capacity:
                capacity = min(max(2 * done, 1), length)
                self._grow(tape, done, capacity)
            position = length - 1 - done if loop.reverse else done
            for whole, row, nbytes in rows:
                memory.bind(row, at[whole] + position * nbytes)
            for carry, turn in zip(loop.carries, turns, strict=True):
                memory.bind(carry.current, turn[done % 2])
                memory.bind(carry.next, turn[1 - done % 2])
            if loop.stop:
                memory.known.pop(loop.stop, None)
            self.block(body)
            done += 1
            if loop.stop and memory.read(loop.stop):
                break
        for carry, (result, spare) in zip(loop.carries, turns, strict=True):
            memory.known.pop(carry.result, None)
            if done % 2 and not carry.in_place:
                transfers.copy(self._stream, result, spare, memory.integer(carry.current.bytes))
        if loop.count:
            memory.write(loop.count, done)

    def _grow(self, tape: Sequence[Rows], filled: int, capacity: int) -> None:
        memory = self._memory
        for whole, row in tape:
            old = memory.blocks.get(whole)
            memory.allocate(whole, (capacity, *memory.shape(row.shape)))
            if old:
                transfers.copy(self._stream, memory.addresses[whole], old.address, filled * memory.integer(row.bytes))

    def _download(self, call: HostCall) -> list[np.ndarray]:
        memory, values = self._memory, call.node.inputs
        operands = [np.empty(memory.shape(shape), x.dtype) for x, shape in zip(values, call.shapes, strict=True)]
        for buffer, operand in zip(call.operands, operands, strict=True):
            transfers.download(self._stream, operand, memory.addresses[buffer])
        return operands

    def _call_host(self, call: HostCall, operands: list[np.ndarray]) -> Sequence[np.ndarray]:
        node = call.node
        return self._journal.run(node, operands) if self._journal else run_on_host(node, operands)

    def _upload(self, call: HostCall, results: Sequence[np.ndarray]) -> None:
        for buffer, result in zip(call.results, results, strict=True):
            transfers.upload(self._stream, self._memory.addresses[buffer], result)
