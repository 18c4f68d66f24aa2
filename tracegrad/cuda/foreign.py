"""Takes in other libraries' CUDA arrays, by DLPack or by `__cuda_array_interface__`."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np

from tracegrad.cuda import dlpack
from tracegrad.cuda.array import DeviceArray, empty, operations, part_of
from tracegrad.cuda.contents import Borrowed, return_borrowed
from tracegrad.cuda.devices import device_of, get_device
from tracegrad.cuda.dlpack import Foreign
from tracegrad.cuda.streams import Stream
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import canonical

_ALIGNMENT = 16  # kernels read this many bytes at once
_INTERFACE = "__cuda_array_interface__"
_ON_HOST = (np.ndarray, np.generic, int, float, complex)
_COPY = "a copy of another library's array, which was strided or not aligned to 16 bytes; make that contiguous"


def _has_dlpack(leaf: Any) -> bool:
    return hasattr(type(leaf), "__dlpack_device__") and hasattr(type(leaf), "__dlpack__")


def is_on_gpu(leaf: Any) -> bool:
    if isinstance(leaf, _ON_HOST):
        return False
    if _has_dlpack(leaf):
        with suppress(BufferError, TypeError, ValueError):  # not every instance can be shared
            return type(leaf) is DeviceArray or leaf.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    if isinstance(leaf, type):
        return False
    # A `__getattr__` may answer to any name, and a property may refuse for an array that is on the host.
    is_declared = hasattr(type(leaf), _INTERFACE) or _INTERFACE in getattr(leaf, "__dict__", ())
    return is_declared and hasattr(leaf, _INTERFACE)


def as_device_array(leaf: Any) -> DeviceArray:
    """For what `is_on_gpu`. It is the same memory, if kernels can read that as it lies."""
    if type(leaf) is DeviceArray:
        return leaf
    foreign, partner = _by_dlpack(leaf) if _has_dlpack(leaf) else _by_interface(leaf)
    owner, address, dtype, shape, strides, read_only = foreign
    stream = partner.device.stream
    return_borrowed(stream.device)
    if canonical(dtype) != dtype or any(step % dtype.itemsize for step in strides or ()):
        raise UnsupportedError("a CUDA array must be in native byte order, with strides of whole elements")
    if 0 in shape:
        return empty(stream, dtype, shape)
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    given = dense if strides is None else [step // dtype.itemsize for step in strides]
    steps = tuple(own if size > 1 else usual for own, usual, size in zip(given, dense, shape, strict=True))
    reaches = [step * (size - 1) for step, size in zip(steps, shape, strict=True)]
    first = -sum(reach for reach in reaches if reach < 0)
    contents = Borrowed(owner, address - first * dtype.itemsize, stream)
    contents.partner = partner
    if steps == dense and address % _ALIGNMENT == 0:
        return DeviceArray(contents, dtype, shape, read_only="so in the library that it came from" if read_only else "")
    span = shape if steps == dense else (sum(map(abs, reaches)) + 1,)
    copied = part_of(DeviceArray(contents, dtype, span), 0, span)
    array = copied if steps == dense else operations().at_once(_strided, copied, first, shape, steps)
    return DeviceArray(array.contents, dtype, shape, read_only=_COPY)


def _by_dlpack(leaf: Any) -> tuple[Foreign, Stream]:
    device = get_device(f"cuda:{leaf.__dlpack_device__()[1]}")
    device.activate()
    return dlpack.consume(leaf, int(device.stream)), device.legacy_stream


def _by_interface(leaf: Any) -> tuple[Foreign, Stream]:
    interface = getattr(leaf, _INTERFACE)
    (address, read_only), stream = interface["data"], interface.get("stream")
    if interface.get("mask") is not None:
        raise UnsupportedError("masked CUDA arrays are not supported")
    if stream == 0:
        raise ValueError(f"{_INTERFACE} does not allow stream 0")
    shape, device = tuple(map(int, interface["shape"])), device_of(address) if address else get_device()
    foreign = Foreign(leaf, address, np.dtype(interface["typestr"]), shape, interface.get("strides"), bool(read_only))
    return foreign, device.legacy_stream if stream is None else Stream(device, stream)


def _strided(span: Any, first: int, shape: tuple[int, ...], steps: tuple[int, ...]) -> Any:
    """Traced, on all the elements from the array's lowest address to its highest."""
    xp = span.__array_namespace__()
    places = xp.ix_(*(xp.arange(size) * step for size, step in zip(shape, steps, strict=True)))
    return np.take(span, sum(places, first), mode="clip")
