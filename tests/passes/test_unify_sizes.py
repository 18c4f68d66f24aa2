"""Sizes that guards prove equal become one, and a short axis gets versions of its own."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import op_names
from tracegrad.ir import verify
from tracegrad.loops.lower import lower
from tracegrad.loops.steps import Kernel, Product, Repeat
from tracegrad.loops.verifier import verify_program


def optimized(function, *shapes):
    graph = tg.jit(function, dynamic=True).lower(*map(np.ones, shapes)).optimized
    verify(graph)
    verify_program(lower(graph))
    return graph


def kernels_with_loops(steps):
    return [step for step in steps if isinstance(step, Kernel) and any(nest.variables for nest in step.nests)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (np.exp(y).sum(1), (x * y).sum(1)),
        lambda x, y: tg.nn.softmax(np.exp(x[1:] - y[:-1]) * y[1:]),
        lambda x, y: tg.nn.softmax(np.exp(x.ravel()).reshape(x.shape) + y),
        lambda x, y: tg.nn.softmax(np.exp(x.reshape(x.shape[0] * x.shape[1])).reshape(x.shape) + y),
        tg.grad(lambda x, y: (tg.nn.softmax(x) * y).sum()),
    ],
)
def test_arrays_of_equal_sizes_fuse(function):
    steps = lower(optimized(function, (5, 4), (5, 4))).steps
    assert len(kernels_with_loops(steps)) == len(steps) - 1 == 1


def test_guards_come_first_and_leave_no_retyping():
    names = op_names(optimized(lambda x, y: np.exp(x) + y + np.arange(3.0), 3, 3))
    assert "slice" not in names and "check" not in names[names.index("exp") :]


def test_a_product_keeps_its_epilogue():
    steps = lower(optimized(lambda x, w, b: np.tanh(x @ w + b), (5, 4), (4, 3), 3)).steps
    assert isinstance(steps[-1], Product) and steps[-1].epilogue.nests


def test_sizes_are_one_inside_a_loop():
    graph = optimized(lambda x, y: tg.fori_loop(0, 9, lambda _, u: u * (u[1:] * y[:-1]).sum() + y, x), 4, 4)
    (loop,) = (step for step in lower(graph).steps if isinstance(step, Repeat))
    assert not [name for node in graph.nodes for body in node.graphs for name in op_names(body) if name == "check"]
    assert len(kernels_with_loops(loop.body)) == 2


def distances(x, y):
    return np.sqrt(((x[:, None] - y) ** 2).sum(-1) + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (distances(x, y), x[:, 1:] * 2, x.ravel()),
        lambda x, y: tg.fori_loop(0, 2, lambda _, u: u + distances(u, y) @ y / 99, x),
    ],
)
def test_each_length_of_a_short_axis_finds_its_version(function):
    assert [len(node.graphs) for node in optimized(function, (5, 7), (6, 7)).nodes if node.graphs] == [4]
    jitted = tg.jit(function, dynamic=True)
    for width in range(7):
        x, y = np.random.default_rng(width).normal(size=(2, 11, width))
        for ours, theirs in zip(*(tg.tree.leaves(f(x, y[:9])) for f in (jitted, function)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-12, strict=True)
    assert jitted.cache_info().compiles == 1


def test_a_plain_row_sum_has_one_version():
    assert "cond" not in op_names(optimized(lambda x, y: (x * y).sum(-1), (5, 3), (5, 3)))
