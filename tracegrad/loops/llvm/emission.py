"""Turns parsed modules into object code on several threads, while the caller's thread goes on with Python.

llvmlite takes one lock around every call. LLVM needs none to emit modules that have their own contexts and target
machines, so that one call goes around the lock. A thread lives only while there is work.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite.binding import ffi

from tracegrad.loops.llvm.backend import lock, parse
from tracegrad.loops.llvm.interrupts import uninterrupted
from tracegrad.loops.llvm.pieces import Piece
from tracegrad.loops.llvm.turns import short_turns

_state = threading.Condition()  # guards all that follows, and the targets that are idle
_waiting: deque[_Job] = deque()
_running: set[_Job] = set()
_workers: set[object] = set()
_pausing = False  # somebody waits for the running pieces to end, so no other may begin
# A worker must not free an abandoned module. That takes llvmlite's lock and several turns with the GIL.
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
            _queue(job, workers=0 if is_awaited or sys.is_finalizing() else threads - 1)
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
        with lock:
            while _finished:
                _finished.pop()._collect()
        if self._error.value:
            raise RuntimeError(f"LLVM gave no object code: {self._error.value.decode()}")
        if not self._code:  # a signal's handler raised in a thread that took this piece while it waited for another
            self._code = self._emitter.start(self._piece, threads=1, is_awaited=True)()
        return self._code

    def _collect(self) -> None:
        """Copies the object code, and frees all that LLVM holds. Nobody may be waiting for it any more."""
        buffer, self._buffer, self._parsed = self._buffer, None, None
        if buffer:
            start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
            self._code = ctypes.string_at(start, size)
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def _queue(job: _Job, workers: int) -> None:
    ticket = object()
    with _state:
        _waiting.append(job)
        if len(_workers) >= workers:
            return
        _workers.add(ticket)
    try:
        threading.Thread(target=_work, args=[ticket], name="tracegrad compiler", daemon=True).start()
    except RuntimeError:  # there is no room for a thread, or Python is shutting down
        _workers.discard(ticket)


def _run_next(until: _Job | None = None) -> bool:
    """Whether there may be more to do."""
    with uninterrupted:
        with _state:
            if until and until not in _running and until not in _waiting:
                return False
            if not _waiting or _pausing:
                return until is not None and _state.wait()
            job = _waiting.popleft()
            _running.add(job)
        try:
            job.emit()
        finally:
            with _state:
                _running.discard(job)
                _finished.append(job)
                _state.notify_all()
    return True


def _work(ticket: object) -> None:
    try:
        with short_turns():
            while _run_next():
                pass
    finally:
        _workers.discard(ticket)


def _pause() -> None:
    """Waits until no other thread is inside LLVM, and keeps them out.

    A forked child would inherit their locks, and wait for ever for their pieces. It does the waiting ones itself.
    """
    global _pausing
    lock.acquire()
    _state.acquire()
    _pausing = True
    try:
        _state.wait_for(lambda: not _running)
    finally:
        _pausing = False
        _state.notify_all()
        ffi.lib._lock.__enter__()  # which any thread takes to free code


def _resume() -> None:
    ffi.lib._lock.__exit__()
    _state.release()
    lock.release()


def _in_child() -> None:
    _workers.clear()
    _resume()


class _PauseAtExit:
    """A process that exits destroys LLVM's globals, which would crash a daemon thread that is still compiling.

    `atexit` drops its arguments after it has called all its functions, any of which may yet wait for such a thread.
    """

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # `multiprocessing` also clears the functions, in a new child
            _pause()


os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_in_child)
atexit.register(id, _PauseAtExit())
