"""One call's memory: where each buffer is, and the few numbers in it that the host has had to read."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from tracegrad.cuda import transfers
from tracegrad.cuda.memory import Block
from tracegrad.cuda.streams import Stream
from tracegrad.errors import locate
from tracegrad.ir.dtypes import INT64
from tracegrad.lazy import computed_once
from tracegrad.loops import index as ix
from tracegrad.loops.index import Atom, Integer
from tracegrad.loops.scalars import Buffer
from tracegrad.ops.effects import failure
from tracegrad.runtime.gpu import formulas
from tracegrad.runtime.gpu.layout import Layout

RECORD_BYTES = 16


class Memory:
    """`record` is the address of the error record, which only a program with checks can set."""

    def __init__(self, layout: Layout, stream: Stream, arena: int, record: int) -> None:
        self.stream, self.record, self._arena = stream, record, arena
        self._offsets, self._checks, self._foreseen = layout.offsets, layout.checks, layout.foreseen
        self.addresses: dict[Buffer, int] = {}
        self.blocks: dict[Buffer, Block] = {}  # of the buffers that have a run-time size
        self.known: dict[Buffer, int] = {}
        self._vouched: set[Hashable] = set()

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
        try:
            if min(shape, default=0) < 0:
                raise MemoryError(f"compiled code could not allocate an array of shape {shape}")
            block = self.stream.device.pool.allocate(math.prod(shape) * buffer.dtype.itemsize, self.stream)
        except MemoryError as error:
            lack = error
        else:
            self.blocks[buffer] = block
            self.bind(buffer, block.address)
            return
        self.wait()  # a check may have refused this size
        raise lack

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
            number = formulas.evaluate(self._foreseen[buffer], self.known) if buffer in self._foreseen else None
            self.known[buffer] = self._fetch(buffer) if number is None else number
        return self.known[buffer]

    def _fetch(self, buffer: Buffer) -> int:
        if buffer.data is not None:
            return int(buffer.data.item())
        found = self._mailbox[2:].view(buffer.dtype)[:1]
        transfers.download(self.stream, found, self.addresses[buffer], wait=False)
        self.wait()
        return int(found.item())

    def vouch_for(self, use: Hashable) -> None:
        """Comes before a `use` of run-time sizes by cuBLAS or a copy, which a failed check would not stop."""
        if self._checks and use not in self._vouched:
            self.wait()
            self._vouched.add(use)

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

    @computed_once
    def _mailbox(self) -> np.ndarray:
        return transfers.pinned_empty(self.stream.device, (3,), INT64)
