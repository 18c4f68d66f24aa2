"""Activations at their edges. Ordinary values and derivatives are in tests/ops/table/."""

import mpmath
import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import BFLOAT16
from tracegrad import nn

inf, nan = np.inf, np.nan
LIMITS = {
    nn.relu: ([0, inf], [0, 1]),
    nn.leaky_relu: ([-inf, inf], [0.01, 1]),
    nn.elu: ([-1, inf], [0, 1]),
    nn.silu: ([0, inf], [0, 1]),
    nn.gelu: ([0, inf], [0, 1]),
    nn.sigmoid: ([0, 1], [0, 0]),
    nn.hard_sigmoid: ([0, 1], [0, 0]),
    nn.log_sigmoid: ([-inf, 0], [1, 0]),
    nn.softplus: ([0, inf], [0, 1]),
}


def slope(activation):
    return tg.grad(lambda x: activation(x).sum())


@pytest.mark.parametrize("activation", LIMITS, ids=lambda f: f.__name__)
def test_limits(activation):
    values, slopes = LIMITS[activation]
    np.testing.assert_array_equal(activation(np.array([-inf, inf, nan])), [*values, nan])
    for size in (1e3, 1e30, inf):
        ends = np.float32([-size, size])
        np.testing.assert_allclose(slope(activation)(ends), slopes, rtol=1e-6)
        np.testing.assert_allclose(tg.Rop(activation, ends, np.ones(2)), slopes, rtol=1e-6)


@pytest.mark.parametrize("activation", [*LIMITS, nn.softmax, nn.log_softmax], ids=lambda f: f.__name__)
def test_plain_operands_and_dtypes(activation):
    want = activation(np.array([-1.0, 2.0]))
    assert type(want) is np.ndarray
    np.testing.assert_array_equal(activation([-1, 2]), want)
    for dtype in (np.float16, BFLOAT16, np.float32):
        got = activation(np.array([-1, 2], dtype))
        assert got.dtype == dtype
        np.testing.assert_allclose(got.astype(float), want, rtol=1e-2)


def test_relu_is_flat_at_zero():
    assert tg.grad(nn.relu)(0.0) == 0


@pytest.mark.parametrize("mode", ["interpret", "compile"])
@pytest.mark.parametrize("approximate", [True, False])
def test_gelu_is_accurate_in_the_negative_tail(approximate, mode):
    def exact(x):
        inner = mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)
        return x * ((1 + mpmath.tanh(inner)) / 2 if approximate else mpmath.ncdf(x))

    def gelu(x):
        return nn.gelu(x, approximate)

    x = np.array([-15.0, -9, -6, -3])
    values, slopes = tg.jit(lambda x: (gelu(x), slope(gelu)(x)), mode=mode)(x)
    with mpmath.workdps(200):
        np.testing.assert_allclose(values, [float(exact(mpmath.mpf(each))) for each in x], rtol=1e-12)
        np.testing.assert_allclose(slopes, [float(mpmath.diff(exact, each)) for each in x], rtol=1e-12)
