"""A program's messages between ranks."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tracegrad.codegen_ptx.plan import MessageCall, Plan
from tracegrad.cuda import transfers
from tracegrad.cuda.memory import Block
from tracegrad.errors import locate
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Repeat, all_steps
from tracegrad.nccl import claims
from tracegrad.runtime.gpu.journal import Journal
from tracegrad.runtime.gpu.layout import needs
from tracegrad.runtime.gpu.memory import Memory


def ranks() -> Any:
    """By name, since it is in a layer above."""
    return importlib.import_module("tracegrad.distributed.gpu")


class Messages:
    """Tickets and serial numbers are the host's. They go to the device only if another kind of step uses them."""

    def __init__(self, plan: Plan) -> None:
        self._used_on_device = {*plan.outputs, *_used_by_others(plan.steps)}

    def run(self, journal: Journal | None, memory: Memory, step: MessageCall) -> None:
        op, message = step.node.op, step.node.params["message"]
        if op is not claims.wait and step.checks_before != 0:  # after a failed check, the operand is garbage
            memory.vouch_for(object() if step.checks_before is None else (MessageCall, step.checks_before))
        given = [memory.read(buffer) for buffer in step.operands[op is not claims.wait :]]

        def communicate() -> tuple[int, Block | None]:
            try:
                return _communicate(memory, step, given[0] if given else 0, must_keep=journal is not None)
            except (ValueError, RuntimeError) as error:
                raise locate(error, str(step.node.origin)) from None

        number, kept = journal.send_once((op, message), communicate) if journal else communicate()
        if kept:
            nbytes = memory.integer(step.results[0].bytes)
            if nbytes != kept.nbytes:
                raise ValueError(f"this message has {kept.nbytes} bytes, but is awaited as one of {nbytes}")
            kept.used_on(memory.stream)
            transfers.copy(memory.stream, memory.addresses[step.results[0]], kept.address, nbytes)
        if step.results[-1] in self._used_on_device:
            memory.write(step.results[-1], number)
        memory.known[step.results[-1]] = number


def _communicate(memory: Memory, step: MessageCall, given: int, must_keep: bool) -> tuple[int, Block | None]:
    """The ticket or the serial number; and the result, unless it has been written to its buffer."""
    node, stream = step.node, memory.stream
    message, dtype = node.params["message"], np.dtype(node.params["dtype"])
    if node.op is claims.wait:
        return ranks().wait(stream, given, dtype, memory.shape(step.result_shapes[0]))
    sent = (stream, message, dtype, memory.shape(step.shapes[0])[1:], given, memory.addresses[step.operands[0]])
    if node.op is claims.start:
        return ranks().start(*sent), None
    kept = stream.device.pool.allocate(memory.integer(step.results[0].bytes), stream) if must_keep else None
    return ranks().exchange(*sent, kept.address if kept else memory.addresses[step.results[0]]), kept


def _used_by_others(steps: Sequence[Any]) -> Iterator[Buffer]:
    for step in all_steps(steps):
        if not isinstance(step, MessageCall):
            yield from needs(step)
        if isinstance(step, Repeat):
            yield from (*(carry.next for carry in step.carries), *(rows.row for rows in step.writes))
