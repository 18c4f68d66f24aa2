"""What is inside each limit of docs/limits.md works, and what is beyond it is refused at the user's line."""

import numpy as np
import pytest

import tracegrad as tg
from tracegrad.limits import MOST_AXES, MOST_NESTED_TRACES, MOST_TREE_LEVELS
from tracegrad.trace import trace

HERE = r".*test_limits\.py:\d+"
ONE = np.float64(1)


def with_axes(rank):
    return np.arange(6.0).reshape((2, *[1] * (rank - 2), 3))


@pytest.mark.parametrize("rank", [33, MOST_AXES])
def test_many_axes(rank, tmp_path):
    """Beyond 32, NumPy's `flat` and `broadcast_shapes` raise, and its `add.at` crashes."""
    x, index = with_axes(rank), np.array([1, 1, 0])

    def function(x):
        return ((x[index] * (with_axes(rank)[:1] + 1)) ** 2).sum()

    expected = 2 * x * (x[:1] + 1) ** 2 * np.array([1, 2]).reshape(x.shape[:-1])[..., None]
    slope = tg.grad(function)
    tg.export(tg.jit(slope, mode="interpret"), x).save(tmp_path / "f.tg")
    for way in (slope, slope, tg.jit(slope), tg.load_function(tmp_path / "f.tg", mode="interpret")):
        assert np.array_equal(way(x), expected)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[None], lambda x: tg.vmap(lambda scale: scale * x)(np.ones(2)), lambda x: tg.jacobian(np.sin)(x)],
)
def test_too_many_axes(function):
    with pytest.raises(ValueError, match=rf"can have 64 axes.*reshape to fewer{HERE}"):
        tg.jit(function)(with_axes(MOST_AXES))


def nested(levels, x):
    for level in range(levels):
        x = [x] if level % 2 else {"inner": x}
    return x


def test_deep_trees(tmp_path):
    deepest = nested(MOST_TREE_LEVELS, 1)
    assert tg.tree.leaves(deepest) == [1]
    tg.save(tmp_path / "tree", deepest)
    assert tg.load(tmp_path / "tree") == tg.load(tmp_path / "tree", like=deepest) == deepest

    def function(tree):
        (x,) = tg.tree.leaves(tg.scan(lambda carry, _: (carry, None), tree, length=2)[0])
        return (x**2).sum()

    argument, slope = nested(MOST_TREE_LEVELS - 4, np.ones(2)), tg.jit(tg.grad(function))
    for way in (slope, slope, tg.export(slope, argument)):
        assert tg.tree.leaves(way(argument))[0].tolist() == [2, 2]


def test_trees_that_are_too_deep(tmp_path):
    circle = []
    circle.append(circle)
    for tree in (circle, nested(MOST_TREE_LEVELS + 1, 1.0)):
        with pytest.raises(ValueError, match=rf"nested 100 deep.*contains itself{HERE}"):
            tg.jit(lambda tree: 0)(tree)
        with pytest.raises(tg.UnsupportedError, match=r"nested 100 deep|contains itself"):
            tg.save(tmp_path / "tree", tree)


BODIES = [
    lambda f, x: tg.cond(x > 0, f, np.negative, x),
    lambda f, x: tg.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (np.int64(0), x))[1],
    lambda f, x: tg.scan(lambda c, _: (f(c), None), x, length=1)[0],
    lambda f, x: tg.checkpoint(f)(x),
]


def nest(depth, x):
    return BODIES[depth % len(BODIES)](lambda x: nest(depth - 1, x) + 1, x) if depth else x


def test_deep_nesting():
    depth = MOST_NESTED_TRACES - 1
    function = tg.jit(lambda x: nest(depth, x))
    assert function(ONE) == tg.export(tg.jit(function, mode="interpret"), ONE)(ONE) == 1 + depth
    with pytest.raises(ValueError, match=rf"nested 64 deep{HERE}"):
        tg.jit(lambda x: nest(depth + 1, x))(ONE)


def test_runaway_recursion():
    def factorial(n):
        return tg.cond(n > 0, lambda: n * factorial(n - 1), lambda: 1.0)

    @tg.jit
    def endless(x):
        return endless(x + 1)

    with pytest.raises(ValueError, match=rf"recursion through tg\.cond never ends.*tg\.while_loop{HERE}"):
        tg.jit(factorial)(3.0)
    with pytest.raises(RecursionError, match=HERE):
        endless(1.0)


def test_long_traces(monkeypatch):
    def counted(x, steps):
        for _ in range(steps):
            x = x + x
        return x

    def endless(x):
        while x > 0:
            x = x + 1

    monkeypatch.setattr(trace, "MOST_OPERATIONS", 200)
    assert tg.jit(counted, static_argnums=1, mode="interpret")(ONE, 200) == 2.0**200
    for function in (lambda x: counted(x, 201), endless):
        with pytest.raises(ValueError, match=rf"can have 1,000,000 operations.*tg\.scan{HERE}"):
            tg.jit(function)(ONE)


def test_thousands_of_arguments_and_results():
    numbers, function = [*map(np.float64, range(2000))], tg.jit(lambda *xs: xs[::-1])
    assert function(*numbers) == function(*numbers) == tuple(numbers[::-1])
