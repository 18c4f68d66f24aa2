"""Gives the buffers of a program their memory, as its one function is written."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tracegrad.codegen_cpu.abi import Status
from tracegrad.codegen_cpu.kernels.frame import LARGEST, saturated
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import evaluate, memory_type
from tracegrad.loops.index import Atom, Integer
from tracegrad.loops.llvm import BOOL, I64, PTR, VOID, Function, Reg, Variable
from tracegrad.loops.memory import Arena
from tracegrad.loops.nesting import MOST_SCALARS
from tracegrad.loops.scalars import Buffer


def is_small(buffer: Buffer) -> bool:
    return isinstance(buffer.size, int) and buffer.size <= MOST_SCALARS


class Placement:
    """A buffer is in a slot of the caller's, in the arena, allocated at run time, or bound to an address."""

    def __init__(self, fn: Function, slots: dict[Buffer, int], given: dict[Buffer, int]) -> None:
        """For a `given` buffer, the slot points at its address, which is null if the caller found no memory."""
        self.fn, self.arena = fn, Arena()
        self.context, self._slots, self._arena_address = fn.args[:3]
        self._slot, self._given = slots, given
        self._offset: dict[Buffer, int] = {}
        self.allocated: dict[Buffer, Variable] = {}
        self.bound: dict[Buffer, Reg] = {}

    def __contains__(self, buffer: object) -> bool:
        return any(buffer in places for places in (self._slot, self._offset, self.allocated, self.bound))

    def place(self, needed: Iterable[Buffer], in_registers: bool = False) -> None:
        """With `in_registers`, small buffers go on the stack, from where LLVM promotes them."""
        for buffer in needed:
            if buffer in self:
                continue
            if buffer in self._given:
                self.bound[buffer] = self._required(self.fn.load(PTR, self.slot(self._given[buffer])))
            elif not isinstance(buffer.bytes, int):
                self.allocated[buffer] = self.fn.variable(PTR, self.allocate(buffer.dtype.itemsize, self.dims(buffer)))
            elif in_registers and is_small(buffer):
                self.bound[buffer] = self.fn.stack(memory_type(buffer.dtype), ix.estimate(buffer.size), align=8)
            else:
                self._offset[buffer] = self.arena.allocate(buffer.bytes)

    def release(self, dead: Iterable[Buffer]) -> None:
        for buffer in dead:
            if buffer in self._offset:
                self.arena.release(self._offset.pop(buffer))
            elif buffer in self.allocated:
                self.free(self.allocated.pop(buffer).get())

    def dims(self, buffer: Buffer) -> list[Reg | int]:
        return [self.integer(dim) for dim in buffer.shape]

    def allocate(self, itemsize: int, dims: Sequence[Reg | int]) -> Reg:
        """Ends the call if the dimensions are impossible or there is no memory."""
        fn = self.fn
        total, possible = fn.const(I64, itemsize), fn.const(BOOL, True)
        for dim in (fn.coerce(dim, I64) for dim in dims):
            possible = possible & (dim >= 0) & (dim <= LARGEST // fn.maximum(total, 1))
            total = total * dim
        return self._required(fn.call("tg_allocate", PTR, self.context, fn.select(possible, total, -1)))

    def _required(self, memory: Reg) -> Reg:
        with self.fn.when(memory == 0, unlikely=True):
            self.fn.ret(Status.OUT_OF_MEMORY)
        return memory

    def free(self, memory: Reg) -> None:
        self.fn.call("tg_free", VOID, self.context, memory)

    def slot(self, number: int) -> Reg:
        return self.fn.load(PTR, self._slots.offset(number, PTR))

    def address(self, buffer: Buffer, offset: Integer = 0) -> Reg:
        if buffer in self.bound:
            base = self.bound[buffer]
        elif buffer in self._slot:
            base = self.slot(self._slot[buffer])
        elif buffer in self._offset:
            base = self._arena_address.offset(min(self._offset[buffer], LARGEST))
        else:
            base = self.allocated[buffer].get()
        return base.offset(self.integer(offset), memory_type(buffer.dtype))

    def integer(self, x: Integer) -> Reg | int:
        return evaluate(x, self._size)

    def measure(self, count: Integer) -> Reg | int:
        return min(count, LARGEST) if isinstance(count, int) else saturated(self.fn, count, self._size)

    def _size(self, atom: Atom) -> Reg:
        assert isinstance(atom, ix.Size)
        return self.fn.load(I64, self.address(atom.buffer))

    def copy_bytes(self, target: Reg, source: Reg, count: Reg | int) -> None:
        fn = self.fn
        fn.call("llvm.memcpy.p0.p0.i64", VOID, target, source, fn.coerce(count, I64), fn.const(BOOL, False))

    def copy_elements(self, target: Buffer, source: Buffer) -> None:
        """For small buffers: one element at a time, so that each can be a register."""
        element, to, origin = memory_type(source.dtype), self.address(target), self.address(source)
        for i in range(ix.estimate(source.size)):
            self.fn.store(self.fn.load(element, origin.offset(i, element)), to.offset(i, element))
