"""Matrices made of blocks."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.numpy.rules.matrices import broadcast_stacks
from tracegrad.numpy.rules.operands import array, promote
from tracegrad.trace import Tracer, traceable, wrap


@traceable
def block_diag(*arrs: Any) -> Tracer:
    """The matrix with these along its diagonal, and zeros elsewhere. A vector or a number counts as one row."""
    blocks = promote(*map(array, arrs or [np.empty(0)]))
    blocks = broadcast_stacks(*(x.reshape((1, 1)[x.ndim :] + x.shape) for x in blocks))
    builder, axis = blocks[0].builder, blocks[0].ndim - 1
    starts: list[Dim] = [0]
    for x in blocks:
        starts.append(builder.dim(operator.add, starts[-1], x.shape[-1]))
    bands = [ops.pad_axis(x, axis, start, starts[-1]) for x, start in zip(blocks, starts, strict=False)]
    return wrap(ops.join(bands, axis - 1))
