"""A rank's communicators. NCCL's kernels wait for their peers and may starve each other, so they run one at a time."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from tracegrad.cuda import transfers
from tracegrad.cuda.devices import Device
from tracegrad.cuda.streams import Event, Stream
from tracegrad.nccl.communicator import Communicator, Payload

Members = tuple[int, ...]


class Links:
    def __init__(self, device: Device, rank: int, size: int) -> None:
        self.device, self._rank, self.everyone = device, rank, tuple(range(size))
        self._communicators: dict[Members, Communicator] = {}
        self.closing = threading.RLock()  # a communicator must not be checked meanwhile
        self._last: tuple[Stream, Event] | None = None

    def members_with(self, peer: int) -> Members:
        """Two ranks use the communicator of all if there is one. They cannot wait for the others to make it."""
        return self.everyone if self.has(self.everyone) else tuple(sorted((self._rank, peer)))

    def has(self, members: Members) -> bool:
        return members in self._communicators

    def connect(self, members: Members, unique_id: bytes) -> None:
        self._communicators[members] = Communicator(self.device, members, self._rank, unique_id)

    def launch(self, members: Members, stream: Stream, payloads: Sequence[Payload]) -> Event:
        """Gives the end of the work."""
        if self._last and self._last[0] is not stream:
            stream.wait(self._last[1])
        self._communicators[members].queue(stream, payloads)
        self._last = stream, stream.record()
        return self._last[1]

    def copy(self, stream: Stream, sent: Payload, received: Payload) -> Event:
        transfers.copy(stream, received.result, sent.operand, sent.block_bytes)
        return stream.record()

    def check(self) -> None:
        for communicator in list(self._communicators.values()):
            communicator.check()

    def drain(self) -> None:
        if self._last:
            self._last[1].synchronize()

    def close(self, abort: bool) -> None:
        """In one order on all ranks, since destroying may wait for the other members."""
        with self.closing:
            communicators, self._communicators = self._communicators, {}
        for members in sorted(communicators):
            communicators[members].close(abort)
