"""A program's calls of cuDNN."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tracegrad.cuda import transfers
from tracegrad.cuda.devices import Device
from tracegrad.cudnn import plans
from tracegrad.cudnn.api import Refused
from tracegrad.cudnn.claims.policy import tolerate
from tracegrad.cudnn.handles import handle_for
from tracegrad.cudnn.recurrent import reserve_bytes
from tracegrad.cudnn.routines import Array, Plan, Recur, Request
from tracegrad.loops.steps import LibraryCall, all_steps
from tracegrad.runtime.gpu.layout import aligned, fixed_launches
from tracegrad.runtime.gpu.memory import Memory


class Declined(Exception):
    """The program must be compiled again, with our own kernels in place of these `claims`."""

    def __init__(self, claims: frozenset[Hashable]) -> None:
        self.claims = claims


class Prepared(NamedTuple):
    """The plans of the calls that have fixed sizes, and the one workspace that they take turns with."""

    plans: dict[LibraryCall, Plan]
    workspace_bytes: int
    allow_tf32: bool


class LibraryCalls:
    def __init__(self, steps: Sequence[Any], device: Device, mode: str) -> None:
        self.steps, self._mode = [step for step in all_steps(steps) if type(step) is LibraryCall], mode
        self._handle: Any = handle_for(device) if self.steps else None
        self._prepared: dict[bool, Prepared] = {}

    def prepare(self, allow_tf32: bool) -> Prepared:
        """Before any work is queued: no graph then records a search, and one new compilation serves all refusals."""
        if allow_tf32 not in self._prepared:
            found, refused = {}, set[Hashable]()
            for step in filter(lambda step: fixed_launches([step]), self.steps):
                try:
                    with self._declining(step):
                        found[step] = self._plan(step, _arrays(step, tuple), allow_tf32)
                except Declined as declined:
                    refused |= declined.claims
            if refused:
                raise Declined(frozenset(refused))
            nbytes = aligned(max((plan.workspace_bytes for plan in found.values()), default=0))
            self._prepared.setdefault(allow_tf32, Prepared(found, nbytes, allow_tf32))
        return self._prepared[allow_tf32]

    def run(self, prepared: Prepared, workspace: int, memory: Memory, step: LibraryCall) -> None:
        routine = step.node.params["routine"]
        addresses = [memory.addresses[buffer] for buffer in (*step.operands, *step.results)]
        with self._declining(step):
            if plan := prepared.plans.get(step):
                plan.run(memory.stream, addresses, workspace)
                return
            arrays, lengths = _arrays(step, memory.shape), None
            if isinstance(routine, Recur) and routine.stage == "measure":
                memory.write(step.results[0], reserve_bytes(self._handle, routine, arrays[0]))
                return
            if routine.reads_lengths:
                lengths, arrays = _fetched(memory, arrays[0], addresses.pop(0)), arrays[1:]
            plan = self._plan(step, arrays, prepared.allow_tf32, lengths)
            block = memory.stream.device.pool.allocate(plan.workspace_bytes, memory.stream)
            plan.run(memory.stream, addresses, block.address)

    def _plan(
        self, step: LibraryCall, arrays: tuple[Array, ...], allow_tf32: bool, lengths: tuple[int, ...] | None = None
    ) -> Plan:
        request = Request(step.node.params["routine"], arrays, allow_tf32, lengths)
        return plans.plan(self._handle, request, len(arrays) - len(step.results))

    @contextmanager
    def _declining(self, step: LibraryCall) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            key = step.node.params["claim"]
            tolerate(refusal, self._mode, key, step.node.origin)
            raise Declined(frozenset([key])) from None


def _arrays(step: LibraryCall, measure: Callable[[Any], Any]) -> tuple[Array, ...]:
    pairs = zip((*step.operands, *step.results), (*step.shapes, *step.result_shapes), strict=True)
    return tuple(Array(buffer.dtype, measure(shape)) for buffer, shape in pairs)


def _fetched(memory: Memory, array: Array, address: int) -> tuple[int, ...]:
    numbers = np.empty(array.shape, array.dtype)
    memory.vouch_for(object())  # they mean nothing if a check has failed
    transfers.download(memory.stream, numbers, address)
    return tuple(numbers.tolist())
