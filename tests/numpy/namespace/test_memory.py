"""New arrays can be written to, conversions share memory where NumPy's do, and plain arrays stay live."""

import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import assert_same

X = np.array([0.5, -1.5, 2.25])


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "np.zeros(3)",
            "np.arange(3.0)",
            "np.eye(3)",
            "np.linspace(0, 1, 3)",
            "np.array(X)",
            "np.asarray([1.0, 2, 3])",
        ),
        *("np.ones_like(X)", "np.hanning(3)", "np.exp(X)", "np.mgrid[0:1:3j]", "np.r_[X]", "np.linalg.inv(np.eye(3))"),
        *("np.random.default_rng(0).random(3)", "np.meshgrid(X, X)[0]", "np.asarray(X, np.float32)", "np.copy(X)"),
        *("np.ogrid[0:1:3j, :2][0]", "np.indices((3,), float, True)[0]", "np.fromfunction(lambda i: i, (3,))"),
    ],
)
def test_new_arrays_take_traced_values_at_traced_places(expression):
    def f(np, x):
        first, second = (eval(expression, {"np": np, "X": X}) for _ in range(2))
        first[x.argmax()] = x[0]
        first += second[x.argmin()]
        return first, second

    assert_same(tg.jit(lambda x: f(tnp, x))(X), f(np, X))


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "np.array(y)",
            "np.array(y, copy=None)",
            "np.array(y, copy=False, ndmin=2)",
            "np.array([y])",
            "np.asarray(y)",
        ),
        *("np.asarray(y, float)", "np.asarray(y, 'f4')", "np.asarray(y, copy=True)", "np.asanyarray(y[1:])"),
        *("np.ascontiguousarray(y)", "np.float64(y)", "np.from_dlpack(y)", "np.r_[y]", "np.full(3, y)"),
        *("np.ascontiguousarray(y[::2])", "np.ascontiguousarray(y[1:])", "np.ascontiguousarray(y[::-1])"),
    ],
)
def test_conversions_copy_where_numpys_do(expression):
    def f(np, x):
        y = x * 2
        z = eval(expression, {"np": np, "y": y})
        z += 1
        y[-1] = 9
        return y, z, np.asarray(y) is y

    assert_same(tg.jit(lambda x: f(tnp, x))(X), f(np, X))


@pytest.mark.parametrize(
    "expression",
    ["np.asarray(table)", "np.array(table)", "np.array([table, table])[0]", "np.exp(table)", "np.flip(table)"],
)
def test_a_plain_array_stays_live(expression):
    table = np.arange(3.0)
    f = tg.jit(lambda i: eval(expression, {"np": tnp, "table": table})[i])
    for _ in range(3):
        assert f(1) == pytest.approx(eval(expression, {"np": np, "table": table})[1])
        table += 1
    assert f.cache_info().traces == 1


def test_what_numpy_computes_from_a_plain_array_is_never_stale():
    matrix = np.eye(2)
    f = tg.jit(lambda x: tnp.linalg.eigvalsh(tnp.array(matrix) * 2)[0] * x)
    for want in (2, 2, 4):
        matrix[:] = np.eye(2) * want / 2
        assert f(1.0) == want


@pytest.mark.parametrize("alias", [tnp.asarray, tnp.ravel, tnp.from_dlpack, lambda x: tnp.frombuffer(x.data)])
def test_a_write_to_a_plain_array_is_not_swallowed(alias):
    table = np.zeros(3)

    def f(x):
        alias(table)[0] = x

    with pytest.raises((ValueError, TypeError), match=r"read-only|plain"):
        tg.jit(f)(1.0)


def test_numpy_still_writes_plain_values_to_plain_arrays():
    def f(np, x):
        plain, names = X.copy(), [np.zeros(1), np.ones(1), np.ones(1) * 2]
        np.add(plain, 1, out=plain)
        np.add.at(plain, [0, 0], 1)
        np.put(plain, 1, 7)
        np.random.RandomState(3).shuffle(names)
        return plain * x, names

    assert_same(tg.jit(lambda x: f(tnp, x))(X), f(np, X))


def test_shuffles_take_numpys_draws():
    def f(np, x):
        rows, rng = np.outer(np.arange(5), x), np.random.default_rng(0)
        rng.shuffle(rows)
        rng.shuffle(rows, axis=1)
        return rows, rng.permutation(rows, 1), rng.permutation(4), rng.random(2)

    assert_same(tg.jit(lambda x: f(tnp, x))(X), f(np, X))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x + tnp.random.rand(3),
        lambda x: x + tnp.random.default_rng().random(3),
        lambda x, draw=tnp.random.normal: x + draw(size=3),
        lambda x: tnp.random.shuffle(x * 1),
    ],
)
def test_a_frozen_draw_is_still_warned_of(f):
    with pytest.warns(RuntimeWarning, match="frozen") as caught:
        tg.jit(f)(X)
    assert caught[0].filename == __file__


def test_vectorize_takes_a_function_that_branches():
    def f(np, x):
        return np.vectorize(lambda v: v * v if v > 0 else -v)(x)

    compiled = tg.jit(lambda x: f(tnp, x))
    for x in (X, -X):
        assert_same(compiled(x), f(np, x))
    assert_same(tg.grad(lambda x: f(tnp, x).sum())(X), np.array([1, -1, 4.5]))


def test_shared_variables_are_read():
    w = tg.shared(X)
    f = tg.jit(lambda: (tnp.array([w, w]), tnp.sum([w, w]), tnp.float32(w)))
    w += 1
    assert_same(f(), (np.array([X + 1] * 2), np.sum([X + 1] * 2), np.float32(X + 1)))


@pytest.mark.parametrize(
    ("expression", "is_known"),
    [
        ("np.full((3, 3), x)", True),
        ("np.array([x, x]).T.copy()", True),
        ("np.ascontiguousarray(np.outer(X, x).T)", True),
        ("np.ascontiguousarray(np.outer(X, X).T)", True),
        ("np.require(np.outer(X, x).T, requirements='C')", True),
        ("np.zeros((2, 3), order='F')", False),
        ("np.eye(2, order='F')", False),
        ("np.array([x, x], order='F')", False),
    ],
)
def test_a_write_through_ravel_follows_the_order_in_memory(expression, is_known):
    def f(np, x):
        matrix = eval(expression, {"np": np, "x": x, "X": X})
        matrix.ravel()[1] = 9
        return matrix

    if is_known:
        assert_same(tg.jit(lambda x: f(tnp, x))(X), f(np, X))
    else:
        with pytest.raises(tg.UnsupportedError, match="lies in memory"):
            tg.jit(lambda x: f(tnp, x))(X)


def test_a_view_that_numpy_computed_is_never_stale():
    def f(x):
        matrix = tnp.ones((2, 2))
        flat = tnp.ravel(matrix, "K")
        matrix[0] = x
        return flat

    with pytest.raises(tg.UnsupportedError, match="copy one"):
        tg.jit(f)(2.0)
