"""Connects the native routines to the MPI that mpi4py has loaded, and calls them for the interpreter."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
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
from tracegrad.ops.communication import DTYPES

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


class Connection(NamedTuple):
    greetings: Any  # our own communicators, so that a user's messages never meet ours
    payloads: Any
    post: Any
    collect: Any
    poll: Any


def connection() -> Connection:
    """All ranks must ask for it before any has it."""
    with lock:
        return _connect()


@cache
def _connect() -> Connection:
    mpi = world.mpi()
    greetings, payloads = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
    for communicator in (greetings, payloads):
        communicator.Set_errhandler(mpi.ERRORS_ARE_FATAL)
    library = ctypes.CDLL(mpi.__file__)  # it finds the symbols of whichever MPI the module is linked to
    routines = [library[f"MPI_{word.name.capitalize()}"] for word in Engine if word < Engine.SUM]
    types = [getattr(mpi, _MPI_TYPES.get(name, f"{name.upper()}_T")) for name in DTYPES]
    words = [ctypes.cast(routine, ctypes.c_void_p).value for routine in routines]
    words += [*(x.handle for x in (mpi.SUM, mpi.MAX, greetings, payloads)), greetings.Get_rank()]
    words += [x.handle for x in types]
    (ctypes.c_uint64 * Engine.LOCK).from_address(support.address(layout.ENGINE, host()))[:] = words

    def native(name: str, *parameters: Any) -> Any:
        return ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(support.address(name, host()))

    steps = (native(name, ctypes.c_void_p, ctypes.c_void_p) for name in (layout.POST, layout.COLLECT))
    return Connection(greetings, payloads, *steps, native(layout.POLL, ctypes.c_int64))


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
    if code == layout.UNKNOWN_TICKET:
        return ValueError("this message has been awaited already, or was never started")
    words = (ctypes.c_int64 * Request.SIZE).from_address(-code)
    error = describe(list(words), world.rank())
    if words[Request.PROBLEM] != layout.PEER_ENDED:  # MPI may still write to that one
        ctypes.CDLL(None).free(words)
    return error
