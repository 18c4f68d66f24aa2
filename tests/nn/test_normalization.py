"""The softmax family and layer_norm at their edges. Ordinary values and derivatives are in tests/ops/table/."""

import numpy as np
import pytest
import scipy.special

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
