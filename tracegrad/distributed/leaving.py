"""A rank's orderly end: it waits for the others, answering them meanwhile, and reports the messages that it leaves."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tracegrad.codegen_cpu.ranks.layout import FAREWELL_TAG
from tracegrad.distributed import transport, world
from tracegrad.distributed.world import Job
from tracegrad.ir.dtypes import INT64
from tracegrad.ops.communication import Kind, Message, header

_SECONDS_BEFORE_FAREWELL = 0.2
_SECONDS_BETWEEN_LOOKS = 0.002
_MOST_NAMED = 4  # of the senders and tags of lost messages


def leave(job: Job, say: Callable[[str], None]) -> None:
    """Returns once all ranks have called it. No message can be sent afterwards."""
    if kinds := [*transport.on_gpu.leave(), *transport.unawaited()]:
        names = ", ".join(sorted({kind.name.lower() for kind in kinds}))
        say(f"ends with {len(kinds)} started message{'s' * (len(kinds) > 1)} never awaited ({names})\n")
    farewells = _Farewells(job)
    _wait_for_all(farewells)
    farewells.send()

    transport.on_gpu.withdraw()
    all_have_withdrawn = job.notes.Ibarrier()
    while not all_have_withdrawn.Test():
        _pause()
    transport.on_gpu.drain()
    transport.finish()
    lost = [(job.rank, tag) for tag in transport.unreceived_from_self()]
    transport.close("this rank has left its job")

    if lost := [*lost, *farewells.receive()]:
        routes = [f"from rank {rank} with tag {tag}" for rank, tag in sorted(set(lost))]
        named = ", ".join(routes[:_MOST_NAMED]) + (", ..." if len(routes) > _MOST_NAMED else "")
        say(f"ends with {len(lost)} message{'s' * (len(lost) > 1)} never received ({named})\n")


class _Farewells:
    """The last greeting that each rank sends each other one. It ends their waits in `send` and `recv`."""

    def __init__(self, job: Job) -> None:
        self._greetings, self._others = job.greetings, [rank for rank in range(job.size) if rank != job.rank]
        self._requests: list[Any] = []

    def send(self) -> None:
        self._requests = self._requests or [self._greetings.Isend(b"", rank, FAREWELL_TAG) for rank in self._others]

    def receive(self) -> Iterator[tuple[int, int]]:
        """Gives the sender and the tag of each greeting that comes before a farewell, and so has met no `recv`."""
        mpi = world.mpi()
        for rank in self._others:
            status = mpi.Status()
            while status.tag != FAREWELL_TAG:
                found = self._greetings.Mprobe(rank, mpi.ANY_TAG, status)
                found.Recv(np.empty(status.Get_count(mpi.INT64_T), INT64))
                if status.tag != FAREWELL_TAG:
                    yield rank, status.tag
        mpi.Request.Waitall(self._requests)


def _wait_for_all(farewells: _Farewells) -> None:
    """Answers every collective with "this rank has ended", until all ranks say so."""
    patience = time.monotonic() + _SECONDS_BEFORE_FAREWELL
    while True:
        ticket = transport.post(header(Message(Kind.EXIT, 0, 0), INT64, (), 0), np.zeros(0, INT64))
        while not transport.has_ended(ticket):
            _pause()
            if time.monotonic() > patience:
                farewells.send()
        if (serial := transport.collect(ticket, INT64, (0,))[0]) >= 0:
            return
        transport.problem(int(serial))  # which frees the request


def _pause() -> None:
    transport.on_gpu.move_on()
    time.sleep(_SECONDS_BETWEEN_LOOKS)
