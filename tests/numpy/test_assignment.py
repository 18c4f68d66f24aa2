"""Assignment, against NumPy. Its derivatives are in the table of operations."""

import operator

import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import DTYPES, assert_like_numpy, assert_same
from tracegrad.loops.lower import lower
from tracegrad.loops.steps import Kernel, Repeat
from tracegrad.numpy.rules.ufuncs import LOOPS

X = np.random.default_rng(0).normal(size=(6, 7))


def assigned(x, index, value):
    y = x.copy()
    y[index] = value
    return y


@pytest.mark.parametrize(
    ("x", "index", "value"),
    [
        (X, 0, np.ones((1, 1, 7))),
        (X, 0, np.ones((2, 7))),
        (X, np.s_[:, 7], 1),
        (X, np.s_[:0], 1),
        (X, np.s_[None, 1, ..., None], [[1]] * 7),
        (X, X > 0, np.ones(3)),
        (X, X[:, 0] > 0, X[0]),
        (X, X[0] > 0, 0),
        (X, np.True_, 3),
        (X, (X[:, 0] > 0, 2), 5),
        (X, (np.array([[0], [5], [0]]), np.array([1, 1, 2])), np.arange(9).reshape(3, 3)),
        (X, np.array([0, 6]), 1),
        (X.astype(np.int8), 0, -2.7),
        (X.astype(np.int8), 0, 300),
        (X.astype(np.int8), np.s_[0, :2], [1, 300]),
        (X.astype(np.int8), 0, np.int64(300) + np.zeros(7, int)),
        (X > 0, 1, X[0]),
        (np.array(1.0), (), 2),
    ],
)
def test_values_and_errors(x, index, value):
    assert_like_numpy(lambda x: assigned(x, index, value), x, jit=tg.jit)
    if not isinstance(value, list):
        assert_like_numpy(assigned, x, index, value, jit=lambda f: lambda x, i, v: tg.jit(f)(x, i, v))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    def f(x, i):
        x = x.copy()
        x[i] = x[::-1][: len(i)]
        x[2, 1:4] = x[0, :3]
        np.add.at(x, (i, i), x[1, : len(i)])
        return x

    assert_like_numpy(f, np.abs(X * 4).astype(dtype), np.array([1, 4, 1]), jit=tg.jit, exact=True)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(300_000,), (100_000, 3)])
def test_the_last_of_repeated_writes_stays(shape, threads):
    rng = np.random.default_rng(0)
    with tg.config(threads=threads):
        assert_like_numpy(assigned, np.zeros(1000), rng.integers(0, 1000, shape), rng.random(shape), jit=tg.jit)


@pytest.mark.parametrize("ufunc", [ufunc for ufunc in LOOPS if ufunc.nout == 1], ids=lambda ufunc: ufunc.__name__)
def test_at_of_every_ufunc(ufunc):
    def f(x, i, *other):
        x = x.copy()
        ufunc.at(x, i, *other)
        return x

    for x in (np.array([0.25, 0.5, 0.75]), np.array([1, 2, 3]))[: 1 + ufunc.nin // 2]:
        assert_like_numpy(f, x, np.array([2, 0, 2]), *[np.array([1, 2, 1])] * (ufunc.nin - 1))


def test_out_is_returned_and_broadcast_into():
    def f(x):
        whole, parts = np.zeros_like(x, np.float32), np.zeros_like(x)
        assert np.add(x[0], 1, out=whole) is whole
        return whole, np.modf(x, out=(None, parts)), parts, np.dot(x, x.T, out=np.empty_like(x[:, :6]).copy())

    assert_like_numpy(f, X)
    assert_like_numpy(lambda x: np.add(x, 1, out=x.astype(int)), X)
    assert_like_numpy(lambda x: np.sum(x, 0, out=x.copy()), X)


@pytest.mark.parametrize("dtype", [None, np.float32])
@pytest.mark.parametrize(
    "reduce", [np.sum, np.prod, np.nanprod, np.mean, np.cumprod, np.nancumsum, np.add.reduce, np.multiply.accumulate]
)
def test_a_reduction_accumulates_in_the_dtype_of_out(reduce, dtype):
    large = np.full((3, 2), 2.0**127, np.float32)
    with np.errstate(over="ignore"):
        shape = reduce(large, axis=0).shape
    assert_like_numpy(lambda x: reduce(x, axis=0, dtype=dtype, out=tnp.zeros(shape)), large)
    assert_like_numpy(lambda x: reduce(x, 0, dtype, tnp.zeros(shape)), np.full((3, 2), 2**62))


def test_what_is_overwritten_adds_nothing_to_a_gradient():
    def energy(x):
        distance = np.sqrt(((x[:, None] - x) ** 2).sum(-1))
        np.fill_diagonal(distance, np.inf)
        return (1 / distance).sum()

    def ratio(x):
        logs = np.log(x)
        logs[x == 0] = 0
        return (np.divide(1, x, out=np.zeros_like(x), where=x != 0) + logs).sum()

    def by_index(x):
        distance, i = np.sqrt(((x[:, None] - x) ** 2).sum(-1)), np.arange(len(x))
        distance[i, i] = np.inf
        return (1 / distance).sum()

    tg.verify_grad(energy, (X,))
    tg.verify_grad(by_index, (X,), order=2)
    slope = tg.jit(tg.grad(lambda x: assigned(np.log(x), 0, 1.0).sum()))
    np.testing.assert_array_equal(slope(np.arange(20.0)), [0, *(1 / np.arange(1, 20))])
    np.testing.assert_array_equal(tg.grad(ratio)(np.array([0.0, 2])), [0, 0.25])


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.zeros(2).__setitem__(0, x[0, 0]),
        lambda x: operator.iadd(np.zeros(7), x[0]),
        lambda x: np.dot(x, x.T, out=np.empty((6, 6))),
        lambda x: np.add.at(np.zeros(3), [0], x[0, 0]),
        lambda x: np.copyto(np.zeros(7), x[0]),
    ],
)
def test_a_plain_array_cannot_take_a_traced_value(write):
    with pytest.raises(TypeError, match=r"tracegrad\.numpy"):
        tg.jit(write)(X)


