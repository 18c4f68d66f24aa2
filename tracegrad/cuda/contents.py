"""The memory of a device array, and the order of the streams that use it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from tracegrad.cuda.devices import Device
from tracegrad.cuda.memory import Block
from tracegrad.cuda.streams import Event, Stream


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
            self.partner = self.device.legacy_stream
            self._keep_for(self.partner)

    def _keep_for(self, stream: Stream) -> None:
        if isinstance(self.owner, Block):
            self.owner.used_on(stream)


class Borrowed(Contents):
    """Another library's memory, which `owner` keeps alive."""

    __slots__ = ()

    def __del__(self) -> None:
        self.device.borrowed.append((self.owner, self.users))


def return_borrowed(device: Device) -> None:
    """Lets go of the dropped arrays of other libraries that no work of ours still uses."""
    with suppress(IndexError):  # another thread took the last
        while device.borrowed:
            owner, users = device.borrowed.popleft()
            device.returning.append((owner, [stream.record() for stream in users if not stream.is_done()]))
        for _ in range(len(device.returning)):
            owner, events = device.returning.popleft()
            if not all(event.is_done() for event in events):
                device.returning.append((owner, events))
