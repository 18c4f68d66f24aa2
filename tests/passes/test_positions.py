"""Indices that count along an axis need no check, no table and no scatter, and give NumPy's results."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.graphs import lowered, normal, op_names, traced
from tracegrad.loops.steps import Kernel

X, LABELS = normal(40, 7, 3), np.random.default_rng(0).integers(-7, 7, 40)
INDICES = {
    "rows": lambda xp, y: (xp.arange(len(y)), y),
    "a column of rows": lambda xp, y: (xp.arange(len(y))[:, None], y[:, None]),
    "columns": lambda xp, y: (y[:7], xp.arange(7)),
    "two axes": lambda xp, y: (xp.arange(len(y))[:, None], y[:, None] + xp.zeros(3, int), xp.arange(3)),
    "two axes, turned": lambda xp, y: (xp.arange(len(y)), y + xp.zeros((3, 1), int), xp.arange(3)[:, None]),
}
NEAR_MISSES = {
    "some rows": lambda xp, y: (xp.arange(20), y[:20]),
    "backwards": lambda xp, y: (xp.arange(len(y))[::-1], y),
    "two swapped": lambda xp, y: (np.r_[1, 0, 2:40], y),
    "two in each row": lambda xp, y: (xp.arange(len(y))[:, None], xp.stack([y, y], 1)),
    "a diagonal": lambda xp, y: (xp.arange(3), y[:3], xp.arange(3)),
    "folded": lambda xp, y: (xp.arange(40).reshape(8, 5), y.reshape(8, 5)),
}


def picking(index, xp):
    return tg.value_and_grad(lambda x, y: (x[index(xp, y)] ** 2).sum() / 2)


@pytest.mark.parametrize("xp", [np, tnp], ids=["constant", "iota"])
@pytest.mark.parametrize("name", INDICES | NEAR_MISSES)
def test_values_and_gradients(name, xp):
    index = (INDICES | NEAR_MISSES)[name]
    f, at, expected = tg.jit(picking(index, xp)), index(np, LABELS), np.zeros_like(X)
    np.add.at(expected, at, X[at])
    value, gradient = f(X, LABELS)
    assert value == pytest.approx((X[at] ** 2).sum() / 2, rel=1e-14)
    assert_array_equal(gradient, expected)
    if xp is tnp or name in NEAR_MISSES or name == "rows":
        assert ("scatter_add" in op_names(f.lower(X, LABELS).optimized)) == (name in NEAR_MISSES)


def test_a_selected_zero_is_positive_as_a_sum_is():
    gradient = tg.jit(tg.grad(lambda x, y, w: (x[np.arange(40), y] * w).sum()))(X, LABELS, np.full((40, 3), -0.0))
    assert not np.signbit(gradient).any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_the_labels_are_checked(dynamic):
    f = tg.jit(lambda x, y: x[tnp.arange(x.shape[0]), y], dynamic={"x": (0,), "y": (0,)} if dynamic else False)
    nodes = f.lower(X, LABELS).optimized.nodes
    assert sum(node.params.get("error") is IndexError for node in nodes) == 1
    assert_array_equal(f(X, LABELS), X[np.arange(40), LABELS])
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        f(X, np.full(40, 7))


def test_a_range_that_is_too_long_is_refused():
    with pytest.raises(IndexError, match="index 40 is out of bounds"):
        tg.jit(lambda x: x[tnp.arange(41), tnp.zeros(41, int)])(X)


def test_a_loop_still_adds_in_place():
    def f(x, ys):
        return tg.scan(lambda total, y: (total + (x[tnp.arange(40), y] ** 2).sum(), None), 0.0, ys)[0]

    graph = tg.jit(tg.grad(f)).lower(X, np.stack([LABELS] * 5)).optimized
    assert "scatter_onto" in [node.op.name for node in graph.all_nodes()]


def test_picking_from_each_row_joins_the_kernel_that_makes_the_rows():
    def f(x, y):
        return (x - np.log(np.exp(x).sum(1, keepdims=True)))[np.arange(len(y)), y]

    x = normal(400, 300)
    *_, last = (step for step in lowered(traced(f, x, np.zeros(400, int))).steps if isinstance(step, Kernel))
    assert last.rows == 400 and any(nest.elements == x.size for nest in last.nests)
    assert all(store.buffer.size < x.size for nest in last.nests for store in nest.stores)
