"""The stand-in for NCCL catches what the real one would answer with a hang or with garbage. For two ranks."""

import numpy as np
import pytest

import tracegrad as tg
from tests.distributed.gpus import take_gpu
from tests.distributed.jobs import run_cases
from tests.gpu.driver import nccl as stand_in
from tests.gpu.simulator import OutOfBounds
from tracegrad import distributed as dist
from tracegrad.cuda import transfers
from tracegrad.cuda.driver import cu
from tracegrad.distributed import world
from tracegrad.nccl.communicator import Communicator, Payload, new_id
from tracegrad.ops.communication import Kind, Message

machine, nccl = take_gpu()
R, STREAM, SIDE = dist.rank(), tg.cuda.current_stream(), tg.cuda.new_stream()
COMMUNICATOR = Communicator(STREAM.device, (0, 1), R, world.job().notes.bcast(new_id()))


def launch(stream, kind=Kind.ALL_REDUCE):
    """On ones that `STREAM` writes. Gives the addresses of the operand and the result."""
    STREAM.device.activate()
    operand, result = (int(cu.cuMemAlloc(16)) for _ in range(2))
    transfers.upload(STREAM, operand, np.ones(1))
    COMMUNICATOR.queue(stream, [Payload(Message(kind, 1, 1, 1 - R), np.dtype(float), 8, operand, result)])
    return operand, result


def read(stream, address):
    transfers.download(stream, found := np.empty(1), address)
    return found[0]


def recover():
    machine.gpus[R].sticky = None
    machine.finish()
    dist.barrier()


def case_a_stream_that_does_not_wait_sees_garbage():
    _, result = launch(STREAM)
    assert np.isnan(read(SIDE, result)) and read(STREAM, result) == 2
    assert np.isnan(read(SIDE, launch(SIDE)[1]))


def case_memory_that_is_freed_or_reused():
    cu.cuMemFree(launch(STREAM)[0])
    with pytest.raises(OutOfBounds):
        STREAM.synchronize()
    recover()
    transfers.memset(SIDE, launch(STREAM)[0], 0, 8)
    SIDE.synchronize()
    with pytest.raises(stand_in.Misuse, match="changed while it was in use"):
        STREAM.synchronize()
    recover()


def case_two_kernels_at_once():
    launch(STREAM)
    with pytest.raises(stand_in.Misuse, match="at once"):
        launch(SIDE)
    recover()


def case_another_order():
    with pytest.raises(stand_in.Misuse, match="out of order"):
        launch(STREAM, Kind.ALL_GATHER if R else Kind.ALL_REDUCE)
        launch(STREAM, Kind.ALL_REDUCE if R else Kind.ALL_GATHER)
    recover()


def case_ranks_that_share_a_gpu():
    with pytest.raises(tg.cuda.CudaError, match="Each rank needs a GPU of its own"):
        Communicator(tg.cuda.current_stream("cuda:0").device, (0, 1), R, world.job().notes.bcast(new_id()))


def case_both_send_first():
    stand_in.SECONDS_UNTIL_DEADLOCK = 0
    with pytest.raises(stand_in.Misuse, match="deadlock"):
        launch(STREAM, Kind.SEND)
    dist.barrier()
    nccl.wire.recv(source=1 - R)  # MPI would not end otherwise


run_cases(globals())
