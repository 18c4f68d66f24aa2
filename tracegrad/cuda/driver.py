"""Checked calls into the CUDA driver: `cu.cuMemAlloc(n)` returns the result or raises an error that has a remedy."""

from __future__ import annotations

import ctypes
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

INSTALL = 'pip install "tracegrad[cuda13]", or "tracegrad[cuda12]" if nvidia-smi shows CUDA 12.'
_OLDEST_DRIVER = 12000  # the bindings need this one, and it takes the PTX 7.8 that we write
_UPDATE = "Update the NVIDIA driver: CUDA 12 needs release 525 or newer, and CUDA 13 needs 580."
_FORKED = (
    "CUDA cannot be used in a process that was forked after CUDA had started. "
    'Start workers with multiprocessing.get_context("spawn"), or fork before the first use of the GPU.'
)
_LOST = "After this, CUDA refuses all work on this GPU: restart the process. The CPU can still be used."


class CudaError(RuntimeError):
    """A CUDA call failed. `status` is the name of the result, where there is one."""

    def __init__(self, message: str, status: str | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unavailable(CudaError):
    """A package, a driver or a GPU is missing or too old."""


class ForkError(Unavailable):
    """This process was forked from one that had started CUDA."""


class CaptureError(CudaError):
    """Something was asked of a stream that a CUDA graph cannot record."""


class OutOfMemory(MemoryError):
    """There is not enough device memory, or pinned host memory."""


_REMEDIES: dict[str, tuple[type[CudaError], str]] = {
    "NO_DEVICE": (Unavailable, "No GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU."),
    "NOT_INITIALIZED": (Unavailable, _FORKED),
    "STUB_LIBRARY": (Unavailable, "This libcuda is the toolkit's stub: take its folder off LD_LIBRARY_PATH."),
    "SYSTEM_DRIVER_MISMATCH": (Unavailable, "The driver's library and kernel module differ: reboot, or reinstall it."),
    "DEVICE_UNAVAILABLE": (Unavailable, "Another process has this GPU to itself: wait for it, or use another GPU."),
    "CALL_REQUIRES_NEWER_DRIVER": (Unavailable, _UPDATE),
    "UNSUPPORTED_PTX_VERSION": (Unavailable, f"The driver is too old for this PTX. {_UPDATE}"),
    "JIT_COMPILER_NOT_FOUND": (Unavailable, "The driver lacks libnvidia-ptxjitcompiler: reinstall it."),
    "STREAM_CAPTURE_UNSUPPORTED": (CaptureError, "Do this before or after capturing the graph."),
    "STREAM_CAPTURE_INVALIDATED": (CaptureError, "An earlier call spoilt the capture of this graph: capture again."),
    "ILLEGAL_ADDRESS": (CudaError, _LOST),
    "ILLEGAL_INSTRUCTION": (CudaError, _LOST),
    "MISALIGNED_ADDRESS": (CudaError, _LOST),
    "LAUNCH_FAILED": (CudaError, _LOST),
    "LAUNCH_TIMEOUT": (CudaError, _LOST),
}


def out_of_memory(call: str) -> OutOfMemory:
    return OutOfMemory(f"CUDA is out of memory in {call}. Drop arrays that you no longer need, or use smaller ones.")


def failure(call: str, result: Any) -> Exception:
    """The exception for a `CUresult` other than success."""
    reason = result.name.removeprefix("CUDA_ERROR_")
    if reason == "OUT_OF_MEMORY":
        return out_of_memory(call)
    kind, remedy = _REMEDIES.get(reason, (CudaError, ""))
    return kind(f"{call} failed with {result.name}. {remedy}".rstrip(), result.name)


class _Driver:
    """The names of `cuda.bindings.driver`, which is imported and started on first use.

    A function returns what follows the status: nothing, one value or a tuple. The rest is as in the bindings.
    """

    _bindings: Any = None
    _forked = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._forked:
            raise ForkError(_FORKED)
        if self._bindings is None:
            self._bindings = _start()
        found = getattr(self._bindings, name)
        if name.startswith("cu"):
            found = _checked(name, found)
        setattr(self, name, found)
        return found

    def _after_fork(self) -> None:
        # With no function left to find, every later call comes to __getattr__, and none pays for a test.
        if self._bindings is not None:
            vars(self).clear()
            self._forked = True


def _checked(name: str, function: Callable[..., tuple]) -> Callable[..., Any]:
    is_question = name.endswith("Query")

    def call(*arguments: Any) -> Any:
        results = function(*arguments)
        if results[0]:
            if is_question and results[0].name == "CUDA_ERROR_NOT_READY":
                return False
            raise failure(name, results[0])
        if len(results) == 1:
            return True if is_question else None
        return results[1] if len(results) == 2 else results[1:]

    return call


def _start() -> Any:
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise Unavailable(f"The CUDA packages are not installed: {INSTALL}") from error
    try:
        version = _checked("cuDriverGetVersion", bindings.cuDriverGetVersion)()
    except CudaError:
        raise
    except RuntimeError as error:  # the bindings found no library, or none that they can use
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise Unavailable("No CUDA driver was found: install NVIDIA's driver, or use the CPU.") from error
        raise Unavailable(f"The NVIDIA driver is older than CUDA 12. {_UPDATE}") from error
    supported = f"The NVIDIA driver supports only CUDA {version // 1000}.{version % 1000 // 10}"
    if version < _OLDEST_DRIVER:
        raise Unavailable(f"{supported}. {_UPDATE}")
    if version // 1000 < bindings.CUDA_VERSION // 1000:
        raise Unavailable(
            f"{supported}, and the installed packages are for CUDA {bindings.CUDA_VERSION // 1000}. "
            f'Update the driver, or pip install "tracegrad[cuda{version // 1000}]".'
        )
    try:
        _checked("cuInit", bindings.cuInit)(0)
    except CudaError as error:
        raise Unavailable(f"CUDA could not start, and nvidia-smi may say why. {error}", error.status) from None
    return bindings


cu: Any = _Driver()
os.register_at_fork(after_in_child=cu._after_fork)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allows calls that put nothing on a stream, such as allocating, which would otherwise spoil a graph's capture."""
    before = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(before)
