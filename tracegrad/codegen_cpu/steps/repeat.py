"""Writes a loop of the program: its carries, the rows that each step reads and writes, and the ways out."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.steps.placement import Placement, is_small
from tracegrad.loops.addressing import times
from tracegrad.loops.llvm import I64, PTR, U8, Reg
from tracegrad.loops.steps import Carry, Repeat, Rows


class _Carried:
    """A carry's memory. A small one is in registers, and a large one in place or in two buffers by turns."""

    def __init__(self, memory: Placement, carry: Carry) -> None:
        self.memory, self.carry = memory, carry
        result, current, following, in_place = carry
        self.is_small, self.turns = is_small(current), None
        if self.is_small:
            memory.place([current, following], in_registers=True)
            memory.copy_elements(current, result)
        elif in_place:
            memory.bound[current] = memory.bound[following] = memory.address(result)
        else:
            memory.place([following])
            self.turns = [memory.fn.variable(PTR, memory.address(buffer)) for buffer in (result, following)]

    def begin_step(self) -> None:
        if self.turns:
            self.memory.bound[self.carry.current], self.memory.bound[self.carry.next] = (t.get() for t in self.turns)

    def end_step(self) -> None:
        if self.is_small:
            self.memory.copy_elements(self.carry.current, self.carry.next)
        elif self.turns:
            for turn, buffer in zip(self.turns, (self.carry.next, self.carry.current), strict=True):
                turn.set(self.memory.address(buffer))

    def finish(self) -> None:
        memory, (result, current, following, _) = self.memory, self.carry
        if self.is_small:
            memory.copy_elements(result, current)
        elif self.turns:
            with memory.fn.when(self.turns[0].get() != memory.address(result)):
                memory.copy_bytes(memory.address(result), self.turns[0].get(), memory.integer(current.bytes))
            memory.release([following])


class _Tape:
    """The outputs of a loop that may stop at any step. Their room doubles whenever it is full."""

    def __init__(self, memory: Placement, outputs: list[Rows]) -> None:
        self.memory, self.outputs = memory, outputs
        self.capacity = memory.fn.variable(I64, 0)
        for whole, row in outputs:
            memory.allocated[whole] = memory.fn.variable(PTR, memory.allocate(row.dtype.itemsize, [0]))

    def make_room(self, step: Reg, length: Reg) -> None:
        memory, fn = self.memory, self.memory.fn
        with fn.when(step == self.capacity.get(), unlikely=True):
            self.capacity.set(fn.minimum(fn.maximum(2 * step, 1), length))
            for whole, row in self.outputs:
                larger = memory.allocate(row.dtype.itemsize, [self.capacity.get(), *memory.dims(row)])
                memory.copy_bytes(larger, memory.address(whole), step * memory.integer(row.bytes))
                memory.free(memory.address(whole))
                memory.allocated[whole].set(larger)


def write_repeat(
    memory: Placement, loop: Repeat, write_body: Callable[[], None], span: tuple[Reg, Reg] | None, is_spread: bool
) -> None:
    """All that the loop uses must have been placed, except the outputs of one that stops. `span` limits its steps."""
    fn = memory.fn
    carries = [_Carried(memory, carry) for carry in loop.carries]
    tape = _Tape(memory, loop.writes) if loop.stop and loop.writes else None
    memory.place([loop.stop] if loop.stop else [], in_registers=True)
    length = fn.coerce(memory.integer(loop.length), I64)
    first, end = span or (0, length)
    done = fn.variable(I64, first)
    flag = Context.INTERRUPT.load(memory.context, PTR)
    flag = fn.select(flag == 0, Context.FAILED_CHECK.address(memory.context), flag)  # 0 until something fails
    with fn.forever() as steps:
        step = done.get()
        steps.leave_if(step >= end)
        with fn.when(fn.atomic_load(I64, flag, "monotonic") != 0, unlikely=True):
            fn.ret(Status.INTERRUPTED)
        if is_spread and loop.stop:  # it may never end, and on one thread an earlier failure would have come first
            with fn.when(fn.atomic_load(I64, Context.FAILED_CHECK.address(memory.context), "monotonic") != 0):
                fn.ret(Status.CHECK_FAILED)
        if tape:
            tape.make_room(step, length)
        position = length - 1 - step if loop.reverse else step
        for whole, row in (*loop.reads, *loop.writes):
            memory.bound[row] = memory.address(whole).offset(times(position, memory.integer(row.bytes)))
        for carry in carries:
            carry.begin_step()
        write_body()
        for carry in carries:
            carry.end_step()
        done.set(step + 1)
        if loop.stop:
            steps.leave_if(fn.load(U8, memory.address(loop.stop)) != 0)
    for carry in carries:
        carry.finish()
    if loop.count:
        fn.store(done.get(), memory.address(loop.count))
