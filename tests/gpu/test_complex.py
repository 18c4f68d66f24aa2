"""Complex arrays on the GPU."""

import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.compare import assert_like_cpu, assert_near

pytestmark = pytest.mark.usefixtures("gpu")
rng = np.random.default_rng(0)
A = (rng.normal(size=(12, 12)) + 1j * rng.normal(size=(12, 12))).astype(np.complex64)


@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_products_and_loops(dynamic):
    def function(a, c):
        final, _ = tg.scan(lambda state, row: (state * c + row, None), a[0], a)
        return np.exp(a) / (a + 3), a @ a.conj().T, a.sum(), final, a, tg.grad(lambda z: abs(z).sum())(a)

    assert_like_cpu(function, A, 0.5j, dynamic=dynamic)


def test_device_arrays():
    z = tg.device_put(A)
    assert_near((z * 1j + z.real).conj(), (A * 1j + A.real).conj())
    assert complex(z[0, 1]) == A[0, 1]
    assert_near(np.from_dlpack(z, device="cpu"), A)


@pytest.mark.filterwarnings("ignore:this runs on the host")
def test_a_trip_to_the_host():
    assert_like_cpu(lambda a: np.linalg.cholesky(a @ a.conj().T + np.eye(12, dtype=np.float32)) * 1j, A)
