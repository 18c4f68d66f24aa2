"""A gradient by the image costs no more than the layer does, even if the window is much longer than the result."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, lowered, normal, traced
from tests.nn import naive_convolution as naive
from tracegrad import nn
from tracegrad.loops.steps import Contraction, Kernel


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((2, 9, 7, 7), (10, 9, 7, 7), {}),
        ((2, 1, 12, 16), (10, 1, 3, 16), {}),
        ((2, 9, 8, 8), (10, 9, 7, 7), {}),
        (
            (2, 6, 11, 9),
            (10, 3, 9, 4),
            {"groups": 2, "stride": (2, 1), "dilation": (1, 3), "padding": ((0, 1), (1, 1))},
        ),
    ],
)
def test_a_transposed_convolution_multiplies_little_padding(image, filters, options):
    options = naive.plain(2) | options
    x, w, slopes = normal(*image), normal(*filters), normal(*naive.output_shape(image, filters, **options))

    def by_image(w, slopes):
        return tg.vjp(lambda x: nn.conv(x, w, **options), x)[1](slopes)[0]

    assert_agree([tg.jit(by_image)(w, slopes)], [naive.conv_and_gradients(x, w, slopes, **options)[1]], 1e-13)
    graph = traced(lambda x, w, slopes: tg.vjp(lambda x: nn.conv(x, w, **options), x)[1](slopes), x, w, slopes)
    products = [step.result.size * step.depth for step in lowered(graph).steps if isinstance(step, Contraction)]
    assert 0 < sum(products) <= 1.5 * slopes.size * w[0].size


@pytest.mark.parametrize(("length", "stride"), [(200, 1), (202, 1), (205, 2)])
def test_a_few_long_windows_are_added_up_window_by_window(length, stride):
    x, gradient = normal(3, length), tg.grad(lambda x: np.sum(nn.pool(x, (200,), stride, mode="sum") ** 2))
    expected = np.zeros_like(x)
    for start in range(0, length - 199, stride):
        expected[:, start : start + 200] += 2 * x[:, start : start + 200].sum(1, keepdims=True)
    assert_agree([tg.jit(gradient)(x)], [expected], 1e-13)
    nests = [nest for step in lowered(traced(gradient, x)).steps if isinstance(step, Kernel) for nest in step.nests]
    assert max(nest.elements for nest in nests) <= 3 * x.size
