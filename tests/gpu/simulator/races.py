"""Finds accesses that no barrier orders, whichever of them the simulator happened to run first."""

from typing import NamedTuple

import numpy as np

from tests.gpu.simulator.faults import Race

# Volatile and atomic accesses are "strong".
_CONFLICTS = {
    "read": ("write", "strong write"),
    "strong read": ("write",),
    "write": ("read", "strong read", "write", "strong write"),
    "strong write": ("read", "write"),
}
_LONGEST_BACKLOG = 1 << 21


class Access(NamedTuple):
    """One instruction's. Each array has an entry for each thread."""

    offsets: np.ndarray
    width: int
    threads: np.ndarray  # block * 1024 + thread, ascending
    warp_synced: np.ndarray  # the time of the last barrier that the thread's warp passed
    block_synced: np.ndarray
    time: int


class History:
    """The accesses of one kind to a region: for each cell, the range of threads and the time of the latest.

    That loses nothing, since a barrier that orders both ends of a range orders all between them. Accesses wait in a
    backlog until someone asks, which for most buffers is never.
    """

    def __init__(self, size):
        self.size, self.grain, self.backlog, self.waiting = size, None, [], 0

    def add(self, access):
        self.backlog.append(access)
        self.waiting += len(access.offsets) + 64
        if self.waiting > _LONGEST_BACKLOG:
            self._catch_up()

    def unordered(self, access):
        """For each thread and each cell that it touches, whether an earlier access may come at the same time."""
        self._catch_up()
        return self._unordered(self._cells(access), access)

    def rival(self, access, thread, cell):
        cell = self._cells(access)[thread, cell]
        return self.low[cell] if self.low[cell] != access.threads[thread] else self.high[cell]

    def _cells(self, access):
        first = (access.offsets >> (self.grain.bit_length() - 1))[:, None]
        return first if access.width <= self.grain else first + np.arange(access.width // self.grain)

    def _unordered(self, cells, access):
        time = self.time[cells]
        if not np.count_nonzero(time):
            return np.zeros(cells.shape, bool)
        threads = access.threads[:, None]
        distance = (self.low[cells] ^ threads) | (self.high[cells] ^ threads)
        synced = np.where(distance < 32, access.warp_synced[:, None], access.block_synced[:, None] * (distance < 1024))
        return (distance != 0) & (time > synced)

    def _catch_up(self):
        for access in self.backlog:
            self._refine(access.width)
            cells = self._cells(access)
            low = high = access.threads[:, None]
            if np.count_nonzero(stays := self._unordered(cells, access)):
                low = np.where(stays, np.minimum(self.low[cells], low), low)
                high = np.where(stays, np.maximum(self.high[cells], high), high)
            self.time[cells], self.high[cells] = access.time, high
            self.low[cells[::-1].copy()] = low[::-1].copy()  # of the threads at one cell, the last assigned stays
        self.backlog, self.waiting = [], 0

    def _refine(self, grain):
        if self.grain is None:
            self.low, self.high, self.time = np.zeros((3, self.size // grain), np.int64)
            self.grain = grain
        elif grain < self.grain:
            self.low, self.high, self.time = (x.repeat(self.grain // grain) for x in (self.low, self.high, self.time))
            self.grain = grain


def describe(thread):
    return f"thread {thread % 1024} of block {thread // 1024}"


def check(histories, region, kind, access, stored=None):
    """Raises, or adds the access to the region's `histories`. `stored` has the bytes that each thread is writing."""
    for earlier in _CONFLICTS[kind]:
        if earlier not in histories or not np.count_nonzero(clash := histories[earlier].unordered(access)):
            continue
        if kind == earlier:  # two writes of the same bits are harmless
            changed = region.data.reshape(-1, access.width)[access.offsets // access.width] != stored
            clash &= changed.reshape(*clash.shape, -1).any(axis=2)
        for thread, cell in np.argwhere(clash)[:1]:
            raise Race(
                f"a {kind} by {describe(access.threads[thread])} at offset {access.offsets[thread] % region.pitch} of "
                f"{region} races with a {earlier} by {describe(histories[earlier].rival(access, thread, cell))}"
            )
    if kind not in histories:
        histories[kind] = History(len(region.data))
    histories[kind].add(access)
