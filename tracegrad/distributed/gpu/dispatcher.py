"""Moves a rank's messages on: from the threads that wait for one, and from a thread of its own while none does."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import CudaError
from tracegrad.cuda.streams import Stream
from tracegrad.distributed import transport, world
from tracegrad.distributed.gpu.buffering import Patience, buffer
from tracegrad.distributed.gpu.links import Links
from tracegrad.distributed.gpu.turns import Transfer, Turns
from tracegrad.ops.communication import Kind

_LOOKS_BEFORE_SLEEPING = 2000
_SECONDS_BETWEEN_LOOKS = 2e-4
_SECONDS_BETWEEN_CHECKS = 0.5  # for NCCL's own errors
_SECONDS_FOR_LOCK = 1.0  # after a failure, when another thread may be stuck in NCCL

_dispatcher: Dispatcher | None = None
_making = threading.Lock()


def dispatcher_for(device: Device) -> Dispatcher:
    global _dispatcher
    transport.connection()
    with _making:
        _dispatcher = _dispatcher or Dispatcher(device)
    if _dispatcher.device is not device:
        raise ValueError(
            f"this rank sends its messages from {_dispatcher.device}, and cannot also use {device} for them; "
            "start one rank for each GPU"
        )
    return _dispatcher


class Dispatcher(transport.OnGpu):
    def __init__(self, device: Device) -> None:
        self.device, self.side_stream = device, Stream(device)
        self.unawaited: dict[int, Transfer] = {}  # by ticket
        self._links = Links(device, world.rank(), world.size())
        self._turns = Turns(self._links, self.side_stream)
        self._lock, self._has_work = threading.RLock(), threading.Event()
        self._why_closed = ""
        self._waiting: set[Transfer] = set()
        self._is_leaving = self._has_left = False
        if world.size() > 1:
            transport.on_gpu = self
            transport.on_closing.append(self._close)
            self._process = os.getpid()
            # They are two, since the first may be stuck in a launch when an error comes.
            for work in (self._work, self._watch):
                threading.Thread(target=work, name=f"tracegrad NCCL {work.__name__[1:]}", daemon=True).start()

    def submit(self, transfer: Transfer, greeting: Sequence[int]) -> None:
        with self._turn() as turns:
            turns.add(transfer, greeting)
            turns.advance()
        if transfer.ready and not transfer.is_settled:
            self._has_work.set()

    def wait_for(self, transfer: Transfer) -> None:
        """Until it has been launched, or is a send that has been buffered. Raises if the ranks disagree on it."""
        self._waiting.add(transfer)
        try:
            if transfer.kind is Kind.SEND:
                self._advance_until(partial(self._is_sent, transfer, Patience(transfer)))
            else:
                self._advance_until(lambda: transfer.is_settled)
        except BaseException as error:  # its memory is about to be reused, so it must never be launched
            self._why_closed = self._why_closed or f"a wait for one was ended by {error!r}"
            raise
        finally:
            self._waiting.discard(transfer)
            if not self._turns.is_idle:
                self._has_work.set()
        if transfer.error:
            raise transfer.error

    def _is_sent(self, send: Transfer, patience: Patience) -> bool:
        with self._turn() as turns:
            if not send.is_settled and patience.is_over(turns.buffered_bytes):
                buffer(send, self.side_stream)
        return send.is_settled or send.is_buffered

    @contextmanager
    def _turn(self) -> Iterator[Turns]:
        with self._lock:
            if self._why_closed:
                raise RuntimeError(f"no more messages can go between GPUs: {self._why_closed}")
            try:
                yield self._turns
            except BaseException as error:
                self._why_closed = str(error) or repr(error)
                raise

    def _advance_until(self, is_reached: Callable[[], bool]) -> None:
        looks = 0
        while not is_reached():
            self.move_on()
            looks += 1
            if looks > _LOOKS_BEFORE_SLEEPING:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            else:
                os.sched_yield()

    def _work(self) -> None:
        """A peer may need this rank's answer while it computes, or waits for something else. An error ends the job."""
        while self._has_work.wait():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            with self._lock:
                if self._why_closed or self._is_leaving:
                    return
                if self._turns.is_idle:
                    self._has_work.clear()
                elif not self._waiting:
                    self.move_on()

    def _watch(self) -> None:
        """Nobody else can raise such an error: the program is waiting for a kernel that will never end."""
        while True:
            with self._links.closing:
                if self._why_closed:
                    return
                self._links.check()
            time.sleep(_SECONDS_BETWEEN_CHECKS)

    def move_on(self) -> None:
        with self._turn() as turns:
            turns.advance()

    def leave(self) -> list[Kind]:
        """The other ranks may be waiting for a collective that this one has started."""
        with self._turn():
            self._is_leaving = True
        self._advance_until(lambda: not self._turns.has_collectives)
        return [transfer.kind for transfer in self.unawaited.values()]

    def withdraw(self) -> None:
        self._turns.makes_offers = False
        self._advance_until(lambda: not self._turns.has_offer)

    def drain(self) -> None:
        with self._turn():
            self._links.drain()
            self._has_left = True

    def _close(self, why: str) -> None:
        """Aborting lets a wait for the GPU return garbage, so it is left out if the main thread could see that."""
        self._why_closed = self._why_closed or why
        if self._process == os.getpid() and (self._has_left or threading.current_thread() is threading.main_thread()):
            has_lock = self._lock.acquire(timeout=_SECONDS_FOR_LOCK)
            try:
                with suppress(CudaError):  # it would hide the failure that led here
                    self._links.close(abort=not self._has_left)
            finally:
                if has_lock:
                    self._lock.release()
