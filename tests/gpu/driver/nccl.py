"""A stand-in for NCCL, which moves real data between the simulated GPUs of real MPI ranks.

It is as strict as NCCL may be. Launching a group holds the host until the peers launch theirs, and runs only the work
that its stream waits for. Operands are read then, and again when the stream gets there, which is when results appear.
Messages have no tags, whatever their communicator, so ranks that launch in different orders are caught.
"""

import ctypes
import itertools
import time
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.gpu.driver import headers
from tests.gpu.driver.calls import put, require
from tests.gpu.driver.machine import Gpu, Refusal
from tests.gpu.simulator import Fault

_PAYLOAD, _JOINING = 0, 1  # tags
SECONDS_UNTIL_DEADLOCK = 120
_TYPES = ("Int8", "Uint8", "Int32", "Uint32", "Int64", "Uint64", "Float16", "Float32", "Float64")


class Misuse(Fault):
    """The real library would hang, or give garbage."""


@cache
def real():
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)


@dataclass(eq=False)
class Communicator:
    gpu: Gpu
    name: bytes
    members: list  # their ranks in MPI
    rank: int


class Call(NamedTuple):
    name: str
    communicator: Communicator
    stream: int
    operand: int
    result: int
    count: int
    dtype: np.dtype
    peer: int = 0

    @property
    def is_collective(self):
        return self.name not in ("Send", "Recv")

    @property
    def signature(self):
        """What both ends must agree on."""
        what = (self.name, self.peer) if self.is_collective else "Send"
        return self.communicator.name, what, self.count, self.dtype.name

    def peers(self, alone):
        members = self.communicator.members
        return members if self.is_collective else [members[self.peer]] * (self.name == alone)

    @property
    def operand_bytes(self):
        gives_nothing = self.name == "Recv" or (self.name == "Broadcast" and self.peer != self.communicator.rank)
        blocks = 0 if gives_nothing else len(self.communicator.members) if self.name == "ReduceScatter" else 1
        return blocks * self.count * self.dtype.itemsize

    def outcome(self, operands):
        rank, arrays = self.communicator.rank, [np.frombuffer(x, self.dtype) for x in operands]
        if self.name in ("Send", "Recv", "AllGather", "Broadcast"):
            return b"".join(operands)
        total = np.sum(arrays, 0, self.dtype)
        if self.name == "ReduceScatter":
            return total.reshape(len(arrays), -1)[rank].tobytes()
        return total.tobytes() if self.name == "AllReduce" or rank == self.peer else b""


