"""The softmax family and the norms at their edges. Ordinary values and derivatives are in tests/ops/table/."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.nn import naive_layers as naive
from tests.nn.naive_layers import assert_half_precision_works, assert_like, normal
from tracegrad import nn


@pytest.mark.parametrize("axis", [0, -1, (2, 0), None])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_axes_and_large_logits(name, axis):
    x = 1000 * np.random.default_rng(0).normal(size=(2, 3, 4))
    x[0, 0, 0] = -np.inf
    np.testing.assert_allclose(getattr(nn, name)(x, axis), getattr(scipy.special, name)(x, axis), 1e-12, 1e-12)


def test_logsumexp_of_nothing_possible():
    np.testing.assert_array_equal(
        nn.logsumexp(np.full((2, 3), -np.inf), 1, keepdims=True), [[-np.inf]] * 2, strict=True
    )


def test_layer_norm_survives_a_large_mean_and_half_precision():
    np.testing.assert_allclose(nn.layer_norm(np.float32([9999, 10001]), None, None, 0), [-1, 1])
    np.testing.assert_array_equal(nn.layer_norm(np.float16([-900, 900]), 2, 1), np.float16([-1, 3]), strict=True)


def test_layer_norm_names_mismatched_shapes():
    with pytest.raises(ValueError, match=r"\(2, 3\) \(2,\)"):
        nn.layer_norm(np.ones((2, 3)), np.ones(2), np.ones(3))


@settings(max_examples=30)
@given(st.lists(st.integers(0, 7), min_size=2, max_size=4), st.integers(1, 10), st.sampled_from([0.5, 0.75, 1, 1.3]))
def test_local_response_norm(shape, size, beta):
    options = {"size": size, "alpha": 0.4, "beta": beta, "k": 1.5}
    functions = (lambda x: nn.local_response_norm(x, **options), lambda x: naive.local_response_norm(x, **options))
    assert_like(*functions, normal(*shape))


def test_local_response_norm_with_traced_constants_and_in_half_precision():
    def ours(x, alpha, beta, k):
        return nn.local_response_norm(x, 3, alpha=alpha, beta=beta, k=k)

    args = normal(2, 5, 3), *map(np.array, (0.4, 0.75, 2.0))
    assert_like(ours, lambda x, *constants: naive.local_response_norm(x, 3, *constants), *args, compiled=True)
    assert_half_precision_works(lambda x: nn.local_response_norm(x, 3), np.float16, 900 * args[0])


def test_local_response_norm_needs_channels_and_a_size():
    for shape, size in [((3,), 1), ((2, 3), 0)]:
        with pytest.raises(ValueError, match="a size from 1"):
            nn.local_response_norm(np.ones(shape), size)
