"""Random programs of loops and branches give the same results as written, optimised, and compiled."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, assert_compiles
from tests.loop_programs import LoopProgram
from tracegrad.ir import interpret, verify
from tracegrad.runtime.pipeline import optimize
from tracegrad.trace import Path, record


def graph_of(program, order):
    def derived(count, *floats):
        def cost(floats):
            return sum(np.sin(result).sum() for result in program(count, *floats))

        def slope(floats):
            return sum(np.sin(gradient).sum() for gradient in tg.grad(cost)(floats))

        if order < 2:
            return tg.value_and_grad(cost)(floats) if order else program(count, *floats)
        if program.seed % 2:
            return tg.grad(slope)(floats)
        return tg.jvp(tg.grad(cost), (floats,), (tuple(np.cos(x) for x in floats),))

    arguments = [program.count, *program.floats]
    graph, captures, *_ = record(derived, arguments, Path())
    return graph, [*arguments, *map(np.array, captures)]


def check(program, order, compiled=True):
    graph, arguments = graph_of(program, order)
    optimized = optimize(graph)
    verify(optimized)
    assert_agree(interpret(optimized, arguments), interpret(graph, arguments), 1e-8)
    if compiled:
        assert_compiles(graph, arguments, 1e-8)


@pytest.mark.parametrize("seed", range(24))
def test_values(seed):
    check(LoopProgram(seed), order=0)


@pytest.mark.parametrize("seed", range(100, 114))
def test_gradients(seed):
    check(LoopProgram(seed), order=1)


@pytest.mark.parametrize("seed", range(200, 206))
def test_second_derivatives(seed):
    check(LoopProgram(seed), order=2, compiled=seed < 202)
