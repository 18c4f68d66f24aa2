"""GPUs, each on its primary context, which other libraries in the process share; and names for them."""

from __future__ import annotations

import re
import threading
from collections import deque
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from tracegrad.configuration import config
from tracegrad.cuda.driver import CaptureError, Unavailable, cu, outside_capture
from tracegrad.cuda.memory import DevicePool, PinnedPool
from tracegrad.cuda.streams import LEGACY_STREAM, Event, Stream, chosen_streams, create_handle
from tracegrad.units import byte_size

_OLDEST_CAPABILITY = (7, 5)
_SPELLING = re.compile(r"cuda(?::(\d+))?", re.ASCII)
_opened: dict[int, Device] = {}
_opening = threading.Lock()
_contexts: dict[str, Device] = {}


class Device:
    """One GPU. `get_device` gives the only instance for each; `str` gives "cuda:0".

    No destructor in this package calls the driver, since one can run at any moment: in a capture, in a forked child,
    at shutdown. It leaves its handle with the device, for a later call to destroy or to use again.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = cu.cuDeviceGet(index)
        self.name: str = cu.cuDeviceGetName(256, self.handle).partition(b"\0")[0].decode()
        self.capability = self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = "sm_{}{}".format(*self.capability)
        if self.capability < _OLDEST_CAPABILITY:
            raise Unavailable(
                f"CUDA device {index}, {self.name}, is {self.architecture}. "
                "Use a GPU of sm_75 (Turing) or newer, or the CPU."
            )
        self.total_memory: int = cu.cuDeviceTotalMem(self.handle)
        self.spare_streams: list[Any] = []
        self.discarded: deque[tuple[str, Any]] = deque()  # handles, after the name of the call that destroys each
        self.unloading: deque[Any] = deque()  # modules, whose kernels may still be running
        # Waiting for the whole device would spoil any thread's capture, so the two take turns.
        self.capture_lock = threading.RLock()
        self.capture: Any = None  # the graph that the holder of that lock is recording
        self.peers: set[Device] = set()  # those for which direct copies have been asked for
        self.libraries: dict[str, Any] = {}  # such as cuBLAS's handle
        # Other libraries' arrays that were dropped, with the streams that used them; then with the ends of that use.
        self.borrowed: deque[tuple[Any, set[Stream]]] = deque()
        self.returning: deque[tuple[Any, list[Event]]] = deque()
        self.pool = DevicePool(self)
        self.pinned = PinnedPool(self)

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    def __repr__(self) -> str:
        return f"<{self}: {self.name}, {self.architecture}, {byte_size(self.total_memory)}>"

    def __reduce__(self) -> tuple:
        return get_device, (str(self),)

    def attribute(self, name: str) -> int:
        """The driver's `CU_DEVICE_ATTRIBUTE_<name>`."""
        return cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self.handle)

    @cached_property
    def context(self) -> Any:
        """Made on first use, since it takes hundreds of megabytes of the device."""
        return cu.cuDevicePrimaryCtxRetain(self.handle)

    @cached_property
    def recorder(self) -> Any:
        """The handle that the driver captures in place of a stream's own, which other threads can thus go on using."""
        self.activate()
        return create_handle()

    @cached_property
    def default_stream(self) -> Stream:
        return vars(self).setdefault("default_stream", Stream(self))  # threads that race must agree on one

    @property
    def stream(self) -> Stream:
        """The stream of the innermost `with stream:` in this thread or task, or else the default one."""
        return chosen_streams.get()[0].get(self, self.default_stream)

    @cached_property
    def legacy_stream(self) -> Stream:
        return Stream(self, LEGACY_STREAM)

    @property
    def free_memory(self) -> int:
        """The bytes that the driver has left. What the pool has cached is not among them."""
        self.activate()
        with outside_capture():
            return cu.cuMemGetInfo()[0]

    def activate(self) -> None:
        """Points this thread's driver calls here. Nothing is remembered, since other libraries do the same."""
        cu.cuCtxSetCurrent(self.context)

    def synchronize(self) -> None:
        """Waits for all work on all streams."""
        self.activate()
        with self.capture_lock:
            if self.capture is not None:
                raise CaptureError("A CUDA graph cannot record a wait for the device: do that after the capture.")
            idle = [self.unloading.popleft() for _ in range(len(self.unloading))]
            cu.cuCtxSynchronize()
            self.collect()
            for module in idle:
                cu.cuModuleUnload(module)

    def collect(self) -> None:
        """Destroys the events and graphs that were dropped. The driver lets their work finish."""
        self.activate()
        if self.discarded and self.capture is None:
            with outside_capture(), suppress(IndexError):  # which ends the loop, whichever thread takes the last
                while True:
                    destroy, handle = self.discarded.popleft()
                    getattr(cu, destroy)(handle)

    def empty_cache(self) -> None:
        """Hands back to the driver all memory that is not in use, and the code of dropped modules."""
        self.synchronize()
        self.pool.empty_cache()
        self.pinned.empty_cache()


def get_device(name: str | Device = "cuda") -> Device:
    """The device called "cuda:1", or by a name given to `reg_context`. "cuda" is the first, or a rank's own."""
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise TypeError(f'a device is named by a string such as "cuda:0", not by {name!r}')
    if name in _contexts:
        return _contexts[name]
    if not (match := _SPELLING.fullmatch(name)):
        raise ValueError(f'a GPU is called "cuda", "cuda:<number>" or a name given to reg_context, not {name!r}')
    count = cu.cuDeviceGetCount()
    index = int(match[1]) if match[1] else _local_rank() % max(count, 1)
    if index >= count:
        raise Unavailable(
            f"There is no {name}: CUDA sees {count} GPU{'s' * (count != 1)}, numbered from 0. "
            "Choose one of those, or check CUDA_VISIBLE_DEVICES."
        )
    with _opening:
        if index not in _opened:
            _opened[index] = Device(index)
        return _opened[index]


@cache
def _local_rank() -> int:
    """Asked once, so that "cuda" never changes its meaning."""
    from tracegrad.launchers import local_rank

    return local_rank()


def gpu_or_default(name: str | Device | None) -> Device:
    return get_device(name if name is not None else "cuda" if config.device == "cpu" else config.device)


def devices() -> list[Device]:
    """The GPUs that can be used, perhaps none. `get_device` says why one is missing."""
    try:
        count = cu.cuDeviceGetCount()
    except Unavailable:
        return []
    found = []
    for index in range(count):
        try:
            found.append(get_device(f"cuda:{index}"))
        except Unavailable:
            continue
    return found


def device_of(address: int) -> Device:
    """The device whose memory holds `address`, whichever library allocated it."""
    index = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return get_device(f"cuda:{index}")


def reg_context(name: str, device: str | Device) -> None:
    """Gives a device another name, so that a model can say where its parts go before that is decided."""
    if not isinstance(name, str):
        raise TypeError(f"a context's name is a string, not {name!r}")
    if name in _contexts or name == "cpu" or _SPELLING.fullmatch(name):
        raise ValueError(f"the name {name!r} is taken")
    _contexts[name] = get_device(device)


def context_device(name: str) -> Device:
    """The device that `reg_context` gave this name."""
    if name not in _contexts:
        raise ValueError(f"no context is called {name!r}: define it with reg_context")
    return _contexts[name]


def list_contexts() -> list[str]:
    """The names given to `reg_context`, oldest first."""
    return list(_contexts)
