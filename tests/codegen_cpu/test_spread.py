"""Loops whose steps are independent run on several threads, with the results and the errors of one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg
from tests.graphs import normal


def is_spread(jitted, *args):
    return "@steps" in jitted.lower(*args).llvm_ir()


def root(x, while_loop=tg.while_loop):
    return while_loop(lambda y: abs(y * y - x) > 1e-12 * x, lambda y: (y + x / y) / 2, x)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dynamic", [False, True])
def test_tapes_of_different_lengths(threads, dynamic):
    f, x = tg.jit(tg.vmap(tg.value_and_grad(root)), dynamic=dynamic), np.geomspace(2, 1e9, 1001)
    assert is_spread(f, x)
    with tg.config(threads=threads):
        for part in (x, x[:0], x[:1], x[:300]) if dynamic else (x,):
            assert_allclose(f(part), (np.sqrt(part), 0.5 / np.sqrt(part)), rtol=1e-5)


@pytest.mark.parametrize("steps", [3, 400], ids=["on the stack", "on the heap"])
def test_products_and_temporaries_are_each_threads_own(steps):
    def instance(x, w):
        states = tg.scan(lambda h, _: (np.tanh(h @ w), h), x, length=steps)[1]
        return tg.cond(x[0, 0] > 0, lambda: states[::-1].sum(0), lambda: states[-1])

    def plain(x, w):
        states = [x]
        while len(states) < steps:
            states.append(np.tanh(states[-1] @ w))
        return sum(states) if x[0, 0] > 0 else states[-1]

    f, xs, w = tg.jit(lambda xs, w: tg.map(lambda x: instance(x, w), xs)), normal(50, 4, 24), normal(24, 24) / 9
    assert is_spread(f, xs, w)
    with tg.config(threads=1):
        alone = f(xs, w)
    with tg.config(threads=3):
        assert_array_equal(f(xs, w), alone)
    assert_allclose(alone, [plain(x, w) for x in xs], atol=1e-12)


def test_a_loop_that_runs_backwards():
    f = tg.jit(lambda xs: tg.scan(lambda _, x: (None, root(x)), None, xs, reverse=True)[1])
    x = np.geomspace(2, 1e9, 777)
    assert is_spread(f, x)
    assert_allclose(f(x), np.sqrt(x))


def test_the_first_failure_is_reported_though_later_steps_fail_or_never_end():
    def walk(links, start):
        return tg.while_loop(lambda at: at != 0, lambda at: links[at], start)

    f, links = tg.jit(tg.vmap(walk, (None, 0))), np.append(np.arange(-1, 5000), 5001)
    starts = np.full(400, 5000)
    assert is_spread(f, links, starts)
    for later in (9999, 5001):
        starts[150], starts[151:] = 7777, later
        with tg.config(threads=3), pytest.raises(IndexError, match="index 7777 "):
            f(links, starts)


def test_dependent_ordered_and_large_steps_stay_in_order():
    x = np.geomspace(2, 1e9, 1001)
    assert not is_spread(tg.jit(lambda xs: tg.scan(lambda c, x: (root(c + x), c), 0.0, xs)), x)
    assert not is_spread(tg.jit(lambda xs: tg.map(lambda x: (tg.debug.print("{}", x), root(x))[1], xs)), x)
    assert not is_spread(tg.jit(lambda xs: tg.map(lambda x: np.exp(x[:, None] * x).sum(), xs)), np.ones((9, 999)))
