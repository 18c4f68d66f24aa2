"""Tables of pairs are reduced along their long axis, with NumPy's results."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracegrad as tg
from tests.graphs import normal
from tracegrad import ops

EVERY_SET_OF_AXES = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]


def shapes_reduced(jitted, *args):
    nodes = jitted.lower(*args).optimized.all_nodes()
    return {node.inputs[0].shape for node in nodes if isinstance(node.op, ops.Reduction)}


def reductions(x, y, weights):
    table = np.where(x[:, None] > y, x[:, None] - y, 0.5) * weights[..., None]
    return [table.sum(axes) for axes in EVERY_SET_OF_AXES], table.max(-1), (table > 1).any(0), table.argmin(-1)


@pytest.mark.parametrize("features", [3, 13])
@pytest.mark.parametrize("dynamic", [False, {"x": (0,), "y": (0,), "weights": (0, 1)}], ids=["fixed", "dynamic"])
def test_every_reduction(features, dynamic):
    f, args = tg.jit(reductions, dynamic=dynamic), (normal(9, features), normal(37, features, seed=1), normal(9, 37))
    assert {shape[1] for shape in shapes_reduced(f, *args)} == {features}
    for got, want in zip(*map(tg.tree.leaves, (f(*args), reductions(*args))), strict=True):
        assert got.dtype == want.dtype
        assert_allclose(got, want, atol=1e-12)


def test_a_gradient_in_a_loop_with_a_batch():
    def energy(x):
        return np.exp(-((x[:, :, None] - x[:, None]) ** 2).sum(-1)).sum()

    def force(x):
        apart = x[:, :, None] - x[:, None]
        return 4 * (np.exp(-(apart**2).sum(-1, keepdims=True)) * apart).sum(2)

    f, x = tg.jit(lambda x: tg.fori_loop(0, 2, lambda _, x: x - tg.grad(energy)(x), x)), normal(2, 20, 5)
    assert (2, 20, 5, 20) in shapes_reduced(f, x)
    once = x + force(x)
    assert_allclose(f(x), once + force(once), atol=1e-12)


def test_a_table_in_memory_keeps_its_layout():
    f, table = tg.jit(lambda table, y: ((table - y) ** 2).sum(-1)), normal(9, 37, 6)
    assert shapes_reduced(f, table, table[0]) == {(9, 37, 6)}


def test_a_table_that_is_also_returned():
    def f(x, y):
        apart = x[:, None] - y
        return apart, abs(apart).sum(-1)

    x, y = normal(9, 6), normal(37, 6)
    for got, want in zip(tg.jit(f)(x, y), f(x, y), strict=True):
        assert_allclose(got, want, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool", "complex64"])
def test_an_outer_product_is_such_a_table(dtype):
    def f(x, y):
        outer = x[:, :, None] @ y[:, None]
        return outer, outer.any((1, 2))

    x, y = (np.round(2 * normal(9, size)).astype(dtype) for size in (37, 6))
    (got, nonzero), want = tg.jit(f)(x, y), f(x, y)
    assert got.dtype == want[0].dtype and (got == want[0]).all() and (nonzero == want[1]).all()
    assert not np.signbit(got.real[got.real == 0].astype(float)).any()
    assert shapes_reduced(tg.jit(f), x, y) == {(9, 6, 37)}
