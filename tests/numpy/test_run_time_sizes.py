"""NumPy on arrays whose first axis has a run-time size."""

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_same
from tests.ops.table import TABLE
from tracegrad import ops
from tracegrad.trace import lift, wrap

X = np.random.default_rng(0).normal(size=(6, 3))


def first_rows(x, n):
    """`x[:n]`, as a loop gives it."""
    return tg.scan(lambda _, row: (None, row), None, x, length=n)[1]


def with_run_time_rows(function, mode):
    """Each argument gets a size of its own, so all that meet must be checked."""

    def loosened(args, rows):
        return function(*(x if n is None else loosen(x, n) for x, n in zip(args, rows, strict=True)))

    def loosen(x, n):
        return wrap(ops.slice_axis(lift(x), 0, 0, lift(n).value))

    jitted = tg.jit(loosened, mode=mode)
    return lambda *args: jitted(args, [len(x) if np.ndim(x) and len(x) != 1 else None for x in args])


# This one builds its branches by hand, for fixed shapes.
NAMES = [name for name in TABLE if name != "cond"]


@pytest.mark.parametrize("name", NAMES)
def test_the_table_works(name):
    function, args, reference = TABLE[name]
    assert_same(with_run_time_rows(function, "interpret")(*args), reference(*args))


@pytest.mark.parametrize("name", NAMES)
def test_the_table_works_with_every_axis_dynamic(name):
    function, args, reference = TABLE[name]
    assert_same(tg.jit(function, dynamic=True, mode="interpret")(*args), reference(*args))


FUNCTIONS = {
    "elementwise": lambda y: (y[1:] - y[:-1], np.where(y > 0, y, y[::-1]) * X[0], np.ones_like(y) / y.shape[0]),
    "reductions": lambda y: (y.mean(), y.var(0), y.max(0), y.argmax(0), y.cumsum(0), y.prod(), y.size),
    "indexing": lambda y: (y[-1], y[y.shape[0] // 2], y[-3:], y[::2, 1], y[-2::-2], y[np.array([0, -1, 0])]),
    "shapes": lambda y: (y.reshape(-1), y.reshape(3, -1).T, y.reshape(y.shape[0], 1, -1), np.diff(y, 2, 0)),
    "joining": lambda y: (np.concatenate([y, X, y[1:]]), np.stack([y[1:], y[:-1]], 1), np.roll(y, 2, 0)),
    "products": lambda y: (y @ X.T, y[1:].T @ y[:-1], y[:, 0] @ y[:, 1], np.einsum("ij,kj->ik", y, y)),
    "sizes": lambda y: (np.full_like(y, 2, shape=(y.shape[0] + 1, 2)), np.tile(y[0], y.shape[0]), y[: y.size // 5]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_values_and_gradients_for_every_length(name):
    function = FUNCTIONS[name]

    def cost(y):
        return sum(np.sum(np.sin(part)) for part in function(y))

    both = tg.jit(lambda x, n: (function(first_rows(x, n)), tg.grad(lambda x: cost(first_rows(x, n)))(x)))
    for n in (1, 2, 6):
        values, gradient = both(X, n)
        assert_same(values, function(X[:n]))
        np.testing.assert_allclose(gradient, tg.grad(lambda x, n=n: cost(x[:n]))(X), atol=1e-12)
    assert both.cache_info().compiles == 1


def test_every_slice():
    bounds = (None, -9, -2, 0, 1, 3, 9)
    slices = [slice(start, stop, step) for start in bounds for stop in bounds for step in (1, -1, 2, -3)]
    take = tg.jit(lambda x, n: [y[part] for y in [first_rows(x, n)] for part in slices], mode="interpret")
    for n in (0, 1, 5):
        assert_same(take(X, n), [X[:n][part] for part in slices])


@pytest.mark.parametrize("mode", ["interpret", "compile"])
@pytest.mark.parametrize(
    ("function", "good", "bad", "error"),
    [
        (lambda y: y + X[:4], 4, 2, ValueError),
        (lambda y: y[:2] * y, 2, 5, ValueError),
        (lambda y: X.T @ y, 6, 0, ValueError),
        (lambda y: y.reshape(-1, 2), 2, 3, ValueError),
        (lambda y: y.max(), 1, 0, ValueError),
        (lambda y: y[-2], 2, 1, IndexError),
    ],
)
def test_sizes_are_checked_at_run_time(function, good, bad, error, mode):
    jitted = tg.jit(lambda x, n: function(first_rows(x, n)), mode=mode)
    assert_same(jitted(X, good), function(X[:good]))
    with pytest.raises(error):
        jitted(X, bad)


def test_directions_are_checked_against_run_time_sizes():
    def pulled(x, n, m):
        return tg.vjp(lambda x: first_rows(x, n).ravel(), x)[1](first_rows(x, m).ravel())[0]

    def pushed(x, n, m):
        return tg.jvp(lambda y: (y * y, y.argmax(1)), (first_rows(x, n),), (first_rows(x, m),))[1]

    assert_same(tg.jit(pulled)(X, 2, 2), X * (np.arange(6) < 2)[:, None])
    assert_same(tg.jit(pushed)(X, 2, 2), (2 * X[:2] ** 2, np.zeros(2, int)))
    for function in (tg.jit(pulled), tg.jit(pushed)):
        with pytest.raises(ValueError, match="run-time size"):
            function(X, 4, 2)


def test_len_and_iteration():
    def cost(x):
        ys = tg.scan(lambda c, _: (c * x, c), x, length=50, until=lambda c: c > 20)[1]
        tail = ys[1:]
        assert tail.shape == tail.shape
        total = sum(tail) * len(ys)
        return total if np.log(1 + tail).sum() > 0 and np.exp(tail).max() > 1 else 0.0

    assert tg.grad(cost)(2.0) == 4 * (2 * 2 + 3 * 4 + 4 * 8)
    assert [*map(tg.jit(cost), (2.0, 3.0))] == [4 * (4 + 8 + 16), 2 * 9]
