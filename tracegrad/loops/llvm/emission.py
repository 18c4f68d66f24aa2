"""Turns parsed modules into object code on several threads, while the caller's thread goes on with Python.

llvmlite takes one lock around every call. LLVM needs none to emit modules that have their own contexts and target
machines, so that one call goes around the lock. A thread lives only while there is work.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from llvmlite.binding import ffi

from tracegrad.loops.llvm.backend import lock, parse

_state = threading.Condition()  # guards all that follows, and the targets that are idle
_waiting: deque[_Piece] = deque()
_running: set[_Piece] = set()
_workers: set[object] = set()


class Emitter:
    """For one kind of processor. A target machine serves one thread at a time, so there are several."""

    def __init__(self, new_target: Callable[[], Any]) -> None:
        self._new_target, self._count = new_target, 0
        self._idle: list[Any] = []

    def piece(self, text: str, targets: int) -> _Piece:
        """Parses the text, and sees to it that there are so many target machines."""
        with lock:
            while self._count < targets:
                self.give_back(self.new())
            target = self.take()
            try:
                return _Piece(self, parse(text, target))
            finally:
                self.give_back(target)

    def new(self) -> Any:
        self._count += 1
        return self._new_target()

    def take(self) -> Any:
        with suppress(IndexError):
            return self._idle.pop()
        return self.new()

    def give_back(self, target: Any) -> None:
        self._idle.append(target)


def start(texts: Sequence[tuple[Emitter, str]], threads: int, is_awaited: bool) -> Callable[[], list[bytes]]:
    """Gives the function that waits for the object code. If it `is_awaited` at once, that caller takes a piece."""
    pieces: list[_Piece] = []
    for emitter, text in texts:
        pieces.append(emitter.piece(text, targets=min(threads, len(texts) + len(_running) + len(_waiting))))
        _queue(pieces[-1], workers=0 if is_awaited and len(pieces) == len(texts) else threads - 1)
    return lambda: [piece.code() for piece in pieces]


class _Piece:
    def __init__(self, emitter: Emitter, parsed: Any) -> None:
        self._emitter, self._parsed = emitter, parsed
        self._buffer: Any = None
        self._error = ctypes.c_char_p()
        self._code = b""

    def emit(self) -> None:
        """Makes one call, since after each a worker must wait for its turn with the GIL."""
        function, target = ffi.lib.LLVMPY_TargetMachineEmitToMemory, self._emitter.take()
        try:
            self._buffer = getattr(function, "_cfn", function)(target, self._parsed, 1, ctypes.byref(self._error))
        finally:
            self._emitter.give_back(target)

    def code(self) -> bytes:
        """Works on any piece while it waits for this one."""
        while _run_next(until=self):
            pass
        if not self._code:
            if not self._buffer:
                raise RuntimeError(f"LLVM gave no object code: {(self._error.value or b'it was interrupted').decode()}")
            start, size = ffi.lib.LLVMPY_GetBufferStart(self._buffer), ffi.lib.LLVMPY_GetBufferSize(self._buffer)
            self._code, buffer, self._buffer, self._parsed = ctypes.string_at(start, size), self._buffer, None, None
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return self._code


def _queue(piece: _Piece, workers: int) -> None:
    ticket = object()
    with _state:
        _waiting.append(piece)
        if len(_workers) >= workers:
            return
        _workers.add(ticket)
    try:
        threading.Thread(target=_work, args=[ticket], name="tracegrad compiler").start()
    except RuntimeError:  # there is no room for a thread, or Python is shutting down
        _workers.discard(ticket)


def _run_next(until: _Piece | None = None) -> bool:
    """Whether there may be more to do."""
    piece = None
    try:
        with _state:
            if until and until not in _running and until not in _waiting:
                return False
            if not _waiting:
                return until is not None and _state.wait()
            piece = _waiting.popleft()
            _running.add(piece)
        piece.emit()
        return True
    finally:
        if piece:
            with _state:
                _running.discard(piece)
                _state.notify_all()


def _work(ticket: object) -> None:
    try:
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
