"""What native code must know of CPython and NumPy: the layout of their objects and the addresses of their functions."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from typing import Any, TypeVar

import numpy as np

from tracegrad.codegen_cpu.abi import Words
from tracegrad.loops.llvm import PTR, VOID, Function, Reg

T = TypeVar("T")


class Object(Words):
    REFERENCES = 0
    TYPE = 1
    PAYLOAD = 2  # the number in a float or a NumPy scalar, and the object in a cell


class Sized(Words):
    LENGTH = 2
    LIST_ITEMS = 3  # points at them
    TUPLE_ITEMS = tuple.__basicsize__ // 8  # they start here, which since Python 3.14 is after a hash


class Array(Words):
    DATA = 2
    NDIM = 3  # 32 bits
    SHAPE = 4
    DTYPE = 7
    FLAGS = 8  # 32 bits


CONTIGUOUS_AND_ALIGNED = 0x101
OWNS_DATA, WRITABLE = 0x4, 0x400
# Positions in NumPy's table of C functions, which are part of its stable binary interface.
_NUMPY_API = {
    "PyArray_Type": 2,
    "PyArray_Scalar": 60,
    "PyArray_NewCopy": 85,
    "PyArray_NewFromDescr": 94,
    "PyArray_EquivTypes": 182,
    "PyDataMem_SetHandler": 304,
    "PyDataMem_DefaultHandler": 306,
}


def word(address: int, index: int = 0) -> int:
    return ctypes.c_int64.from_address(address + 8 * index).value


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    """One of CPython's C functions, to call from Python. Those in `ctypes.pythonapi` share their types with others."""
    return ctypes.PYFUNCTYPE(result, *parameters)(address(name))


def capsule_pointer(capsule: int, name: bytes | None) -> int:
    return python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(capsule, name)


@cache
def address(name: str) -> int:
    """Where a C function or variable of CPython or NumPy is."""
    if name in _NUMPY_API:
        capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
        return word(capsule_pointer(id(capsule), None), _NUMPY_API[name])
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, name))


def immortal(value: T) -> T:
    """Arrays and daemon threads may use native code, and what it points at, while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def check_layouts() -> None:
    """Compares the layouts above with real objects, so that another build of Python fails here and not in a crash."""
    array, item = np.zeros((3, 5)), object()
    pair, items, cell = (None, item), [None, item], (lambda: item).__closure__[0]  # type: ignore[index]
    one, numpy_one, bits = 1.0, np.float64(1), 0x3FF << 52
    agrees = (
        word(id(array), Object.TYPE) == id(np.ndarray) == address("PyArray_Type")
        and word(id(array), Object.REFERENCES) == 1
        and word(id(one), Object.PAYLOAD) == word(id(numpy_one), Object.PAYLOAD) == bits
        and word(id(cell), Object.PAYLOAD) == word(id(pair), Sized.TUPLE_ITEMS + 1) == id(item)
        and word(id(items), Sized.LENGTH) == 2
        and word(word(id(items), Sized.LIST_ITEMS), 1) == id(item)
        and word(id(array), Array.DATA) == array.ctypes.data
        and word(id(array), Array.NDIM) & 0xFFFF_FFFF == 2
        and word(word(id(array), Array.SHAPE), 1) == 5
        and word(id(array), Array.DTYPE) == id(array.dtype)
        and word(id(array), Array.FLAGS) & 0xFFFF_FFFF == array.flags.num
    )
    if not agrees:
        raise RuntimeError(
            f"compiled calls need a standard 64-bit build of CPython with NumPy 2, not {sys.version} with NumPy "
            f"{np.__version__}; mode='interpret' works with any"
        )


def data(fn: Function, name: str) -> Reg:
    """The address of a variable that is linked at load time."""
    fn.module.declare_data(name)
    return fn.symbol(name)


def incref(value: Reg) -> Reg:
    value.fn.call("Py_IncRef", VOID, value)
    return value


def decref(value: Reg) -> None:
    """Does nothing to null."""
    value.fn.call("Py_DecRef", VOID, value)


def element(pointers: Reg, index: Reg | int) -> Reg:
    return pointers.fn.load(PTR, pointers.offset(index, PTR))
