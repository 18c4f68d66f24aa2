"""Theano's defaults, argument orders and checks. The layers themselves are tested under tests/nn/."""

import numpy as np
import pytest
import scipy.signal
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.nn import naive_layers as naive
from tests.nn.naive_layers import normal
from tests.numpy.compare import assert_same
from tracegrad import dnn

X, W, GAMMA = normal(2, 3, 5, 6), normal(4, 3, 2, 3), normal(1, 3, 1, 1)
Y = normal(2, 4, 4, 4)
FAMILIES = {
    2: (dnn.dnn_conv, dnn.dnn_gradinput, dnn.dnn_gradweight),
    3: (dnn.dnn_conv3d, dnn.dnn_gradinput3d, dnn.dnn_gradweight3d),
}


@settings(max_examples=30)
@given(st.sampled_from([2, 3]), st.integers(1, 2), st.sampled_from(["conv", "cross"]), st.data())
def test_convolution_and_its_two_gradients(rank, groups, conv_mode, data):
    window, stride, dilation = (np.array(data.draw(st.tuples(*[st.integers(1, most)] * rank))) for most in (3, 3, 2))
    border = data.draw(st.sampled_from(["valid", "full", "half", 1, (2, 0, 1)[:rank]]))
    reach = (window - 1) * dilation + 1
    margins = np.broadcast_to({"valid": 0, "full": reach - 1, "half": reach // 2}.get(border, border), rank)
    x, w = normal(2, 2 * groups, *(reach + 2)), normal(3 * groups, 2, *window)
    parts = naive.patches(x, window, stride, [(m, m) for m in margins], dilation)
    taps = (np.flip(w, range(2, w.ndim)) if conv_mode == "conv" else w).reshape(groups, 3, 2, -1)
    want = np.einsum("ngcpt,goct->ngop", parts.reshape(2, groups, 2, -1, taps.shape[-1]), taps)
    forward, by_image, by_kernels = FAMILIES[rank]
    options = (border, tuple(stride), tuple(dilation), conv_mode, None, None, groups)
    y, pullback = tg.vjp(lambda x, w: forward(x, w, *options), x, w)
    assert_same(y, want.reshape(2, 3 * groups, *parts.shape[2 : 2 + rank]))
    assert_same((by_image(w, y, x.shape, *options), by_kernels(x, y, w.shape, *options)), pullback(y))


def test_the_default_is_a_true_convolution():
    assert_same(tg.jit(dnn.dnn_conv)(X, W)[1, 2], scipy.signal.convolve(X[1], W[2, ::-1], "valid")[0])


def test_gradients_take_run_time_shapes():
    def both(x, w, y):
        return dnn.dnn_gradinput(w, y, x.shape), dnn.dnn_gradweight(x, y, w.shape)

    assert_same(tg.jit(both, dynamic=True)(X, W, Y), tg.vjp(dnn.dnn_conv, X, W)[1](Y))


def test_alpha_and_beta():
    y, blend = dnn.dnn_conv(X, W), tg.jit(lambda a, b, out: dnn.dnn_conv(X, W, alpha=a, beta=b, out=out))
    assert_same(blend(2.0, -0.5, Y), 2 * y - 0.5 * Y)
    assert_same(blend(2.0, 0.0, Y * np.nan), 2 * y)
    assert_same(dnn.dnn_conv(X, W, out=Y * np.nan), y)
    assert_same(dnn.dnn_gradweight(X, Y, W.shape, beta=1, out=W), dnn.dnn_gradweight(X, Y, W.shape) + W)
    assert dnn.dnn_conv(np.float32(X), np.float32(W), alpha=np.float64(2)).dtype == np.float32


def test_an_algo_is_for_its_own_direction():
    calls = [
        lambda: dnn.dnn_gradinput(W, Y, X.shape, algo="fft"),
        lambda: dnn.dnn_gradweight(X, Y, W.shape, algo="fft"),
        lambda: dnn.dnn_conv(X, W, algo="fft"),
    ]
    for role, call in enumerate(calls):
        (sliding,) = (node.params["sliding"] for node in tg.jit(call).lower().graph.nodes if "sliding" in node.params)
        assert sliding.algos == tuple("fft" if i == role else None for i in range(3))


@pytest.mark.parametrize("mode", ["max", "max_deterministic", "sum", "average_inc_pad", "average_exc_pad"])
def test_pooling_has_stride_one_by_default(mode):
    own = mode.removesuffix("_deterministic")
    assert_same(dnn.dnn_pool(X, (2, 3), mode=mode), naive.pool(X, (2, 3), (1, 1), [(0, 0)] * 2, own))
    found = dnn.dnn_pool(X[None], (2, 2, 3), (1, 2, 2), mode, (0, 1, 1))
    assert_same(found, naive.pool(X[None], (2, 2, 3), (1, 2, 2), [(0, 0), (1, 1), (1, 1)], own))


def test_softmax():
    assert_same(dnn.dnn_softmax(X), scipy.special.softmax(X, 1))
    assert_same(dnn.dnn_softmax(1000 * X, "fast", "instance"), scipy.special.softmax(1000 * X, (1, 2, 3)))
    assert_same(dnn.dnn_softmax(X, "log"), scipy.special.log_softmax(X, 1))


@pytest.mark.parametrize(("options", "axes"), [({}, (0,)), ({"mode": "spatial"}, (0, 2, 3))])
def test_batch_normalization(options, axes):
    mean, variance, unbiased = X.mean(axes, keepdims=True), *(X.var(axes, ddof=i, keepdims=True) for i in (0, 1))
    gamma, beta, old = (normal(*mean.shape, seed=seed) for seed in range(3))
    invstd = (variance + 1e-4) ** -0.5
    want = ((X - mean) * invstd * gamma + beta, mean, invstd, 0.9 * old + 0.1 * mean, 0.9 * old**2 + 0.1 * unbiased)
    assert_same(dnn.dnn_batch_normalization_train(X, gamma, beta, **options), want[:3])
    train = tg.jit(dnn.dnn_batch_normalization_train)
    assert_same(train(X, gamma, beta, **options, epsilon=1e-4, running_mean=old, running_var=old**2), want)
    assert_same(dnn.dnn_batch_normalization_test(X, gamma, beta, mean, variance, **options), want[0])
    assert train(np.float16(X), np.float32(gamma), np.float32(beta), **options)[0].dtype == np.float16


def test_the_spatial_transformer_rounds_sizes_up():
    theta = 0.6 * normal(2, 2, 3)
    assert_same(dnn.dnn_spatialtf(X, theta), naive.grid_sample(X, naive.affine_grid(theta, (5, 6))))
    assert_same(tg.jit(dnn.dnn_spatialtf)(X, theta, 2, 0.5), naive.grid_sample(X, naive.affine_grid(theta, (3, 12))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dnn.dnn_conv(X, W, conv_mode="flip"), "'conv', 'cross', not 'flip'"),
        (lambda: dnn.dnn_conv3d(X, W), "3-D convolution has images and kernels of 5 axes"),
        (lambda: dnn.dnn_conv(X, W, algo="quick"), "not 'quick'"),
        (lambda: dnn.dnn_conv(X, W, beta=1), "was not given"),
        (lambda: dnn.dnn_conv(X, W, beta=1, out=X), r"out must have shape \(2, 4, 4, 4\)"),
        (lambda: dnn.dnn_gradinput(W, Y, (2, 3, 6, 6)), r"topgrad .* must have shape \(2, 4, 5, 4\)"),
        (lambda: dnn.dnn_gradweight(X, Y, (4, 2, 2, 3)), "have 3 channels"),
        (lambda: dnn.dnn_gradweight(X, Y, (4, 3, -2, 3)), "negative"),
        (lambda: dnn.dnn_pool(X, (2, 2), mode="l2"), "not 'l2'"),
        (lambda: dnn.dnn_pool(X, (2, 2, 2)), "images of two more"),
        (lambda: dnn.dnn_softmax(X, mode="row"), "not 'row'"),
        (lambda: dnn.dnn_batch_normalization_train(X, GAMMA, GAMMA), r"gamma .* must have shape \(1, 3, 5, 6\)"),
        (lambda: dnn.dnn_batch_normalization_train(X, GAMMA, GAMMA, "spatial", 1e-6), "at least 1e-05"),
        (lambda: tg.jit(dnn.dnn_batch_normalization_train)(X, GAMMA, GAMMA, "spatial", 1e-6), "at least 1e-05"),
        (lambda: dnn.dnn_batch_normalization_train(X, GAMMA, GAMMA, "spatial", running_mean=GAMMA), "or neither"),
        (lambda: dnn.dnn_spatialtf(X, normal(2, 2, 3), 0), "positive"),
    ],
)
def test_checks(call, message):
    with pytest.raises(ValueError, match=message):
        call()
