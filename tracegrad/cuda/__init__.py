"""The CUDA driver and cuBLAS: devices, streams, memory and launches. Only the names in `__all__` are public.

A `device` is "cuda:<number>" or the name of a context. By default it is `tg.config.device`, or else the first GPU.
"""

from __future__ import annotations

from tracegrad.cuda.contents import return_borrowed
from tracegrad.cuda.devices import context_device, gpu_or_default, list_contexts, reg_context
from tracegrad.cuda.driver import CudaError
from tracegrad.cuda.memory import Statistics
from tracegrad.cuda.streams import Event, Stream

__all__ = [
    "CudaError",
    "Event",
    "Stream",
    "current_stream",
    "empty_cache",
    "get_context",
    "list_contexts",
    "memory_stats",
    "new_stream",
    "reg_context",
    "synchronize",
]
__dir__ = __all__.copy


def get_context(name: str) -> str:
    """The device that `reg_context` gave this name, such as "cuda:1"."""
    return str(context_device(name))


def new_stream(device: str | None = None) -> Stream:
    """A stream of its own on the device. In `with stream:`, this thread's work goes to it."""
    return Stream(gpu_or_default(device))


def current_stream(device: str | None = None) -> Stream:
    """The stream that this thread's work on a device goes to."""
    return gpu_or_default(device).stream


def synchronize(device: str | None = None) -> None:
    """Waits for the work of all the device's streams."""
    gpu = gpu_or_default(device)
    gpu.synchronize()
    return_borrowed(gpu)


def memory_stats(device: str | None = None) -> Statistics:
    """The memory pool's bytes `in_use`, `cached` and `peak_in_use`, and its `allocations` and `driver_allocations`."""
    return gpu_or_default(device).pool.statistics()


def empty_cache(device: str | None = None) -> None:
    """Waits for the device, and gives the pool's unused memory back to the driver."""
    synchronize(device)
    gpu_or_default(device).empty_cache()
