import gc
import subprocess
import sys
import warnings

import numpy as np
import pytest
from numpy.random import randn

import tracegrad as tg

GENERATOR = np.random.default_rng(0)
LEGACY = np.random.RandomState(0)


def with_global_function(x):
    y = 2 * x
    return y + np.random.normal()


def with_imported_function(x):
    y = 2 * x
    return y + randn()


def with_generator(x):
    y = 2 * x
    return y + GENERATOR.normal(size=3)


def with_random_state(x):
    y = 2 * x
    return y + LEGACY.rand(3)


def with_unseeded(x):
    y = 2 * x
    return y + np.random.default_rng().normal()


class Model:
    def __init__(self):
        self.noise = np.random.default_rng(0)

    def __call__(self, x):
        y = 2 * x
        return y + self.noise.normal()


def warned_lines(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    assert all("frozen" in str(each.message) and each.filename == __file__ for each in caught)
    return [each.lineno for each in caught]


def last_line(function):
    return function.__code__.co_firstlineno + 2


@pytest.mark.parametrize(
    "f", [with_global_function, with_imported_function, with_generator, with_random_state, with_unseeded]
)
def test_warns_once_at_the_draw(f):
    x, jitted = np.ones(3), tg.jit(lambda x: f(x), mode="interpret")
    assert warned_lines(lambda: (jitted(x), jitted(x))) == [last_line(f)]

    def loop(x):
        return tg.fori_loop(0, 2, lambda i, x: f(x), x)

    assert warned_lines(lambda: loop(x)) == [last_line(f)]
    assert warned_lines(lambda: tg.jit(loop, mode="interpret")(x)) == [last_line(f)]
    assert warned_lines(lambda: tg.grad(lambda x: f(x).sum())(x)) == []


def test_finds_attributes_and_arguments():
    assert warned_lines(lambda: tg.jit(Model(), mode="interpret")(1.0)) == [last_line(Model.__call__)]

    def with_argument(x, source):
        y = 2 * x
        return y + source.normal()

    jitted = tg.jit(with_argument, mode="interpret")
    assert warned_lines(lambda: jitted(1.0, np.random.default_rng(0))) == [last_line(with_argument)]


def test_is_silent_without_a_draw_or_with_a_seed():
    def f(x, noisy=False):
        return with_generator(x) if noisy else x + np.random.default_rng(0).normal()

    assert warned_lines(lambda: tg.jit(f, mode="interpret")(1.0)) == []


def test_leaves_numpy_random_unimported_yet_sees_its_first_use():
    source = """
import sys, numpy as np, tracegrad as tg
tg.jit(lambda x: x + 1, mode="interpret")(1.0)
assert "numpy.random" not in sys.modules
tg.jit(lambda x: x + np.random.rand(), mode="interpret")(1.0)
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0 and "<string>:5: RuntimeWarning" in done.stderr, done.stderr


def test_a_dict_may_shrink_while_it_is_searched():
    """A weak dict does so whenever the collector runs, which may be at any allocation."""
    cache = dict.fromkeys(map(str, range(100_000)))

    def shrink(phase, info):
        cache.pop(next(reversed(cache), None), None)

    usual = gc.get_threshold()
    gc.callbacks.append(shrink)
    gc.set_threshold(1)
    try:
        # Tuples that are kept leave none on the interpreter's free list, whose reuse is no allocation.
        kept = [(i, i) for i in range(5000)]
        doubled = tg.vmap(lambda x: 2 * x if cache and kept else x)(np.ones(2))
    finally:
        gc.set_threshold(*usual)
        gc.callbacks.remove(shrink)
    assert doubled.tolist() == [2, 2] and len(cache) < 100_000
