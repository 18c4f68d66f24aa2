"""Pools of device memory and of pinned host memory. The driver's own allocation is slow, and its freeing waits."""

from __future__ import annotations

import gc
import operator
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from tracegrad.cuda.driver import OutOfMemory, cu, outside_capture
from tracegrad.cuda.streams import Event, Stream
from tracegrad.units import byte_size

if TYPE_CHECKING:
    from tracegrad.cuda.devices import Device

_PORTABLE = 1  # CU_MEMHOSTALLOC_PORTABLE: pinned for every device
_MOST_BUSY_PINNED = 16  # blocks of one size, after which the host waits instead of running further ahead

# The streams that have used a block, each with an event later than that use, once one has been needed.
Users = dict[Stream, Event | None]


def size_class(nbytes: int) -> int:
    """Rounds up so that near sizes share blocks: to 256 bytes at least, then by an eighth or 32 MiB at most."""
    step = 1 << min(max(nbytes.bit_length() - 4, 8), 25)
    return max(-(-nbytes // step), 1) * step


class Block:
    """`nbytes` at `address`, aligned to 256 and padded to a multiple of 4. Dropping it returns it to its pool.

    It may be dropped as soon as the work that uses it has been queued, provided that every stream with such work is
    the one it was allocated for or was given to `used_on`.
    """

    __slots__ = "__weakref__", "address", "capacity", "nbytes", "pool", "users"

    def __init__(self, pool: Pool, address: int, nbytes: int, capacity: int) -> None:
        self.pool, self.address, self.nbytes, self.capacity = pool, address, nbytes, capacity
        self.users: Users = {}

    def __del__(self) -> None:
        self.pool.dropped.append((self.capacity, self.address, self.users))

    def __reduce__(self) -> tuple:
        raise TypeError("a block of CUDA memory cannot be copied or pickled")

    @property
    def device(self) -> Device:
        return self.pool.device

    def used_on(self, stream: Stream) -> None:
        """Keeps the memory from reuse until `stream` is done with it; in a capture, until the graph is dropped too.

        This does not order the streams that share a block: `Stream.wait` does.
        """
        self.users[stream] = None
        if stream.device.capture is not None and (graph := stream.capture) is not None:
            graph.keep(self)


class Statistics(NamedTuple):
    """In bytes, padding included, and in calls."""

    in_use: int
    cached: int
    peak_in_use: int
    allocations: int
    driver_allocations: int


class Pool:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.dropped: deque[tuple[int, int, Users]] = deque()  # all that a destructor touches, so it needs no lock
        self._cache: defaultdict[int, list[tuple[int, Users]]] = defaultdict(list)
        self._lock = threading.RLock()
        self.frees = 0  # after one, an old address may belong to another of the driver's allocations
        self._held = self._in_use = self._peak = self._allocations = self._driver_allocations = 0

    def statistics(self) -> Statistics:
        self.device.activate()
        with self._lock:
            self._shelve_dropped()
            cached = self._held - self._in_use
            return Statistics(self._in_use, cached, self._peak, self._allocations, self._driver_allocations)

    def empty_cache(self) -> None:
        """Hands the blocks that are not in use back to the driver, after waiting for the work that used them."""
        self.device.activate()
        with self.device.capture_lock, self._lock, outside_capture():
            self._shelve_dropped()
            for capacity, shelf in self._cache.items():
                while shelf:
                    address, users = shelf[-1]
                    _wait_for(users)
                    self.device.activate()
                    self._free(address)
                    shelf.pop()
                    self.frees += 1
                    self._held -= capacity

    def _allocate(self, nbytes: int, stream: Stream | None) -> Block:
        nbytes = operator.index(nbytes)
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        capacity = size_class(nbytes)
        self.device.activate()
        with self._lock:
            self._shelve_dropped()
            address = self._reuse(self._cache[capacity], stream)
        fresh = address is None
        if address is None:
            address = self._grow(capacity)
        with self._lock:
            self._held += capacity * fresh
            self._driver_allocations += fresh
            self._allocations += 1
            self._in_use += capacity
            self._peak = max(self._peak, self._in_use)
        return Block(self, address, nbytes, capacity)

    def _shelve_dropped(self) -> None:
        while self.dropped:
            capacity, address, users = self.dropped.popleft()
            self._cache[capacity].append((address, users))
            self._in_use -= capacity

    def _reuse(self, shelf: list[tuple[int, Users]], stream: Stream | None) -> int | None:
        """Takes a block that only `stream` has used, whose order makes that safe, or else one that is idle."""
        for place in range(len(shelf) - 1, -1, -1):
            users = shelf[place][1]
            if len(users) == (1 if stream in users else 0):
                return shelf.pop(place)[0]
        if shelf:
            with outside_capture():
                for place, (_, users) in enumerate(shelf):
                    # Every user is asked, so that each busy one gets its event now.
                    if all([user is stream or _has_finished(users, user) for user in users]):  # noqa: C419
                        return shelf.pop(place)[0]
        return None

    def _grow(self, capacity: int) -> int:
        for effort in range(3 if capacity < 2**63 else 0):  # the bindings take no larger number
            if effort > 1:
                gc.collect()  # the collector cannot see how much hangs on a small cycle of objects
            if effort > 0:
                self.empty_cache()
            self.device.activate()
            with suppress(OutOfMemory), outside_capture():
                return self._request(capacity)
        raise OutOfMemory(
            f"CUDA is out of memory: {byte_size(capacity)} more would not fit {self._describe()}. "
            "Drop arrays that you no longer need, or use smaller ones, such as a smaller batch."
        )

    def _request(self, capacity: int) -> int:
        raise NotImplementedError

    def _free(self, address: int) -> None:
        raise NotImplementedError

    def _describe(self) -> str:
        raise NotImplementedError


class DevicePool(Pool):
    """`device.pool`."""

    def allocate(self, nbytes: int, stream: Stream | None = None) -> Block:
        """Memory for work on `stream`, by default the current one. Another stream must first wait for that one."""
        stream = stream or self.device.stream
        if stream.device is not self.device:
            raise ValueError(f"memory on {self.device} cannot be allocated for a stream on {stream.device}")
        block = self._allocate(nbytes, stream)
        block.used_on(stream)
        return block

    def with_room(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """For a call in which the driver takes memory for itself, all of which the cache may be holding."""
        try:
            return call(*arguments)
        except OutOfMemory:
            self.empty_cache()
            return call(*arguments)

    def _request(self, capacity: int) -> int:
        return int(cu.cuMemAlloc(capacity))

    def _free(self, address: int) -> None:
        cu.cuMemFree(address)

    def _describe(self) -> str:
        device = self.device
        return (
            f"on {device}, where tracegrad uses {byte_size(self._in_use)} "
            f"and {byte_size(device.free_memory)} of {byte_size(device.total_memory)} are free"
        )


class PinnedPool(Pool):
    """`device.pinned`: host memory that any device can copy from and to while the host goes on."""

    def allocate(self, nbytes: int) -> Block:
        """Memory that the host may write at once."""
        return self._allocate(nbytes, None)

    def _reuse(self, shelf: list[tuple[int, Users]], stream: Stream | None) -> int | None:
        address = super()._reuse(shelf, stream)
        if address is None and len(shelf) >= _MOST_BUSY_PINNED:
            with outside_capture():
                _wait_for(shelf[0][1])
            return shelf.pop(0)[0]
        return address

    def _request(self, capacity: int) -> int:
        return int(cu.cuMemHostAlloc(capacity, _PORTABLE))

    def _free(self, address: int) -> None:
        cu.cuMemFreeHost(address)

    def _describe(self) -> str:
        return f"in pinned host memory, of which tracegrad uses {byte_size(self._in_use)}"


def _has_finished(users: Users, stream: Stream) -> bool:
    """A stream that is always busy would never be seen idle, so the present end of its work is marked."""
    if (event := users[stream]) is None:
        stream.device.activate()
        if cu.cuStreamQuery(stream.handle):
            return True
        event = users[stream] = Event(stream)
    return event.is_done()


def _wait_for(users: Users) -> None:
    for stream, event in users.items():
        (event or Event(stream)).synchronize()
