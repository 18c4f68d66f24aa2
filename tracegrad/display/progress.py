"""Shows that a long compilation is under way. A thread does the showing, since LLVM may not return for seconds."""

from __future__ import annotations

import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from tracegrad.configuration import config
from tracegrad.places import ipython_shell, printable
from tracegrad.stages import observed_by

DELAY, INTERVAL = 1.5, 0.25  # seconds before the first update, and between two
_DEBUGGERS = ("bdb", "pydevd")

_turn = threading.Lock()  # of several compilations, one shows at a time
_is_forked = False


def progress(name: str) -> AbstractContextManager[None]:
    """Surrounds the compilation of what has this name."""
    # A thread that is started while Python shuts down never runs, and starting it would wait for that.
    show = _surface() if config.progress and not (_is_worker() or sys.is_finalizing()) else None
    return nullcontext() if show is None else _Ticker(name, show).running()


def _is_worker() -> bool:
    """Workers would fight over the terminal's one line, and cannot reach a notebook."""
    parent_process = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
    return _is_forked or bool(parent_process and parent_process())


def _surface() -> Callable[[str], None] | None:
    """What shows a text in place of the one before. The empty text takes it away."""
    if kernel := getattr(ipython_shell(), "kernel", None):
        is_ours = getattr(getattr(kernel, "session", None), "pid", os.getpid()) == os.getpid()
        return _NotebookLine() if is_ours else None
    with suppress(AttributeError, OSError, ValueError):  # stderr may be None, closed, or no file
        if sys.stderr.isatty():
            return _TerminalLine(sys.stderr.fileno(), sys.stderr.encoding)
    return None


class _TerminalLine:
    """Writes past Python's buffer, whose lock a fork might otherwise copy while it is held."""

    def __init__(self, descriptor: int, encoding: str) -> None:
        self.descriptor, self.encoding, self.length = descriptor, encoding, 0

    def __call__(self, text: str) -> None:
        room = (os.get_terminal_size(self.descriptor).columns or 80) - 1  # a line that wraps cannot be erased
        # No character takes more columns than bytes.
        line = text.encode(self.encoding, "replace")[:room].decode(self.encoding, "ignore").encode(self.encoding)
        os.write(self.descriptor, b"\r" + b" " * min(self.length, room) + b"\r" + line)
        self.length = len(line)


class _NotebookLine:
    def __init__(self) -> None:
        self.handle: Any = None

    def __call__(self, text: str) -> None:
        # With no text at all, some front ends would keep the last.
        data = {"text/plain": text} if text else {"text/plain": "", "text/html": ""}
        if self.handle is None:
            self.handle = sys.modules["IPython.display"].display(data, raw=True, display_id=True)
        else:
            self.handle.update(data, raw=True)


class _Ticker:
    def __init__(self, name: str, show: Callable[[str], None]) -> None:
        self.name, self.show = name, show
        self.stages: tuple[str, ...] = ()
        self.start, self.compiler, self.process = time.monotonic(), threading.get_ident(), os.getpid()
        self.is_over = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        # A kernel tells from the context which cell a thread's output belongs to.
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=[self._tick], name="tracegrad progress", daemon=True)
        try:
            with suppress(RuntimeError):  # no thread is to be had
                thread.start()
            with observed_by(self._stage):
                yield
        finally:
            if os.getpid() == self.process:  # a fork leaves the thread behind, perhaps with the event's lock
                self.is_over.set()
                if thread.is_alive():
                    thread.join()

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        outer = self.stages
        self.stages = (*outer, name)
        try:
            yield
        finally:
            self.stages = outer

    def _tick(self) -> None:
        """It clears up after itself, since Ctrl-C cannot interrupt this thread."""
        if self.is_over.wait(DELAY):
            return
        while not _turn.acquire(blocking=False):
            if self.is_over.wait(INTERVAL):
                return
        try:
            with suppress(OSError):  # the terminal has gone
                self._update_until_over()
        finally:
            _turn.release()

    def _update_until_over(self) -> None:
        is_shown = False
        while not _is_being_debugged(self.compiler):
            stages = f": {', '.join(self.stages)}" if self.stages else ""
            self.show(printable(f"[{time.monotonic() - self.start:.1f} s] Compiling {self.name}{stages}"))
            is_shown = True
            if self.is_over.wait(INTERVAL):
                break
        if is_shown:
            self.show("")


def _is_being_debugged(thread: int) -> bool:
    """At a breakpoint in a traced function, the line belongs to the debugger's prompt."""
    frame = sys._current_frames().get(thread)
    while frame and frame.f_globals.get("__name__") not in _DEBUGGERS:
        frame = frame.f_back
    return frame is not None


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)
