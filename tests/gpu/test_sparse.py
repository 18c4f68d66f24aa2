"""Sparse values on the GPU. A trip to the host would warn, and so fail these tests."""

import numpy as np
import pytest
import scipy.sparse as sp

import tracegrad as tg
from tests.sparse.matrices import close, holey, normal, with_indices

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("error", "ignore:this computes float64")]
A = holey(11, 23)


@pytest.mark.parametrize(
    ("width", "dtype", "index", "deterministic"),
    [(1, "f8", "i4", False), (9, "f4", "i8", False), (3, "f8", "i4", True)],
)
def test_products(width, dtype, index, deterministic):
    f = tg.jit(lambda a, x, y: (a @ x, a.T @ y, tg.sparse.sampled_dot(a, y, x.T)), device="cuda")
    x, y = normal(23, width).astype(dtype), normal(11, width).astype(dtype)
    with tg.config(deterministic=deterministic):
        for a in (A.astype(dtype), 0 * A.astype(dtype)):
            matrix = with_indices(sp.csr_array(a), index)
            by_rows, by_columns, sampled = f(matrix, x, y)
            tolerance = 100 * np.finfo(dtype).eps
            close(by_rows, a @ x, tolerance), close(by_columns, a.T @ y, tolerance)
            close(sampled.to_scipy(), y @ x.T * (a != 0), tolerance)
        assert ("atom.global.add" in f.lower(matrix, x, y).ptx()) != deterministic
    assert f.cache_info().compiles == 1


def test_a_matrix_stays_on_the_device():
    a, x = tg.device_put((sp.csc_matrix(A), normal(23)))
    assert isinstance(a, tg.sparse.Compressed) and isinstance(a.data, tg.DeviceArray)
    gradient = tg.jit(tg.grad(lambda a: np.sin(a @ x).sum()))(a)
    back = tg.device_put(gradient, "cpu")
    assert type(back) is sp.csc_matrix
    close(back, np.outer(np.cos(A @ normal(23)), normal(23)) * (A != 0))
    close(a @ x, A @ normal(23))


def test_operations_on_patterns():
    a, b = A[:4, :5], holey(4, 5, seed=1)
    found = tg.jit(lambda a, b: (a + b)[1:] @ b.T, device="cuda")(sp.csr_array(a), sp.csr_array(b))
    close(found.to_scipy(), (a + b)[1:] @ b.T)
