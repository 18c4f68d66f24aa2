"""NCCL's C interface, bound with ctypes."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from tracegrad.cuda.bindings import Bindings
from tracegrad.cuda.driver import INSTALL, CudaError, Unavailable

OLDEST = 21800


class Constant(IntEnum):
    ncclSuccess = 0
    ncclInvalidUsage = 5
    ncclSum = 0
    ncclUint8 = 1
    ncclInt32 = 2
    ncclUint32 = 3
    ncclInt64 = 4
    ncclUint64 = 5
    ncclFloat32 = 7
    ncclFloat64 = 8
    NCCL_UNIQUE_ID_BYTES = 128


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * Constant.NCCL_UNIQUE_ID_BYTES),)  # chars would end at the first zero


_ARRAYS = [c_void_p, c_void_p, c_size_t, c_int]  # the operand, the result, a count and their type
_QUEUE = [c_void_p, c_void_p]  # a communicator and a stream
_PARAMETERS: dict[str, list[Any]] = {
    "GetVersion": [c_void_p],
    "GetUniqueId": [c_void_p],
    "CommInitRank": [c_void_p, c_int, UniqueId, c_int],
    "CommGetAsyncError": [c_void_p, c_void_p],
    "CommDestroy": [c_void_p],
    "CommAbort": [c_void_p],
    "GroupStart": [],
    "GroupEnd": [],
    "AllReduce": [*_ARRAYS, c_int, *_QUEUE],
    "ReduceScatter": [*_ARRAYS, c_int, *_QUEUE],
    "Reduce": [*_ARRAYS, c_int, c_int, *_QUEUE],
    "AllGather": [*_ARRAYS, *_QUEUE],
    "Broadcast": [*_ARRAYS, c_int, *_QUEUE],
    "Send": [*_ARRAYS[1:], c_int, *_QUEUE],
    "Recv": [*_ARRAYS[1:], c_int, *_QUEUE],
}
# The result's type, and the parameters'.
PROTOTYPES: dict[str, tuple[Any, list[Any]]] = {
    **{name: (c_int, parameters) for name, parameters in _PARAMETERS.items()},
    "GetErrorString": (c_char_p, [c_int]),
    "GetLastError": (c_char_p, [c_void_p]),
}


class Library(Bindings):
    title = "NCCL"
    prototypes = PROTOTYPES

    def __init__(self, dll: Any) -> None:
        super().__init__(dll)
        number = c_int()
        self._bind("GetVersion")(ctypes.byref(number))
        self.version = "{}.{}.{}".format(number.value // 10000, *divmod(number.value % 10000, 100))
        if number.value < OLDEST:
            raise Unavailable(f"This NCCL has the version number {number.value}, but 2.18 is needed: {INSTALL}")
        self.functions = {name: self._bind(name) for name in PROTOTYPES}

    def failure(self, name: str, status: int) -> Exception:
        word = self.functions["GetErrorString"](status).decode()
        reason = (self.functions["GetLastError"](None) or b"").decode(errors="replace").strip()
        message = f"nccl{name} failed: {word}{f' ({reason})' if reason else ''}."
        if name == "CommInitRank" and status == Constant.ncclInvalidUsage:
            message += " Each rank needs a GPU of its own: start no more ranks on a machine than it has GPUs."
        return CudaError(message, word)


@cache
def library() -> Library:
    """Raises `Unavailable` if there is none that will do."""
    return Library(_open_library())


def _open_library() -> ctypes.CDLL:
    return Library.open()
