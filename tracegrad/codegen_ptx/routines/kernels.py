"""What the routines' kernels have in common: their opening, typed access to buffers, and their launch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tracegrad.codegen_ptx.plan import Launch, Routine
from tracegrad.codegen_ptx.threads import Threads
from tracegrad.loops.conversions import register_type
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import BOOL, I64, U8, Module, Reg
from tracegrad.loops.nest import size_buffers
from tracegrad.loops.scalars import Buffer

THREADS = 256


class Array:
    """A buffer as a kernel sees it."""

    def __init__(self, address: Reg, buffer: Buffer) -> None:
        self.fn, self.address, self.ty = address.fn, address, register_type(buffer.dtype)
        self._stored = U8 if self.ty is BOOL else self.ty

    def at(self, index: Reg | int) -> Reg:
        return self.address.offset(index, self._stored)

    def __getitem__(self, index: Reg | int) -> Reg:
        value = self.fn.load(self._stored, self.at(index))
        return value != 0 if self.ty is BOOL else value

    def __setitem__(self, index: Reg | int, value: Reg) -> None:
        self.fn.store(value.to(self._stored), self.at(index))


class Kernel(Threads):
    def __init__(self, module: Module, buffers: Sequence[Buffer], integers: int) -> None:
        super().__init__(module, len(buffers), integers, THREADS)
        self.arrays = [Array(address, buffer) for address, buffer in zip(self.addresses, buffers, strict=True)]
        self.leave_if_failed()

    def item(self, count: Reg, team: int = 1) -> Reg:
        """Which of `count` items falls to this thread and its `team` of neighbours. Those left over end here."""
        item = self.block.to(I64) * (THREADS // team) + (self.thread >> (team.bit_length() - 1)).to(I64)
        self.leave_if(item >= count)
        return item

    def leave_if(self, condition: Reg) -> None:
        with self.when(condition):
            self.ret()


def launch(name: str, buffers: Sequence[Buffer], items: Integer, team: int, *integers: Integer) -> Launch:
    """With a `team` of threads for each item."""
    return Launch(name, list(buffers), THREADS, items, THREADS // team, integers=list(integers))


def routine(
    buffers: Sequence[Buffer], sizes: Sequence[Integer], launches: Callable[..., Iterable[Launch]]
) -> list[Launch | Routine]:
    """`launches` takes the values of `sizes`, and is not asked if one of them is 0."""

    def unless_empty(evaluate: Callable[[Integer], int]) -> Iterable[Launch]:
        values = [0] if 0 in sizes else [evaluate(size) for size in sizes]
        return launches(*values) if all(values) else ()

    return [Routine(list(dict.fromkeys([*size_buffers(sizes), *buffers])), unless_empty)]
