"""Sorts of which only some ranks are read."""

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_same
from tracegrad import ops

X = np.random.default_rng(0).normal(size=(50, 40))


def ranks_sorted(graph):
    own = [node.outputs[0].shape[-1] for node in graph.nodes if node.op in (ops.sort, ops.argsort)]
    return own + [count for node in graph.nodes for nested in node.graphs for count in ranks_sorted(nested)]


@pytest.mark.parametrize(
    ("function", "ranks"),
    [
        (lambda x: np.sort(x)[:, :3], 3),
        (lambda x: np.argsort(x, 0)[-4:], 4),
        (lambda x: np.argsort(x)[:, ::-1][:, :5], 5),
        (lambda x: np.sort(x, None)[100:109:4], 9),
        (lambda x: np.partition(x.astype(np.float16), 7)[2:, 7], 1),
        (lambda x: np.sort(x)[:, 10] - np.sort(x)[:, 14], 5),
        (lambda x: tg.scan(lambda _, row: (None, np.sort(row)[-2]), None, x)[1], 1),
        (lambda x: np.sort(x)[:3], 40),
        (lambda x: (np.sort(x)[:, :3], np.sort(x)), 40),
        (lambda x: np.sort(x)[:, :3] + np.sort(x).sum(), 40),
        (lambda x: np.sort(x)[:, : (x[0] > 0).sum()], 40),
    ],
)
def test_only_the_ranks_that_are_read_are_sorted(function, ranks):
    jitted = tg.jit(function)
    assert ranks_sorted(jitted.lower(X).optimized) == [ranks]
    assert_same(jitted(X), function(X))
