"""Whether NumPy's reshape gives a view depends on how an array lies in memory, which a traced array does not show.

So C order is assumed. That matters only once one of the two is written to, and then it is proved, or the write refused.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Value
from tracegrad.trace.storage import Storage, Twin
from tracegrad.trace.tracer import Tracer

if TYPE_CHECKING:
    from tracegrad.trace.trace import Trace

UNCERTAIN = (
    "an array is written to after a reshape or ravel, and whether that gave a view depends on how the array lies in "
    "memory; reshape x.copy(), or write through x.flat"
)


def has_c_order(array: np.ndarray, dense: bool) -> bool:
    """Without `dense`, it is enough that NumPy would lay out `array + 1` in C order."""
    strides = [abs(stride) for stride, size in zip(array.strides, array.shape, strict=True) if size > 1 and stride]
    return array.flags.c_contiguous or (not dense and strides == sorted(strides, reverse=True))


def require_apart(twin: Twin) -> None:
    if twin.problem:
        raise UnsupportedError(twin.problem)
    require_c_order(twin.storage)


def require_c_order(storage: Storage) -> None:
    pending, seen = [(storage.owner, storage.first, True)], set()
    while pending:
        trace, value, dense = pending.pop()
        if value not in seen and ((dense and not value.node) or sum(size != 1 for size in value.shape) > 1):
            seen.add(value)
            pending += _decided_by(trace, value, dense)


def _decided_by(trace: Trace, value: Value, dense: bool) -> list[tuple[Trace, Value, bool]]:
    """The values whose order this one has. With `dense`, it must have no gaps either, as an argument may."""
    if value in trace.layouts:
        like = trace.layouts[value]
        if like == "F":
            raise UnsupportedError(UNCERTAIN)
        return [] if isinstance(like, str) else [(*like, False)]
    if node := value.node:
        long_axes = (
            [axis for axis in node.params["order"] if node.inputs[0].shape[axis] != 1]
            if node.op is ops.transpose
            else []
        )
        if long_axes != sorted(long_axes):
            raise UnsupportedError(UNCERTAIN)
        return (
            [] if node.op is ops.dot or isinstance(node.op, ops.Control) else [(trace, x, False) for x in node.inputs]
        )
    source = trace.sources.get(value)
    if isinstance(source, Storage):
        return [(source.owner, source.first, False)]
    if isinstance(source, Tracer):
        given = next((leaf for leaf, own in trace.arguments if own.first is value), None)
        if dense and given is not None and given.storage:
            if given.route:
                raise UnsupportedError(UNCERTAIN)
            return [(given.storage.owner, given.storage.first, True)]
        return [(source.owner, source.value, False)]
    if isinstance(source, np.ndarray):
        if not has_c_order(source, dense):
            raise UnsupportedError(UNCERTAIN)
        trace.in_c_order[value] = dense or trace.in_c_order.get(value, False)
    return []
