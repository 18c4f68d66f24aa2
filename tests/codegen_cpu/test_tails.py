"""The elements after a loop's last whole step, wherever a task or a product's block ends."""

import numpy as np
import pytest

import tracegrad as tg
from tests.nn import naive_convolution as naive
from tracegrad import nn


def small_integers(dtype, *shape):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("left_over", [0, 1, 8, 20, 33])
def test_only_the_last_task_has_a_tail(left_over):
    def f(x):
        return x * 2 + 1, (x * x).sum()

    x = small_integers(np.float32, (1 << 17) + left_over)
    for got, wanted in zip(tg.jit(f)(x), f(x), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(("dtype", "columns"), [("f4", 5), ("f4", 1100), ("f4", 1112), ("f8", 1027)])
def test_only_the_last_block_of_a_product_has_a_tail(dtype, columns):
    def f(a, b, bias):
        return np.maximum(a @ b + bias, 0)

    arrays = small_integers(dtype, 500, 40), small_integers(dtype, 40, columns), small_integers(dtype, columns)
    np.testing.assert_array_equal(tg.jit(f)(*arrays), f(*arrays))


@pytest.mark.parametrize(
    ("algo", "filters", "groups"), [("direct", 150, 1), ("direct", 128, 2), ("direct", 42, 2), ("winograd", 150, 1)]
)
def test_blocks_of_a_convolution_start_where_its_epilogue_expects(algo, filters, groups):
    def f(x, w):
        return 2 * np.moveaxis(nn.conv(x, w, groups=groups, algo=algo), 1, 3) + 1

    x, w = small_integers("f4", 2, 32, 8, 8), small_integers("f4", filters, 32 // groups, 3, 3)
    y, *_ = naive.conv_and_gradients(x, w, np.zeros((2, filters, 6, 6)), **{**naive.plain(2), "groups": groups})
    jitted = tg.jit(f)
    assert "@epilogue" in str(jitted.lower(x, w).llvm_ir())
    np.testing.assert_array_equal(np.rint(jitted(x, w)), 2 * np.moveaxis(y, 1, 3) + 1)


@pytest.mark.parametrize("dtype", ["i1", "u2"])
def test_narrow_elements_in_rows_of_any_length(dtype):
    def f(x):
        return x[:, ::-1] + x[:, :1], np.pad(x, ((0, 0), (3, 2))) > 0

    jitted = tg.jit(f, dynamic=True)
    for length in (2, 7, 16, 31, 32, 33, 150):
        x = small_integers(dtype, 3, length)
        for got, wanted in zip(jitted(x), f(x), strict=True):
            np.testing.assert_array_equal(got, wanted)
