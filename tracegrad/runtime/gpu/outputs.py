"""Allocates a program's results so that calls in a loop come back to the same addresses, which a CUDA graph needs."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable

from tracegrad.cuda import memory
from tracegrad.cuda.memory import Block
from tracegrad.cuda.streams import Stream
from tracegrad.ir.dtypes import is_float
from tracegrad.loops.scalars import Buffer


class FixedOutputs:
    """The `buffers` are those that have a fixed size.

    Blocks of one size are dealt out by address, so the order in which they were freed does not matter. One that is new
    goes to the result that the caller most likely keeps, a float scalar, and so leaves the others where they were.
    """

    def __init__(self, outputs: Iterable[Buffer]) -> None:
        by_class: defaultdict[int, list[Buffer]] = defaultdict(list)
        for buffer in sorted(outputs, key=lambda buffer: buffer.size == 1 and is_float(buffer.dtype)):
            if isinstance(buffer.bytes, int):
                by_class[memory.size_class(buffer.bytes)].append(buffer)
        self.buffers = [buffer for buffers in by_class.values() for buffer in buffers]
        self._counts = [(capacity, len(buffers)) for capacity, buffers in by_class.items()]
        self._recent: deque[list[int]] = deque(maxlen=4)  # the addresses of each of the last calls

    def allocate(self, stream: Stream) -> list[Block]:
        allocate = stream.device.pool.allocate
        if len(self._counts) == len(self.buffers):
            return [allocate(capacity, stream) for capacity, _ in self._counts]
        familiar, blocks = set[int]().union(*self._recent), []
        for capacity, count in self._counts:
            group = [allocate(capacity, stream) for _ in range(count)]
            blocks += sorted(group, key=lambda block: (block.address not in familiar, block.address))
        self._recent.append([block.address for block in blocks])
        return blocks
