"""The transpose of a strided depthwise convolution, as one formula."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, op_names, traced
from tests.nn import naive_convolution as naive
from tests.nn.test_convolution import arrays_for
from tracegrad import nn
from tracegrad.runtime.pipeline import optimize


def gradient(options, last=False):
    def by_image(x, w, y):
        y = np.moveaxis(y, -1, 1) if last else y
        return tg.vjp(lambda x: nn.conv(x, w, **options), x)[1](y)[0]

    return by_image


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("sides", "window", "stride", "padding"),
    [
        ((10, 18), (3, 3), (2, 2), ((1, 1), (1, 1))),
        ((9, 12), (3, 4), (2, 3), ((0, 1), (3, 0))),
        ((7, 11), (2, 1), (1, 4), ((2, 0), (0, 0))),
        ((21,), (7,), (2,), ((3, 3),)),
    ],
)
def test_results(sides, window, stride, padding, last):
    options = naive.plain(len(sides), groups=9) | {"stride": stride, "padding": padding}
    x, w, y = arrays_for((2, 9, *sides), (9, 1, *window), options)
    f, arrays = gradient(options, last), (x, w, np.moveaxis(y, 1, -1).copy() if last else y)
    assert "update" not in op_names(optimize(traced(f, *arrays)))
    assert_agree([tg.jit(f)(*arrays)], [naive.conv_and_gradients(x, w, y, **options)[1]], 1e-14)


def test_an_infinity_stays_within_its_window():
    options = naive.plain(2, 1, groups=2) | {"stride": (2, 2)}
    x, w, y = arrays_for((1, 2, 8, 8), (2, 1, 3, 3), options)
    y[0, 1, 2, 1] = np.inf
    reached = np.zeros(x.shape, bool)
    reached[0, 1, 3:6, 1:4] = True
    np.testing.assert_array_equal(~np.isfinite(tg.jit(gradient(options))(x, w, y)), reached)
