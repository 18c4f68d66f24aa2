"""One call's memory: where each buffer is, and the few numbers in it that the host has had to read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from tracegrad.cuda import transfers
from tracegrad.cuda.memory import Block
from tracegrad.cuda.streams import Stream
from tracegrad.errors import locate
from tracegrad.ir import Node
from tracegrad.ir.dtypes import INT64
from tracegrad.loops import index as ix
from tracegrad.loops.index import Atom, Integer
from tracegrad.loops.scalars import Buffer
from tracegrad.ops.effects import failure

RECORD_BYTES = 16


class Memory:
    """`record` is the address of the error record, which only a program with `checks` can set."""

    def __init__(
        self, stream: Stream, offsets: Mapping[Buffer, int], arena: int, record: int, checks: Sequence[Node]
    ) -> None:
        self.stream, self.record = stream, record
        self._offsets, self._arena, self._checks = offsets, arena, checks
        self.addresses: dict[Buffer, int] = {}
        self.blocks: dict[Buffer, Block] = {}  # of the buffers that have a run-time size
        self.known: dict[Buffer, int] = {}

    def bind(self, buffer: Buffer, address: int) -> None:
        self.addresses[buffer] = address
        self.known.pop(buffer, None)

    def place(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self._offsets:
                self.bind(buffer, self._arena + self._offsets[buffer])
            else:
                self.allocate(buffer, self.shape(buffer.shape))

    def allocate(self, buffer: Buffer, shape: Sequence[int]) -> None:
        if min(shape, default=0) < 0:
            raise MemoryError(f"compiled code could not allocate an array of shape {shape}")
        block = self.stream.device.pool.allocate(math.prod(shape) * buffer.dtype.itemsize, self.stream)
        self.blocks[buffer] = block
        self.bind(buffer, block.address)

    def release(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self.blocks.pop(buffer, None)

    def shape(self, dims: Iterable[Integer]) -> tuple[int, ...]:
        return tuple(map(self.integer, dims))

    def integer(self, x: Integer) -> int:
        if isinstance(x, int):
            return x
        return sum(factor * math.prod(map(self._atom, monomial)) for monomial, factor in x.terms.items())

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, ix.Size):
            return self.read(atom.buffer)
        assert isinstance(atom, ix.Quotient | ix.Remainder)
        parts = divmod(self.integer(atom.dividend), max(self.integer(atom.divisor), 1))  # 0 measures an empty array
        return parts[isinstance(atom, ix.Remainder)]

    def read(self, buffer: Buffer) -> int:
        """A size, an index or a flag. Unless the host knows it already, this waits for the device."""
        if buffer not in self.known:
            if buffer.data is None:
                found = self._mailbox[2:].view(buffer.dtype)[:1]
                transfers.download(self.stream, found, self.addresses[buffer], wait=False)
                self.wait()
            else:
                found = buffer.data
            self.known[buffer] = int(found.item())
        return self.known[buffer]

    def write(self, buffer: Buffer, number: int) -> None:
        transfers.upload(self.stream, self.addresses[buffer], np.array(number, buffer.dtype))
        self.known[buffer] = number

    def wait(self) -> None:
        """For the work so far. Raises if a check has failed, after which nothing that was computed means anything."""
        if not self._checks:
            self.stream.synchronize()
            return
        transfers.download(self.stream, self._mailbox[:2], self.record)
        number, value = self._mailbox[:2].tolist()
        if number:
            node = self._checks[number - 1]
            error = failure(value, **node.params)
            raise locate(error, str(node.origin)) if node.origin.file else error

    @cached_property
    def _mailbox(self) -> np.ndarray:
        return transfers.pinned_empty(self.stream.device, (3,), INT64)
