"""The oracle is a closed form of the solution. The solvers hide their own derivatives."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracegrad as tg
from tests.derivatives import assert_same_derivatives
from tests.graphs import normal

UNSYMMETRIC = np.array([[3.0, 1.0], [-0.5, 2.0]])


def cramer(a, b):
    determinant = a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]
    return np.stack([a[1, 1] * b[0] - a[0, 1] * b[1], a[0, 0] * b[1] - a[1, 0] * b[0]]) / determinant


def newton(f, x):
    return tg.while_loop(lambda x: np.abs(f(x)) > 1e-14, lambda x: x - f(x) / tg.grad(f)(x), x)


def square_root(a, tangent_solve=None):
    return tg.custom_root(lambda x: x * x - a, 2.0, newton, tangent_solve)


def richardson(matvec, b, tolerance=1e-14):
    def is_far(x):
        return np.abs(b - matvec(x)).max() > tolerance * np.abs(b).max()

    return tg.while_loop(is_far, lambda x: x + 0.35 * (b - matvec(x)), np.zeros_like(b))


@pytest.mark.parametrize("tangent_solve", [None, lambda g, y: y / g(1.0)], ids=["default", "given"])
def test_a_scalar_root_that_starts_converged(tangent_solve):
    assert_same_derivatives(partial(square_root, tangent_solve=tangent_solve), np.sqrt, np.float64(4))


def test_a_fourth_derivative():
    assert_allclose(tg.jit(tg.grad(tg.grad(tg.grad(tg.grad(square_root)))))(3.0), -15 / 16 * 3**-3.5)


def test_roots_under_vmap_and_in_a_loop():
    def nested(root, a):
        return tg.scan(lambda c, x: (root(c + x), c), 1.0, tg.vmap(root)(a))

    assert_same_derivatives(partial(nested, square_root), partial(nested, np.sqrt), np.array([4.0, 2.0, 9.0]))


def test_a_tree_of_unknowns_whose_jacobian_needs_pivoting():
    def solution(p):
        return {"u": p[1] * np.exp(-p[0]), "v": np.stack([p[0], p[2] - p[1] * np.exp(-p[0])])}

    def root(p):
        def f(x):
            return {
                "u": x["v"][0] - p[0],
                "v": np.stack([x["u"] + x["v"][1] - p[2], x["u"] * np.exp(x["v"][0]) - p[1]]),
            }

        return tg.custom_root(f, {"u": 0.0, "v": np.zeros(2)}, lambda f, x0: tg.stop_gradient(solution(p)))

    assert_same_derivatives(root, solution, normal(3))


def test_a_larger_dense_jacobian():
    a, b, weights = normal(12, 12), normal(12), normal(12, seed=1)
    inverse = np.linalg.inv(a)
    slope = tg.grad(lambda b: weights @ tg.custom_root(lambda x: a @ x - b, b, lambda f, x: inverse @ x))
    assert_allclose(tg.jit(slope)(b), np.linalg.solve(a.T, weights), rtol=1e-10)


def test_the_guess_has_no_derivative_and_the_root_keeps_its_dtype():
    def root(a, guess):
        return tg.custom_root(lambda x: x * x - a, guess, lambda f, x: np.sqrt(a) + x - x)

    slopes = tg.jit(tg.grad(root, (0, 1)))(np.float32(4), np.float32(1))
    assert slopes == (0.25, 0)
    assert slopes[0].dtype == np.float32


def test_an_equation_may_use_a_custom_vjp():
    square = tg.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))
    slope = tg.grad(lambda a: tg.custom_root(lambda x: square(x) - a, 1.0, lambda f, x: np.sqrt(a)))
    assert slope(4.0) == tg.jit(slope)(4.0) == 0.25


LINEAR_SOLVES = {
    "iterative": lambda a, b: tg.custom_linear_solve(lambda x: a @ x, b, richardson, richardson),
    "iterative, no transpose": lambda a, b: tg.custom_linear_solve(lambda x: a @ x, b, richardson),
    "ignores the operator": lambda a, b: tg.custom_linear_solve(
        lambda x: a @ x, b, lambda _, y: cramer(tg.stop_gradient(a), y)
    ),
    "as a root": lambda a, b: tg.custom_root(
        lambda x: a @ x - b, b, lambda f, x: tg.stop_gradient(cramer(a, b)), richardson
    ),
}


@pytest.mark.parametrize("solve", LINEAR_SOLVES.values(), ids=LINEAR_SOLVES)
def test_an_unsymmetric_system(solve):
    assert_same_derivatives(solve, cramer, UNSYMMETRIC, normal(2))


@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_systems_under_vmap(axes):
    a = UNSYMMETRIC + 0.1 * normal(3, 2, 2) if axes[0] == 0 else UNSYMMETRIC
    b = normal(3, 2) if axes[1] == 0 else normal(2)
    assert_same_derivatives(tg.vmap(LINEAR_SOLVES["iterative"], axes), tg.vmap(cramer, axes), a, b)


def test_a_loose_solver_is_refined_for_the_transposed_system():
    loose = partial(richardson, tolerance=1e-2)
    slope = tg.grad(lambda b: tg.custom_linear_solve(lambda x: UNSYMMETRIC @ x, b, loose).sum())
    assert_allclose(tg.jit(slope)(normal(2)), np.linalg.solve(UNSYMMETRIC.T, np.ones(2)), rtol=1e-7)


def test_a_solver_that_cannot_do_the_transposed_system_is_found_out():
    a = np.array([[1.0, 5.0], [-4.0, 1.0]])

    def cost(b):
        return tg.custom_linear_solve(lambda x: a @ x, b, lambda _, y: cramer(a, tg.stop_gradient(y))).sum()

    for slope in (tg.grad(cost), tg.jit(tg.grad(cost))):
        with pytest.raises(ValueError, match="transpose_solve"):
            slope(normal(2))


def test_an_equation_must_have_the_shape_of_its_root():
    with pytest.raises(TypeError, match=r"the root is f64\[2\], but f\(\) is f64\[\]"):
        tg.jit(lambda x: tg.custom_root(np.sum, x, lambda f, x: x))(np.ones(2))


def test_a_root_with_no_unknowns():
    def total(a):
        return tg.custom_root(lambda x: x - a, np.zeros(0), lambda f, x: x).sum()

    assert tg.grad(total)(1.0) == 0
