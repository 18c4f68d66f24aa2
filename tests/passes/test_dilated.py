"""Dilated convolutions by way of Winograd's algorithm."""

import numpy as np
import pytest

import tracegrad as tg
from tests.codegen_cpu.test_contraction import methods
from tests.graphs import assert_agree
from tests.nn import naive_convolution as naive
from tests.nn.test_convolution import arrays_for, with_gradients


@pytest.mark.parametrize(
    ("sides", "dilation", "padding", "taken"),
    [
        ((10, 9), (2, 3), ((2, 2), (3, 3)), {"output", "filters"}),
        ((7, 15), (1, 2), ((0, 1), (3, 1)), {"output", None}),  # the small images are not all one size
        ((5, 5), (4, 4), ((4, 4), (4, 4)), {None}),  # most of them would be padding
    ],
)
def test_results(sides, dilation, padding, taken):
    options = naive.plain(2) | {"dilation": dilation, "padding": padding}
    f, arrays = with_gradients(algo="winograd", **options), arrays_for((2, 16, *sides), (17, 16, 3, 3), options)
    assert {*methods(f, *arrays)} == taken
    assert_agree(tg.jit(f)(*arrays), naive.conv_and_gradients(*arrays, **options), 1e-14)


def test_the_batch_may_have_a_run_time_size():
    options = naive.plain(2, 2) | {"dilation": (2, 2)}
    f = tg.jit(with_gradients(algo="winograd", **options), dynamic={"x": (0,), "cotangent": (0,)})
    for batch in (2, 0, 1):
        arrays = arrays_for((batch, 16, 6, 8), (16, 16, 3, 3), options, np.float64)
        assert_agree(f(*arrays), naive.conv_and_gradients(*arrays, **options), 1e-14)
    assert f.cache_info().compiles == 1
