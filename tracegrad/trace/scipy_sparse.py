"""Where SciPy's sparse matrices meet traced values without having been arguments. Nothing here imports SciPy."""

from __future__ import annotations

import importlib
import sys
from types import FrameType
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.errors import TracerError

_NAMES = "add sub mul matmul truediv"
_OPERATORS = {f"__{side}{name}__" for name in _NAMES.split() for side in ("", "r")}
_OPERATORS |= {"__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"}


def is_scipy_sparse(x: Any) -> bool:
    return tree.is_scipy_sparse(type(x))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")) + "."


def declined(must: bool) -> np.ndarray | None:
    """What `__array__` gives if a sparse matrix's operator is asking, which makes SciPy leave the operation to us.

    Its methods cannot be made to. They get an error if the value `must` stay traced, and otherwise None as others do.
    """
    if "scipy.sparse" not in sys.modules:
        return None
    frame: FrameType | None = sys._getframe()
    while frame and _package(frame).startswith("tracegrad.") and frame.f_code.co_name in ("declined", "__array__"):
        frame = frame.f_back
    asking = None
    while frame and _package(frame).startswith("scipy.sparse."):
        if (asking := frame.f_code.co_name) in _OPERATORS:
            return np.empty((), object)
        frame = frame.f_back
    if asking and must:
        raise TracerError(
            f"SciPy's {asking} cannot take traced values; use the functions of tg.sparse, and for a matrix that is "
            "not an argument of the jitted function, the methods of tg.sparse.csr_array(matrix)"
        )
    return None


def traced(x: Any) -> Any:
    """`x`; or if it is one of SciPy's sparse matrices, a traced one."""
    if not is_scipy_sparse(x):
        return x
    values = importlib.import_module("tracegrad.sparse.values")
    return values.outward(values.entries(x))
