"""From a request to its plan, which is remembered by shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tracegrad.cuda import transfers
from tracegrad.cuda.streams import Stream
from tracegrad.cudnn import classic, recurrent
from tracegrad.cudnn.api import Needless
from tracegrad.cudnn.handles import Handle
from tracegrad.cudnn.routines import Array, Plan, Recur, Request

# To move a routine to another of cuDNN's interfaces, give it another planner.
PLANNERS: dict[type, Callable[[Handle, Request], Plan]] = {**classic.PLANNERS, Recur: recurrent.plan}


def plan(handle: Handle, request: Request, operands: int) -> Plan:
    """The first `operands` of the arrays are read. This may allocate, search and wait, so no graph can record it."""
    if any(0 in array.shape for array in request.arrays):
        if not request.routine.zero_if_empty:
            raise Needless("An array is empty.")
        return Plan(partial(_clear, request.arrays[operands:]))
    make = partial(PLANNERS[type(request.routine)], handle, request)
    return make() if request.lengths else handle.remembered(request, make)  # lengths seldom come twice


def _clear(results: Sequence[Array], stream: Stream, addresses: Sequence[int], workspace: int) -> None:
    for (dtype, shape), address in zip(results, addresses[-len(results) :], strict=True):
        transfers.memset(stream, address, 0, math.prod(shape) * dtype.itemsize)