class TestInLoopsAndBranches:
    @staticmethod
    def by_closure(x, loop, branch):
        out = np.zeros_like(x)
        tail = out[1:]

        def step(i, total):
            before = out[i - 1].sum() + tail[0, 0]

            def write():
                out[i] = np.sin(x[i] + before)

            branch(x[i, 0] > -0.5, write, lambda: None)
            loop(0, 2, lambda j, _: tail.__setitem__((0, j), tail[0, j] + before), None)
            return total + out.sum()

        return loop(1, 6, step, 0.0) * out

    def test_an_outer_array_is_carried(self):
        def python_loop(low, high, body, state):
            for i in range(low, high):
                state = body(i, state)
            return state

        def traced(x):
            return self.by_closure(x, tg.fori_loop, tg.cond)

        want = self.by_closure(X, python_loop, lambda p, yes, no: yes() if p else no())
        assert_same(tg.jit(traced)(X), want)
        assert_same(tg.jit(tg.vmap(traced))(np.stack([-X, X]))[1], want)
        tg.verify_grad(traced, (X,), order=2)

    def test_a_carry_is_a_copy_and_a_row_is_read_only(self):
        def step(i, out):
            out[i] += 1
            return out

        start = np.zeros(3)
        assert_same((tg.fori_loop(0, 3, step, start), start), (np.ones(3), np.zeros(3)))
        with pytest.raises(ValueError, match=r"read-only.*row"):
            tg.vmap(lambda row: step(0, row))(X)

    def test_instances_cannot_write_to_one_array(self):
        with pytest.raises(tg.UnsupportedError, match="different values"):
            tg.jit(lambda x: tg.vmap(lambda row: x.__setitem__(0, row))(x + 1))(X.copy())

    @pytest.mark.parametrize("state", [np.zeros_like, tg.shared], ids=["array", "shared"])
    def test_python_cannot_branch_on_what_a_loop_writes(self, state):
        counter = state(np.zeros(1))

        def count(counter):
            def step(i, _):
                counter[0] += 1 if counter[0] < 2 else 0

            tg.fori_loop(0, 5, step, None)

        with pytest.raises(tg.TracerError, match=r"tg\.cond"):
            tg.jit(count)(counter)


def elements_touched(steps):
    """An upper bound on the work of a loop program."""
    total = 0
    for step in steps:
        assert isinstance(step, Kernel | Repeat)
        is_loop = isinstance(step, Repeat)
        total += step.length * elements_touched(step.body) if is_loop else sum(nest.elements for nest in step.nests)
    return total


def recurrence(x, loop):
    out = tnp.zeros((len(x), 2))

    def step(i, _):
        out[i][0] = np.tanh(out[i - 1, 0] + x[i])
        out[i, 1] += out[i, 0] * x[i - 1]

    loop(1, len(x), step, None)
    return out


@pytest.mark.parametrize("derive", [lambda f: f, lambda f: tg.grad(lambda x: f(x).sum())], ids=["value", "gradient"])
@pytest.mark.parametrize("loop", [tg.fori_loop, lambda a, b, step, _: [step(i, _) for i in range(a, b)]])
def test_writing_one_element_costs_one_element(loop, derive):
    n = 200
    lowered = tg.jit(derive(lambda x: recurrence(x, loop))).lower(np.ones(n))
    assert elements_touched(lower(lowered.optimized).steps) < 60 * n
