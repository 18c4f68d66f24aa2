"""NumPy's arrays as safetensors' tensors: their dtypes, and their bytes."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import DType

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "complex64": "C64",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
NAMES = {code: name for name, code in _CODES.items()}
# No count is 0: NumPy would widen such strings, and divide by such a unit of time.
_TEXT_OR_TIME = re.compile(r"(<U|\|S)[1-9]\d*|<[Mm]8(\[([1-9]\d*)?[A-Za-z]+\])?")
_PIECE_BYTES = 1 << 20


class Tensor(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def dtype_name(dtype: DType) -> str:
    """The same for either byte order."""
    if dtype.name in _CODES or dtype.name == "complex128":
        return dtype.name
    if _TEXT_OR_TIME.fullmatch(name := dtype.newbyteorder("<").str):
        return name
    raise UnsupportedError(f"dtype {dtype} is not one of numbers of up to 64 bits, fixed-width strings or dates")


def dtype_named(name: str) -> DType:
    """Only for what `dtype_name` gives, so that no file can ask for an array of pointers."""
    if not (name in _CODES or name == "complex128" or _TEXT_OR_TIME.fullmatch(name)):
        raise ValueError(f"there is no dtype {name!r}")
    is_added = name.startswith(("bfloat", "float8"))
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if is_added else name)


def require_text(array: np.ndarray) -> np.ndarray:
    """NumPy trusts the code points in an array of strings."""
    if array.dtype.kind == "U" and array.reshape(-1).view(np.uint32).max(initial=0) > sys.maxunicode:
        raise ValueError("a string has a character that Unicode lacks")
    return array


def stored_as(dtype: DType, shape: tuple[int, ...]) -> tuple[str, list[int]]:
    """The code and shape in the header. A dtype that safetensors lacks gets a last axis, of parts or of bytes."""
    name = dtype_name(dtype)
    if name in _CODES:
        return _CODES[name], list(shape)
    return ("F64", [*shape, 2]) if name == "complex128" else ("U8", [*shape, dtype.itemsize])


def pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Its bytes in C order, as small copies: any strides will do, and each stays the same while it is in use."""
    if array.nbytes <= _PIECE_BYTES or array.ndim == 0:
        yield np.array(array, dtype_named(dtype_name(array.dtype)), order="C").reshape(-1).view(np.uint8)
    elif len(array) == 1:
        yield from pieces(array[0, ...])
    else:
        step = max(1, _PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield from pieces(array[start : start + step])
