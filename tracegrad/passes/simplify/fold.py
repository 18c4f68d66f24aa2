"""Constant folding: a node whose operands are all known runs now, in NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Effect, Op, Value
from tracegrad.ir.dtypes import HANDLE
from tracegrad.ir.graph import Params, estimated_count

_ALWAYS_SMALL = 256


def fold(op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value] | None:
    """The node's results as constants, unless they are unknown or would take more memory than its operands."""
    if not inputs or inputs[0].node or inputs[-1].node:
        return None
    constants = [value for value in inputs if isinstance(value, Constant)]
    if len(constants) < len(inputs) or isinstance(op, ops.ManyResults) or op is ops.from_pairs:
        return None
    (result,) = op.result_types(inputs, params)
    if result.sizes or result.dtype == HANDLE or any(isinstance(start, Value) for start in params.get("starts", ())):
        return None
    uniform = all(constant.data.ndim == 0 for constant in constants)
    if uniform and op in (ops.broadcast, ops.reshape, ops.transpose, ops.slice):
        return (Constant.full(result, constants[0].data),)
    if uniform and isinstance(op, ops.Elementwise) and 0 not in result.shape:
        element = _run(op, [constant.data for constant in constants], params)
        return None if element is None else (Constant.full(result, element),)
    room = max(_ALWAYS_SMALL, *(constant.data.size for constant in constants))
    if op is ops.broadcast or any(estimated_count(x.shape) > room for x in (result, *(c.type for c in constants))):
        return None
    array = _run(op, [constant.array for constant in constants], params)
    return None if array is None else (Constant.of(array),)


def _run(op: Op, arrays: Sequence[np.ndarray], params: Params) -> np.ndarray | None:
    """A check that fails is left for run time, since its branch may never be taken."""
    if op.effect(params) is Effect.MAY_FAIL and not arrays[1].all():
        return None
    with np.errstate(all="ignore"):
        return np.asarray(op.run(arrays, params)[0])
