import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import tracegrad as tg
from tracegrad import random

KEY, DRAWS = random.key(5), 24_000


def assert_frequencies(rows, chances):
    found = Counter(map(tuple, rows.tolist()))
    assert set(found) == set(chances)
    expected = len(rows) * np.array(list(chances.values()))
    assert stats.chisquare([found[row] for row in chances], expected).pvalue > 1e-4


def many(sample):
    return tg.jit(tg.vmap(sample))(random.split(KEY, DRAWS))


def test_all_orders_are_equally_likely():
    chances = dict.fromkeys(itertools.permutations(range(4)), 1 / 24)
    assert_frequencies(many(lambda key: random.permutation(key, 4)), chances)
    assert_frequencies(random.shuffle_row_elements(KEY, np.tile(np.arange(4), (DRAWS, 1))), chances)


@pytest.mark.parametrize("n", [0, 1, 2, 100_001])
def test_permutations_are_the_same_in_both_modes(n):
    order = random.permutation(KEY, n)
    np.testing.assert_array_equal(np.sort(order), np.arange(n))
    with tg.config(mode="interpret"):
        np.testing.assert_array_equal(random.permutation(KEY, n), order)


def test_axes_and_gradients():
    x, order = np.arange(60.0).reshape(3, 5, 4), random.permutation(KEY, 5)
    np.testing.assert_array_equal(random.permutation(KEY, x, 1), x[:, order])
    apart = random.permutation(KEY, x, 1, independent=True)
    np.testing.assert_array_equal(np.sort(apart, 1), x)
    assert len({tuple(np.argsort(column)) for plane in apart for column in plane.T}) > 6
    picks = random.choice(KEY, 5, (2, 2))
    np.testing.assert_array_equal(random.choice(KEY, x, (2, 2), axis=1), x[:, picks])
    gradient = tg.grad(lambda v: random.permutation(KEY, v) @ np.arange(5.0))(np.ones(5))
    np.testing.assert_array_equal(gradient, np.argsort(order))


@pytest.mark.parametrize("weights", [None, [3, 0, 1, 2, 4], [0, 1, 5, 2, 0]])
@pytest.mark.parametrize("replace", [True, False])
def test_choice(replace, weights):
    p = np.full(5, 0.2) if weights is None else np.array(weights) / sum(weights)
    pairs = itertools.product(range(5), repeat=2) if replace else itertools.permutations(range(5), 2)
    chances = {(i, j): p[i] * p[j] / (1 if replace else 1 - p[i]) for i, j in pairs if p[i] * p[j]}
    assert_frequencies(many(lambda key: random.choice(key, 5, 2, replace, weights)), chances)


@pytest.mark.parametrize("n", [1, 2, 1000])
def test_weights_far_apart_come_in_order(n):
    ranks = np.random.default_rng(0).permutation(n)
    heavy_first = random.choice(KEY, n, n, False, np.where(ranks < 10, 1e25 ** (10.0 - np.minimum(ranks, 10)), 1))
    np.testing.assert_array_equal(heavy_first[:10], np.argsort(ranks)[:10])
    np.testing.assert_array_equal(np.sort(heavy_first), np.arange(n))


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("empty", (0, 1)),
        ("smaller population", (3, 4, False)),
        ("too few", (3, 3, False, [1, 0, 1])),
        ("each of 3", (3, 1, True, [1, 1])),
        ("not all zero", (2, 1, True, [0, 0])),
    ],
)
def test_errors(message, arguments):
    with pytest.raises(ValueError, match=message):
        random.choice(KEY, *arguments)


def test_populations_may_differ_in_size_under_vmap():
    def first(key, n):
        return random.permutation(key, n)[0] + 10 * random.choice(key, n, 2, replace=False)[1]

    keys, sizes = random.split(random.key(1), 3), np.array([2, 9, 5])
    np.testing.assert_array_equal(tg.jit(tg.vmap(first))(keys, sizes), list(map(first, keys, sizes)))


@pytest.mark.parametrize("replace", [True, False])
def test_weights_of_a_run_time_size(replace):
    def pick(weights, n):
        return random.choice(random.key(2), n, 4, replace, weights[:n])

    weights = np.arange(9.0)
    np.testing.assert_array_equal(tg.jit(pick)(weights, 7), pick(weights, 7))


def test_permutations_under_vmap_with_run_time_sizes():
    shuffled = tg.vmap(lambda key, x: tg.random.permutation(key, x))
    dynamic = tg.jit(shuffled, dynamic={"key": (0,), "x": (0, 1)})
    for rows, length in ((3, 5), (4, 9)):
        keys, x = tg.random.split(tg.random.key(0), rows), np.arange(rows * length).reshape(rows, length)
        assert dynamic(keys, x).tolist() == [
            tg.random.permutation(*pair).tolist() for pair in zip(keys, x, strict=True)
        ]
