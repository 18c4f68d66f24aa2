import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.compare import assert_near


@pytest.mark.usefixtures("gpu")
def test_a_transform_is_a_declared_trip_to_the_host():
    def energy(x):
        return np.sum(np.fft.irfft(np.fft.fft(x * 1j, axis=0), x.shape[1]) ** 2)

    function = tg.jit(tg.value_and_grad(energy), device="cuda", dynamic=True)
    x, y = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in [(5, 6), (7, 9)])
    with pytest.warns(RuntimeWarning, match="runs on the host"):
        assert_near(function(x), tg.value_and_grad(energy)(x))
    assert_near(function(y), tg.value_and_grad(energy)(y))
