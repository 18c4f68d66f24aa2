"""neon's scalar functions in their tails, and its output sizes."""

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracegrad as tg
from tests.nn.test_binary import FLOATS
from tests.nn.test_detection import QUICK

FORMULAS = {tg.nn.sig2: lambda x: 1 / (1 + 2**-x), tg.nn.tanh2: lambda x: (4**x - 1) / (4**x + 1)}


@pytest.mark.parametrize("function", FORMULAS)
@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 55), (np.float64, 480)])
def test_values_and_derivatives_keep_their_relative_accuracy(function, dtype, far):
    x, f = np.array([-far, -20, -0.7, 1, 20, far], dtype), function
    for order, ulps in enumerate([4, 2 * far, 2 * far]):
        with mpmath.workdps(400):
            want = [float(mpmath.diff(FORMULAS[function], mpmath.mpf(float(v)), order)) for v in x]
        np.testing.assert_allclose(tg.jit(tg.vmap(f))(x), want, ulps * np.finfo(dtype).eps)
        f = tg.grad(f)


@pytest.mark.parametrize("dtype", FLOATS)
def test_limits(dtype):
    x, edge = np.array([-np.inf, -6e4, 0, np.inf, np.nan], dtype), 1 / (1 + np.exp(6))
    for function, values, slopes in [
        (tg.nn.sig2, [0, 0, 0.5, 1], [0, 0, np.log(2) / 4, 0]),
        (tg.nn.tanh2, [-1, -1, 0, 1], [0, 0, np.log(2), 0]),
        (tg.nn.safelog, [-50, -50, -50, np.inf], [0, 0, 0, 0]),
        (tg.nn.ultra_fast_sigmoid, [edge, edge, 0.5, 1 - edge], [0, 0, 0.375, 0]),
    ]:
        y, slope = tg.jit(tg.vmap(tg.value_and_grad(function)))(x)
        assert y.dtype == slope.dtype == dtype
        np.testing.assert_allclose(y.astype(float), [*values, np.nan], 2**-8)
        np.testing.assert_allclose(slope[:-1].astype(float), slopes, 2**-8)


@QUICK
@given(st.integers(7, 30), st.integers(1, 4), st.integers(1, 4), st.integers(0, 3), st.integers(1, 2))
def test_output_dim(size, window, stride, padding, dilation):
    options, span = {"stride": stride, "padding": padding, "dilation": dilation}, (window - 1) * dilation + 1
    starts = list(range(-padding, size + padding - span + 1, stride))
    assert tg.nn.output_dim(size, window, **options) == len(starts)
    if starts[-1] + span < size + padding:
        starts.append(starts[-1] + stride)
    assert tg.nn.output_dim(size, window, **options, caffe_pooling=True) == len(starts) - (
        padding > 0 and starts[-1] >= size
    )


def test_impossible_output_dims():
    with pytest.raises(ValueError, match="spans 5 does not fit into an axis of size 4"):
        tg.nn.output_dim(4, 3, dilation=2)
    with pytest.raises(ValueError, match="stride must be at least 1"):
        tg.nn.output_dim(4, 3, stride=0)
