"""Products with inverses, and logarithms of determinants."""

import numpy as np
import pytest
from numpy.linalg import det, inv

import tracegrad as tg
from tests.graphs import op_names, traced
from tests.linalg.problems import assert_close, definite, general, regular
from tracegrad.passes.stabilize import stabilize

PRODUCTS = {
    "left": (lambda a, b: inv(a) @ b, (5, 5), (5, 2)),
    "right": (lambda a, b: b @ inv(a), (5, 5), (2, 5)),
    "vectors": (lambda a, b: (inv(a) @ b, b @ inv(a), np.dot(inv(a).T, b), b @ inv(a).T @ b), (5, 5), (5,)),
    "stacks": (lambda a, b: (inv(a) @ b, b @ inv(a), inv(a).mT @ b), (5, 5, 5), (5, 5, 5)),
    "one matrix": (lambda a, b: (inv(a) @ b, b @ inv(a)), (5, 5), (2, 5, 5)),
    "one right-hand side": (lambda a, b: (inv(a) @ b, b @ inv(a), inv(a) @ b[0], b[0] @ inv(a)), (5, 5, 5), (5, 5)),
}


@pytest.mark.parametrize("dtype", "dD")
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_an_inverse_is_a_solve(name, dtype):
    f, *shapes = PRODUCTS[name]
    args = regular(*shapes[0], dtype=dtype), general(*shapes[1], dtype=dtype, seed=1)
    names = op_names(stabilize(traced(f, *args)))
    assert "solve" in names and "inverse" not in names
    assert_close(tg.jit(f, mode="interpret")(*args), f(*args))


@pytest.mark.parametrize("subscripts", ["ijk,il->jkl", "kij,kl->lij", "ijk,jl->kil", "ijk,ikl->ijl", "ijk,jkl->jil"])
def test_other_contractions_keep_their_values(subscripts):
    def f(a, b):
        return np.einsum(subscripts, inv(a), b)

    args = regular(3, 3, 3), general(*[3] * (len(subscripts) - 9), seed=1)
    assert_close(tg.jit(f, mode="interpret")(*args), f(*args))


def test_the_solve_has_the_smaller_residual_unless_it_is_turned_off():
    a = 1 / (1 + np.add.outer(range(11), range(11)))
    b = a.sum(1)
    stable, written = (tg.jit(lambda a, b: inv(a) @ b, stabilize=on)(a, b) for on in (True, False))
    assert abs(a @ stable - b).max() < 1e-14 < 1e-8 < abs(a @ written - b).max()


# Each is this multiple of log|det a|, and a constant.
LOGARITHMS = [
    (lambda a: np.log(det(a)), 1),
    (lambda a: np.log(abs(det(a))), 1),
    (lambda a: np.log10(np.fabs(det(a[None])[0])), 1 / np.log(10)),
    (lambda a: np.log(np.sqrt(2 * np.pi * det(a))), 0.5),
    (lambda a: np.log(np.exp(-a.size / 9) / det(a) ** 0.5), -0.5),
    (lambda a: np.log(det(a) ** 2 / -det(-a)), 1),
    (lambda a: np.log(abs(det(a * 1j))), 1),
]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize(("f", "multiple"), LOGARITHMS)
def test_the_logarithm_of_a_determinant_that_is_out_of_range(f, multiple, scale):
    a = definite(3, 3)
    value, gradient = tg.value_and_grad(f)(a * scale)
    assert_close(value, f(a) + multiple * 3 * np.log(scale))
    assert_close(gradient, multiple * inv(a).T / scale)
    assert not np.isfinite(tg.jit(f, stabilize=False, mode="interpret")(a * scale))


@pytest.mark.parametrize("f", [f for f, _ in LOGARITHMS])
def test_a_negative_or_zero_determinant_gives_what_numpy_does(f):
    for a in (-definite(3, 3), np.diag([1.0, 0, 2])):
        with np.errstate(all="ignore"):
            assert_close(tg.jit(f, mode="interpret")(a), f(a))
