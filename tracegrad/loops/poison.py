"""Fills buffers with a telltale value before the step that writes them, so that an element it misses shows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad.ir.dtypes import BOOL, is_float
from tracegrad.loops import index as ix
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.nesting import loops_over
from tracegrad.loops.scalars import Buffer, Scalars
from tracegrad.loops.steps import Branch, Kernel, Repeat, Step, buffers

_ODD_INTEGER = 91  # small, since a later kernel may take it for an index


def poisoned(steps: Sequence[Step], filled: set[Buffer]) -> list[Step]:
    """The `filled` buffers hold something already."""
    filled, result = set(filled), []
    for step in steps:
        fresh = [buffer for buffer in buffers(step) if buffer not in filled]
        filled.update(fresh)
        if isinstance(step, Branch):
            step.blocks = [poisoned(block, filled) for block in step.blocks]
        elif isinstance(step, Repeat):
            carried = (buffer for carry in step.carries for buffer in (carry.current, carry.next))
            rows = (rows.row for rows in (*step.reads, *step.writes))
            step.body = poisoned(step.body, {*filled, *carried, *rows})
            fresh = [] if step.stop else fresh  # these grow as the loop runs
        result += [*(_fill(buffer) for buffer in fresh if buffer.size not in (0, 1)), step]
    return result


def _fill(buffer: Buffer) -> Step:
    element = np.nan if is_float(buffer.dtype) else True if buffer.dtype == BOOL else _ODD_INTEGER
    variables, at = loops_over((buffer.size,), [0])
    store = Store(buffer, ix.ravel(at, (buffer.size,)), Scalars().literal(buffer.dtype, element))
    return Kernel([Nest(variables, [store])])
