"""cuDNN's descriptors, which live on the host and need no GPU."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

from tracegrad.cudnn.api import Constant, Library, Refused
from tracegrad.ir.dtypes import FLOAT64, DType

DATA_TYPES = {
    "float16": Constant.DATA_HALF,
    "bfloat16": Constant.DATA_BFLOAT16,
    "float32": Constant.DATA_FLOAT,
    "float64": Constant.DATA_DOUBLE,
}
_LIMIT = 2**31  # ctypes would wrap a larger number in silence


class Descriptor:
    """Can be passed to a call. It is not changed once it is shared, so threads need no lock."""

    def __init__(self, library: Library, kind: str) -> None:
        self._library, self._as_parameter_ = library, ctypes.c_void_p()
        library.call(f"Create{kind}Descriptor", ctypes.byref(self._as_parameter_))
        weakref.finalize(self, library.functions[f"Destroy{kind}Descriptor"], self._as_parameter_).atexit = False

    def set(self, call: str, *arguments: Any) -> Descriptor:
        self._library.call(call, self, *arguments)
        return self


def ints(numbers: Sequence[int]) -> Any:
    if max(numbers) >= _LIMIT:
        raise Refused(f"cuDNN takes no number as large as {max(numbers)}.")
    return (ctypes.c_int * len(numbers))(*numbers)


def require_indexable(shape: Sequence[int]) -> None:
    if math.prod(shape) >= _LIMIT:
        raise Refused(f"cuDNN takes fewer than 2**31 elements in an array, and one has the shape {tuple(shape)}.")


def tensor(library: Library, dtype: DType, shape: Sequence[int], strides: Sequence[int] | None = None) -> Descriptor:
    """By default in C order."""
    require_indexable(shape)
    strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    settings = DATA_TYPES[dtype.name], len(shape), ints(shape), ints(strides)
    return Descriptor(library, "Tensor").set("SetTensorNdDescriptor", *settings)


def planar(sizes: Sequence[int], rank: int, filler: int = 1) -> tuple[int, ...]:
    """cuDNN slides over two axes or three. So the last of `sizes`, if `rank` is 1, gets another before it."""
    return (*sizes[:-1], filler, sizes[-1]) if rank == 1 else tuple(sizes)


def factor(dtype: DType, value: float) -> Any:
    """An alpha or a beta, for arrays of `dtype`."""
    return ctypes.pointer((ctypes.c_double if dtype == FLOAT64 else ctypes.c_float)(value))


def math_type(dtype: DType, allow_tf32: bool) -> int:
    """By default cuDNN would round float32 factors to TF32."""
    if dtype.itemsize == 2:
        return Constant.TENSOR_OP_MATH
    return Constant.DEFAULT_MATH if allow_tf32 or dtype == FLOAT64 else Constant.FMA_MATH