class StandIn:
    """Passes for a `ctypes.CDLL`. `wire` is an MPI communicator of its own.

    counts      the calls of each function
    streams     the handle that each group was launched on
    error       what ncclCommGetAsyncError reports
    """

    def __init__(self, machine, wire):
        self._machine, self.wire, self._ids = machine, wire, itertools.count()
        self._group, self._last = None, None
        self.counts, self.streams, self.error = Counter(), [], "ncclSuccess"
        for name in filter(lambda name: name.startswith("_nccl"), dir(self)):
            setattr(self, name[1:], self._callback(name[1:], getattr(self, name)))

    def __getattr__(self, name):
        assert name in ("ncclGetVersion", "ncclGetErrorString", "ncclGetLastError"), name
        return getattr(real(), name)

    def _callback(self, name, function):
        machine, known = self._machine, headers.constants()

        def call(*arguments):
            self.counts[name] += 1
            try:
                if name == "ncclCommGetAsyncError":  # it answers even while a launch is stuck
                    return function(*arguments) or 0
                with machine.lock:
                    if machine.injected.get(name):
                        raise Refusal(machine.injected[name].pop())
                    function(*[0 if argument is None else argument for argument in arguments])
            except Refusal as refusal:
                return known.get(refusal.args[0], known["ncclUnhandledCudaError"])
            except BaseException as error:  # it cannot pass through C
                machine.raised = error
                return known["ncclInternalError"]
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *headers.parameters(name))(call)

    def _until(self, look):
        deadline = time.monotonic() + SECONDS_UNTIL_DEADLOCK
        while not (found := look()):
            if time.monotonic() > deadline:
                raise Misuse("deadlock: a peer has not launched its side")
            time.sleep(2e-4)
        return found

    def _receive(self, source, tag):
        return self._until(lambda: self.wire.improbe(source, tag)).recv()

    def _ncclGetUniqueId(self, out):
        made = bytes([0, self.wire.rank, next(self._ids), *range(125)])
        ctypes.memmove(out, made, len(made))

    def _ncclCommInitRank(self, out, size, unique_id, rank):
        name, gpu, wire = bytes(unique_id), self._machine.current(), self.wire
        require(name[3:] == bytes(range(125)) and 0 <= rank < size, "ncclInvalidArgument")
        self._machine.unsafe()
        sending = wire.isend((name, rank, wire.rank, self._machine.gpus.index(gpu)), name[1], _JOINING)
        if wire.rank == name[1]:
            joined = sorted(self._receive(_any_source(), _JOINING) for _ in range(size))
            replies = [wire.isend(joined, member[2], _JOINING + 1) for member in joined]
        else:
            replies = []
        names, ranks, members, gpus = zip(*self._receive(name[1], _JOINING + 1), strict=True)
        self._until(lambda: all(request.Test() for request in (sending, *replies)))
        if set(names) != {name} or ranks != tuple(range(size)):
            raise Misuse("ranks make different communicators at once")
        require(len(set(gpus)) == size, "ncclInvalidUsage")
        put(out, self._machine.register(Communicator(gpu, name, list(members), rank)))

    def _ncclCommGetAsyncError(self, handle, out):
        self._machine.find(handle, Communicator)
        put(out, headers.constants()[self.error], ctypes.c_int)

    def _ncclCommDestroy(self, handle):
        self._require_last_done("a communicator is destroyed while it has work")
        self._machine.destroy(handle, Communicator)

    def _ncclCommAbort(self, handle):
        self._machine.destroy(handle, Communicator)

    def _ncclGroupStart(self):
        require(self._group is None, "ncclInvalidUsage")
        self._group = []

    def _ncclGroupEnd(self):
        require(self._group is not None, "ncclInvalidUsage")
        group, self._group = self._group, None
        if group:
            self._launch(group)

    def _ncclAllReduce(self, operand, result, count, dtype, op, *queue):
        self._add("AllReduce", operand, result, count, dtype, 0, *queue, op)

    def _ncclReduceScatter(self, operand, result, count, dtype, op, *queue):
        self._add("ReduceScatter", operand, result, count, dtype, 0, *queue, op)

    def _ncclReduce(self, operand, result, count, dtype, op, root, *queue):
        self._add("Reduce", operand, result, count, dtype, root, *queue, op)

    def _ncclAllGather(self, operand, result, count, dtype, *queue):
        self._add("AllGather", operand, result, count, dtype, 0, *queue)

    def _ncclBroadcast(self, *arguments):
        self._add("Broadcast", *arguments)

    def _ncclSend(self, operand, *arguments):
        self._add("Send", operand, 0, *arguments)

    def _ncclRecv(self, result, *arguments):
        self._add("Recv", 0, result, *arguments)

    def _add(self, name, operand, result, count, code, peer, handle, stream, op=None):
        known, communicator = headers.constants(), self._machine.find(handle, Communicator)
        dtype = {known[f"nccl{name}"]: np.dtype(name.lower()) for name in _TYPES}[code]
        assert op in (None, known["ncclSum"]), "only sums are simulated"
        require(count and 0 <= peer < len(communicator.members), "ncclInvalidArgument")
        require(communicator.gpu is self._machine.current(), "ncclInvalidUsage")
        if operand % dtype.itemsize or result % dtype.itemsize:
            raise Misuse(f"nccl{name} is given a misaligned array")
        call = Call(name, communicator, stream, operand, result, count, dtype, peer)
        self._launch([call]) if self._group is None else self._group.append(call)

    def _require_last_done(self, problem):
        if self._last and self._last.stream.finished < self._last.count:
            raise Misuse(problem)

    def _launch(self, group):
        machine, memory = self._machine, self._machine.memory
        (handle,) = {call.stream for call in group}
        stream = machine.uncaptured(machine.stream(handle))
        machine.reach(stream.end())
        self._require_last_done("two of NCCL's kernels may run at once, on streams that do not wait for each other")
        self.streams.append(handle)
        for address in filter(None, (x for call in group for x in (call.operand, call.result))):
            machine.check_owner(stream.gpu, address, "NCCL")
        operands = [memory.read(call.operand, call.operand_bytes) for call in group]
        sending = [
            self.wire.issend((call.signature, operand), peer, _PAYLOAD)
            for call, operand in zip(group, operands, strict=True)
            for peer in call.peers("Send")
        ]
        outcomes = [call.outcome([self._matching(call, peer) for peer in call.peers("Recv")]) for call in group]
        self._until(lambda: all(request.Test() for request in sending))

        def run():
            for call, operand in zip(group, operands, strict=True):
                if memory.read(call.operand, len(operand)) != operand:
                    raise Misuse(f"the operand of nccl{call.name} changed while it was in use")
            for call, outcome in zip(group, outcomes, strict=True):
                memory.write(call.result, outcome)

        machine.enqueue(stream, run)
        self._last = stream.end()

    def _matching(self, call, peer):
        signature, data = self._receive(peer, _PAYLOAD)
        if signature != call.signature:
            raise Misuse(f"out of order: {call.signature[1:]} here meets {signature[1:]} on rank {peer}")
        return data


def _any_source():
    from mpi4py import MPI

    return MPI.ANY_SOURCE
