"""Rows that are short, strided or turned: how they are addressed, and that vectors keep within them."""

import numpy as np
import pytest

import tracegrad.numpy as tnp
from tests.graphs import RUNNABLE_MACHINES, assert_compiles, lowered, normal, traced
from tracegrad.loops import index as ix
from tracegrad.loops.steps import Kernel


def nests_of(function, *arrays):
    steps = lowered(traced(function, *arrays)).steps
    return [nest for step in steps if isinstance(step, Kernel) for nest in step.nests]


def test_a_reshape_under_a_pad_divides_nothing():
    def f(x):
        return np.pad((x + 1).reshape(5, 6, 7, 8), ((0, 0), (1, 1), (0, 0), (0, 0)))

    x = normal(5, 6, 56)
    assert all(ix.is_affine(index) for nest in nests_of(f, x) for index in nest.indices())
    assert_compiles(traced(f, x), [x])


@pytest.mark.parametrize(("repeats", "count"), [(2, 1), (64, 2)])
def test_a_transposed_row_is_copied_if_it_is_read_often(repeats, count):
    assert len(nests_of(lambda x, w: x * w.T, normal(repeats, 9, 32), normal(32, 9))) == count


@pytest.mark.parametrize("target", RUNNABLE_MACHINES)
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_interleaved_stores_and_partial_vectors(dtype, target):
    def f(x):
        stacks = [np.stack([x + k for k in range(count)], -1) for count in (2, 3, 4)]
        return *stacks, np.stack([x > 0, x < 1], -1), x[:, :-1:2], np.pad(x[:, 1::3], ((1, 1), (0, 0)))

    x = (normal(71, 31) * 20).astype(dtype)
    assert_compiles(traced(f, x), [x], target=target)


@pytest.mark.parametrize("target", RUNNABLE_MACHINES)
@pytest.mark.parametrize("columns", [5, 8, 13, 27])
def test_totals_of_short_rows(columns, target):
    def f(x, picks):
        whole = np.round(x * 9)  # so that the sums are exact
        into = tnp.zeros((3, columns), x.dtype)
        np.add.at(into, picks[:, None] + np.zeros(x.shape[1], int), whole)
        return whole.sum((0, 1)), whole.sum(1), x.max(1), (x > 2).any((0, 1)), whole.astype(np.int8).min(1), into

    arrays = [normal(6, 701, columns).astype(np.float32), np.array([0, 2, 2, 1, 0, -1])]
    assert_compiles(traced(f, *arrays), arrays, target=target)
