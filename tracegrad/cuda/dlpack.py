"""DLPack's capsules, of the versioned kind and of the legacy one."""

from __future__ import annotations

import ctypes
import importlib
import weakref
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import DType, kind

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
VERSION = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
# A capsule keeps the address of its name, so these must live for ever.
_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"
_USED = {_LEGACY: b"used_dltensor", _VERSIONED: b"used_dltensor_versioned"}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("manager", c_void_p), ("deleter", c_void_p))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


_has_name = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


class Foreign(NamedTuple):
    """Another library's array. Its strides are in bytes, and None if it is C-contiguous."""

    owner: Any
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    read_only: bool


class _Keeper:
    """The base of a NumPy array that is never read."""

    def __init__(self, owner: Any, shape: tuple[int, ...], itemsize: int, read_only: bool) -> None:
        self.owner = owner
        typestr = f"u{itemsize}" if itemsize <= 8 else f"c{itemsize}"  # any dtype of that size which DLPack has
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": typestr, "data": (16, read_only)}


def managed(capsule: Any) -> Legacy | Versioned:
    for name, layout in ((_VERSIONED, Versioned), (_LEGACY, Legacy)):
        if _has_name(capsule, name):
            return layout.from_address(_pointer(capsule, name))
    raise BufferError("this is not a DLPack capsule, or it has been used already")


def capsule(
    owner: Any,
    address: int,
    like: Any,
    device: tuple[int, int],
    max_version: Any,
    is_copy: bool,
    read_only: bool = False,
) -> Any:
    """For contiguous memory of the dtype and shape of `like`, which `owner` keeps alive.

    NumPy makes it, and we correct it. So its destructors are native, and safe in any thread and at shutdown.
    """
    blank = np.asarray(_Keeper(owner, like.shape, like.dtype.itemsize, read_only))
    is_versioned = max_version is not None and max_version[0] >= 1 and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    made = blank.__dlpack__(max_version=VERSION) if is_versioned else blank.__dlpack__()
    record = managed(made)
    tensor = record.tensor
    tensor.data, tensor.byte_offset = address if like.size else 0, 0
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES["bfloat" if like.dtype.name == "bfloat16" else kind(like.dtype)]
    if isinstance(record, Versioned) and is_copy:
        record.flags |= _IS_COPIED
    return made


class _Loan:
    """Dropping it tells the producer that its memory is no longer needed."""

    def __init__(self, record: Legacy | Versioned) -> None:
        if record.deleter:
            weakref.finalize(self, _Deleter(record.deleter), ctypes.addressof(record)).atexit = False


def consume(producer: Any, stream: int) -> Foreign:
    """The producer makes `stream` wait for its own work on the array."""
    try:
        given = producer.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # it is older than versioned capsules
        given = producer.__dlpack__(stream=stream)
    record = managed(given)
    if isinstance(record, Versioned) and record.major != VERSION[0]:
        raise BufferError(f"DLPack {record.major}.{record.minor} is not supported; {VERSION[0]} is")
    tensor = record.tensor
    dtype = _dtype(tensor)
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    read_only = isinstance(record, Versioned) and bool(record.flags & (_READ_ONLY | _IS_COPIED))
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    _rename(given, _USED[_VERSIONED if isinstance(record, Versioned) else _LEGACY])
    return Foreign(_Loan(record), tensor.data + tensor.byte_offset, dtype, shape, strides, read_only)


def _dtype(tensor: Tensor) -> DType:
    name = next((f"{name}{tensor.bits}" for name, code in _CODES.items() if code == tensor.code), "")
    if tensor.lanes == 1 and name == "bfloat16":
        return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    if tensor.lanes == 1 and (name == "bool8" or name in np.sctypeDict):
        return np.dtype(bool if name == "bool8" else name)
    raise UnsupportedError(f"DLPack's type {tensor.code}, of {tensor.lanes} times {tensor.bits} bits, is not supported")
