"""Unstable formulas against mpmath: values and derivatives to third order, in saturated tails."""

import itertools
import math
from functools import cache, partial

import mpmath
import numpy as np
import pytest

import tracegrad as tg
from tests.passes.unstable_formulas import EXACT, NEAR_ZERO, NEGATIVE, OF_MATRIX, OF_THREE, SATURATING, WEIGHTED

STEP = mpmath.mpf(2) ** -100


@cache
def exact_value(formula, point, shape, steps):
    x = np.array([mpmath.mpf(element) + count * STEP for element, count in zip(point, steps, strict=True)])
    return formula(EXACT, x.reshape(shape))


def exact_derivative(formula, x, places):
    """By central differences, in each of `places` in turn."""
    total = 0
    # Enough digits to take 1 from 1 + exp(-800), then a third difference, and still resolve the least double.
    with mpmath.workdps(760):
        for signs in itertools.product((1, -1), repeat=len(places)):
            steps = np.zeros(x.shape, object)
            for sign, place in zip(signs, places, strict=True):
                steps[place] += sign
            total = total + math.prod(signs) * exact_value(formula, tuple(x.flat), x.shape, tuple(steps.flat))
        return np.array(total / (2 * STEP) ** len(places), float)


def partial_derivative(f, places):
    for place in places:
        f = partial(lambda inner, place, x: tg.grad(inner)(x)[place], f, place)
    return f


def interpreted(f):
    return tg.jit(f, mode="interpret")


def assert_close(got, want, atol=1e-300):
    np.testing.assert_allclose(got, want, rtol=1e-12, atol=atol, equal_nan=False)


def cases(table, *context):
    return [pytest.param(formula, *context, id=name) for name, formula in table.items()]


@pytest.mark.parametrize(
    ("formula", "points"),
    cases(NEAR_ZERO, [1e-20, -1e-20, 3e-9, 0.4, -0.6])
    + cases(NEGATIVE, [-1e-20, -1e-5, -0.7, -40, -600, -800])
    + cases(SATURATING, [-800, -600, -40, -0.7, 0.3, 40, 600, 800]),
)
def test_elementwise_formulas(formula, points):
    x, f = np.array(points, float), partial(formula, np)
    assert_close(interpreted(f)(x), exact_derivative(formula, x, []))
    assert_close(tg.jvp(f, (x,), (np.ones_like(x),))[1], exact_derivative(formula, x, [...]))
    for order in (1, 2, 3):
        f = tg.grad(partial(lambda inner, x: inner(x).sum(), f))
        want = exact_derivative(formula, x, [...] * order)
        assert_close(f(x), want)
        assert_close(interpreted(f)(x), want)


TRIPLES = np.array([[60.0, 1, -3], [-2, 55, 0.5], [1000, 1001, 940], [-1000, -1070, -1001.5], [0, 800, -800]])


@pytest.mark.parametrize("formula", cases(OF_THREE))
def test_sums_of_exponentials(formula):
    f = partial(formula, np)
    for x in TRIPLES:
        assert_close(interpreted(f)(x), exact_derivative(formula, x, []))
        assert_close(tg.jvp(f, (x,), (np.eye(3)[0],))[1], exact_derivative(formula, x, [0]))
    for places in ([], [0], [0, 0], [1, 0]):
        gradient = tg.grad(partial_derivative(f, places))
        for x in TRIPLES[:3] if places else TRIPLES:
            want = [exact_derivative(formula, x, [*places, last]) for last in range(3)]
            assert_close(gradient(x), want)
        assert_close(interpreted(gradient)(x), want)


@pytest.mark.parametrize("formula", cases(WEIGHTED))
def test_weighted_sums(formula):
    f = partial(formula, np)
    for x in TRIPLES:
        assert_close(interpreted(f)(x), exact_derivative(formula, x, []))
        assert_close(tg.grad(f)(x), [exact_derivative(formula, x, [i]) for i in range(3)], atol=1e-15)
        want = [exact_derivative(formula, x, [0, i]) for i in range(3)]
        assert_close(tg.grad(partial_derivative(f, [0]))(x), want, atol=1e-15)


@pytest.mark.parametrize("formula", cases(OF_MATRIX))
def test_axes(formula):
    x = 1000 + np.array([[60.0, 1, -3], [-2, 5, 70], [0.5, 2, 1]])
    f = partial(formula, np)
    assert_close(interpreted(f)(x), exact_derivative(formula, x, []))

    def first(n, x):
        return np.ravel(formula(n, x))[0]

    want = np.reshape([exact_derivative(first, x, [place]) for place in np.ndindex(3, 3)], (3, 3))
    assert_close(tg.grad(partial(first, np))(x), want)


COMPILED = [SATURATING["crossentropy of 1"], SATURATING["exp(x)/(1+exp(x))"], NEGATIVE["log(1-exp(x))"]]


@pytest.mark.parametrize("formula", [*COMPILED, OF_THREE["log(softmax)[0]"], OF_THREE["log(exp+exp+exp)"]])
def test_third_derivatives_under_jit(formula):
    def cost(n, x):
        return np.sum(formula(n, x))

    x = np.array([-40.0, -100, -600])
    want = [exact_derivative(cost, x, [0, 0, last]) for last in range(3)]
    assert_close(tg.jit(tg.grad(partial_derivative(partial(cost, np), [0, 0])))(x), want)
