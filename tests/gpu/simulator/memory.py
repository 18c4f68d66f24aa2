"""Device memory. Allocations lie far apart and no address is used twice, so a stray access finds nothing."""

import itertools

import numpy as np

from tests.gpu.simulator.faults import OutOfBounds

POISON = 0x7FF77FF77FF77FF7  # a NaN in every float format, and a huge index
SLOT_BITS = 36
_slots = itertools.count(256)


def poison(dtype, count=1):
    return np.full(count, POISON % 256 ** np.dtype(dtype).itemsize, f"u{np.dtype(dtype).itemsize}").view(dtype)


def poison_at(offsets):
    return poison(np.uint16).view(np.uint8)[offsets & 1]


class Region:
    """An allocation or a variable. Shared and local ones have `copies`, one for each block or thread."""

    def __init__(self, name, space, start, size, align=256, copies=1):
        self.name, self.space, self.start, self.size, self.align = name, space, start, size, align
        self.pitch = -(-size // 32) * 32
        self.data = np.zeros(copies * self.pitch, np.uint8)
        self.written = np.zeros(copies * self.pitch, bool)

    def __str__(self):
        return f"{self.name} ({self.space}, {self.size} bytes)"


class Memory:
    def __init__(self):
        self.regions = {}

    def allocate(self, nbytes):
        if not 0 <= nbytes < 1 << (SLOT_BITS - 1):
            raise MemoryError(f"cannot allocate {nbytes} bytes")
        slot = next(_slots)
        start = (slot << SLOT_BITS) + 256
        self.regions[slot] = Region(f"the allocation at {start:#x}", "global", start, nbytes)
        return start

    def free(self, address):
        if self.find(address).start != address:
            raise OutOfBounds(f"{address:#x} is not the start of an allocation")
        del self.regions[address >> SLOT_BITS]

    def find(self, address):
        if (region := self.regions.get(address >> SLOT_BITS)) is None:
            raise OutOfBounds(f"{address:#x} is freed memory, or was never allocated")
        return region

    def write(self, address, data):
        source = np.frombuffer(data.tobytes() if isinstance(data, np.ndarray | np.generic) else data, np.uint8)
        target, written = self._span(address, len(source))
        target[:], written[:] = source, True

    def read(self, address, nbytes):
        """Bytes that were never written come back as poison."""
        data, written = self._span(address, nbytes)
        unwritten = np.flatnonzero(~written)
        data[unwritten] = poison_at(unwritten + address % 2)
        return data.tobytes()

    def copy(self, to, source, nbytes):
        for target, original in zip(self._span(to, nbytes), self._span(source, nbytes), strict=True):
            target[:] = original

    def poison(self, address, nbytes):
        self._span(address, nbytes)[1][:] = False

    def _span(self, address, nbytes):
        if nbytes == 0:
            return np.zeros(0, np.uint8), np.zeros(0, bool)
        region = self.find(int(address))
        offset = int(address) - region.start
        if not 0 <= offset <= offset + nbytes <= region.size:
            raise OutOfBounds(f"the host touches {nbytes} bytes at offset {offset} of {region}")
        return region.data[offset : offset + nbytes], region.written[offset : offset + nbytes]
