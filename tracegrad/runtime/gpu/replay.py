"""Runs a static program as one CUDA graph.

A graph holds addresses, and each call has its own arrays. But a program in a loop gets the same few blocks from the
pool again and again, so a graph is kept for each set of addresses that has come twice. Its copies
are tied to the driver's allocations too, so none is replayed once the pool has given memory back.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tracegrad.cuda import transfers
from tracegrad.cuda.graphs import Graph, capture
from tracegrad.cuda.streams import Stream
from tracegrad.runtime.gpu.layout import aligned

MOST_LAUNCHES = 5000  # in a graph
MOST_GRAPHS = 16
_SMALL = 1 << 20  # bytes, which the device copies in about the time of a launch
_PATIENCE = 5  # calls


class Lodgings(NamedTuple):
    """Small arrays that are somewhere new on every call, such as a loss that is kept, are copied to or from here."""

    offsets: dict[int, int]  # by slot
    nbytes: int


class Replays:
    """The slots are the inputs and then the outputs, of these `sizes` in bytes."""

    def __init__(self, sizes: Sequence[int], inputs: int, launches: int) -> None:
        self._sizes, self._inputs, self._launches = sizes, inputs, launches
        self.lodgings = Lodgings({}, 0)
        self._graphs: dict[Hashable, Graph] = {}  # the most recently used last
        self._met: deque[Hashable] = deque(maxlen=MOST_GRAPHS)
        self._misses: deque[Sequence[int]] = deque(maxlen=_PATIENCE)  # since the last replay
        self._lock = threading.Lock()

    def run(
        self,
        stream: Stream,
        addresses: list[int],
        lodgings: Lodgings,
        room: int,
        details: Hashable,
        issue: Callable[[Sequence[int]], object],
    ) -> None:
        """`issue(addresses)` queues the work, which depends on nothing else but `details`. `room` has the lodgings."""
        used = addresses.copy()
        for slot, offset in lodgings.offsets.items():
            used[slot] = room + offset
            if slot < self._inputs:
                transfers.copy(stream, used[slot], addresses[slot], self._sizes[slot])
        key = (stream, stream.device.pool.frees, details, *used)
        with self._lock:
            graph = self._graphs.pop(key, None)
            if graph:
                self._graphs[key] = graph
                self._misses.clear()
            is_due = graph is None and self._note_miss(key, used)
        if is_due:
            with capture(stream) as graph:
                issue(used)
            with self._lock:
                self._graphs[key] = graph
                if len(self._graphs) > MOST_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]
        if graph:
            graph.launch()
        else:
            issue(used)
        for slot in lodgings.offsets:
            if slot >= self._inputs:
                transfers.copy(stream, addresses[slot], used[slot], self._sizes[slot])

    def _note_miss(self, key: Hashable, addresses: Sequence[int]) -> bool:
        """Says whether to record a graph."""
        if key in self._met:
            self._met.remove(key)
            return True
        self._met.append(key)
        self._misses.append(addresses)
        if len(self._misses) == _PATIENCE:
            self._lodge(
                [slot for slot, past in enumerate(zip(*self._misses, strict=True)) if len(set(past)) == _PATIENCE]
            )
            self._misses.clear()
        return False

    def _lodge(self, restless: list[int]) -> None:
        slots = sorted({*self.lodgings.offsets, *restless})
        if len(slots) < self._launches and all(self._sizes[slot] <= _SMALL for slot in slots):
            offsets, nbytes = {}, 0
            for slot in slots:
                offsets[slot], nbytes = nbytes, nbytes + aligned(self._sizes[slot])
            self.lodgings = Lodgings(offsets, nbytes)
