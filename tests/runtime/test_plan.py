"""A plan gives what the interpreter gives, and overwrites only what is its own."""

import tracemalloc

import numpy as np
import pytest

import tracegrad as tg
from tests.fuzz.generate import EXACT, SMOOTH, generate
from tests.fuzz.steps import blocks
from tests.graphs import assert_agree, normal, traced
from tests.ops.table import TABLE
from tracegrad.ir import interpret
from tracegrad.runtime import plan
from tracegrad.runtime.plan import Plan
from tracegrad.trace import Path, record


@pytest.fixture(params=["as it is", "everything is large"])
def sizes(request, monkeypatch):
    if request.param == "everything is large":
        monkeypatch.setattr(plan, "_LARGE", 2)


def read_only(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


def assert_as_interpreted(graph, arguments, tolerance=0.0):
    arguments, prepared = [read_only(x) for x in arguments], Plan(graph)
    first, second = prepared(arguments), prepared(arguments)
    assert_agree(first, interpret(graph, arguments), tolerance)
    assert_agree(second, first)


@pytest.mark.parametrize("seed", range(60))
def test_exact_programs(seed, sizes):
    assert_as_interpreted(*generate(seed, EXACT, room=20_000).traced())


@pytest.mark.parametrize("seed", range(25))
def test_gradients_of_smooth_programs(seed, sizes):
    assert_as_interpreted(*generate(seed, SMOOTH, room=20_000, plan=[blocks.derivative]).traced(), 1e-9)


def test_every_function(monkeypatch):
    monkeypatch.setattr(plan, "_LARGE", 2)
    for function, arguments, _ in TABLE.values():
        graph, captures, *_ = record(function, [np.array(x) for x in arguments], Path())
        assert_as_interpreted(graph, [*arguments, *captures], 1e-6)


def through_a_view(x):
    y = x + 1
    backwards = y[::-1]
    return y * 2, backwards + 0.5


def through_an_output(x):
    y = x + 1
    return y.reshape(2, -1), y * 2


def through_a_broadcast(x):
    y = x + 1
    rows = np.broadcast_to(y, (2, *y.shape))
    return np.exp(y) + rows


def before_a_write(x):
    y = x + 1
    half, element, picked = y[:8] * 1, y[3], y[np.argmax(x)]
    y[2:5] = 0
    y[np.argmax(x)] = 7
    return y, half, element, picked


def of_a_constant(x):
    y = np.zeros_like(x) + np.arange(16.0)
    y[0] += x[0]
    z = np.ones_like(x)
    z[1] += x[1]
    return y, z


@pytest.mark.parametrize("f", [through_a_view, through_an_output, through_a_broadcast, before_a_write, of_a_constant])
def test_what_is_still_needed_is_not_overwritten(f, sizes):
    x = normal(16)
    assert_as_interpreted(traced(f, x), [x])


def peak_bytes(graph, *arguments):
    prepared = Plan(graph)
    tracemalloc.start()
    try:
        prepared(arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_chain_of_ufuncs_takes_one_array():
    x = normal(100_000)
    assert peak_bytes(traced(lambda x: np.sin(x * 2 + 1) - x, x), x) < 1.5 * x.nbytes


def test_single_elements_are_written_in_place():
    def f(x):
        y = x.copy()
        for i in range(1, 10):
            y[i] = y[i - 1] * y[i]
        return y

    x = normal(100_000)
    assert peak_bytes(traced(f, x), x) < 1.5 * x.nbytes
    assert peak_bytes(traced(tg.grad(lambda x: f(x)[9]), x), x) < 1.5 * x.nbytes
