"""Turns parsed modules into object code on several threads, while the caller's thread goes on with Python.

llvmlite takes one lock around every call. LLVM needs none to emit modules that have their own contexts and target
machines, so that one call goes around the lock. A thread lives only while there is work.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite.binding import ffi

from tracegrad.loops.llvm.backend import lock, parse
from tracegrad.loops.llvm.pieces import Piece
from tracegrad.loops.llvm.turns import short_turns

_state = threading.Condition()  # guards all that follows, and the targets that are idle
_waiting: deque[_Job] = deque()
_running: set[_Job] = set()
_workers: set[object] = set()
# A worker must not free an abandoned module. That takes llvmlite's lock, which Ctrl-C can leave held for good.
_finished: list[_Job] = []


class Emitter:
    """For one kind of processor. A target machine serves one thread at a time, so there are several."""

    def __init__(self, new_target: Callable[[bool], Any]) -> None:
        self._new_target = new_target
        self._idle: dict[bool, list[Any]] = {False: [], True: []}  # by whether they optimise
        self._counts = {False: 0, True: 0}

    def start(self, piece: Piece, threads: int, is_awaited: bool = False) -> Callable[[], bytes]:
        """Gives the function that waits for the object code. If it `is_awaited` at once, no thread starts for it."""
        text, optimizes = piece
        with lock:
            # One to parse with, and one for each worker, who would wait for the GIL many times to make its own.
            while self._counts[optimizes] < min(threads, backlog() + 1):
                self._idle[optimizes].append(self._new_target(optimizes))
                self._counts[optimizes] += 1
            with self.target(optimizes) as target:
                job = _Job(self, piece, parse(text, target, optimizes))
        _queue(job, workers=0 if is_awaited else threads - 1)
        return job.code

    @contextmanager
    def target(self, optimizes: bool) -> Iterator[Any]:
        try:
            target = self._idle[optimizes].pop()
        except IndexError:
            target = self._new_target(optimizes)
        try:
            yield target
        finally:
            self._idle[optimizes].append(target)


def backlog() -> int:
    """The pieces that are not finished."""
    return len(_waiting) + len(_running)


class _Job:
    def __init__(self, emitter: Emitter, piece: Piece, parsed: Any) -> None:
        self._emitter, self._piece, self._parsed = emitter, piece, parsed
        self._buffer: Any = None
        self._error = ctypes.c_char_p()
        self._code = b""

    def emit(self) -> None:
        """Makes one call, since after each a worker must wait for its turn with the GIL."""
        function = ffi.lib.LLVMPY_TargetMachineEmitToMemory
        with self._emitter.target(self._piece.is_optimized) as target:
            self._buffer = getattr(function, "_cfn", function)(target, self._parsed, 1, ctypes.byref(self._error))

    def code(self) -> bytes:
        """Works on any piece while it waits for this one."""
        while _run_next(until=self):
            pass
        _finished.clear()
        if self._buffer:
            start, size = ffi.lib.LLVMPY_GetBufferStart(self._buffer), ffi.lib.LLVMPY_GetBufferSize(self._buffer)
            self._code, buffer, self._buffer, self._parsed = ctypes.string_at(start, size), self._buffer, None, None
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        elif self._error.value:
            raise RuntimeError(f"LLVM gave no object code: {self._error.value.decode()}")
        elif not self._code:  # Ctrl-C hit a thread that took this piece while it waited for another
            self._code = self._emitter.start(self._piece, threads=1, is_awaited=True)()
        return self._code


def _queue(job: _Job, workers: int) -> None:
    ticket = object()
    with _state:
        _waiting.append(job)
        if len(_workers) >= workers:
            return
        _workers.add(ticket)
    try:
        threading.Thread(target=_work, args=[ticket], name="tracegrad compiler").start()
    except RuntimeError:  # there is no room for a thread, or Python is shutting down
        _workers.discard(ticket)


def _run_next(until: _Job | None = None) -> bool:
    """Whether there may be more to do."""
    job = None
    try:
        with _state:
            if until and until not in _running and until not in _waiting:
                return False
            if not _waiting:
                return until is not None and _state.wait()
            job = _waiting.popleft()
            _running.add(job)
        job.emit()
        return True
    finally:
        if job:
            with _state:
                _running.discard(job)
                _finished.append(job)
                _state.notify_all()


def _work(ticket: object) -> None:
    try:
        with short_turns():
            while _run_next():
                pass
    finally:
        _workers.discard(ticket)


def _before_fork() -> None:
    """A child would wait for ever for a piece that a lost thread was emitting. It does the waiting ones itself."""
    lock.acquire()
    _state.acquire()
    _state.wait_for(lambda: not _running)


def _after_fork() -> None:
    _state.release()
    lock.release()


def _in_child() -> None:
    _workers.clear()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
