"""A block's tile of keys in shared memory, and the stable merge of its sorted runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tracegrad.codegen_ptx.routines.kernels import THREADS, Kernel
from tracegrad.loops.bisection import bisect
from tracegrad.loops.llvm import Reg, Ty

PER_THREAD = 8
TILE = THREADS * PER_THREAD
_BANKS_BYTES = 128

Entry: TypeAlias = Sequence[Reg]  # a key, and then its position if that is wanted


def taken_from_first(key: Callable[[Reg], Reg], start: Reg, middle: Reg, stop: Reg, count: Reg) -> Reg:
    """How many of the least `count` keys of two adjacent runs are in the first, which wins ties."""
    fn = count.fn
    least, most = fn.maximum(count - (stop - middle), 0), fn.minimum(count, middle - start)
    return bisect(fn, least, most, lambda i: key(start + i) <= key(middle + count - 1 - i))


class Tile:
    """A thread moves its `striped` slots from and to global memory, and works on its `own`, which are adjacent."""

    def __init__(self, fn: Kernel, types: Sequence[Ty]) -> None:
        self.fn, self.types = fn, types
        self._columns = [fn.shared(element, TILE + TILE * element.bytes // _BANKS_BYTES) for element in types]
        self.striped = [fn.thread + i * THREADS for i in range(PER_THREAD)]
        self.own = [fn.thread * PER_THREAD + i for i in range(PER_THREAD)]

    def _address(self, column: int, slot: Reg) -> Reg:
        """A gap after each round of the banks keeps the `own` slots of a warp's threads in different ones."""
        element = self.types[column]
        gaps = slot >> ((_BANKS_BYTES // element.bytes).bit_length() - 1)
        return self._columns[column].offset(slot + gaps, element)

    def key(self, slot: Reg) -> Reg:
        return self.fn.load(self.types[0], self._address(0, slot))

    def _position(self, slot: Reg) -> list[Reg]:
        return [self.fn.load(element, self._address(1, slot)) for element in self.types[1:]]

    def __getitem__(self, slot: Reg) -> Entry:
        return [self.key(slot), *self._position(slot)]

    def fill(self, slots: Sequence[Reg], entries: Sequence[Entry]) -> None:
        """Every thread takes part, and sees all the entries afterwards."""
        for slot, entry in zip(slots, entries, strict=True):
            for column, value in enumerate(entry):
                self.fn.store(value, self._address(column, slot))
        self.fn.barrier()

    def sort_own(self) -> None:
        """Only neighbours are exchanged, which keeps equal keys in order."""
        entries, select = [self[slot] for slot in self.own], self.fn.select
        for sweep in range(PER_THREAD):
            for i in range(sweep % 2, PER_THREAD - 1, 2):
                swaps, pairs = entries[i + 1][0] < entries[i][0], list(zip(entries[i], entries[i + 1], strict=True))
                entries[i] = [select(swaps, b, a) for a, b in pairs]
                entries[i + 1] = [select(swaps, a, b) for a, b in pairs]
        self.fill(self.own, entries)

    def merge(self, start: Reg, middle: Reg, stop: Reg) -> None:
        """Of the two runs that cover this thread's own slots. Slots from `stop` on get entries of no use."""
        fn, last = self.fn, stop - 1
        earlier = fn.minimum(self.own[0], stop) - start
        taken = taken_from_first(self.key, start, middle, stop, earlier)
        i, j = start + taken, middle + earlier - taken
        a, b = self.key(fn.minimum(i, last)), self.key(fn.minimum(j, last))
        entries = []
        for _ in self.own:
            first = (i < middle) & ((j >= stop) | (a <= b))
            source = fn.select(first, i, j)
            entries.append([fn.select(first, a, b), *self._position(fn.minimum(source, last))])
            following = self.key(fn.minimum(source + 1, last))
            i, a = fn.select(first, source + 1, i), fn.select(first, following, a)
            j, b = fn.select(first, j, source + 1), fn.select(first, b, following)
        fn.barrier()
        self.fill(self.own, entries)
