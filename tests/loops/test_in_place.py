import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import lowered, normal, traced
from tracegrad.loops.in_place import overwritable
from tracegrad.loops.steps import Kernel, Repeat

X = normal(200, 200)


def loops_of(f, *arrays):
    return [step for step in lowered(traced(f, *arrays)).steps if isinstance(step, Repeat)]


@pytest.mark.parametrize(
    ("step", "in_place"),
    [
        (lambda a: np.sin(a) + a, True),
        (lambda a: a - a.mean(1, keepdims=True), True),
        (lambda a: a - a.mean(0), True),
        (lambda a: a.T * 2, False),
        (lambda a: a + np.roll(a, 1, 0), False),
        (lambda a: a @ a, False),
    ],
)
def test_which_carries_are_updated_in_place(step, in_place):
    (loop,) = loops_of(lambda x: tg.fori_loop(0, 5, lambda _, a: step(a), x), X)
    assert [carry.in_place for carry in loop.carries if carry.result.size > 1] == [in_place]


def assigned(y, where, new):
    y = y.copy()
    y[where] = new
    return y


STEPS_THAT_NEED_THE_OLD_ARRAY = {
    "one element is put back": lambda x, i: assigned(x * 2, 0, x[0]),
    "a moving element is put back": lambda x, i: assigned(x * 2, i, x[i]),
    "a slice is put back": lambda x, i: assigned(x * 2, slice(3, 9), x[3:9]),
    "picked elements are put back": lambda x, i: assigned(x * 2, k := i + np.arange(40) * 2, x[k]),
    "many indices repeat": lambda x, i: assigned(x, k := i + np.arange(60) % 3, x[k] * 2),
    "a few indices repeat": lambda x, i: assigned(x, k := i + np.array([1, 2, 1]), x[k] * 2),
    "all indices are one constant": lambda x, i: assigned(x, k := np.ones(60, int), x[k] * 2),
    "all indices are one number": lambda x, i: assigned(x, k := i + np.zeros(60, int), x[k] * 2),
}


@pytest.mark.parametrize("shape", [(600,), (200, 3)])
@pytest.mark.parametrize("step", STEPS_THAT_NEED_THE_OLD_ARRAY.values(), ids=STEPS_THAT_NEED_THE_OLD_ARRAY)
def test_an_assignment_reads_the_array_as_it_was_before_the_step(step, shape):
    def body(i, state):
        x, total = state
        return step(x, i), total + x.sum()  # a later reader, so that the assignment is given no copy to read

    x = normal(*shape)
    want = body(2, body(1, body(0, (x, 0.0))))
    got = tg.jit(lambda x: tg.fori_loop(0, 3, body, (x, 0.0)))(x)
    np.testing.assert_array_equal(got[0], want[0])
    np.testing.assert_array_equal(tg.jit(lambda x: tg.fori_loop(0, 3, lambda i, x: step(x, i), x))(x), want[0])
    donating = tg.jit(lambda x: step(x, 0), donate_argnums=0)
    np.testing.assert_array_equal(donating(x.copy()), step(x, 0))


def test_the_gradient_of_reading_an_element_costs_one_element_a_step():
    def f(x):
        return tg.fori_loop(1, len(x), lambda i, total: np.sin(total + x[i] * x[i - 1]), 0.0)

    backward = loops_of(tg.grad(f), normal(5000))[-1]
    assert all(isinstance(step, Kernel) for step in backward.body)
    assert {nest.elements for step in backward.body for nest in step.nests} == {1}


@pytest.mark.parametrize(
    ("f", "pairs"),
    [
        (lambda x, y, i: (y * 2, x + y), {(0, 0), (0, 1), (1, 0), (1, 1)}),
        (lambda x, y, i: x[i].sum() + x, {(0, 0)}),
        (lambda x, y, i: (z := x + 1, y[z.sum().astype(int)]), set()),  # the index may fail after the write
        (lambda x, y, i: x + x.T, set()),
        (lambda x, y, i: (z := x + 1, z - z.mean(0) + x), {(0, 1)}),
    ],
)
def test_which_inputs_an_output_may_replace(f, pairs):
    program = lowered(traced(f, X, X, np.array(0)))
    assert {(old, new) for old, new, _ in overwritable(program)} == pairs
