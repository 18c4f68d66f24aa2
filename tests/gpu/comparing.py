"""What the tests of the GPU's runtime share."""

import numpy as np
import pytest

import tracegrad as tg


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def assert_on_gpu(found, expected, device="cuda:0", rtol=1e-5):
    """The tree `found` has device arrays with the dtypes, shapes and values of the host arrays in `expected`."""
    assert tg.tree.flatten(found)[1] == tg.tree.flatten(expected)[1]
    for x, y in zip(tg.tree.leaves(found), map(np.asarray, tg.tree.leaves(expected)), strict=True):
        assert (type(x), x.device, x.dtype, x.shape) == (tg.DeviceArray, device, y.dtype, y.shape)
        np.testing.assert_allclose(np.asarray(x).astype(float), y.astype(float), rtol=rtol, atol=rtol)


def agree(f, *args, **options):
    """Compares `f` on the GPU with `f` on NumPy arrays, and gives the jitted function."""
    jitted = tg.jit(f, device="cuda", **options)
    assert_on_gpu(jitted(*tg.device_put(args)), f(*args))
    return jitted


def spent(gpu, f, *args):
    """What a call adds to the simulated machine's counts."""
    before = gpu.counts.copy()
    f(*args)
    return gpu.counts - before


on_gpu = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:this computes float64")]
