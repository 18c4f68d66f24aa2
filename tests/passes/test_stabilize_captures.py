"""Formulas that begin outside a loop or a branch, and end inside."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracegrad as tg
from tests.graphs import normal, op_names, traced
from tracegrad.ir import verify
from tracegrad.passes.stabilize import stabilize

INSIDE = {
    "loop": lambda f, x: tg.fori_loop(0, 1, lambda _, c: c + f(), 0.0),
    "branch": lambda f, x: tg.cond(x == x, f, lambda: 0.0),
    "branch in a loop": lambda f, x: tg.scan(lambda c, _: (tg.cond(c == 0, f, lambda: c), None), 0.0, length=2)[0],
}
# The first half, the second, a point, and the value and slope there.
HALVES = {
    "softplus": (np.exp, lambda u: np.log(1 + u), 800.0, (800, 1)),
    "log sigmoid": (lambda x: 1 / (1 + np.exp(-x)), np.log, -800.0, (-800, 1)),
    "log1p": (lambda x: 1 + x, np.log, 1e-20, (1e-20, 1)),
    "expm1": (np.exp, lambda u: u - 1, 1e-20, (1e-20, 1)),
}


@pytest.mark.parametrize("inside", INSIDE.values(), ids=INSIDE)
@pytest.mark.parametrize(("first", "second", "point", "expected"), HALVES.values(), ids=HALVES)
def test_a_formula_is_seen_through_a_capture(inside, first, second, point, expected):
    def f(x):
        half = first(x)
        return inside(lambda: second(half), x)

    assert_allclose(tg.value_and_grad(f)(point), expected, rtol=1e-15)
    assert_allclose(tg.jit(tg.value_and_grad(f))(point), expected, rtol=1e-15)


def test_a_formula_is_not_seen_through_a_carry():
    assert tg.jit(lambda x: tg.fori_loop(0, 1, lambda _, u: np.log(u), 1 + x))(1e-20) == 0


def test_a_compensated_formula_stays_as_written():
    def f(x):
        u = 1 + x
        return tg.cond(x > 0, lambda: np.stack([np.log(u), u - 1]), lambda: np.zeros(2))

    assert_allclose(tg.jit(f)(1e-15), [np.log(1 + 1e-15), (1 + 1e-15) - 1], rtol=1e-15)


def test_rows_are_normalised_before_the_loop_that_picks_from_them():
    def f(x):
        p = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
        return tg.fori_loop(0, 3, lambda i, total: total + np.log(p[i, i]), 0.0)

    graph = stabilize(traced(f, normal(3, 3)))
    verify(graph)
    assert "log_softmax" in op_names(graph)
    assert tg.jit(f)(-1000 * np.eye(3)) == pytest.approx(3 * (-1000 - np.log(2)))
