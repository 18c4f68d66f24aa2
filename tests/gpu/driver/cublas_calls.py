"""cuBLAS's functions: validated as it does, computed by NumPy, and as imprecise as the caller has allowed."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.gpu.driver.calls import put, require
from tests.gpu.driver.headers import constants
from tests.gpu.driver.machine import Gpu
from tests.gpu.simulator import Misaligned

_STORED = {"16F": np.float16, "16BF": ml_dtypes.bfloat16, "32F": np.float32, "64F": np.float64}


@dataclass(eq=False)
class Handle:
    gpu: Gpu
    stream: int = 0
    workspace: tuple | None = None
    math_mode: int = 0


class Product(NamedTuple):
    wide: bool  # by the interface with 64-bit sizes
    m: int
    n: int
    k: int
    batch: int
    dtype: np.dtype
    tf32: bool


def _handle(machine, handle):
    require(isinstance(found := machine.objects.get(handle), Handle), "NOT_INITIALIZED")
    require(found.gpu is machine.thread.gpu and not found.gpu.sticky, "EXECUTION_FAILED")
    return found


def cublasCreate_v2(machine, out):
    require(machine.thread.gpu, "NOT_INITIALIZED")
    machine.unsafe()
    put(out, machine.register(Handle(machine.thread.gpu)))


def cublasSetMathMode(machine, handle, mode):
    _handle(machine, handle).math_mode = mode


def cublasSetStream_v2(machine, handle, stream):
    handle = _handle(machine, handle)
    handle.stream, handle.workspace = stream, None


def cublasSetWorkspace_v2(machine, handle, address, nbytes):
    require(address % 256 == 0)
    _handle(machine, handle).workspace = address, nbytes


def _gemm(wide, machine, handle, flip_a, flip_b, m, n, k, alpha, *rest):
    a, b, beta, c, (compute, algorithm) = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10:]
    _batched(wide, machine, handle, flip_a, flip_b, m, n, k, alpha, *a, 0, *b, 0, beta, *c, 0, 1, compute, algorithm)


def _batched(wide, machine, handle, flip_a, flip_b, m, n, k, alpha, *rest):
    handle, known = _handle(machine, handle), constants()
    a, b, c = _Matrices(*rest[:4]), _Matrices(*rest[4:8]), _Matrices(*rest[9:13])
    beta, (batch, compute, algorithm) = rest[8], rest[13:]
    require({flip_a, flip_b} <= {known["CUBLAS_OP_N"], known["CUBLAS_OP_T"]} and min(m, n, k, batch) >= 0)
    shape_a, shape_b = (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n)
    require(a.leading >= max(1, shape_a[0]) and b.leading >= max(1, shape_b[0]) and c.leading >= max(1, m))
    require(a.type == b.type == c.type and algorithm == known["CUBLAS_GEMM_DEFAULT"], "NOT_SUPPORTED")
    dtype, tf32 = a.dtype, compute == known["CUBLAS_COMPUTE_32F_FAST_TF32"]
    summed = np.float64 if dtype == np.float64 else np.float32
    exact = known["CUBLAS_COMPUTE_64F" if dtype == np.float64 else "CUBLAS_COMPUTE_32F"]
    require(dtype == np.float32 if tf32 else compute == exact, "NOT_SUPPORTED")
    alpha, beta = (np.ctypeslib.as_ctypes_type(summed).from_address(factor).value for factor in (alpha, beta))
    reduced = dtype.itemsize == 2 and not handle.math_mode & known["CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"]
    stream, workspace = machine.stream(handle.stream), handle.workspace
    if workspace is None:
        machine.uncaptured(stream)  # it would allocate one

    def factor(matrices, index, shape, flip):
        values = matrices.read(machine.memory, index, *shape).astype(summed)
        if tf32:
            values = (values.view(np.uint32) & 0xFFFFE000).view(np.float32)
        return values.T if flip else values

    @np.errstate(all="ignore")
    def run():
        for matrices in (a, b, c):
            machine.check_owner(handle.gpu, matrices.address, "cuBLAS")
            if matrices.address % dtype.itemsize:
                raise Misaligned(f"cuBLAS was given {matrices.address:#x} for {dtype}")
        if workspace:
            machine.check_owner(handle.gpu, workspace[0], "cuBLAS")
            machine.memory.poison(workspace[0], min(workspace[1], 4096))
        for index in range(batch):
            left, right = factor(a, index, shape_a, flip_a), factor(b, index, shape_b, flip_b)
            pieces = [slice(k // 2), slice(k // 2, k)] if reduced else [slice(k)]
            parts = [(left[:, piece] @ right[piece]).astype(dtype if reduced else summed) for piece in pieces]
            result = alpha * np.sum(parts, axis=0, dtype=summed)
            if beta:
                result += beta * c.read(machine.memory, index, m, n).astype(summed)
            c.write(machine.memory, index, result.astype(dtype))

    machine.enqueue(stream, run)
    machine.counts["products"] += 1
    machine.products.append(Product(wide, m, n, k, batch, dtype, tf32))


class _Matrices(NamedTuple):
    """Stored by columns. What lies between the columns is never touched."""

    address: int
    type: int
    leading: int
    stride: int

    @property
    def dtype(self):
        return np.dtype({constants()[f"CUDA_R_{name}"]: dtype for name, dtype in _STORED.items()}[self.type])

    def _runs(self, index, rows, columns):
        """The address and the bytes of each contiguous stretch."""
        size = self.dtype.itemsize
        if rows == self.leading:
            rows, columns = rows * columns, 1
        start = self.address + index * self.stride * size
        return [(start + column * self.leading * size, rows * size) for column in range(columns if rows else 0)]

    def read(self, memory, index, rows, columns):
        data = b"".join(memory.read(*run) for run in self._runs(index, rows, columns))
        return np.frombuffer(data, self.dtype).reshape(columns, rows).T

    def write(self, memory, index, values):
        data = values.T.tobytes()
        for place, (address, nbytes) in enumerate(self._runs(index, *values.shape)):
            memory.write(address, data[place * nbytes : (place + 1) * nbytes])


cublasGemmEx = partial(_gemm, False)
cublasGemmEx_64 = partial(_gemm, True)
cublasGemmStridedBatchedEx = partial(_batched, False)
cublasGemmStridedBatchedEx_64 = partial(_batched, True)
