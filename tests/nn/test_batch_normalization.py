import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.nn import naive_layers as naive
from tests.nn.naive_layers import assert_half_precision_works, assert_like, normal
from tests.numpy.compare import BFLOAT16, assert_same
from tracegrad import nn

X, SCALE, BIAS = normal(4, 3, 5), normal(3), normal(3, seed=1)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data(), st.sampled_from([1e-3, 0.5]), st.booleans())
def test_every_option(shape, data, eps, training):
    given_axes = data.draw(st.none() | st.lists(st.integers(-len(shape), -1), min_size=1, unique=True))
    axes = (0, *range(2, len(shape))) if given_axes is None else tuple(a + len(shape) for a in given_axes)
    kept = [size for axis, size in enumerate(shape) if axis not in axes]
    x, scale, bias, mean = normal(*shape), *(np.asarray(normal(*kept, seed=seed)) for seed in (1, 2, 3))

    def ours(x, scale, bias, *running):
        return nn.batch_norm(x, scale, bias, running or None, training=training, axes=given_axes, eps=eps)[0]

    def theirs(x, scale, bias, *running):
        return naive.batch_norm(x, scale, bias, axes, eps, running)

    assert_like(ours, theirs, x, scale, bias, *(() if training else (mean, np.asarray(mean**2 + 0.1))))


@pytest.mark.parametrize("unbiased", [True, False])
def test_running_statistics(unbiased):
    batch = X.mean((0, 2)), X.var((0, 2), ddof=unbiased)
    assert_same(nn.batch_norm(X, None, None, unbiased=unbiased)[1], batch)
    step = tg.jit(lambda running, share: nn.batch_norm(X, SCALE, BIAS, running, momentum=share, unbiased=unbiased)[1])
    old = (np.float32([1, 2, 3]), np.float32([4, 5, 6]))
    assert_same(step(old, 0.25), tuple(np.float32(0.75 * a + 0.25 * b) for a, b in zip(old, batch, strict=True)))
    assert_same(nn.batch_norm(X, SCALE, BIAS, old, training=False)[1], old)


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
def test_shared_statistics_move_in_place_once_a_step(wrapper):
    running, want = (tg.shared(np.zeros(3)), tg.shared(np.ones(3))), (np.zeros(3), np.ones(3))
    step = wrapper(tg.grad(lambda scale, x: np.sin(nn.batch_norm(x, scale, BIAS, running)[0]).sum()))
    for x in (X, 2 * X + 1):
        step(SCALE, x)
        want = (0.9 * want[0] + 0.1 * x.mean((0, 2)), 0.9 * want[1] + 0.1 * x.var((0, 2), ddof=1))
    assert_same(tuple(each.get_value() for each in running), want)
    found = wrapper(lambda x: nn.batch_norm(x, SCALE, BIAS, running, training=False)[0])(X)
    assert_same(found, naive.batch_norm(X, SCALE, BIAS, (0, 2), 1e-5, want))
    assert nn.batch_norm(X, SCALE, BIAS, running)[1][0] is running[0]


def test_statistics_as_a_loops_carry():
    def step(running, x):
        return nn.batch_norm(x, SCALE, BIAS, running)[::-1]

    start, xs = (np.zeros(3), np.ones(3)), normal(2, 4, 3)
    assert_same(tg.jit(lambda xs: tg.scan(step, start, xs)[0])(xs), step(step(start, xs[0])[0], xs[1])[0])


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
def test_a_large_mean_costs_no_accuracy(wrapper):
    x = np.float32(1e5 + normal(20000, 3))
    y, (mean, variance) = wrapper(lambda x: nn.batch_norm(x, None, None, unbiased=False))(x)
    np.testing.assert_allclose(y, naive.batch_norm(np.float64(x), np.ones(3), np.zeros(3), (0,), 1e-5), 0, 1e-3)
    np.testing.assert_allclose(mean, x.mean(0, np.float64), 1e-7)
    np.testing.assert_allclose(variance, np.float64(x).var(0), 1e-3)


def test_constant_and_single_values_give_the_bias():
    for x in (np.full((7, 3), 1e12 / 3), normal(1, 3)):
        y, (_, variance) = nn.batch_norm(x, SCALE, BIAS)
        assert_same((y, variance), (np.broadcast_to(BIAS, x.shape), np.zeros(3)))


def test_an_empty_batch_leaves_the_running_statistics_alone():
    running = (np.zeros(3), np.ones(3))
    y, new = nn.batch_norm(np.ones((0, 3)), SCALE, BIAS, running)
    assert_same((y, new), (np.ones((0, 3)), running))
    gradients = tg.grad(lambda *xs: nn.batch_norm(np.ones((0, 3)), *xs)[0].sum(), (0, 1))(SCALE, BIAS)
    assert_same(gradients, (np.zeros(3), np.zeros(3)))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_precision_has_statistics_in_single(dtype):
    assert_half_precision_works(lambda *xs: nn.batch_norm(*xs)[0] * xs[0][..., :1], dtype, X, SCALE, BIAS)
    y, (_, variance) = nn.batch_norm(np.array([[-1024], [1024]], dtype), 2, 1, unbiased=False)
    assert_same((y, variance), (np.array([[-1], [3]], dtype), np.float32([1024**2])))


def test_a_traced_eps_has_a_gradient_and_no_label():
    def ours(x, eps):
        return nn.batch_norm(x, SCALE, BIAS, eps=eps)[0]

    assert_like(ours, lambda x, eps: naive.batch_norm(x, SCALE, BIAS, (0, 2), eps), X, np.array(0.3), compiled=True)
    assert "BatchNorm" in str(tg.jit(lambda x: ours(x, 1)).lower(X).graph)
    assert "BatchNorm" not in str(tg.jit(ours).lower(X, 1).graph)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X, np.ones(5), None), {}, ValueError, r"scale .* \(4, 3, 5\) .* must have shape \(3,\), not \(5,\)"),
        ((X, None, None, (BIAS, X)), {}, ValueError, "running variance must have shape"),
        ((X, None, None), {"training": False}, ValueError, "needs running="),
        ((X, None, None, BIAS), {}, TypeError, "a pair"),
        ((BIAS, None, None), {}, ValueError, "or give `axes`"),
        ((X, None, None), {"eps": -1}, ValueError, "must not be negative"),
        ((X, None, None), {"eps": BIAS}, ValueError, "eps must be one number"),
    ],
)
def test_impossible_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        nn.batch_norm(*args, **options)


def test_momentum_must_be_a_number():
    with pytest.raises(TypeError, match="momentum must be a number, not None"):
        nn.batch_norm(np.ones((2, 3)), None, None, (np.zeros(3), np.ones(3)), momentum=None)
