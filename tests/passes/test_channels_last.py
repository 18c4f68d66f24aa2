"""What follows a convolution runs channels last, and gives the same values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.graphs import assert_compiles, lowered, normal, traced
from tracegrad import nn
from tracegrad.loops import index as ix
from tracegrad.loops.steps import Kernel

X, W = normal(2, 4, 6, 8), normal(12, 4, 3, 3)


def again(x, **options):
    return nn.conv(x, np.cos(np.arange(12.0 * x.shape[1] * 9)).reshape(12, -1, 3, 3) / 9, padding=1, **options)


def group_norm(x):
    groups = x.reshape(len(x), 3, -1, *x.shape[2:])
    return (groups - groups.mean((2, 3, 4), keepdims=True)).reshape(x.shape)


# Each takes images with a multiple of 12 channels, and gives such.
FOLLOWED = {
    "activation": lambda x: nn.relu(x) * np.arange(x.shape[1]).reshape(-1, 1, 1),
    "residual": lambda x: x[:, :12] + again(x),
    "strided": lambda x: again(x, stride=2),
    "max pool": lambda x: nn.pool(x, (3, 3), 2, padding=1),
    "mean pool": lambda x: nn.pool(x, (2, 2), mode="average_exc_pad", ceil_mode=True),
    "batch norm": lambda x: nn.batch_norm(x, np.ones(x.shape[1]), np.ones(x.shape[1]))[0],
    "over channels": lambda x: nn.softmax(x, 1),
    "squeeze and excite": lambda x: x * nn.sigmoid(x.mean((2, 3)))[:, :, None, None],
    "skip connection": lambda x: np.concatenate([x, np.sin(x)], 1),
    "upsample": lambda x: x.repeat(2, 3),
    "crop and pad": lambda x: np.pad(x[:, :, ::-1], ((0, 0), (0, 0), (1, 0), (0, 1))),
    "response norm": lambda x: nn.local_response_norm(x, 3),
}
OTHERS = {
    "group norm": group_norm,
    "shuffle channels": lambda x: x.reshape(len(x), 3, -1, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape),
    "batch into channels": lambda x: x.reshape(1, -1, *x.shape[2:]),
    "channels into batch": lambda x: x.reshape(-1, 12, *x.shape[2:]),
    "scramble": lambda x: x.reshape(len(x), -1, 4).swapaxes(1, 2).reshape(x.shape),
    "swap": lambda x: x.swapaxes(2, 3),
    "running sum": lambda x: np.cumsum(x, 1) / 4,
    "pick": lambda x: x[:, np.arange(12) * 5 % 12],
    "as a sequence": lambda x: np.tanh(x.reshape(*x.shape[:2], -1)).reshape(x.shape),
}
LAYERS = FOLLOWED | OTHERS


def network(names):
    def loss(x, w):
        x = nn.conv(x, w, padding=1)
        for name in names:
            x = LAYERS[name](x)
        return np.sum(np.sin(again(x)))

    return loss


@settings(max_examples=20)
@given(st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=4))
def test_random_networks(names):
    assert_compiles(traced(tg.value_and_grad(network(names), (0, 1)), X, W), [X, W], 1e-11)


@pytest.mark.parametrize("name", FOLLOWED)
def test_no_image_is_read_across_its_grain(name):
    graph = traced(tg.grad(network([name]), 1), X, W)
    kernels = [step if isinstance(step, Kernel) else step.epilogue for step in lowered(graph).steps]
    for nest in (nest for kernel in kernels for nest in kernel.nests if nest.variables):
        is_image = [buffer.size > W.size * 2 and buffer.data is None for buffer, _ in nest.accesses()]
        strides = {
            ix.stride(index, nest.variables[-1]) for on, (_, index) in zip(is_image, nest.accesses(), strict=True) if on
        }
        assert strides <= {0, 1}


@pytest.mark.parametrize(
    "after",
    [
        lambda y: nn.local_response_norm(y, 3, alpha=1.0),
        lambda y: nn.pool(y, (2, 1, 1)),
        lambda y: nn.pool(y, (3, 2, 2), 2, mode="l2"),
        lambda y: nn.extract_patches(y.mean(3), (2, 2), 2, dilation=2),
        lambda y: y[:0].reshape(0, 4, 5, 12),
    ],
)
def test_windows_along_the_channels_and_empty_reshapes(after):
    def layer(x, w):
        return after(nn.conv(x, w))

    for function in (layer, tg.grad(lambda x, w: np.sin(layer(x, w)).sum(), (0, 1))):
        assert_compiles(traced(function, X, W), [X, W], 1e-11)


def test_images_that_come_channels_last_stay_so():
    def f(x, w):
        return np.moveaxis(nn.conv(2 * np.moveaxis(x, 3, 1), w, stride=2, padding=1), 1, 3)

    x, w = normal(2, 20, 30, 16), normal(24, 16, 3, 3)
    assert_compiles(traced(f, x, w), [x, w], 1e-13)
    copy, _ = lowered(traced(f, x, w)).steps
    assert {ix.stride(index, nest.variables[-1]) for nest in copy.nests for _, index in nest.accesses()} == {1}
