"""Checks each entry of the table, and that the table leaves nothing out."""

import math
import operator

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_same
from tests.ops.table import TABLE
from tracegrad import ops
from tracegrad.ir import Effect
from tracegrad.numpy.rules.unavailable import Refusal
from tracegrad.trace import FUNCTIONS, METHODS, PROPERTIES, fill_tables

STEP = 1e-6
# These give Python objects, so the tests of guards and of Python values have them.
NEED_REAL_VALUES = (operator.contains, "item", "tolist", bool, int, float, operator.index, np.ndarray)
NEED_REAL_VALUES += (math.floor, math.ceil, math.trunc, hash, format)


def is_double(x):
    return np.result_type(x) == np.float64


class Problem:
    """An entry as a function from its float64 arguments to its float results, with random directions for both."""

    def __init__(self, entry):
        self.entry, rng = entry, np.random.default_rng(1)
        self.point = [x for x in entry.args if is_double(x)]
        self.direction = [rng.normal(size=x.shape) for x in self.point]
        self.weights = [rng.normal(size=y.shape) for y in self.reference(self.point)]

    def _call(self, function, point):
        remaining = iter(point)
        args = [next(remaining) if is_double(x) else x for x in self.entry.args]
        return [y for y in tg.tree.leaves(function(*args)) if np.result_type(y).kind == "f"]

    def traced(self, point):
        return self._call(self.entry.function, point)

    def reference(self, point):
        return self._call(self.entry.reference, point)

    def cost(self, point):
        """Not linear, so that linear operations have a second derivative to get wrong."""
        return inner(self.weights, [y + y * y for y in self.traced(point)])

    def gradient(self, point):
        return tg.grad(self.cost)(point)

    def slope(self, point):
        return tg.jvp(self.cost, (point,), (self.direction,))[1]

    def differences(self, function):
        above, below = (
            function([np.asarray(x + step * u) for x, u in zip(self.point, self.direction, strict=True)])
            for step in (STEP, -STEP)
        )
        return [(a - b) / (2 * STEP) for a, b in zip(above, below, strict=True)]

    def gradient_and_curvature(self, point):
        return tg.jvp(self.gradient, (point,), (self.direction,))


def inner(xs, ys):
    return sum(np.sum(x * y) for x, y in zip(xs, ys, strict=True))


def assert_close(got, want, tolerance):
    for ours, theirs in zip(tg.tree.leaves(got), tg.tree.leaves(want), strict=True):
        scale = max(1, np.abs(theirs).max(initial=0))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=False, strict=True)


PROBLEMS = {name: Problem(entry) for name, entry in TABLE.items()}
DIFFERENTIABLE = [name for name, problem in PROBLEMS.items() if problem.point and problem.weights]


@pytest.mark.parametrize("mode", ["interpret", "compile"])
@pytest.mark.parametrize("name", TABLE)
def test_values(name, mode):
    function, args, reference = TABLE[name]
    assert_same(tg.jit(function, mode=mode)(*args), reference(*args))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_first_derivatives_and_the_adjoint_identity(name):
    problem = PROBLEMS[name]
    _, pushed = tg.jvp(problem.traced, (problem.point,), (problem.direction,))
    assert_close(pushed, problem.differences(problem.reference), 1e-7)
    (pulled,) = tg.vjp(problem.traced, problem.point)[1](problem.weights)
    assert_close(inner(pulled, problem.direction), inner(problem.weights, pushed), 1e-11)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_derivatives_in_every_order_of_modes(name):
    problem = PROBLEMS[name]
    point, direction = problem.point, problem.direction
    _, curvature = problem.gradient_and_curvature(point)
    assert_close(curvature, problem.differences(problem.gradient), 1e-6)
    assert_close(tg.grad(lambda xs: inner(problem.gradient(xs), direction))(point), curvature, 1e-11)
    assert_close(tg.jvp(problem.slope, (point,), (direction,))[1], inner(curvature, direction), 1e-11)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_compiled_derivatives(name):
    function, point = PROBLEMS[name].gradient_and_curvature, PROBLEMS[name].point
    assert_close(tg.jit(function, mode="compile")(point), function(point), 1e-11)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_in_single_precision(name):
    problem = PROBLEMS[name]
    gradient = problem.gradient([x.astype(np.float32) for x in problem.point])
    assert_close(gradient, [g.astype(np.float32) for g in problem.gradient(problem.point)], 1e-4)


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name != "cond"])  # its branches have fixed shapes
def test_gradients_with_every_axis_dynamic(name):
    problem = PROBLEMS[name]

    def cost(point):
        return sum(np.sum(np.sin(y)) for y in problem.traced(point))

    gradient = tg.jit(tg.grad(cost), dynamic=True, mode="interpret")
    assert_close(gradient(problem.point), tg.grad(cost)(problem.point), 1e-11)


def test_every_registered_function_is_in_the_table(monkeypatch):
    """docs/coverage.md lists these as traced, since it is written from the same tables."""
    unused = set()

    def watch(table, key, implementation):
        def watched(*args, **kwargs):
            unused.discard(watched)
            return implementation(*args, **kwargs)

        watched.key = key
        unused.add(watched)
        monkeypatch.setitem(table, key, watched)

    fill_tables()
    for table in (FUNCTIONS, METHODS, PROPERTIES):
        for key, implementation in table.items():
            if not isinstance(implementation, Refusal) and key not in NEED_REAL_VALUES:
                watch(table, key, implementation)
    for function, args, _ in TABLE.values():
        tg.jit(lambda *xs, function=function: function(*xs), mode="interpret")(*args)
    assert not unused, [watched.key for watched in unused]


def test_every_derivative_rule_is_in_the_table(monkeypatch):
    unused = set()

    def watch(primitive, rule):
        implementation = getattr(primitive, rule)

        def watched(*args, **kwargs):
            unused.discard((primitive.name, rule))
            return implementation(*args, **kwargs)

        if implementation is not None:
            unused.add((primitive.name, rule))
            monkeypatch.setattr(primitive, rule, watched)

    for primitive in ops.PRIMITIVES.values():
        if primitive.declared_effect is not Effect.ORDERED:  # their rule only refuses
            watch(primitive, "jvp")
            watch(primitive, "transpose")
    for name in DIFFERENTIABLE:
        problem = PROBLEMS[name]
        point = [x.astype(np.float32) for x in problem.point]  # so that conversions are differentiated too
        tg.grad(lambda xs, problem=problem: problem.slope(xs) + inner(problem.gradient(xs), problem.direction))(point)
    unused.discard(("copy", "jvp"))  # copies are dropped before any derivative is taken
    unused -= {
        ("undefined", "jvp"),
        ("foreign", "jvp"),
        ("no_derivative", "jvp"),
        ("missing_tangent", "jvp"),
        ("missing_tangent", "transpose"),
        ("reflectors", "jvp"),
    }  # refuse
    assert not unused, sorted(unused)
