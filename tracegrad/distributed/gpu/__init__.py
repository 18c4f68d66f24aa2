"""Messages between GPUs. The greeting goes over MPI, as on the CPU, and the payload by NCCL.

`runtime.gpu.messages` calls these as it queues a program's work. They wait for other ranks' hosts, never for a GPU.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import numpy as np

from tracegrad.codegen_cpu.ranks.layout import UNKNOWN_TICKET
from tracegrad.cuda import transfers
from tracegrad.cuda.driver import Unavailable
from tracegrad.cuda.memory import Block
from tracegrad.cuda.streams import Stream
from tracegrad.distributed import transport, world
from tracegrad.distributed.gpu.dispatcher import dispatcher_for
from tracegrad.distributed.gpu.turns import Transfer
from tracegrad.ir.dtypes import DType
from tracegrad.nccl import api
from tracegrad.nccl.communicator import Payload
from tracegrad.ops.communication import Kind, Message, header

_STARTED_ON_HOST = "this message was started on the CPU, so its result is copied from the host to the GPU"


def require_nccl() -> None:
    api.library()
    if world.size() > 1 and world.mpi().Query_thread() < world.mpi().THREAD_MULTIPLE:
        raise Unavailable('NCCL is driven from a thread, so MPI must start with mpi4py.rc.thread_level = "multiple".')


def exchange(
    stream: Stream, message: Message, dtype: DType, block: Sequence[int], stamp: int, operand: int, result: int
) -> int:
    """Queues a message on `stream`, between these addresses, and gives its serial number."""
    dispatcher = dispatcher_for(stream.device)
    payload = _payload(message, dtype, block)._replace(operand=operand, result=result)
    transfer = Transfer(payload, stream)
    dispatcher.submit(transfer, _greeting(message, dtype, block, stamp))
    dispatcher.wait_for(transfer)
    return transfer.serial


def start(stream: Stream, message: Message, dtype: DType, block: Sequence[int], stamp: int, operand: int) -> int:
    """Gives a ticket, which is negative so that the CPU's routines know none. It keeps a copy of the operand."""
    dispatcher, payload = dispatcher_for(stream.device), _payload(message, dtype, block)
    pool, side = stream.device.pool, dispatcher.side_stream
    given = pool.allocate(payload.block_bytes * message.gives, stream)
    got = given if message.kind is Kind.ALL_REDUCE else pool.allocate(payload.block_bytes * message.gets, stream)
    transfers.copy(stream, given.address, operand, given.nbytes)
    transfer = Transfer(payload._replace(operand=given.address, result=got.address), side, stream.record())
    transfer.blocks = given, got
    dispatcher.submit(transfer, _greeting(message, dtype, block, stamp))
    dispatcher.unawaited[-transfer.ticket] = transfer
    return -transfer.ticket


def wait(stream: Stream, ticket: int, dtype: DType, shape: Sequence[int]) -> tuple[int, Block]:
    """The serial number, and the result, which later work on `stream` may read."""
    if ticket > 0:
        return _from_host(stream, ticket, dtype, shape)
    dispatcher = dispatcher_for(stream.device)
    if (transfer := dispatcher.unawaited.pop(ticket, None)) is None:
        raise transport.problem(UNKNOWN_TICKET)
    dispatcher.wait_for(transfer)
    if transfer.done:
        stream.wait(transfer.done)
    return transfer.serial, transfer.blocks[1]


def _payload(message: Message, dtype: DType, block: Sequence[int]) -> Payload:
    return Payload(message, dtype, math.prod(block) * dtype.itemsize, 0, 0)


def _greeting(message: Message, dtype: DType, block: Sequence[int], stamp: int) -> list[int]:
    return header(message, dtype, block, stamp, by_nccl=message.kind is not Kind.BARRIER)


def _from_host(stream: Stream, ticket: int, dtype: DType, shape: Sequence[int]) -> tuple[int, Block]:
    serial, result = transport.collect(np.array(float(ticket)), dtype, shape)
    if serial < 0:
        raise transport.problem(int(serial))
    if result.size:
        warnings.warn(_STARTED_ON_HOST, RuntimeWarning, stacklevel=1)
    block = stream.device.pool.allocate(result.nbytes, stream)
    transfers.upload(stream, block.address, result)
    return int(serial), block
