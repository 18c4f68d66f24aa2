"""Loading PTX, and launching its kernels."""

from __future__ import annotations

import ctypes
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any

from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import CudaError, cu, outside_capture
from tracegrad.cuda.streams import Stream

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?")
_MOST_ARGUMENTS = 512  # in the 4 KB that every GPU has for them
_LOG_BYTES = 16384


class Module:
    """PTX, compiled by the driver for one device. It is unloaded some time after it and its kernels are dropped."""

    handle: Any = None

    def __init__(self, device: Device, ptx: str) -> None:
        self.device = device
        self._arities = {name: parameters.count(".param") for name, parameters in _ENTRY.findall(ptx)}
        if device.unloading and device.capture is None:
            device.synchronize()
        self.handle = device.pool.with_room(self._load, ptx)

    def __del__(self) -> None:
        if self.handle is not None:
            self.device.unloading.append(self.handle)

    def __reduce__(self) -> tuple:
        raise TypeError("a CUDA module cannot be copied or pickled")

    def _load(self, ptx: str) -> Any:
        log = bytearray(_LOG_BYTES)
        options = [cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        self.device.activate()
        try:
            with outside_capture():
                return cu.cuModuleLoadDataEx(ptx.encode() + b"\0", len(options), options, [log, len(log)])
        except CudaError as error:
            said = log.partition(b"\0")[0].decode(errors="replace")
            raise type(error)(f"{error}\n{said}".rstrip(), error.status) from None

    def kernel(self, name: str) -> Kernel:
        """Looks a kernel up. Keep the result: this is slower than a launch."""
        if name not in self._arities:
            raise KeyError(f"the module has no kernel called {name!r}")
        if self._arities[name] > _MOST_ARGUMENTS:
            raise ValueError(f"{name} takes {self._arities[name]} arguments, and CUDA allows {_MOST_ARGUMENTS}")
        self.device.activate()
        with outside_capture():  # the driver may load the kernel's code only now
            handle = self.device.pool.with_room(cu.cuModuleGetFunction, self.handle, name.encode())
        return Kernel(self, name, handle, self._arities[name])


class _Arguments(threading.local):
    """Room for one launch's arguments, and the table of pointers to them. The driver copies them as it launches."""

    def __init__(self) -> None:
        values = (ctypes.c_int64 * _MOST_ARGUMENTS)()
        start = ctypes.addressof(values)
        self.table = (ctypes.c_void_p * _MOST_ARGUMENTS)(*range(start, start + ctypes.sizeof(values), 8))
        self.room = values, ctypes.addressof(self.table)


_arguments = _Arguments()


class Kernel:
    """An entry of a module, none of whose parameters has more than 64 bits."""

    def __init__(self, module: Module, name: str, handle: Any, arity: int) -> None:
        self.module, self.name, self.handle = module, name, handle
        self._pack = struct.Struct(f"{arity}q").pack_into

    def launch(self, stream: Stream, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        """Queues `blocks` of `threads`, both along x. Each argument is an address or an int64."""
        self.launch_grid(stream, (blocks, 1, 1), (threads, 1, 1), arguments)

    def launch_grid(
        self, stream: Stream, blocks: Sequence[int], threads: Sequence[int], arguments: Sequence[int]
    ) -> None:
        """Along three axes. A parameter of fewer than 64 bits takes its argument's lowest."""
        if stream.device is not self.module.device:
            raise ValueError(f"{self.name} was loaded on {self.module.device}, and the stream is on {stream.device}")
        values, table = _arguments.room
        try:
            self._pack(values, 0, *arguments)
        except struct.error as error:
            raise TypeError(f"wrong arguments for {self.name}: {error}") from None
        # The first launch of a kernel with local memory sets that aside for every thread that the GPU can hold.
        stream.device.pool.with_room(
            cu.cuLaunchKernel, self.handle, *blocks, *threads, 0, stream.prepare(self), table, 0
        )
