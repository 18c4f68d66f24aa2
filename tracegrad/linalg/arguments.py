"""Operands, with SciPy's dtypes where those differ from NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad.ir.dtypes import FLOAT32, accumulator
from tracegrad.numpy.rules.operands import array
from tracegrad.ops import Expr


def inexact(*operands: Any) -> list[Expr]:
    """In the narrowest of LAPACK's dtypes that holds them all: half precision and short integers become float32."""
    arrays = [array(x) for x in operands]
    dtype = np.result_type(FLOAT32, *(accumulator(x.dtype) for x in arrays))
    return [x.astype(dtype) for x in arrays]
