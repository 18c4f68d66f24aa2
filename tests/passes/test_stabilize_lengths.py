"""The square of a length is smooth at 0, which is where a least-squares fit ends."""

import numpy as np
import pytest

import tracegrad as tg

MIXING = np.array([[1, 2j], [0.5 - 1j, 3], [1j, 1]])
SQUARES = {
    "complex": lambda x: np.sum(abs(MIXING @ x) ** 2),
    "real": lambda x: np.sum(np.square(abs(x))),
    "product": lambda x: np.sum(abs(MIXING @ x) * abs(MIXING @ x)),
    "picked": lambda x: np.sum(np.power(abs(np.fft.fft(x, 4))[1:], 2.0)),
    "hypot": lambda x: np.hypot(x[0], 2 * x[1]) ** 2,
    "norm": lambda x: np.linalg.norm(MIXING @ x) ** 2,
    "norms": lambda x: np.sum(np.linalg.norm(MIXING * x, axis=1, keepdims=True) ** 2),
    "std": lambda x: np.std(MIXING.real @ x) ** 2,
}


@pytest.mark.parametrize("name", SQUARES)
def test_the_curvature_at_zero_is_that_of_the_quadratic_form(name):
    form, units = SQUARES[name], np.eye(2)
    want = [[form(u + v) - form(u) - form(v) for u in units] for v in units]
    np.testing.assert_allclose(tg.jit(tg.hessian(form))(np.zeros(2)), want, atol=1e-13)
    x = np.array([0.3, -1.7])
    np.testing.assert_allclose(tg.value_and_grad(form)(x)[0], form(x), rtol=1e-14)


def test_a_root_that_only_looks_like_a_norm_is_left_alone():
    def lookalikes(x, y):
        return [
            np.where(x == 0, 0, np.sqrt(np.where(x == 0, 1, y))) ** 2,
            np.where(x == 1, 0, np.sqrt(np.where(x == 1, 1, x))) ** 2,
            np.where(x == 0, 0, np.sqrt(np.where(y == 3, 1, x))) ** 2,
        ]

    args = np.array([0.0, 1, 4]), np.array([2.0, 5, 3])
    np.testing.assert_allclose(tg.jit(lookalikes)(*args), lookalikes(*args))


def test_an_infinite_part_wins_over_a_nan():
    z = np.array([complex(np.inf, np.nan), complex(np.nan, -np.inf), complex(1, np.nan)])
    np.testing.assert_array_equal(tg.jit(lambda z: abs(z) ** 2)(z), [np.inf, np.inf, np.nan])


def test_a_length_can_still_be_differentiated_by():
    def by_length(z):
        length = abs(z)
        return tg.gradients(length**2, length)

    assert tg.jit(by_length)(np.complex128(3 + 4j)) == 10
