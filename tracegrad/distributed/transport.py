"""Connects the native routines to the MPI that mpi4py has loaded, and calls them for the interpreter."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad.codegen_cpu import support
from tracegrad.codegen_cpu.abi import Context
from tracegrad.codegen_cpu.machine import host, lock
from tracegrad.codegen_cpu.ranks import layout
from tracegrad.codegen_cpu.ranks.layout import Engine, Request
from tracegrad.distributed import world
from tracegrad.distributed.problems import describe
from tracegrad.ir.dtypes import DType
from tracegrad.ops.communication import DTYPES, Kind

# Those that are never summed only have to be moved.
_MPI_TYPES = {
    "bool": "UINT8_T",
    "float16": "UINT16_T",
    "bfloat16": "UINT16_T",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "complex64": "C_FLOAT_COMPLEX",
    "complex128": "C_DOUBLE_COMPLEX",
}
_FORKED = "a process that a rank has forked cannot send or receive messages; hand its results to the rank"


class Connection(NamedTuple):
    engine: Any
    post: Any
    collect: Any
    poll: Any
    close: Any


class OnGpu:
    """What the end of a rank asks of `distributed.gpu`, in this order. With no messages there, it is nothing."""

    def leave(self) -> list[Kind]:
        """Before this rank says that it has ended. Gives the kinds of the messages that were never awaited."""
        return []

    def move_on(self) -> None:
        """Again and again, while it waits for the other ranks."""

    def withdraw(self) -> None:
        """Once all have ended. From then on it asks no other rank to launch anything."""

    def drain(self) -> None:
        """Once all have withdrawn. Waits for what has been launched."""


_connection: Connection | None = None
_why_closed = ""
on_gpu = OnGpu()
on_closing: list[Callable[[str], None]] = []  # for when this rank fails, or all have ended


def connection() -> Connection:
    global _connection
    job = world.job()  # which may wait for other ranks, and so comes before the lock
    if job.size > 1 and job.process != os.getpid():
        raise RuntimeError(_FORKED)
    is_main = threading.current_thread() is threading.main_thread()
    if job.size > 1 and not (is_main or _why_closed) and world.mpi().Query_thread() < world.mpi().THREAD_SERIALIZED:
        raise RuntimeError('MPI was started for the main thread alone; leave mpi4py.rc.thread_level at "multiple"')
    if _connection is None:
        with lock:
            _connection = _connection or _connect(job)
    return _connection


def _connect(job: world.Job) -> Connection:
    engine = (ctypes.c_uint64 * Engine.SIZE).from_address(support.address(layout.ENGINE, host()))
    if job.size > 1 and not _why_closed:
        engine[: Engine.IS_OPEN] = _words_of_mpi(job)
    engine[Engine.IS_OPEN] = not _why_closed

    def native(name: str, *parameters: Any) -> Any:
        return ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(support.address(name, host()))

    def in_child() -> None:
        engine[Engine.LOCK] = 0
        if job.size > 1:
            close(_FORKED)

    os.register_at_fork(after_in_child=in_child)
    post, collect = (native(name, ctypes.c_void_p, ctypes.c_void_p) for name in (layout.POST, layout.COLLECT))
    return Connection(engine, post, collect, native(layout.POLL, ctypes.c_int64), native(layout.CLOSE))


def _words_of_mpi(job: world.Job) -> list[Any]:
    mpi = world.mpi()
    library = ctypes.CDLL(mpi.__file__)  # it finds the symbols of whichever MPI the module is linked to
    routines = [library[f"MPI_{word.name.capitalize()}"] for word in Engine if word < Engine.SUM]
    types = [getattr(mpi, _MPI_TYPES.get(name, f"{name.upper()}_T")) for name in DTYPES]
    tag_mask = (1 << (mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) + 1).bit_length() - 1) - 1
    words = [ctypes.cast(routine, ctypes.c_void_p).value for routine in routines]
    words += [*(x.handle for x in (mpi.SUM, mpi.MAX, job.greetings, job.payloads)), job.rank, tag_mask]
    return [*words, mpi.ANY_SOURCE, mpi.ANY_TAG, int(mpi.IN_PLACE), *(x.handle for x in types)]


def close(why: str) -> None:
    """From now on no thread calls MPI for us, and messages fail."""
    global _why_closed
    _why_closed = _why_closed or why
    for hook in on_closing:
        hook(why)
    if _connection:
        _connection.close()


def _requests() -> Iterator[Any]:
    address = connection().engine[Engine.FIRST]
    while address:
        yield (words := (ctypes.c_int64 * Request.SIZE).from_address(address))
        address = words[Request.NEXT]


def unawaited() -> list[Kind]:
    """The kinds of the messages that were started on the CPU, and have not been awaited."""
    return [Kind(x[Request.KIND]) for x in _requests() if not (x[Request.IS_BUFFERED] or x[Request.BY_NCCL])]


def unreceived_from_self() -> list[int]:
    """The tags of what this rank has sent itself, and has not begun to receive."""
    return [x[Request.TAG] for x in _requests() if (x[Request.KIND], x[Request.PHASE]) == (Kind.SEND, layout.UNMET)]


def finish() -> None:
    """Once all ranks have ended: lets the payloads arrive that somebody has begun to receive."""
    for words in [x for x in _requests() if x[Request.KIND] != Kind.SEND]:  # a buffered send frees itself meanwhile
        if words[Request.KIND] != Kind.RECV or words[Request.PHASE] == layout.MOVING:
            while not has_ended(np.array(words[Request.TICKET])):
                pass


def _call(routine: Any, *arguments: np.ndarray | None) -> None:
    words = np.array([0 if array is None else array.ctypes.data for array in arguments], np.uint64)
    context = np.zeros(len(Context), np.int64)
    if routine(context.ctypes.data, words.ctypes.data):
        raise MemoryError("there is no memory for a message between ranks")


def post(header: Sequence[int], x: np.ndarray) -> np.ndarray:
    """Starts a message, and gives its ticket."""
    ticket = np.zeros(())
    elements = np.ascontiguousarray(x, x.dtype.newbyteorder("="))
    _call(connection().post, np.array(header, np.int64), None, elements, None, ticket)
    return ticket


def has_ended(ticket: np.ndarray) -> bool:
    """Moves all messages on. It pauses a little once it has been asked many times."""
    return bool(connection().poll(int(ticket)))


def collect(ticket: np.ndarray, dtype: DType, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The serial number, or the negative code of a `problem`; and the result."""
    while not has_ended(ticket):  # in Python, for Ctrl-C's sake
        pass
    serial, result = np.zeros((), np.int64), np.empty(shape, dtype)
    _call(connection().collect, np.array(ticket), np.array(result.nbytes, np.int64), serial, result)
    return serial, result


def problem(code: int) -> Exception:
    """The error for a code that `collect` gave. Ask once."""
    if code == layout.UNKNOWN_TICKET and _why_closed:
        return RuntimeError(_why_closed)
    if code == layout.UNKNOWN_TICKET:
        return ValueError("this message has been awaited already, was never started, or was started on a GPU")
    words = (ctypes.c_int64 * Request.SIZE).from_address(-code)
    error = describe(list(words), world.rank())
    if words[Request.PROBLEM] != layout.PEER_ENDED:  # MPI may still write to that one
        ctypes.CDLL(None).free(words)
    return error
