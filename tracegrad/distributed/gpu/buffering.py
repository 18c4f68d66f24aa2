"""When a send stops waiting for its receiver, who may be waiting for this rank. The rules are the CPU's."""

from __future__ import annotations

import math
import time

from tracegrad.codegen_cpu.ranks.layout import FAREWELL_TAG, MOST_BYTES_BUFFERED_AT_ONCE, SECONDS_BEFORE_BUFFERING
from tracegrad.cuda import transfers
from tracegrad.cuda.streams import Stream
from tracegrad.distributed import problems, world
from tracegrad.distributed.gpu.turns import Transfer

_SECONDS_TO_BE_SURE = 0.5  # a rank that has ended still answers for the receives that it has started


class Patience:
    """That of one wait for a send."""

    def __init__(self, send: Transfer) -> None:
        self._send, self._job = send, world.job()
        self._deadline, self._farewell = time.monotonic() + SECONDS_BEFORE_BUFFERING, math.inf

    def is_over(self, buffered_bytes: int) -> bool:
        """If the reason is that the receiver has ended, the send is given that error."""
        send, job, now = self._send, self._job, time.monotonic()
        if send.peer == job.rank:
            return True
        is_awaited = job.greetings.Iprobe()  # by a message from any rank, as in a ring
        if not job.greetings.Iprobe(send.peer, FAREWELL_TAG):
            return (is_awaited and buffered_bytes < MOST_BYTES_BUFFERED_AT_ONCE) or now >= self._deadline
        self._farewell = min(self._farewell, now)
        if now > self._farewell + _SECONDS_TO_BE_SURE:
            send.error = problems.has_ended(send.peer, job.rank, "send")
        return send.error is not None


def buffer(send: Transfer, side_stream: Stream) -> None:
    """Leaves it to be launched whenever its receiver is ready, from a copy of the operand if it has none yet."""
    if not send.ready:
        stream, payload = send.stream, send.payload
        copy = stream.device.pool.allocate(payload.block_bytes, stream)
        transfers.copy(stream, copy.address, payload.operand, payload.block_bytes)
        send.payload, send.blocks = payload._replace(operand=copy.address), (copy,)
        send.stream, send.ready = side_stream, stream.record()
    send.is_buffered = True
