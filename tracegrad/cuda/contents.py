"""The memory of a device array, and the order of the streams that use it."""

from __future__ import annotations

from collections import deque
from functools import cache
from typing import Any

from tracegrad.cuda.devices import Device
from tracegrad.cuda.memory import Block
from tracegrad.cuda.streams import Event, Stream

LEGACY_STREAM = 1  # the number of the stream that other libraries use unless they are told otherwise

# Other libraries' arrays that we no longer need. Each is kept until our work on it has ended.
_dropped: deque[tuple[Any, set[Stream]]] = deque()
_ending: deque[tuple[Any, list[Event]]] = deque()


@cache
def legacy_stream(device: Device) -> Stream:
    return Stream(device, LEGACY_STREAM)


class Contents:
    """Memory that was last written on `stream`. Work on any other stream is made to wait for that."""

    __slots__ = (
        "__weakref__",
        "address",
        "device",
        "origin",
        "owner",
        "partner",
        "ready",
        "stream",
        "users",
        "version",
    )

    def __init__(self, owner: Any, address: int, stream: Stream) -> None:
        self.owner, self.address, self.stream, self.device = owner, address, stream, stream.device
        self.users = {stream}  # those that have waited for the last write
        self.ready: Event | None = None  # the end of that write, if it was marked
        self.partner: Stream | None = None  # that of another library which has this memory too
        self.version = 0  # the number of writes in place
        self.origin: Any = None  # what it is a copy of, where NumPy would have given a view

    @classmethod
    def allocate(cls, stream: Stream, nbytes: int) -> Contents:
        block = stream.device.pool.allocate(nbytes, stream)
        return cls(block, block.address, stream)

    def read_on(self, stream: Stream) -> int:
        """The address, for work that is about to be queued. Call `hand_back` once it has been."""
        if stream not in self.users:
            stream.wait(self.ready or self.stream)
            self._keep_for(stream)
            self.users.add(stream)
        if self.partner is not None:
            stream.wait(self.partner)
        return self.address

    def write_on(self, stream: Stream) -> int:
        self.read_on(stream)
        for user in list(self.users):
            stream.wait(user)
        self.stream, self.users, self.ready = stream, {stream}, None
        self.version += 1
        return self.address

    def hand_back(self, stream: Stream) -> None:
        if self.partner is not None:
            self.partner.wait(stream)

    def lend(self) -> None:
        """From now on, our work on this memory takes turns with that on the legacy stream."""
        if self.partner is None:
            self.partner = legacy_stream(self.device)
            self._keep_for(self.partner)

    def _keep_for(self, stream: Stream) -> None:
        if isinstance(self.owner, Block):
            self.owner.used_on(stream)


class Borrowed(Contents):
    """Another library's memory, which `owner` keeps alive."""

    __slots__ = ()

    def __del__(self, keep: Any = _dropped.append) -> None:
        keep((self.owner, self.users))


def return_borrowed() -> None:
    """Lets go of the dropped arrays of other libraries that no work of ours still uses."""
    try:
        while _dropped:
            owner, users = _dropped.popleft()
            _ending.append((owner, [stream.record() for stream in users if not stream.is_done()]))
        for _ in range(len(_ending)):
            owner, events = _ending.popleft()
            if not all(event.is_done() for event in events):
                _ending.append((owner, events))
    except IndexError:  # another thread took the last
        pass
