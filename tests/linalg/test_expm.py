"""The matrix exponential, against mpmath and SciPy."""

import mpmath
import numpy as np
import pytest
import scipy.linalg

import tracegrad as tg
from tests.linalg.slopes import assert_smooth, matrix

expm = tg.jit(tg.linalg.expm, dynamic=True)
SKEW = matrix(3, 3) - matrix(3, 3).T
HARD = {
    **{f"norm {scale}": scale * matrix(3, 3) for scale in (0, 1e-200, 1e-5, 1, 30)},
    "rotation": 100 * SKEW,
    "large corner": np.array([[1, 1e17], [0, -1]]),
    "vast corner": np.array([[1, 1e100], [0, 2]]),
    "stiff": np.array([[-1e12, 0], [1e12, -1]]),
    "vanishing": np.diag([-1e300, -700, 0]),
    "cancelling powers": np.array([[-49.0, 24], [-64, 31]]),
}


@pytest.mark.parametrize("name", HARD)
def test_accuracy(name):
    with mpmath.workdps(60):
        want = np.array(mpmath.expm(mpmath.matrix(HARD[name].tolist())).tolist(), float)
    np.testing.assert_allclose(expm(HARD[name]), want, rtol=0, atol=1e-12 * np.abs(want).max())


def test_infinities_stay_on_a_diagonal():
    np.testing.assert_array_equal(expm(np.diag([-np.inf, 1e4, 0])), np.diag([0, np.inf, 1]))
    assert tg.linalg.expm(0.0).tolist() == [[1]]


def test_each_matrix_of_a_stack_is_scaled_on_its_own():
    a = np.stack([1e-3 * matrix(3, 3), 400 * np.eye(3), 1e3 * SKEW, np.full((3, 3), np.nan)])
    for f in (tg.linalg.expm, tg.jit(tg.vmap(tg.linalg.expm))):
        np.testing.assert_allclose(f(a), scipy.linalg.expm(a), rtol=1e-10, atol=1e-11)
    assert np.isfinite(tg.grad(lambda a: tg.linalg.expm(a).sum())(a[:3])).all()
    assert expm(np.zeros((0, 0))).shape == (0, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, int])
def test_dtypes(dtype):
    a = matrix(3, 3, dtype=dtype)
    np.testing.assert_allclose(tg.linalg.expm(a), scipy.linalg.expm(a), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("a", [np.zeros((2, 2)), np.diag([-20.0, 1]), 9j * SKEW @ SKEW], ids=["zero", "diagonal", "i"])
def test_derivatives(a):
    assert_smooth(tg.linalg.expm, a, scipy.linalg.expm)


def test_third_derivative_in_a_loop():
    def f(t):
        return tg.map(lambda a: tg.linalg.expm(t * a)[0, 1], np.stack([SKEW, 9 * SKEW])).sum()

    want = sum((a @ a @ a @ scipy.linalg.expm(a))[0, 1] for a in (SKEW, 9 * SKEW))
    np.testing.assert_allclose(tg.grad(tg.grad(tg.grad(f)))(1.0), want, rtol=1e-11)
