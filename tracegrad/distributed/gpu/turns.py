"""Puts the ranks' payloads in one order. NCCL has no tags, and hangs unless ranks launch in the same order.

A payload is launched only when all its ranks have started the message and have promised to launch it next.

Between two   The lower rank learns that the greeting has matched, makes an offer, and launches nothing until that is
              accepted. Offers only go up, so no ring of ranks can wait for each other.
Among all     After the greeting, each rank enters a barrier. From then on it makes no offer, but still accepts them.
              So once the barrier ends, no offer is open anywhere.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tracegrad.codegen_cpu.ranks.layout import FAREWELL_TAG, PEER_ENDED, Request
from tracegrad.cuda.memory import Block
from tracegrad.cuda.streams import Event, Stream
from tracegrad.distributed import transport, world
from tracegrad.distributed.gpu.links import Links
from tracegrad.ir.dtypes import INT64
from tracegrad.nccl.communicator import Payload, new_id
from tracegrad.ops.communication import Kind

Key = tuple[int, int]  # a sender, and its ticket
_MATCHED, _REFUSED, _OFFER, _ACCEPTED = range(4)


@dataclass(eq=False)
class Transfer:
    payload: Payload
    stream: Stream
    ready: Event | None = None  # when the operand is, unless it comes from work on `stream`
    blocks: tuple[Block, ...] = ()  # of the operand and the result, if it owns them
    ticket: int = 0  # the greeting's
    serial: int = 0
    is_matched: bool = False
    is_settled: bool = False  # it has been launched, has no elements, or has an error
    done: Event | None = None
    error: Exception | None = None
    is_buffered: bool = False  # a send that nobody waits for any more

    @property
    def kind(self) -> Kind:
        return self.payload.message.kind

    @property
    def peer(self) -> int:
        return self.payload.message.peer

    @property
    def is_collective(self) -> bool:
        return self.kind not in (Kind.SEND, Kind.RECV)


class Offer(NamedTuple):
    peer: int
    collectives: int  # launched before it
    keys: list[Key]
    unique_id: bytes | None  # if the two have no communicator yet


class Turns:
    """One thread at a time may use it. Only launching can block, and only for ranks that are about to launch too."""

    def __init__(self, links: Links, side_stream: Stream) -> None:
        self._links, self._side_stream, self._job = links, side_stream, world.job()
        self._greeting: list[Transfer] = []
        self._collectives: deque[Transfer] = deque()  # in the order that they were started in
        self._pairs: dict[Key, Transfer] = {}  # sends, and receives that have been greeted
        self._launched_collectives = 0
        self._barrier: Any = None
        self.makes_offers = True  # until all ranks have ended
        self._own_offer: Offer | None = None
        self._offers: list[Offer] = []
        self._notes: list[Any] = []  # MPI's requests for those that we have sent

    @property
    def is_idle(self) -> bool:
        return not (self._greeting or self._collectives or self._pairs or self._notes)

    @property
    def has_collectives(self) -> bool:
        return bool(self._collectives)

    @property
    def has_offer(self) -> bool:
        return self._own_offer is not None

    @property
    def buffered_bytes(self) -> int:
        return sum(transfer.payload.block_bytes for transfer in self._pairs.values() if transfer.is_buffered)

    def add(self, transfer: Transfer, greeting: Sequence[int]) -> None:
        transfer.ticket = transfer.serial = int(transport.post(greeting, np.zeros(0, INT64)))
        self._greeting.append(transfer)
        if transfer.is_collective:
            self._collectives.append(transfer)
        elif transfer.kind is Kind.SEND and transfer.payload.block_bytes:
            self._pairs[self._job.rank, transfer.ticket] = transfer

    def advance(self) -> None:
        for transfer in [x for x in self._greeting if transport.has_ended(np.array(x.ticket))]:
            self._greeting.remove(transfer)
            self._hear(transfer)
        if self._job.size == 1:
            return
        self._read_notes()
        if not self._own_offer:
            self._accept_offers()
            self._launch_collectives()
            if self._barrier is None and self.makes_offers:
                self._make_offer()
        self._look_for_farewells()

    def _hear(self, transfer: Transfer) -> None:
        code = int(transport.collect(np.array(float(transfer.ticket)), INT64, (0,))[0])
        if code < 0:
            self._refuse(transfer, code)
            return
        transfer.serial, key = code, (transfer.peer, code)
        if not transfer.payload.block_bytes or transfer.kind is Kind.BARRIER:
            transfer.is_settled = True
        elif transfer.is_collective:
            transfer.is_matched = True
        elif transfer.kind is Kind.RECV and transfer.peer == self._job.rank:
            self._launch([self._pairs.pop(key), transfer])
        elif transfer.kind is Kind.RECV:
            self._pairs[key], transfer.is_matched = transfer, True
            if transfer.peer < self._job.rank:
                self._tell(transfer.peer, _MATCHED, key)

    def _refuse(self, transfer: Transfer, code: int) -> None:
        """As on the CPU, a sender whose message does not fit goes on, and the receiver is told."""
        if transfer.kind is Kind.RECV and code < -1:
            words = (ctypes.c_int64 * Request.SIZE).from_address(-code)
            key = transfer.peer, words[Request.HEARD + Request.TICKET]
            if transfer.peer == self._job.rank:
                self._drop(key)
            elif words[Request.PROBLEM] != PEER_ENDED and words[Request.HEARD + Request.BY_NCCL]:
                self._tell(transfer.peer, _REFUSED, key)
        self._drop((self._job.rank, transfer.ticket))
        transfer.error, transfer.is_settled = transport.problem(code), True

    def _drop(self, key: Key) -> None:
        if transfer := self._pairs.pop(key, None):
            transfer.is_settled = True

    def _tell(self, peer: int, *note: Any) -> None:
        self._notes.append(self._job.turns.isend((self._job.rank, *note), peer))

    def _read_notes(self) -> None:
        self._notes = [request for request in self._notes if not request.Test()]
        while self._pairs and (found := self._job.turns.improbe()):
            peer, subject, *details = found.recv()
            if subject == _MATCHED and details[0] in self._pairs:
                self._pairs[details[0]].is_matched = True
            elif subject == _REFUSED:
                self._drop(details[0])
            elif subject == _OFFER:
                self._offers.append(Offer(peer, *details))
            elif subject == _ACCEPTED and self._own_offer:
                offer, self._own_offer = self._own_offer, None
                self._launch_offer(offer)

    def _make_offer(self) -> None:
        ready = [(key, x.peer) for key, x in self._pairs.items() if x.is_matched and x.peer > self._job.rank]
        if ready:
            peer = ready[0][1]
            unique_id = None if self._links.has(self._links.members_with(peer)) else new_id()
            keys = [key for key, other in ready if other == peer]
            self._own_offer = Offer(peer, self._launched_collectives, keys, unique_id)
            self._tell(peer, _OFFER, *self._own_offer[1:])

    def _accept_offers(self) -> None:
        """One that follows a collective must wait until this rank has launched that too."""
        for offer in [offer for offer in self._offers if offer.collectives == self._launched_collectives]:
            self._offers.remove(offer)
            self._job.turns.send((self._job.rank, _ACCEPTED), offer.peer)  # it must leave before NCCL can block
            self._launch_offer(offer)

    def _launch_offer(self, offer: Offer) -> None:
        members = self._links.members_with(offer.peer)
        if offer.unique_id:
            self._links.connect(members, offer.unique_id)
        self._launch([self._pairs.pop(key) for key in offer.keys], members)

    def _launch_collectives(self) -> None:
        links, turns = self._links, self._job.turns
        while self._collectives:
            if not (first := self._collectives[0]).is_settled:
                if not first.is_matched:
                    return
                if self._barrier is None:
                    self._barrier = turns.Ibarrier()
                if not self._barrier.Test():
                    return
                self._barrier = None
                if not links.has(links.everyone):
                    links.connect(links.everyone, turns.bcast(None if self._job.rank else new_id()))
                self._launch([first], links.everyone)
                self._launched_collectives += 1
            self._collectives.popleft()

    def _launch(self, group: Sequence[Transfer], members: tuple[int, ...] | None = None) -> None:
        """On the stream of a program that waits, if there is one. With no `members`, it is a rank's send to itself."""
        stream = next((x.stream for x in group if not x.ready), self._side_stream)
        for transfer in group:
            stream.wait(transfer.ready or transfer.stream)
            for block in transfer.blocks:
                block.used_on(stream)
        payloads = [transfer.payload for transfer in group]
        done = self._links.launch(members, stream, payloads) if members else self._links.copy(stream, *payloads)
        for transfer in group:
            if not transfer.ready and transfer.stream is not stream:
                transfer.stream.wait(done)
            transfer.done, transfer.is_settled = done, True

    def _look_for_farewells(self) -> None:
        """A receiver that has been greeted gets its payload, since a rank that has ended still takes its turns."""
        for transfer in self._greeting:
            if transfer.kind is Kind.RECV and self._job.greetings.Iprobe(transfer.peer, FAREWELL_TAG):
                while not transport.has_ended(np.array(transfer.ticket)):  # it takes many looks to give up
                    pass
