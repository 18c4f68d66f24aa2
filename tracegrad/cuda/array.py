"""`DeviceArray`: an array in a GPU's memory, which speaks NumPy's protocols."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from tracegrad.cuda import dlpack, transfers
from tracegrad.cuda.contents import Contents, return_borrowed
from tracegrad.cuda.devices import Device, get_device
from tracegrad.cuda.streams import LEGACY_STREAM, Stream
from tracegrad.ir.dtypes import DType, canonical, short_name
from tracegrad.operators import Arithmetic
from tracegrad.pickling import as_call
from tracegrad.surface import offers


@cache
def operations() -> Any:
    """Operations are traced and compiled, so they are found in a layer above this one."""
    return importlib.import_module("tracegrad.transforms.device_operations")


def operate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return operations().operate(function, args, kwargs)


@dataclass(frozen=True)
class Member:
    """As a function, one of an ndarray's methods or properties."""

    name: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        found = getattr(args[0], self.name)
        return found(*args[1:], **kwargs) if callable(getattr(np.ndarray, self.name)) else found


def _operator(function: Any) -> Callable[..., Any]:
    return lambda *args: operate(function, *args)


class DeviceArray(Arithmetic):
    """A C-contiguous array on a GPU, which `tg.device_put` makes and `np.asarray` copies back.

    NumPy's operators, functions and methods run on the device. One that `is_scalar` stands where NumPy would give a
    scalar, and so is immutable.
    """

    __slots__ = ("__weakref__", "contents", "dtype", "is_scalar", "read_only", "shape")
    __dir__ = offers("block_until_ready device dtype itemsize nbytes ndim shape size to_device")

    def __init__(
        self, contents: Contents, dtype: DType, shape: tuple[int, ...], is_scalar: bool = False, read_only: str = ""
    ) -> None:
        self.contents, self.dtype, self.shape, self.is_scalar = contents, dtype, shape, is_scalar
        self.read_only = read_only  # what it is, if it cannot be written

    @property
    def device(self) -> str:
        """The name of its GPU, such as "cuda:0"."""
        return str(self.contents.device)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.size * self.itemsize

    def block_until_ready(self) -> DeviceArray:
        """Waits for the work that computes it."""
        (self.contents.ready or self.contents.stream).synchronize()
        return self

    def as_operand(self) -> Any:
        """What a NumPy function is given in its place: inside a trace, a tracer that follows it from call to call."""
        return operations().as_operand(self)

    def to_device(self, device: Any, /) -> Any:
        """The array on a GPU, or for "cpu" as a NumPy array. It is copied only if it is elsewhere."""
        return moved(self, None if device == "cpu" else get_device(device))

    def __repr__(self) -> str:
        if self.size > 1 << 20:
            return f"DeviceArray({short_name(self.dtype)}{list(self.shape)}, device={self.device!r})"
        elements = np.array2string(download(self), separator=", ", prefix="DeviceArray(")
        return f"DeviceArray({elements}, dtype={self.dtype}, device={self.device!r})"

    def _repr_html_(self) -> str:
        from tracegrad.display.arrays import array_card

        return array_card("DeviceArray", self.dtype, self.shape, self.device, partial(elements_of, self))

    def __str__(self) -> str:
        return repr(self) if self.size > 1 << 20 else str(download(self))

    def __format__(self, spec: str) -> str:
        return format(download(self), spec) if spec else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_call("device_put", moved(self, None), str(self.contents.device))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a DeviceArray has no attribute {name!r}")
        member = partial(operate, Member(name), self)
        return member if callable(getattr(np.ndarray, name)) else member()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot become a NumPy array without a copy")
        return operate(np.asarray, self, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return operate(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return operations().operate(function, args, kwargs, self)

    def _operate(self, function: Callable[..., Any], *given: Any) -> Any:
        return operate(function, *given)

    def _operate_in_place(self, function: Callable[..., Any], augmented: Callable[..., Any], other: Any) -> Any:
        return NotImplemented if self.is_scalar else operate(augmented, self, other)

    __getitem__, __setitem__ = _operator(operator.getitem), _operator(operator.setitem)
    __bool__, __index__, __int__, __float__ = map(_operator, (bool, operator.index, int, float))
    __complex__, __round__, __divmod__ = map(_operator, (complex, round, divmod))
    __hash__ = None  # type: ignore[assignment]

    def __rdivmod__(self, other: Any) -> Any:
        return operate(divmod, other, self)

    def __contains__(self, element: Any) -> bool:
        return bool((self == element).any())

    def __copy__(self) -> DeviceArray:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> DeviceArray:
        return self.copy()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[DeviceArray]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(len(self)))

    # Lending the memory to other libraries

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype.name == "bfloat16":
            raise AttributeError("__cuda_array_interface__ has no name for bfloat16; use DLPack")
        stream = self.contents.device.stream
        address = self._lent(stream)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
            "data": (address if self.size else 0, bool(self.read_only)),
            "stream": int(stream),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.contents.device.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != (dlpack.CPU, 0) or copy is False:
                raise BufferError(f"an array on {self.device} goes to another device only as a copy, to the CPU")
            host = download(self)
            return dlpack.capsule(host, host.ctypes.data, host, (dlpack.CPU, 0), max_version, is_copy=True)
        if stream is not None and (stream == 0 or operator.index(stream) < -1):
            raise ValueError(f"DLPack has no stream {stream}; the legacy default stream is {LEGACY_STREAM}")
        array, device = part_of(self, 0, self.shape) if copy else self, self.contents.device
        address = array._lent(device.stream)
        if stream != -1 and stream != int(device.stream):
            Stream(device, stream or LEGACY_STREAM).wait(device.stream)
        where = self.__dlpack_device__()
        return dlpack.capsule(array.contents, address, array, where, max_version, bool(copy), bool(array.read_only))

    def _lent(self, stream: Stream) -> int:
        address = self.contents.read_on(stream)
        self.contents.lend()
        self.contents.hand_back(stream)  # not every library heeds the stream that it is told
        return address


def empty(stream: Stream, dtype: DType, shape: tuple[int, ...]) -> DeviceArray:
    return DeviceArray(Contents.allocate(stream, math.prod(shape) * dtype.itemsize), dtype, shape)


def upload(stream: Stream, host: np.ndarray | np.generic) -> DeviceArray:
    dtype = canonical(host.dtype)
    array = empty(stream, dtype, host.shape)
    array.is_scalar = isinstance(host, np.generic)
    transfers.upload(stream, array.contents.address, np.asarray(host, dtype))
    return array


def download(array: DeviceArray) -> np.ndarray:
    return _downloaded(array, 0, array.shape)


def elements_of(array: DeviceArray | np.ndarray, start: int, count: int) -> np.ndarray:
    """On the host, some that follow each other in C order."""
    return _downloaded(array, start, (count,)) if isinstance(array, DeviceArray) else array.flat[start : start + count]


def _downloaded(array: DeviceArray, start: int, shape: tuple[int, ...]) -> np.ndarray:
    host, stream = np.empty(shape, array.dtype), array.contents.device.stream
    transfers.download(stream, host, array.contents.read_on(stream) + start * array.itemsize)
    return_borrowed(stream.device)
    return host


def part_of(array: DeviceArray, start: int, shape: tuple[int, ...]) -> DeviceArray:
    """A copy of the elements from number `start` on."""
    stream = array.contents.device.stream
    part, source = empty(stream, array.dtype, shape), array.contents.read_on(stream)
    transfers.copy(stream, part.contents.address, source + start * array.itemsize, part.nbytes)
    array.contents.hand_back(stream)
    return part


def moved(array: Any, device: Device | None) -> Any:
    """A NumPy or device array on `device`, or for None on the host. It is copied only if it is somewhere else."""
    if not isinstance(array, DeviceArray):
        return array if device is None else upload(device.stream, array)
    if device is None:
        return download(array)[()] if array.is_scalar else download(array)
    if array.contents.device is device:
        return array
    here, there = array.contents.device.stream, device.stream
    arrived = empty(there, array.dtype, array.shape)
    arrived.is_scalar = array.is_scalar
    transfers.copy_between(there, arrived.contents.address, here, array.contents.read_on(here), array.nbytes)
    array.contents.hand_back(here)
    return arrived


def overlap(a: Any, b: Any) -> bool:
    if not (isinstance(a, DeviceArray) and isinstance(b, DeviceArray)) or a.contents.device is not b.contents.device:
        return False
    first, second = a.contents.address, b.contents.address
    return max(first, second) < min(first + a.nbytes, second + b.nbytes)
