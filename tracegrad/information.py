"""What `python -m tracegrad info` prints: all that decides how code is compiled and run on this machine."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Callable, Iterator
from importlib import metadata

import llvmlite.binding as llvm

import tracegrad
from tracegrad import cudnn, launchers
from tracegrad.codegen_cpu.machine import host
from tracegrad.configuration import config
from tracegrad.configuration.sources import config_files
from tracegrad.configuration.values import available_cores
from tracegrad.cuda import cublas
from tracegrad.cuda.devices import Device, get_device
from tracegrad.cuda.driver import CudaError, cu
from tracegrad.cudnn.handles import handle_for
from tracegrad.disk import store
from tracegrad.nccl import api as nccl
from tracegrad.units import byte_size

Rows = Iterator[tuple[str, str]]
_PACKAGES = ("numpy", "scipy", "llvmlite", "ml_dtypes", "safetensors", "cuda-bindings")
_FEATURES = ("sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "neon")


def report() -> Iterator[str]:
    """Line by line, so that what comes before a driver that hangs is seen."""
    for title, rows in {
        "Versions": _versions(),
        "CPU": _cpu(),
        "Cache": _cache(),
        "GPU": _gpu(),
        "MPI": _mpi(),
    }.items():
        yield title
        yield from (f"  {name:14}  {value}" for name, value in rows)
    yield "Settings"
    yield from (f"  {line}" for line in str(config).splitlines())
    yield "Settings files, the weakest first"
    files = [f"  {path}{'' if os.path.isfile(path) else ' (absent)'}" for path in config_files()]
    yield from files or ["  none"]


def _versions() -> Rows:
    yield "tracegrad", f"{tracegrad.__version__}, in {os.path.dirname(tracegrad.__file__)}"
    yield "Python", f"{platform.python_version()}, on {platform.platform()}"
    yield "LLVM", ".".join(map(str, llvm.llvm_version_info))
    for name in _PACKAGES:
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield name, "not installed"


def _cpu() -> Rows:
    machine = host()
    yield "processor", f"{machine.cpu} ({machine.triple})"
    yield "features", " ".join(name for name in _FEATURES if name in machine.features)
    yield "vectors", f"{8 * machine.vector_bytes} bits"
    yield "threads", f"{config.threads} (cores available: {available_cores()})"


def _cache() -> Rows:
    yield "folder", config.cache
    if config.cache == "off":
        return
    try:
        files = store.files()
    except FileNotFoundError:
        files = []
    except OSError as error:
        yield "unusable", f"{error}; set TRACEGRAD_CACHE to another folder"
        return
    yield "entries", f"{len(files)}, with {byte_size(sum(x.size for x in files))} of {byte_size(config.cache_size)}"


def _gpu() -> Rows:
    try:
        version, count = cu.cuDriverGetVersion(), cu.cuDeviceGetCount()
    except CudaError as error:
        count = 0
        yield "driver", f"unavailable. {error}"
    else:
        yield "driver", f"CUDA {version // 1000}.{version % 1000 // 10}"
    usable = []
    for name in (f"cuda:{index}" for index in range(count)):
        try:
            usable.append(device := get_device(name))
        except CudaError as error:
            yield name, f"unavailable. {error}"
        else:
            yield name, f"{device.name}, {device.architecture}, {byte_size(device.total_memory)}"
    # A library for another CUDA loads, and fails only when it starts.
    first = usable[0] if usable else None
    yield "cuBLAS", _or_why_not(lambda: _cublas(first))
    yield "cuDNN", _or_why_not(lambda: _cudnn(first))
    yield "NCCL", _or_why_not(lambda: f"{nccl.library().version}, loaded")


def _mpi() -> Rows:
    launch = launchers.launch()
    yield "launcher", f"{launch.launcher}, as rank {launch.rank}" if launch else "none, so the size is 1"
    yield "mpiexec", shutil.which("mpiexec") or "not on the PATH"
    try:
        import mpi4py

        mpi4py.rc.initialize = mpi4py.rc.finalize = False  # starting MPI would wait for the other ranks
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        yield "library", f"unavailable. {str(error).splitlines()[0]}; pip install 'tracegrad[mpi]'"
    else:
        name, version = MPI.get_vendor()
        yield "library", f"{name} {'.'.join(map(str, version))}, through mpi4py {mpi4py.__version__}"


def _cudnn(device: Device | None) -> str:
    number = cudnn.version()
    if device:
        handle_for(device)
    return (
        f"{number // 10000}.{number % 10000 // 100}.{number % 100}, {'working' if device else 'with no GPU to run on'}"
    )


def _cublas(device: Device | None) -> str:
    path = cublas.require(device)
    return f"{path}, {'working' if device else 'with no GPU to run on'}"


def _or_why_not(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except (CudaError, MemoryError) as error:
        return f"unavailable. {error}"
