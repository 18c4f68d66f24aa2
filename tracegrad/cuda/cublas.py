"""Row-major matrix products by cuBLAS, whose C interface is bound with ctypes."""

from __future__ import annotations

import ctypes
import threading
from ctypes import c_int, c_int64, c_longlong, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tracegrad.cuda.bindings import Bindings
from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import INSTALL, CudaError, Unavailable, cu, out_of_memory
from tracegrad.cuda.streams import Stream


class Constant(IntEnum):
    CUBLAS_OP_N = 0
    CUBLAS_OP_T = 1
    CUDA_R_32F = 0
    CUDA_R_64F = 1
    CUDA_R_16F = 2
    CUDA_R_16BF = 14
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_COMPUTE_64F = 70
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77
    CUBLAS_GEMM_DEFAULT = -1
    CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
    CUBLAS_STATUS_NOT_INITIALIZED = 1
    CUBLAS_STATUS_ALLOC_FAILED = 3


def _gemm(size: Any, batched: bool) -> list[Any]:
    matrix = [c_void_p, c_int, size] + [c_longlong] * batched
    start = [c_void_p, c_int, c_int, size, size, size]
    return [*start, c_void_p, *matrix, *matrix, c_void_p, *matrix, *[size] * batched, c_int, c_int]


# The result's type and the parameters', by the functions' names less "cublas". CUDA 12 is the first to have them all.
PROTOTYPES: dict[str, tuple[Any, list[Any]]] = {
    "Create_v2": (c_int, [c_void_p]),
    "SetMathMode": (c_int, [c_void_p, c_int]),
    "SetStream_v2": (c_int, [c_void_p, c_void_p]),
    "SetWorkspace_v2": (c_int, [c_void_p, c_void_p, c_size_t]),
    "GemmEx": (c_int, _gemm(c_int, batched=False)),
    "GemmEx_64": (c_int, _gemm(c_int64, batched=False)),
    "GemmStridedBatchedEx": (c_int, _gemm(c_int, batched=True)),
    "GemmStridedBatchedEx_64": (c_int, _gemm(c_int64, batched=True)),
}
STATUSES = {
    1: "CUBLAS_STATUS_NOT_INITIALIZED",
    3: "CUBLAS_STATUS_ALLOC_FAILED",
    7: "CUBLAS_STATUS_INVALID_VALUE",
    8: "CUBLAS_STATUS_ARCH_MISMATCH",
    11: "CUBLAS_STATUS_MAPPING_ERROR",
    13: "CUBLAS_STATUS_EXECUTION_FAILED",
    14: "CUBLAS_STATUS_INTERNAL_ERROR",
    15: "CUBLAS_STATUS_NOT_SUPPORTED",
}
_SINGLES = ctypes.pointer(ctypes.c_float(1)), ctypes.pointer(ctypes.c_float(0))
_DOUBLES = ctypes.pointer(ctypes.c_double(1)), ctypes.pointer(ctypes.c_double(0))
# How elements are stored, how they are summed, and the factors alpha and beta, which have the type of the sum.
_TYPES = {
    "float16": (Constant.CUDA_R_16F, Constant.CUBLAS_COMPUTE_32F, _SINGLES),
    "bfloat16": (Constant.CUDA_R_16BF, Constant.CUBLAS_COMPUTE_32F, _SINGLES),
    "float32": (Constant.CUDA_R_32F, Constant.CUBLAS_COMPUTE_32F, _SINGLES),
    "float64": (Constant.CUDA_R_64F, Constant.CUBLAS_COMPUTE_64F, _DOUBLES),
}


class Library(Bindings):
    title = "cuBLAS"
    prototypes = PROTOTYPES

    def __init__(self, dll: Any) -> None:
        super().__init__(dll)
        self.functions = {name: self._bind(name) for name in PROTOTYPES}

    def failure(self, name: str, status: int) -> Exception:
        word = STATUSES.get(status, f"status {status}")
        if status == Constant.CUBLAS_STATUS_ALLOC_FAILED:
            return out_of_memory(f"cublas{name}")
        if status == Constant.CUBLAS_STATUS_NOT_INITIALIZED:
            return Unavailable(f"cuBLAS could not start: the GPU is full, or it is for another CUDA. {INSTALL}", word)
        return CudaError(f"CUDA's cublas{name} failed with {word}.", word)


class Matrix(NamedTuple):
    """An operand, with strides in elements. A batch stride of 0 uses one matrix for the whole batch.

    One of the first two strides is 1, and the other at least the length of that axis. That of an axis of length 1
    means nothing. A C-contiguous (m, n) is `Matrix(address, n, 1)`, and its transpose `Matrix(address, 1, n)`.
    """

    address: int
    row_stride: int
    column_stride: int
    batch_stride: int = 0

    def transposed(self) -> Matrix:
        return Matrix(self.address, self.column_stride, self.row_stride, self.batch_stride)

    def layout(self, rows: int, columns: int) -> tuple[bool, int]:
        """Whether it is stored column by column, and the step from one stored line to the next."""
        if (self.column_stride == 1 or columns == 1) and (self.row_stride >= columns or rows == 1):
            return False, self.row_stride if rows > 1 else columns
        if (self.row_stride == 1 or rows == 1) and (self.column_stride >= rows or columns == 1):
            return True, self.column_stride if columns > 1 else rows
        raise ValueError(f"cuBLAS cannot take a {rows} by {columns} matrix with the strides {self[1:3]}")


