"""The operands of linear algebra: their dtypes, shapes and stacks, with NumPy's errors."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tracegrad import ops
from tracegrad.ir.dtypes import FLOAT64, DType
from tracegrad.numpy.rules.operands import array
from tracegrad.ops import Expr


def linalg_dtype(*operands: Expr) -> DType:
    """As in `numpy.linalg`: integers count as float64, and half precision is refused."""
    for x in operands:
        if x.dtype.kind not in "biu" and x.dtype.char not in "fdFD":
            raise TypeError(f"array type {x.dtype} is unsupported in linalg; convert it with .astype(np.float32)")
    return np.result_type(*(FLOAT64 if x.dtype.kind in "biu" else x.dtype for x in operands))


def stack(a: Any) -> Expr:
    """A matrix, or a stack of them, in a dtype that LAPACK has."""
    a = array(a)
    if a.ndim < 2:
        raise LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    return a.astype(linalg_dtype(a))


def square_stack(a: Any) -> Expr:
    a = stack(a)
    *batch, rows, columns = a.shape
    problem = "Last 2 dimensions of the array must be square"
    if (side := ops.common_shape((rows,), (columns,))) is None:
        raise LinAlgError(f"{problem}, but its shape is {a.shape}")
    if rows != columns:
        is_square = ops.equal(a.builder.size(rows), a.builder.size(columns))
        message = f"{problem}, but it has {{}} rows and another number of columns"
        ops.check(a.builder.size(rows), is_square, error=LinAlgError, message=message)
    return a.fitted((*batch, *side, *side))


def broadcast_stacks(*stacks: Expr) -> list[Expr]:
    """With the same axes before their last two."""
    batch = stacks[0].builder.broadcast_shapes(*(x.shape[:-2] for x in stacks))
    return [x.broadcast_to((*batch, *x.shape[-2:])) for x in stacks]
