"""What compositions come down to, where speed or a gradient at a kink depends on it."""

import numpy as np
import pytest

import tracegrad as tg
from tracegrad import ops
from tracegrad.trace import Path, record


def nodes(function, *shapes):
    return record(function, [np.ones(shape) for shape in shapes], Path()).graph.nodes


def products(function, *shapes):
    return [tuple(value.shape for value in node.inputs) for node in nodes(function, *shapes) if node.op is ops.dot]


@pytest.mark.parametrize(
    "product",
    [
        np.matmul,
        np.dot,
        lambda x, w: x @ w[None],
        lambda x, w: np.tensordot(x, w, 1),
        lambda x, w: np.einsum("btc,cd->btd", x, w),
        lambda x, w: np.einsum("...c,cd", x, w),
    ],
)
def test_weights_are_not_repeated_over_a_batch(product):
    assert products(product, (2, 3, 4), (4, 5)) == [((6, 4), (4, 5))]


def test_einsum_multiplies_a_chain_from_its_thin_end():
    chain = products(lambda a, b, v: np.einsum("ij,jk,k", a, b, v), (50, 50), (50, 50), (50,))
    assert chain == [((50, 50), (50, 1))] * 2


def test_literals_and_static_indices_cost_no_conversion_and_no_check():
    made = {node.op for node in nodes(lambda x: 2 * x[1, ::2] ** 3.0 + 1, (2, 4))}
    assert made == {ops.slice, ops.reshape, ops.integer_power, ops.multiply, ops.add}


@pytest.mark.parametrize("order", [None, 1, 2, 3, 0.5, -1, np.inf])
def test_norms_are_flat_at_zero(order):
    gradient = tg.grad(lambda x: np.linalg.norm(x, order))
    np.testing.assert_array_equal(gradient(np.zeros(3)), 0)
    assert np.isfinite(gradient(np.array([0.0, 1, -2]))).all()
    assert np.isfinite(tg.jvp(gradient, (np.zeros(3),), (np.ones(3),))[1]).all()


def test_elements_left_out_of_a_reduction_get_no_gradient():
    x = np.array([1.0, np.nan, 3])
    np.testing.assert_array_equal(tg.grad(lambda x: x.var(where=~np.isnan(x)))(x), [-1, 0, 1])


def test_logaddexp2_is_smooth_in_a_tie():
    curvature = tg.grad(tg.grad(lambda x: np.logaddexp2(x, 1.0)))(1.0)
    assert curvature == pytest.approx(np.log(2) / 4)
