"""Operands and options as SciPy takes them, where that differs from NumPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.ir.dtypes import FLOAT32, accumulator, is_inexact
from tracegrad.numpy.rules.operands import array, require_all
from tracegrad.ops import Expr
from tracegrad.trace import Tracer, traceable


def inexact(*operands: Any) -> list[Expr]:
    """In the narrowest of LAPACK's dtypes that holds them all: half precision and short integers become float32."""
    arrays = [array(x) for x in operands]
    dtype = np.result_type(FLOAT32, *(accumulator(x.dtype) for x in arrays))
    return [x.astype(dtype) for x in arrays]


def with_scipy_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """`traceable`, with the keywords that all of SciPy's functions have. Nothing is ever overwritten."""

    @functools.wraps(function)
    def call(
        *args: Any, check_finite: bool = False, overwrite_a: bool = False, overwrite_b: bool = False, **kwargs: Any
    ) -> Any:
        for leaf in tree.leaves((args, kwargs)) if check_finite else ():
            if isinstance(leaf, Tracer | np.ndarray | float | complex) and is_inexact((x := array(leaf)).dtype):
                is_finite = (abs(x.real) < math.inf) & (abs(x.imag) < math.inf)
                require_all(is_finite, ValueError, "array must not contain infs or NaNs")
        return function(*args, **kwargs)

    return traceable(call)
