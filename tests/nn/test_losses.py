"""Cross-entropies at their edges. Ordinary values and derivatives are in tests/ops/table/."""

import numpy as np
import pytest

import tracegrad as tg
from tracegrad import nn

inf = np.inf
both_modes = pytest.mark.parametrize("mode", ["interpret", "compile"])


def assert_loss(loss, pred, mode, value, gradient):
    got = tg.jit(tg.value_and_grad(lambda x: loss(x).sum()), mode=mode)(np.array(pred, float))
    np.testing.assert_allclose(got[0], value, rtol=1e-14)
    np.testing.assert_allclose(got[1], gradient, rtol=1e-14)


@both_modes
@pytest.mark.parametrize("target", [np.array([0.0, 1, 0]), np.array(1)], ids=["distribution", "label"])
def test_impossible_classes_that_are_not_the_target_cost_nothing(target, mode):
    def loss(from_logits):
        return lambda x: nn.categorical_crossentropy(x, target, from_logits=from_logits)

    assert_loss(loss(True), [-inf, 0, 0], mode, np.log(2), [0, -0.5, 0.5])
    assert_loss(loss(False), [0, 0.5, 0.5], mode, np.log(2), [0, -2, 0])


@both_modes
def test_certain_binary_predictions(mode):
    target = np.array([0, 1])
    assert_loss(lambda z: nn.binary_crossentropy(z, target, from_logits=True), [-inf, inf], mode, 0, [0, 0])
    assert_loss(lambda p: nn.binary_crossentropy(p, target, from_logits=False), [0, 1], mode, 0, [1, -1])
    assert nn.binary_crossentropy(0.0, 1, from_logits=False) == inf


@both_modes
def test_a_sigmoid_or_softmax_behind_probabilities_is_seen(mode):
    def binary(z):
        return nn.binary_crossentropy(nn.sigmoid(z), np.array([1.0, 0]), from_logits=False)

    def categorical(target):
        return lambda z: nn.categorical_crossentropy(nn.softmax(z), target, from_logits=False)

    assert_loss(binary, [-1000, 1000], mode, 2000, [-1, 1])
    assert_loss(categorical(np.array([0.0, 1])), [1000, 0], mode, 1000, [1, -1])
    assert_loss(categorical(1), [1000, 0], mode, 1000, [1, -1])


def test_a_zero_target_still_has_a_gradient():
    gradient = tg.grad(lambda t: nn.categorical_crossentropy([0.25, 0.75], t, from_logits=False))(np.array([0.0, 1]))
    np.testing.assert_allclose(gradient, -np.log([0.25, 0.75]))


def test_axes_and_dtypes():
    logits, labels = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32), np.arange(8).reshape(2, 4) % 3
    want = nn.categorical_crossentropy(logits.swapaxes(1, 2), labels, from_logits=True)
    assert want.dtype == np.float32
    for target in (labels, nn.one_hot(labels, 3, axis=1, dtype=int)):
        got = nn.categorical_crossentropy(logits, target, from_logits=True, axis=1)
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


@both_modes
@pytest.mark.parametrize("label", [-1, 3])
@pytest.mark.parametrize(
    "use", [lambda i: nn.one_hot(i, 3), lambda i: nn.categorical_crossentropy(np.ones((2, 3)), i, from_logits=True)]
)
def test_bad_labels(use, label, mode):
    with pytest.raises(IndexError, match=f"label {label} is out of bounds for 3 classes"):
        tg.jit(use, mode=mode)(np.array([0, label]))


def test_targets_of_the_wrong_kind():
    with pytest.raises(ValueError, match=r"\(3, 3\).*float64 of shape \(3,\)"):
        nn.categorical_crossentropy(np.ones((3, 3)), np.ones(3), from_logits=True)
    with pytest.raises(TypeError, match="integers"):
        nn.one_hot(np.ones(2), 3)
    with pytest.raises(TypeError, match="from_logits"):
        nn.binary_crossentropy(0.5, 1)


def test_one_hot_with_a_run_time_number_of_classes():
    np.testing.assert_array_equal(tg.jit(tg.nn.one_hot)(np.array([2, 0]), 3), np.eye(3)[[2, 0]])


def test_a_column_of_predictions_does_not_broadcast_against_a_vector_of_targets():
    def shape_of(pred, target):
        return nn.binary_crossentropy(np.zeros(pred), np.ones(target), from_logits=True).shape

    for shapes in (((3, 1), (3,)), ((3,), (3, 1))):
        with pytest.raises(ValueError, match="many targets"):
            shape_of(*shapes)
    assert (
        shape_of((2, 3), (3,)) == shape_of((2, 3), ()) == shape_of((2, 1), (1, 3)) == shape_of((2, 3), (1,)) == (2, 3)
    )