def matmul(
    stream: Stream,
    dtype: Any,
    out: Matrix,
    a: Matrix,
    b: Matrix,
    m: int,
    n: int,
    k: int,
    batch: int = 1,
    allow_tf32: bool = False,
) -> None:
    """Queues `out = a @ b` for `batch` pairs of shapes (m, k) and (k, n). Any size may be 0.

    float16 and bfloat16 are summed in float32. With `allow_tf32`, float32 factors may be rounded to 11 bits.
    """
    stored, summed, (one, zero) = _types(dtype, allow_tf32)
    if min(m, n, k, batch) < 0 or (batch > 1 and min(a.batch_stride, b.batch_stride, out.batch_stride) < 0):
        raise ValueError("cuBLAS takes no negative size or batch stride")
    if 0 in (m, n, batch):
        return
    if out.layout(m, n)[0]:
        out, a, b, m, n = out.transposed(), b.transposed(), a.transposed(), n, m
    _, out_step = out.layout(m, n)
    if k == 0:
        _clear(stream, np.dtype(dtype).itemsize, out, out_step, m, n, batch)
        return
    (a_flipped, a_step), (b_flipped, b_step) = a.layout(m, k), b.layout(k, n)
    batched = batch > 1
    name = "GemmStridedBatchedEx" if batched else "GemmEx"
    if max(m, n, k, batch, a_step, b_step, out_step) >= 2**31:
        name += "_64"

    def operand(matrix: Matrix, step: int) -> tuple[int, ...]:
        return (matrix.address, stored, step, matrix.batch_stride)[: 3 + batched]

    # cuBLAS reads by columns, so it sees each matrix transposed, and is asked for out.T = b.T @ a.T.
    _handle(stream.device).call(
        stream,
        name,
        Constant.CUBLAS_OP_T if b_flipped else Constant.CUBLAS_OP_N,
        Constant.CUBLAS_OP_T if a_flipped else Constant.CUBLAS_OP_N,
        *(n, m, k),
        *(one, *operand(b, b_step), *operand(a, a_step)),
        *(zero, *operand(out, out_step)),
        *[batch] * batched,
        summed,
        Constant.CUBLAS_GEMM_DEFAULT,
    )


@cache
def _types(dtype: Any, allow_tf32: bool) -> tuple:
    name = np.dtype(dtype).name
    if name not in _TYPES:
        raise TypeError(f"cuBLAS multiplies {', '.join(_TYPES)}, not {name}")
    stored, summed, factors = _TYPES[name]
    return stored, Constant.CUBLAS_COMPUTE_32F_FAST_TF32 if allow_tf32 and name == "float32" else summed, factors


def _clear(stream: Stream, itemsize: int, out: Matrix, step: int, m: int, n: int, batch: int) -> None:
    if out.batch_stride == m * step:
        m, batch = m * batch, 1
    for index in range(batch):
        start = out.address + index * out.batch_stride * itemsize
        if step == n:
            cu.cuMemsetD8Async(start, 0, m * n * itemsize, stream.prepare())
        else:
            cu.cuMemsetD2D8Async(start, step * itemsize, 0, n * itemsize, m, stream.prepare())


class _Handle:
    """A device's cuBLAS handle, which one thread at a time points at a stream."""

    def __init__(self, device: Device) -> None:
        self._library = Library(_open_library())
        self._lock, self._handle = threading.Lock(), self._library.create_handle("Create_v2", device)
        self._workspace_bytes = (32 if device.capability >= (9, 0) else 4) << 20  # as NVIDIA recommends
        self._call("SetMathMode", Constant.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)

    def call(self, stream: Stream, name: str, *arguments: Any) -> None:
        # With a workspace of ours cuBLAS allocates nothing, which is what lets a graph record it.
        workspace = stream.workspace = stream.workspace or stream.device.pool.allocate(self._workspace_bytes, stream)
        target = int(stream.prepare(workspace))
        with stream.workspace_lock, self._lock:
            self._call("SetStream_v2", target)
            self._call("SetWorkspace_v2", workspace.address, workspace.nbytes)  # setting the stream unsets it
            self._call(name, *arguments)

    def _call(self, name: str, *arguments: Any) -> None:
        self._library.call(name, self._handle, *arguments)


def _handle(device: Device) -> _Handle:
    return device.libraries.get("cublas") or device.libraries.setdefault("cublas", _Handle(device))


def require(device: Device | None) -> str:
    """The library's file. Raises `Unavailable` if it is absent or too old, or cannot start on `device`."""
    library = Library(_open_library())
    if device:
        _handle(device)
    return library.path


def _open_library() -> ctypes.CDLL:
    return Library.open()
