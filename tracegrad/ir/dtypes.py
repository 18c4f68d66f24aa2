"""The element types of the IR. They are NumPy's own dtype objects, in native byte order."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np

from tracegrad.errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]
Kind: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "handle"]

BOOL, INT64, FLOAT32, FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.float64)
COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)
# Of the maps in `ir.maps`. It is the IR's own: `canonical` refuses it, as it does any array of objects.
HANDLE = np.dtype(object)

_KINDS: dict[str, Kind] = {
    "bool": "bool",
    **{f"int{bits}": "int" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": "uint" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), "float"),
    **dict.fromkeys(("complex64", "complex128"), "complex"),
}


@cache
def _canonical(dtype: DType) -> DType:
    # bfloat16 is known by name, so that ml_dtypes is imported only by those who use it.
    if dtype.name not in _KINDS:
        raise UnsupportedError(
            f"dtype {dtype} is not supported; use bool, an integer type, float16, bfloat16, float32, float64, "
            "complex64 or complex128"
        )
    return np.dtype(dtype.name)


def canonical(dtype: Any) -> DType:
    """The IR's dtype for anything that `np.dtype` accepts, or an `UnsupportedError`."""
    return _canonical(np.dtype(dtype))


@cache
def kind(dtype: DType) -> Kind:
    return "handle" if dtype == HANDLE else _KINDS[dtype.name]


def is_float(dtype: DType) -> bool:
    return kind(dtype) == "float"


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    return kind(dtype) in ("float", "complex")


def real_dtype(dtype: DType) -> DType:
    """That of the parts of a complex number. Any other dtype is its own."""
    return FLOAT32 if dtype == COMPLEX64 else FLOAT64 if dtype == COMPLEX128 else dtype


def complex_dtype(dtype: DType) -> DType:
    """The narrowest complex dtype that holds every value of `dtype`."""
    return np.promote_types(accumulator(dtype), COMPLEX64)


def is_integer(dtype: DType) -> bool:
    return kind(dtype) in ("int", "uint")


def is_differentiable(dtype: DType) -> bool:
    return kind(dtype) in ("float", "complex", "handle")


def accumulator(dtype: DType) -> DType:
    """The dtype that sums and products of `dtype` are carried in: half precision is widened."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize == 2 else dtype


def as_bits(array: np.ndarray) -> np.ndarray:
    """A view whose elements are equal just where their bits are."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")


def bounds(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    if is_complex(dtype):
        return complex(-np.inf, -np.inf), complex(np.inf, np.inf)
    return (-np.inf, np.inf) if is_float(dtype) else (False, True)


def short_name(dtype: DType) -> str:
    """As graphs are printed: f32, u8, c128."""
    name = dtype.name.replace("complex", "c")
    return name.replace("float", "f").replace("uint", "u").replace("int", "i").replace("object", "list")
