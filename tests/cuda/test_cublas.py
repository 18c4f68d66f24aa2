import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

from tests.cuda.helpers import get, put
from tracegrad.cuda import cublas
from tracegrad.cuda.cublas import Matrix, matmul
from tracegrad.cuda.devices import devices
from tracegrad.cuda.driver import CudaError, Unavailable
from tracegrad.cuda.graphs import capture
from tracegrad.cuda.streams import Stream

DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


class Operand:
    """A stack of matrices on the device, amid padding that is NaN."""

    def __init__(self, stream, values, by_columns=False, padding=0):
        batch, rows, columns = self.shape = values.shape
        step = (rows if by_columns else columns) + padding
        batch_stride = step * (columns if by_columns else rows) + padding
        self.strides = (batch_stride * (batch > 1), *((1, step) if by_columns else (step, 1)))
        self.storage = np.full(padding + batch * batch_stride, np.nan, values.dtype)
        self.padding = padding
        self.view(self.storage)[...] = values
        self.block = put(stream, self.storage)
        self.matrix = Matrix(self.block.address + padding * values.itemsize, *self.strides[1:], self.strides[0])

    def view(self, storage):
        bits = storage[self.padding :].view(f"u{storage.itemsize}")
        return as_strided(bits, self.shape, [stride * bits.itemsize for stride in self.strides]).view(storage.dtype)

    def read(self, stream):
        storage = get(stream, self.block, self.storage.dtype)
        values = self.view(storage).copy()
        self.view(storage)[...] = np.nan
        assert np.isnan(storage).all(), "the padding was written"
        return values


def multiply(stream, a, b, by_columns=(False,) * 3, padding=0, **options):
    (_, m, k), n, batch = a.shape, b.shape[2], np.broadcast_shapes(len(a), len(b))[0]
    stacks = np.full((batch, m, n), np.nan, a.dtype), a, b
    operands = [Operand(stream, stack, flag, padding) for stack, flag in zip(stacks, by_columns, strict=True)]
    matmul(stream, a.dtype, *(operand.matrix for operand in operands), m, n, k, batch, **options)
    return operands[0].read(stream).astype(float)


def small_integers(*shapes, dtype=np.float32):
    """Their products are exact in every type."""
    return [np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batches", [(1, 1), (3, 3), (1, 2), (2, 1)])
def test_every_layout(stream, dtype, batches):
    a, b = small_integers((batches[0], 3, 5), (batches[1], 5, 4), dtype=dtype)
    for *by_columns, padding in itertools.product([False, True], [False, True], [False, True], [0, 3]):
        assert_array_equal(multiply(stream, a, b, by_columns, padding), a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("batch", [0, 1, 2])
@pytest.mark.parametrize("padding", [0, 1])
def test_sizes_of_zero_and_one(stream, batch, padding):
    for m, n, k, flag in itertools.product([0, 1, 3], [0, 1, 2], [0, 1, 4], [False, True]):
        a, b = small_integers((batch, m, k), (batch, k, n))
        assert_array_equal(multiply(stream, a, b, (flag, not flag, flag), padding), a @ b)


@pytest.mark.parametrize("meaningless", [0, 1, -7, 2**40])
def test_the_stride_of_an_axis_of_one_means_nothing(stream, meaningless):
    x, y = put(stream, np.arange(6.0)), put(stream, np.zeros(1))
    row, column = Matrix(x.address, meaningless, 2, meaningless), Matrix(x.address, 1, meaningless)
    matmul(stream, float, Matrix(y.address, meaningless, meaningless), row, column, 1, 1, 3)
    assert get(stream, y, float) == [0 * 0 + 2 * 1 + 4 * 2]


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 2048), (ml_dtypes.bfloat16, 256)])
def test_half_precision_is_summed_in_single(stream, dtype, large):
    a = np.array([[[large, 1, -large, 0]]], dtype)
    assert multiply(stream, a, np.ones((1, 4, 1), dtype)) == 1


def test_tf32_only_when_allowed(gpu, stream):
    a, b = np.full((1, 128, 128), 1 + 2**-20, np.float32), np.eye(128, dtype=np.float32)[None]
    assert_array_equal(multiply(stream, a, b), a)
    assert_array_equal(multiply(stream, a.astype(float), b.astype(float), allow_tf32=True), a)
    rounded = multiply(stream, a, b, allow_tf32=True)
    assert (rounded == 1).all() or (not gpu.simulated and (rounded == a).all())  # a GPU need not use it


@pytest.mark.simulated
@pytest.mark.parametrize("sizes", [(2**31, 2, 3, 1), (2, 3, 2**32 + 5, 4), (2, 3, 4, 2**31), (2**31 - 1, 2, 3, 1)])
def test_sizes_beyond_32_bits(gpu, stream, sizes):
    m, n, k, batch = sizes
    with capture(stream):  # never launched, since no such memory exists
        matmul(stream, "f4", Matrix(256, n, 1), Matrix(256, k, 1), Matrix(256, n, 1), *sizes)
    assert gpu.products[0][:5] == (max(sizes) >= 2**31, n, m, k, batch)


def test_threads_and_streams_share_a_handle(stream):
    def check(seed):
        a, b = small_integers((1, 3, seed), (1, seed, 2))
        assert_array_equal(multiply(Stream(stream.device), a, b), a @ b)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(1, 13)))


@pytest.mark.simulated
def test_each_device_has_one_handle(gpu):
    a, b = small_integers((1, 3, 2), (1, 2, 4))
    for device in devices() * 2:
        assert_array_equal(multiply(device.stream, a, b), a @ b)
    assert gpu.live("Handle") == 2


def test_wrong_operands(stream):
    fine = Matrix(256, 2, 1)
    with pytest.raises(TypeError, match="not int32"):
        matmul(stream, np.int32, fine, fine, fine, 2, 2, 2)
    for strides in [(4, 2), (1, 1), (0, 1), (-2, 1), (2, 1, -4)]:
        with pytest.raises(ValueError, match="stride"):
            matmul(stream, float, fine, Matrix(256, *strides), fine, 2, 2, 2, batch=2)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("call", "status", "times", "error"),
    [
        ("cublasCreate_v2", "ALLOC_FAILED", 2, MemoryError),
        ("cublasCreate_v2", "NOT_INITIALIZED", 2, Unavailable),
        ("cublasGemmEx", "EXECUTION_FAILED", 1, CudaError),
    ],
)
def test_failures_pass(gpu, stream, call, status, times, error):
    a, b = small_integers((1, 3, 2), (1, 2, 4))
    gpu.fail(call, status, times)
    with pytest.raises(error, match="CUDA"):
        multiply(stream, a, b)
    assert_array_equal(multiply(stream, a, b), a @ b)


def test_the_real_library_is_found_and_has_our_functions():
    set_mode = cublas.Library(cublas._open_library()).functions["SetMathMode"]
    assert cublas.STATUSES[set_mode(None, 0)] == "CUBLAS_STATUS_NOT_INITIALIZED"


def test_a_missing_or_old_library(monkeypatch):
    def missing(name):
        raise RuntimeError(f"no {name}")

    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", missing)
    with pytest.raises(Unavailable, match="cuBLAS was not found: pip install"):
        cublas._open_library()
    with pytest.raises(Unavailable, match="too old, and lacks cublasCreate_v2: pip install"):
        cublas.Library(ctypes.CDLL("libm.so.6"))
