"""Pooling, softmax, the two normalisations and the spatial transformer."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg
from tests.cudnn.checks import assert_same, counted, with_gradients
from tests.gpu.compare import on_gpu
from tests.gpu.comparing import normal

X = normal(2, 5, 6, 7)
THETA = np.array([[[0.9, 0.31, 0.13], [-0.23, 1.21, 0.07]], [[0.53, -0.41, 0.67], [0.37, 0.71, -0.59]]], np.float32)
POOLING = ("PoolingForward", "PoolingBackward")
SOFTMAX = ("SoftmaxForward", "SoftmaxBackward")
TRAINING = ("BatchNormalizationForwardTraining", "BatchNormalizationBackward")
RESPONSE = ("LRNCrossChannelForward", "LRNCrossChannelBackward")
SPATIAL = tuple(f"SpatialTf{part}{way}" for way in ("Forward", "Backward") for part in ("GridGenerator", "Sampler"))


def batch_norm(x, scale, bias, **options):
    return tg.nn.batch_norm(x, scale, bias, **options)[0]


@pytest.mark.parametrize("mode", ["max", "sum", "average_inc_pad", "average_exc_pad"])
@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 3, 6, 7), (3, 2), {"stride": (2, 1), "padding": 1}),
        ((9,), (3,), {"padding": ((1, 0),)}),
        ((2, 4, 4, 4), (2, 2, 2), {"ceil_mode": True}),
    ],
)
def test_pooling(calls, mode, shape, window, options):
    ties = np.round(normal(*shape))
    assert_same(with_gradients(partial(tg.nn.pool, window=window, mode=mode, **options)), ties)
    assert counted(calls, *POOLING) == [1, mode != "max"]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "l2"},
        {"mode": "average_inc_pad", "ceil_mode": True},
        {"mode": "average_inc_pad", "ceil_mode": True, "padding": ((0, 0), (1, 0)), "window": (2, 3)},
        {"mode": "sum", "padding": 2},
        {"window": (1, 2, 2, 2)},
    ],
)
def test_pooling_that_cudnn_has_no_form_for(calls, options):
    assert_same(with_gradients(partial(tg.nn.pool, **{"window": 2, **options})), X)
    assert counted(calls, *POOLING) == [0, 0]


def test_a_long_window_is_ours(calls):
    assert_same(partial(tg.nn.pool, window=(257,), mode="sum"), normal(2, 600))
    assert counted(calls, *POOLING) == [0, 0]


def test_a_maximum_keeps_nan(calls):
    x = np.where(X > 1.5, np.nan, X)
    np.testing.assert_array_equal(on_gpu(partial(tg.nn.pool, window=2))(x), tg.nn.pool(x, 2))
    assert calls["PoolingForward"] == 1


@pytest.mark.parametrize("function", [tg.nn.softmax, tg.nn.log_softmax])
@pytest.mark.parametrize("axis", [-1, 1, (1, 2, 3), (0, 2)])
def test_softmax(calls, function, axis):
    assert_same(with_gradients(partial(function, axis=axis)), X * 3)
    assert calls["SoftmaxForward"] >= 1 and calls["SoftmaxBackward"] == 1


def test_what_only_resembles_the_gradient_of_a_softmax(calls):
    def f(x, g):
        y = tg.nn.softmax(x, 1)
        return g + y * np.sum(-g, 0, keepdims=True), g + y * np.sum(-x, 1, keepdims=True)

    assert_same(f, X, np.cos(X))
    assert counted(calls, *SOFTMAX) == [1, 0]


@pytest.mark.parametrize("axes", [(0, 2, 3), (0,), (0, 1, 2), (0, 2), (2, 3), (0, 1, 2, 3)])
def test_batch_norm(calls, axes):
    x = normal(3, 4, 2, 5, dtype="float64") * 2 + 1
    scale, bias = normal(2, *np.delete(x.shape, axes), dtype="float64")
    assert_same(with_gradients(partial(batch_norm, axes=axes)), x, scale, bias)
    assert counted(calls, *TRAINING) == [1, 1]
    assert_same(partial(tg.nn.batch_norm, axes=axes), x, scale, bias, (bias, scale**2))
    assert_same(partial(tg.nn.batch_norm, axes=axes, training=False), x, scale, bias, (bias, scale**2))
    assert counted(calls, TRAINING[0], "BatchNormalizationForwardInference") == [2, 1]


def test_a_variance_far_below_eps(calls):
    _, (_, variance) = on_gpu(lambda x: tg.nn.batch_norm(x, None, None, eps=1.0))(X * 1e-5)
    np.testing.assert_allclose(variance, (X * 1e-5).var((0, 2, 3), ddof=1), rtol=1e-4)
    assert calls[TRAINING[0]] == 1


def test_gradients_of_batch_norm_that_are_ours(calls):
    scale, bias = normal(2, 5)
    assert_same(with_gradients(tg.nn.batch_norm), X, scale, bias)  # by the statistics too
    assert_same(with_gradients(lambda x, m: batch_norm(x, m, m, running=(m, m * m + 1), training=False)), X, scale)
    assert_same(lambda x: batch_norm(x, scale, bias, unbiased=False), X[:1, :, 0, 0])
    assert counted(calls, *TRAINING) == [1, 0]


@pytest.mark.parametrize(("size", "used"), [(1, 1), (3, 1), (7, 1), (4, 0)])
def test_local_response(calls, size, used):
    assert_same(with_gradients(partial(tg.nn.local_response_norm, size=size, alpha=0.7, beta=0.6, k=1.5)), X)
    assert counted(calls, *RESPONSE) == [used, used]


@pytest.mark.parametrize(("size", "used"), [((4, 5), 1), ((1, 5), 0)])
def test_spatial_transform(calls, size, used):
    assert_same(with_gradients(partial(tg.nn.spatial_transform, size=size)), X, THETA)
    assert counted(calls, *SPATIAL) == [used] * 4


def test_the_samplers_atomic_gradient_is_not_deterministic(calls):
    with tg.config(deterministic=True):
        assert_same(with_gradients(partial(tg.nn.spatial_transform, size=(2, 3))), X[:, :1], THETA)
    assert counted(calls, *SPATIAL) == [1, 1, 0, 0]


LAYERS = {
    POOLING: partial(tg.nn.pool, window=3, stride=2, padding=1, mode="average_exc_pad"),
    SOFTMAX: partial(tg.nn.softmax, axis=1),
    TRAINING: partial(batch_norm, scale=2, bias=1),
    RESPONSE: partial(tg.nn.local_response_norm, size=3, alpha=0.5),
    SPATIAL: lambda x: tg.nn.spatial_transform(x, x[:, 0, :2, :3] / 2, (3, 4)),
}
each_layer = pytest.mark.parametrize("names", LAYERS, ids=lambda names: names[0])


@each_layer
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_floats(calls, names, dtype):
    assert_same(with_gradients(LAYERS[names]), X.astype(dtype))
    assert counted(calls, *names) == [1] * len(names)


@each_layer
def test_run_time_sizes(calls, names):
    def f(x):
        return with_gradients(LAYERS[names])(x)

    jitted = on_gpu(f, dynamic={"x": (0, 3)})
    for x in (X, normal(3, 5, 6, 4), X[:0]):
        assert_same(f, x, jitted=jitted)
    assert counted(calls, *names) == [2] * len(names)


@each_layer
def test_higher_and_forward_derivatives(calls, names):
    def f(x):
        return tg.hvp(lambda x: np.sin(LAYERS[names](x)).sum(), x, np.cos(x)), tg.jvp(LAYERS[names], (x,), (x * x,))

    assert_same(f, X[:, :3, :3, :3].astype(float))
    assert calls[names[0]]


def test_auto_leaves_to_fusion_what_it_does_better(calls):
    def f(x, m):
        x = batch_norm(x, m, m, running=(m, m * m + 1), training=False)
        return tg.nn.softmax(tg.nn.pool(x, 2))

    with tg.config(cudnn="auto"):
        assert_same(f, X, normal(5))
        assert_same(lambda x: tg.jvp(LAYERS[RESPONSE], (x,), (x,)), X)
        assert not calls
        assert_same(LAYERS[POOLING], X)
        assert calls[POOLING[0]] == 1
