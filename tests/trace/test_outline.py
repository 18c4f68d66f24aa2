"""What is remembered between calls never changes an answer. Each case runs one line of code with something varied."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.graphs import normal
from tracegrad.passes.differentiate import tokens
from tracegrad.trace import outline, stabilizing
from tracegrad.trace.memo import Memo

X = np.array([0.5, 1.5, 2.5])


@pytest.fixture
def linearized(monkeypatch):
    """The graphs that have been differentiated."""
    graphs, linearize = [], tokens.linearize
    monkeypatch.setattr(tokens, "linearize", lambda graph, active: graphs.append(graph) or linearize(graph, active))
    return graphs


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-13, strict=True)


DERIVATIVES = {
    "grad": lambda f, x: tg.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: tg.jvp(f, (x,), (np.ones_like(x),))[1],
    "vjp": lambda f, x: tg.vjp(f, x)[1](np.ones_like(x))[0],
    "jacobian": lambda f, x: tg.jacobian(f)(x).sum(0),
    "jacfwd": lambda f, x: tg.jacfwd(f)(x).sum(0),
    "nested": lambda f, x: tg.grad(lambda v: tg.jvp(f, (x,), (v,))[1].sum())(x),
    "vmap": lambda f, x: tg.vmap(lambda x: tg.grad(lambda x: f(x).sum())(x))(x[None])[0],
}


@pytest.mark.parametrize("slope", DERIVATIVES.values(), ids=DERIVATIVES)
class TestEveryTransform:
    def test_a_changed_number(self, slope):
        for c in (2.0, 3.0, 1.0, 0.0, 2, 0.25, 2.0):
            assert_close(slope(lambda x, c=c: c * x * x + 2.0 * x, X), 2 * c * X + 2)
            assert_close(slope(lambda x, c=c: np.log(c + np.exp(x)), X), np.exp(X) / (c + np.exp(X)))

    def test_a_changed_exponent(self, slope):
        for n in (2, 3, 2.0, 0.5, 2.5, 1.5, -1, 0):
            assert_close(slope(lambda x, n=n: x**n, X), n * X ** (n - 1.0))

    def test_changed_data(self, slope):
        kept = np.zeros(3)
        for data in ([1, 2, 3], [3, -2, 1], [2, 2, 2], [0, 0, 0], [4, 5, 6]):
            kept[:] = data
            assert_close(slope(lambda x: np.exp(x) * kept, X), np.exp(X) * kept)
            assert_close(slope(lambda x: np.exp(x) * (kept + 0), X), np.exp(X) * kept)

    def test_a_changed_constant_in_a_loop(self, slope):
        for c in (2.0, 3.0, np.array([1.0, 2, 3]), np.array([3.0, 2, 1])):
            assert_close(slope(lambda x, c=c: tg.fori_loop(0, 2, lambda _, y: y * (c + 0), x), X), c**2 * np.ones(3))

    def test_a_changed_custom_rule(self, slope):
        for scale in (2.0, 3.0):
            f = tg.custom_jvp(lambda x: x)
            f.defjvp(lambda xs, ts, scale=scale: (xs[0], scale * ts[0]))
            assert_close(slope(f, X), np.full(3, scale))

    def test_new_numbers_and_data_are_not_differentiated_again(self, slope, linearized):
        counts = []
        for seed in range(3):
            slope(lambda x, seed=seed: np.log(np.exp(x * (0.3 + seed)) + normal(3, seed=seed) - X) + 0, X + 9)
            counts.append(len(linearized))
        assert counts[0] == counts[-1] > 0

    def test_the_first_call_has_the_bits_of_the_others(self, slope):
        x = normal(50)
        results = {slope(lambda x: np.cumsum(np.tanh(x)) / np.exp(x).sum(), x).tobytes() for _ in range(3)}
        assert len(results) == 1


def test_changed_shapes_and_dtypes():
    gradient = tg.grad(lambda x: (x * 0.1).mean())
    for shape in [(2,), (3,), (2, 3), (3, 2), (), (1,)]:
        for dtype in (np.float64, np.float32, np.float16):
            x = np.ones(shape, dtype)
            got = gradient(x)
            assert (got.shape, got.dtype) == (shape, dtype)
            np.testing.assert_allclose(got, 0.1 / x.size, rtol=4 * np.finfo(dtype).eps)


def test_literals_that_are_equal_but_not_the_same():
    def results(x):
        return [x * c for c in (0.0, -0.0, 1, 1.0, True, np.float32(1), np.int8(1))]

    for x in (np.array([1, 2], np.int8), np.array([True, False]), X.astype(np.float16)):
        got = tg.grad(lambda y, x=x: (y, results(tnp.asarray(x))), has_aux=True)(1.0)[1]
        assert [(y.dtype, y.tobytes()) for y in got] == [(y.dtype, y.tobytes()) for y in results(x)]


def test_which_operands_are_the_same():
    for pick, want in [((0, 0), (4, 0)), ((0, 1), (3, 2)), ((1, 1), (0, 6)), ((1, 0), (3, 2))]:
        assert tg.grad(lambda *xs, pick=pick: xs[pick[0]] * xs[pick[1]], (0, 1))(2.0, 3.0) == want


def test_changed_indices_and_axes():
    x = normal(3, 3)
    for index in (0, 1, -1, True, slice(1), slice(1, None), (0, 1), (1, 0), None, [0, 1], [1, 2], np.int64(2)):
        want = np.zeros((3, 3))
        want[index] = 1
        assert_close(tg.grad(lambda x, index=index: x[index].sum())(x), want)
    for axis in (0, 1, np.array(0), np.array(1)):
        got = tg.grad(lambda x, axis=axis: x.sum(axis) @ X)(x)
        assert_close(got, np.expand_dims(X, int(axis)) * np.ones((3, 3)))


def test_changed_index_arrays_masks_and_lists_of_parts():
    for index in ([0, 1, 1], [2, 2, 0], [True, False, True], [False, True, True], [0, 1, 2]):
        want = np.bincount(np.arange(3)[index], minlength=3).astype(float)
        assert_close(tg.grad(lambda x, index=index: x[np.array(index)].sum())(X), want)
    for order in ([0, 1, 0], [0, 1, 1], [0, 0, 1], [1, 0, 1]):
        got = tg.grad(lambda *xs, order=order: np.stack([xs[i] for i in order]) @ X, (0, 1))(1.0, 1.0)
        assert_close(got, np.bincount(order, X))


def test_which_inputs_and_results_take_part():
    def f(a, b):
        return a * b, a + b

    assert [tg.grad(lambda a, b: f(a, b)[0], n)(2.0, 3.0) for n in (0, 1, (0, 1))] == [3, 2, (3, 2)]
    assert [tg.vjp(f, 2.0, 3.0)[1](seeds) for seeds in [(1.0, None), (None, 1.0)]] == [(3, 2), (1, 1)]


def test_a_number_that_makes_a_formula_unstable():
    for c, want in [(2.0, np.log(2.0)), (1.0, 1e-20), (3.0, np.log(3.0)), (1.0, 1e-20)]:
        assert tg.value_and_grad(lambda x, c=c: np.log(c + x))(1e-20)[0] == want


def test_arrays_that_make_a_formula_unstable():
    def mixture(x, weights):
        return np.log(np.sum(np.array(weights) * np.exp(x)))

    def picked(x, rows):
        return np.log((np.exp(x) / np.exp(x).sum(1, keepdims=True))[np.array(rows), np.array([1, 0])]).sum()

    for weights in ([1.0, 2.0], [3.0, -1.0], [2.0, 1.0], [1.0, 0.0]):
        assert_close(tg.grad(mixture)(np.full(2, 1000.0), weights), np.divide(weights, sum(weights)))
    x = np.array([[1000.0, 0], [0, 1000]])
    assert tg.value_and_grad(picked)(x, [1, 0])[0] == 0
    assert tg.value_and_grad(picked)(x, [0, 1])[0] == -2000


def test_with_and_without_stabilisation():
    for enabled in (True, False, True):
        with stabilizing(enabled):
            assert tg.value_and_grad(lambda x: np.log(1 + x))(1e-20)[0] == 1e-20 * enabled


def test_conditions_follow_their_numbers():
    def f(x, limit):
        while np.exp(x) < limit:
            x = 2 * x
        return x

    assert [tg.grad(f)(1.0, limit) for limit in (5.0, 50.0, 1.0, 500.0, 5.0)] == [2, 4, 1, 8, 2]


def test_an_error_names_its_own_line():
    def first(x):
        return x[np.argmax(x) + 3]

    def second(x):
        return x[np.argmax(x) + 3]

    for f in (first, second, first):
        with pytest.raises(IndexError, match=rf"test_outline\.py:{f.__code__.co_firstlineno + 1}\)"):
            tg.grad(f)(X)


def test_the_function_runs_every_time():
    calls = []
    assert [tg.grad(lambda x: calls.append(0) or x * len(calls))(1.0) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("size", [3, 10_000])
def test_a_captured_array_counts_as_it_was_when_it_was_used(size):
    data = np.zeros(size)

    def f(x):
        data[:] = np.arange(size)
        first = x @ data
        data[-1] = 0.5
        second = x @ data
        data[:] = -1
        return first + second

    for _ in range(2):
        assert tg.grad(f)(np.ones(size))[-2:].tolist() == [2 * (size - 2), size - 0.5]


def test_results_belong_to_the_caller():
    for _ in range(2):
        value, gradient = tg.value_and_grad(lambda x: (x.sum(), tnp.arange(3.0)), has_aux=True)(X)
        assert (value[1].tolist(), gradient.tolist()) == ([0, 1, 2], [1, 1, 1])
        value[1][:] = gradient[:] = 9


def test_no_array_is_kept_even_until_the_collector_runs():
    x, data = normal(3), normal(3, 3)
    references = [weakref.ref(x), weakref.ref(data)]
    gc.disable()
    try:
        tg.grad(lambda x, data: np.exp(data @ x).sum() if x[0] < 9 else 0)(x, data)
        del x, data
        assert [reference() is None for reference in references] == [True, True]
    finally:
        gc.enable()


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(outline, "_memo", Memo(200))
    counts = []
    for size in range(1, 201):
        tg.grad(lambda x: np.exp(x).sum())(np.ones(size))
        if size % 100 == 0:
            counts.append(sum(type(x) is outline.Plan for x in gc.get_objects()))
    assert 0 < counts[1] < counts[0] + 50


def test_what_is_used_outlives_what_is_not():
    memo = Memo(4)
    memo.put("used", 1, 1)
    memo.put("too heavy", 1, 5)
    for key in range(20):
        memo.put(key, "value", 1)
        assert memo.get("used") == 1
    assert [memo.get(key) for key in (0, 19, "too heavy")] == [None, "value", None]


def test_threads(monkeypatch):
    monkeypatch.setattr(outline, "_memo", Memo(100))

    def is_right(k):
        x = normal(5000 + k % 3, seed=k)
        return np.allclose(tg.grad(lambda x: (np.exp(x) * (k / 7)).sum())(x), np.exp(x) * (k / 7))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(200)))


def test_a_complex_number_repeated_over_an_array_is_passed_as_one():
    slope = tg.grad(lambda x: np.exp(x + 1j).real.sum())
    np.testing.assert_allclose(tg.jvp(slope, (np.zeros(2),), (np.ones(2),)), np.full((2, 2), np.cos(1)))
