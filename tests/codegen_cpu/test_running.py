"""Running sums and recurrences, whose last value stays in a register, keep NumPy's order and so its bits."""

import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_compiles, lowered, normal, traced


def running(x):
    along = [f(x, axis) for axis in range(x.ndim) for f in (np.cumsum, np.maximum.accumulate)]
    return [*along, np.cumsum(x[..., ::-1], -1)[..., ::-1], np.cumprod(x.T, -1), np.logical_or.accumulate(x > 3, -1)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(0,), (1,), (40_001,), (3, 0), (300, 1), (300, 131), (9, 5, 7)])
def test_every_shape(shape, dynamic):
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    np.testing.assert_equal(tg.jit(running, dynamic=dynamic)(x), running(x))


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", ml_dtypes.bfloat16])
def test_every_step_rounds_or_wraps_as_numpy_does(dtype):
    x = np.random.default_rng(0).integers(0, 100, (2, 500)).astype(dtype)

    def f(x):
        return np.cumsum(x, 1, dtype=x.dtype), np.maximum.accumulate(x, 1)

    np.testing.assert_equal(tg.jit(f)(x), tg.jit(f, mode="interpret")(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.cumsum(x, 1),
        lambda x: np.cumprod(x[:, ::-1], 1),
        lambda x: np.pad(np.sqrt(abs(x)), ((0, 0), (2, 1))),
        lambda x: np.concatenate([np.sqrt(abs(x)), 1 / x], 1),
    ],
)
def test_a_guard_keeps_a_load_in_its_row(function):
    x = normal(300, 131)
    (kernel,) = lowered(traced(function, x)).steps
    assert kernel.rows == 300
    assert_compiles(traced(function, x), [x])
