"""The names by which compiled code asks for a driver, and drivers for SciPy's routines."""

from __future__ import annotations

import ast
import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tracegrad.ir import Node
from tracegrad.ir.dtypes import DType

DRIVER, ROUTINE = "tg_driver.", "tg_scipy."
# The functions that get and set a BLAS's number of threads, in SciPy's wheels and in other builds.
_THREAD_CONTROLS = [
    ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
    ("flexiblas_get_num_threads", "flexiblas_set_num_threads"),
]


class Variant(NamedTuple):
    """All that a driver's code depends on. Its symbol spells it out, so object code can be linked in any process."""

    name: str
    operands: Sequence[DType]
    results: Sequence[DType]
    params: dict[str, Any]

    @classmethod
    def of(cls, node: Node) -> Variant:
        params = {key: value for key, value in sorted(node.params.items()) if not isinstance(value, tuple)}
        return cls(node.op.name, [x.dtype for x in node.inputs], [x.dtype for x in node.outputs], params)

    @property
    def symbol(self) -> str:
        dtypes = ("_".join(dtype.name for dtype in side) for side in (self.operands, self.results))
        return DRIVER + ".".join([self.name, *dtypes, *(f"{key}.{value}" for key, value in self.params.items())])

    @classmethod
    def named(cls, symbol: str) -> Variant:
        _, name, operands, results, *words = symbol.split(".")
        values = [ast.literal_eval(word) if word in ("True", "False") or word.isdigit() else word for word in words]
        params = dict(zip(words[::2], values[1::2], strict=True))
        return cls(name, [*map(np.dtype, operands.split("_"))], [*map(np.dtype, results.split("_"))], params)


def routine_address(symbol: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack

    name = symbol.removeprefix(ROUTINE)
    capsule = cython_lapack.__pyx_capi__.get(name) or cython_blas.__pyx_capi__[name]
    signature = _python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
    return _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        capsule, signature
    )


def _python_function(name: str, *types: Any) -> Callable[..., Any]:
    """With types of its own: those of `ctypes.pythonapi`'s attributes are shared with every other library."""
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


@cache
def thread_controls() -> list[int]:
    """The addresses of `int get(void)` and `void set(int)`, or none for a BLAS that is not known to have them."""
    from scipy.linalg import cython_lapack

    library = ctypes.CDLL(cython_lapack.__file__)  # a look-up in it searches what it links to as well
    found = next((names for names in _THREAD_CONTROLS if all(hasattr(library, name) for name in names)), ())
    return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in found]
