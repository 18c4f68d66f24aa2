"""Puts off Ctrl-C while LLVM is in use.

llvmlite takes its lock and frees its objects in Python code. A `KeyboardInterrupt` there could leave the lock held for
good, or be swallowed by a `__del__`.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from contextlib import suppress
from typing import Any

_sigaction = ctypes.pythonapi["sigaction"]


class _Deferral:
    """A `with` block that may be nested. Python runs handlers only in the main thread, so others have nothing to do."""

    def __init__(self) -> None:
        self._depth = 0
        self._handler: Any = None  # the usual one, while it is replaced
        self._is_pending = False
        # `signal.signal` also replaces any native handler that a library has put in front of Python's.
        self._native_action = ctypes.create_string_buffer(256)

    def __enter__(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            if not self._depth and callable(signal.getsignal(signal.SIGINT)):
                _sigaction(signal.SIGINT, None, self._native_action)
                with suppress(ValueError):  # where Python is embedded, `threading` may be wrong about the main thread
                    self._handler = signal.signal(signal.SIGINT, self._note)
            self._depth += 1

    def __exit__(self, *error: object) -> None:
        if threading.get_ident() == threading.main_thread().ident and self._depth:
            self._depth -= 1
            if not self._depth:
                self._end()

    def _note(self, number: int, frame: object) -> None:
        self._is_pending = True

    def _end(self) -> None:
        handler, self._handler = self._handler, None
        if handler is None:
            return
        try:
            signal.signal(signal.SIGINT, handler)
        finally:
            was_pending, self._is_pending = self._is_pending, False
            _sigaction(signal.SIGINT, self._native_action, None)
        if was_pending:
            handler(signal.SIGINT, None)

    def after_fork(self) -> None:
        """Another thread may have forked while the main one was inside the block."""
        self._depth, self._is_pending = 0, False
        self._end()


uninterrupted = _Deferral()
os.register_at_fork(after_in_child=uninterrupted.after_fork)
