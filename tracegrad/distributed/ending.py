"""The hooks that end a job so that no rank is left waiting: by `leaving` if all goes well, at once if one fails."""

from __future__ import annotations

import array
import atexit
import ctypes
import fcntl
import inspect
import io
import os
import stat
import sys
import termios
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from tracegrad import launchers
from tracegrad.codegen_cpu.ranks.layout import FAREWELL_TAG
from tracegrad.distributed import transport, world
from tracegrad.distributed.leaving import leave
from tracegrad.distributed.world import Job

_SECONDS_BETWEEN_LOOKS = 0.002
_SECONDS_FOR_NEWS = 0.1  # to reach another rank, or the launcher
_SECONDS_TO_CLEAN_UP = 5.0
_FAILURE_TAG = 1
_is_over = False


def watch() -> None:
    """Called on import, for what goes wrong before the first use, and again on joining."""
    if world.joined is None and launchers.launch() is None:
        return
    launchers.claim()
    _install_hooks()
    if world.joined is not None:
        # MPI deletes this first if the user finalizes it.
        own = world.mpi().COMM_SELF
        own.Set_attr(own.Create_keyval(delete_fn=lambda *_: _leave()), None)


@cache
def _install_hooks() -> None:
    process, in_main, in_thread = os.getpid(), sys.excepthook, threading.excepthook

    def failed(*failure: Any) -> None:
        if os.getpid() != process:
            in_main(*failure)
        else:
            main_failed(in_main, *failure)

    def thread_failed(failure: Any) -> None:
        if os.getpid() != process or failure.exc_type is SystemExit:
            in_thread(failure)
        else:
            _fail(failure.exc_value, None if in_thread is threading.__excepthook__ else lambda: in_thread(failure))
            _abort(1)

    sys.excepthook, threading.excepthook = failed, thread_failed
    atexit.register(_at_exit, process)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a rank that is killed cannot flush
        sys.stdout.reconfigure(line_buffering=True)


def main_failed(usual: Any, kind: Any, error: BaseException, trace: Any) -> None:
    if hasattr(sys, "ps1") or sys.flags.inspect:
        usual(kind, error, trace)
    else:
        _fail(error, None if inspect.unwrap(usual) is sys.__excepthook__ else lambda: usual(kind, error, trace))


def _has_mpi() -> bool:
    module = sys.modules.get("mpi4py.MPI")
    return module is not None and module.Is_initialized() and not module.Is_finalized()


def _at_exit(process: int) -> None:
    is_finalized = "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_finalized()
    if os.getpid() != process or _is_over or is_finalized:
        return
    try:
        job = world.job()  # the others may be waiting for that
    except (ImportError, RuntimeError):  # then nobody has joined
        return
    try:
        _leave()
    except KeyboardInterrupt:
        _abort(130)
    if job.has_started_mpi:
        world.mpi().Finalize()


def _leave() -> None:
    global _is_over
    job = world.job()
    if _is_over or job.size == 1 or job.process != os.getpid():
        return
    _is_over = True
    _flush()
    try:
        leave(job, _say)
    except Exception as error:  # nobody is left to catch it
        _fail(error, None)
        _abort(1)


def _fail(error: BaseException, show: Callable[[], object] | None) -> None:
    """Python then shuts down as usual, so that files are flushed, and the job is aborted last."""
    global _is_over
    has_left, _is_over = _is_over, True
    status = 130 if isinstance(error, KeyboardInterrupt) else 1
    try:
        transport.close("this rank has failed")
        if world.joined and world.joined.size > 1 and not has_left and _is_told_by_another(world.joined, error):
            time.sleep(2 * _SECONDS_TO_CLEAN_UP)
    finally:
        _say("failed:\n" if show else "".join(traceback.format_exception(error)))
        deadline = threading.Timer(_SECONDS_TO_CLEAN_UP, _abort, [status])  # other threads may never end
        deadline.daemon = True
        deadline.start()
        if show:
            show()
        _deliver_output()
        with suppress(ImportError, RuntimeError):
            _prepare_abort(status)


def _prepare_abort(status: int) -> None:
    """Only a process that has started MPI can be sure to end the job. That may wait for the others, or the deadline."""
    if (launch := launchers.launch()) and not (module := world.load(launch)).Is_initialized():
        ctypes.CDLL(module.__file__).MPI_Init(None, None)  # mpi4py's would hold the GIL
    from mpi4py.run import set_abort_status

    set_abort_status(status)


def _is_told_by_another(job: Job, error: BaseException) -> bool:
    """Of the ranks that fail alike, only the first says so; or of several at once, the lowest."""
    frames = [] if isinstance(error, KeyboardInterrupt) else traceback.extract_tb(error.__traceback__)
    own = zlib.crc32(repr([type(error).__name__, *((x.filename, x.lineno) for x in frames)]).encode())
    tag, others = _FAILURE_TAG + own % (FAREWELL_TAG - 1), [rank for rank in range(job.size) if rank != job.rank]

    def has_heard(ranks: list[int]) -> bool:
        return any(job.notes.Iprobe(rank, tag) for rank in ranks * 2)  # the first look may only move messages on

    if has_heard(others):
        return True
    for rank in others:
        job.notes.Isend(b"", rank, tag).Free()
    time.sleep(_SECONDS_FOR_NEWS)
    return has_heard(others[: job.rank])


def _say(text: str) -> None:
    """In one write, so that ranks do not cut into each other's lines."""
    place = world.joined or launchers.launch()
    _flush()
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("".join(f"[rank {place.rank if place else 0}] {line}" for line in text.splitlines(True)))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _deliver_output() -> None:
    """A launcher that is told to abort drops what it has not read."""
    _flush()
    unread, deadline = array.array("i", [0]), time.monotonic() + _SECONDS_TO_CLEAN_UP / 2
    for descriptor in (1, 2):
        with suppress(OSError):
            while stat.S_ISFIFO(os.fstat(descriptor).st_mode) and time.monotonic() < deadline:
                fcntl.ioctl(descriptor, termios.FIONREAD, unread)
                if not unread[0]:
                    break
                time.sleep(_SECONDS_BETWEEN_LOOKS)
    time.sleep(_SECONDS_FOR_NEWS)


def _abort(status: int) -> None:
    _flush()
    if _has_mpi():
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(status)
    os._exit(status)
