import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import normal


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_right_derivatives_pass(dtype):
    def f(tree, i):
        return np.tanh(tree["w"] @ tree["x"])[i], tree["x"].sum()

    tree = {"w": normal(2, 3, dtype=dtype), "x": normal(3, dtype=dtype)}
    before = tree["w"].copy()
    assert tg.verify_grad(f, [tree, np.array([1, 1])], order=3, n_tests=1) is None
    np.testing.assert_array_equal(tree["w"], before)


def test_a_wrong_element_is_named():
    with pytest.raises(tg.GradientError, match=r"order 1, float argument 1, element \(2,\)"):
        tg.verify_grad(lambda a, x: a * x.sum() + tg.stop_gradient(x[2]), [2.0, normal(4)])


def test_a_fault_in_the_second_derivative_only():
    def f(x):
        return 2 * x * tg.stop_gradient(x) - tg.stop_gradient(x * x)

    tg.verify_grad(f, [1.5])
    with pytest.raises(tg.GradientError, match="order 2"):
        tg.verify_grad(f, [1.5], order=2)


def test_both_tolerances_must_be_exceeded():
    def f(x):
        return x + 0.01 * tg.stop_gradient(x)

    tg.verify_grad(f, [1.0], abs_tol=0.1)
    tg.verify_grad(f, [1.0], rel_tol=0.1)
    with pytest.raises(tg.GradientError):
        tg.verify_grad(f, [1.0])


def test_nan_fails():
    with pytest.raises(tg.GradientError, match="nan"):
        tg.verify_grad(np.sqrt, [-1.0])


def test_shared_variables_are_checked_and_keep_their_values():
    w, b = tg.shared(normal(3)), tg.shared(0.5)

    def f(variables):
        b.set_value(b * b)
        return np.sin(variables[0]) * w * b, b

    tg.verify_grad(f, [(w, b)], order=2)
    assert b == 0.5
    with pytest.raises(tg.GradientError, match="float argument 1"):
        tg.verify_grad(lambda x, _: x * w * tg.stop_gradient(w), [2.0, w])


def test_a_function_may_write_to_its_argument():
    def f(x):
        x *= 2
        return np.sin(x)

    tg.verify_grad(f, [np.array([0.5, 1.0])], order=2)
