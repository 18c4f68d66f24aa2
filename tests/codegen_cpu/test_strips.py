"""Nests that turn an array round, in whole strips and ragged ones."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import RUNNABLE_MACHINES, assert_agree, lowered, normal, traced
from tests.guard_pages import between_guard_pages
from tracegrad.loops.turning import turned_loop
from tracegrad.runtime.executable import compile_graph


@pytest.mark.parametrize("target", RUNNABLE_MACHINES, ids=lambda target: target.cpu)
@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((512, 640), (1, 0), "float32"),
        ((301, 1013), (1, 0), "float64"),
        ((5, 45, 47, 21), (0, 3, 1, 2), "int8"),
        ((3, 37, 30, 14), (0, 2, 3, 1), "float16"),
        ((3, 3, 70, 90), (3, 2, 0, 1), "bool"),
    ],
)
def test_every_element_arrives(target, shape, order, dtype):
    def f(x):
        return np.pad(x.transpose(order), [(0, 0)] * (x.ndim - 1) + [(1, 2)])

    x = (normal(*shape) * 3).astype(int).astype(dtype)
    for turn in (f, lambda x: x.transpose(order).copy()):
        graph = traced(turn, x)
        assert any(turned_loop(nest) for step in lowered(graph).steps for nest in step.nests)
        for at_end in (False, True):
            assert_agree(compile_graph(graph, machine=target)([between_guard_pages(x, at_end)]), [turn(x)])


def test_run_time_sizes():
    f = tg.jit(lambda x: 2 * x.swapaxes(1, 2), dynamic=True)
    for shape in [(2, 3, 5), (4, 0, 3), (3, 2, 0), (7, 300, 211), (1, 16, 4096)]:
        assert_agree([f(normal(*shape))], [2 * normal(*shape).swapaxes(1, 2)])


def test_an_array_may_be_updated_in_place_from_a_turned_one():
    start, step = normal(203, 307), normal(307, 203)
    w = tg.shared(start)
    tg.jit(lambda step: w.set_value(w - step.T * step.T[::1, ::-1]))(step)
    assert_agree([w.get_value()], [start - step.T * step.T[:, ::-1]])


@pytest.mark.parametrize("target", RUNNABLE_MACHINES, ids=lambda target: target.cpu)
def test_operands_and_results_may_lie_either_way(target):
    def f(a, b, c, row):
        total = a.T * b.T + c + row
        return total, total > 0, (total - row[::-1]).astype(np.float32)

    arrays = [normal(203, 307), normal(203, 307, seed=1).astype(np.float32), normal(307, 203), normal(203)]
    assert_agree(compile_graph(traced(f, *arrays), machine=target)(arrays), f(*arrays))
