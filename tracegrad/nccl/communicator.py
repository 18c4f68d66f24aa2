"""A group of ranks that NCCL has connected, and the calls that each kind of message takes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import outside_capture
from tracegrad.cuda.streams import Stream
from tracegrad.ir.dtypes import DType, real_dtype
from tracegrad.nccl import api
from tracegrad.nccl.api import Constant, UniqueId
from tracegrad.ops.communication import Kind, Message

_BYTE = Constant.ncclUint8  # whatever is only moved, which covers the dtypes that NCCL lacks


class Payload(NamedTuple):
    """Device addresses. That of an array of no blocks means nothing."""

    message: Message
    dtype: DType
    block_bytes: int
    operand: int
    result: int


def new_id() -> bytes:
    made = UniqueId()
    api.library().call("GetUniqueId", ctypes.byref(made))
    return bytes(made)


class Communicator:
    """Made by all of the job's ranks that are `members`, at once and with one id."""

    def __init__(self, device: Device, members: Sequence[int], rank: int, unique_id: bytes) -> None:
        self._device, self._members, self._library = device, members, api.library()
        self._pointer = ctypes.c_void_p()
        arguments = len(members), UniqueId.from_buffer_copy(unique_id), members.index(rank)
        with device.capture_lock:  # connecting may wait for the device
            device.activate()
            with outside_capture():
                self._library.call("CommInitRank", ctypes.byref(self._pointer), *arguments)

    def queue(self, stream: Stream, payloads: Iterable[Payload]) -> None:
        """As one group, whose sends and receives cannot hold each other up."""
        handle, call = int(stream.prepare()), self._library.call
        with outside_capture():
            call("GroupStart")
            try:
                for name, *arguments in (each for payload in payloads for each in self._calls(payload)):
                    call(name, *arguments, self._pointer, handle)
            finally:
                call("GroupEnd")

    def _calls(self, payload: Payload) -> Iterator[tuple[Any, ...]]:
        message, dtype, nbytes, operand, result = payload
        kind, peer = message.kind, message.peer
        if kind is Kind.SEND:
            yield "Send", operand, nbytes, _BYTE, self._members.index(peer)
        elif kind is Kind.RECV:
            yield "Recv", result, nbytes, _BYTE, self._members.index(peer)
        elif kind is Kind.ALL_TO_ALL:
            for rank in self._members:
                yield "Send", operand + rank * nbytes, nbytes, _BYTE, rank
                yield "Recv", result + rank * nbytes, nbytes, _BYTE, rank
        elif kind is Kind.ALL_GATHER:
            yield "AllGather", operand, result, nbytes, _BYTE
        elif kind is Kind.BROADCAST:
            yield "Broadcast", operand if message.gives else result, result, nbytes, _BYTE, peer
        else:  # a sum, for which booleans, short integers and half floats have been widened
            part = real_dtype(dtype)
            summed = nbytes // part.itemsize, Constant[f"nccl{part.name.capitalize()}"], Constant.ncclSum
            if kind is Kind.REDUCE:
                yield "Reduce", operand, result if message.gets else operand, *summed, peer
            else:
                yield "AllReduce" if kind is Kind.ALL_REDUCE else "ReduceScatter", operand, result, *summed

    def check(self) -> None:
        """Raises what has gone wrong since work was queued, such as the loss of a network link."""
        status = ctypes.c_int()
        self._library.call("CommGetAsyncError", self._pointer, ctypes.byref(status))
        if status.value:
            raise self._library.failure("CommGetAsyncError", status.value)

    def close(self, abort: bool) -> None:
        """Destroying waits for the work and perhaps for the other ranks. Aborting stops the work."""
        self._device.activate()
        self._library.call("CommAbort" if abort else "CommDestroy", self._pointer)
