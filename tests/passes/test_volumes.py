"""3-D convolutions by way of Winograd's 2-D algorithm."""

import numpy as np
import pytest

import tracegrad as tg
from tests.codegen_cpu.test_contraction import methods
from tests.graphs import assert_agree
from tests.nn import naive_convolution as naive
from tests.nn.test_convolution import arrays_for, with_gradients


@pytest.mark.parametrize(
    ("depth", "options"),
    [
        (3, naive.plain(3, 1)),
        (2, {"stride": (2, 1, 1), "padding": ((0, 1), (2, 0), (0, 0)), "dilation": (3, 1, 1)}),
    ],
)
def test_the_planes_under_a_window_become_channels(depth, options):
    arrays = arrays_for((2, 9, 7, 5, 6), (17, 9, depth, 3, 3), options)
    f = with_gradients(algo="winograd", **options)
    assert {"output", "filters"} <= {*methods(f, *arrays)}
    assert_agree(tg.jit(f)(*arrays), naive.conv_and_gradients(*arrays, **options), 1e-14)


def test_the_number_of_planes_may_be_a_run_time_size():
    f = tg.jit(with_gradients(algo="winograd"), dynamic={"x": (0, 2), "cotangent": (0, 2)})
    for batch, planes in [(2, 4), (0, 3), (1, 6)]:
        arrays = arrays_for((batch, 6, planes, 4, 7), (16, 6, 3, 3, 3), naive.plain(3))
        assert_agree(f(*arrays), naive.conv_and_gradients(*arrays, **naive.plain(3)), 1e-14)
    assert f.cache_info().compiles == 1


def test_a_stride_within_the_planes_keeps_the_direct_sum():
    options = naive.plain(3) | {"stride": (1, 1, 2)}
    arrays = arrays_for((1, 16, 4, 8, 9), (16, 16, 3, 3, 3), options, np.float32)
    assert not any(methods(with_gradients(algo="winograd", **options), *arrays))
