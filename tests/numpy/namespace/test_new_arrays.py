"""Inside a trace, what would be a new ndarray is a traced array with NumPy's contents."""

import collections
import math
import tracemalloc

import numpy as np
import pytest
from scipy import special

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import assert_same, interpreted
from tracegrad.trace import Tracer

X, G = np.array([0.5, -1.5, 2.25]), np.array([[4.0, 1], [1, 3]])

# Each is an expression in `np`, the traced vector `x`, the traced Python integer `n`, and the plain matrix `G`.
EXPRESSIONS = """
np.array([1, 2]), np.array(2.5), np.array([]), np.array([[True]]), np.array(range(3)), np.array([2**63])
np.array([x[0], 1, n]), np.array([[x[0], 2], G[0]]), np.array((x, [1, 2, n]), np.float32), np.array([x > 0, x < 0])
np.array([x.astype("f4")[0], 1.0]), np.array([x.astype("f4")[0], np.int8(1)]), np.array([n, 2.7], int), np.array(n)
np.array(x, ndmin=3), np.array(x[0], ndmin=1), np.array(G.T, order="F"), np.array(deque([x[0], x[1]]))
np.array([n, True]), np.asarray(x, int), np.asarray(x[0]), np.asanyarray([x]), np.ascontiguousarray(x[1])
np.asfortranarray(G), np.asarray(G), np.asarray_chkfinite([x]), np.from_dlpack(G)
np.fromiter((2 * v for v in x), float), np.fromiter(range(9), "i2", 3), np.array(["1.5"], float)
np.array(G.astype(">f8"), float), np.copy(G), np.require([1, 2], float), np.frombuffer(b"ab", "u1"), np.zeros(())
np.zeros((2, 0), int), np.ones([2, 1], bool), np.empty(0), np.zeros(n), np.ones(x.shape, like=x, device="cpu")
np.full(2, 7), np.full((2, 3), x), np.full(2, x[0], "f4"), np.full(n, n), np.full(2, 2.7, int), np.full(2, [[1, 2]])
np.eye(3), np.eye(2, 4, 1, int), np.eye(4, k=-n), np.identity(n), np.tri(3), np.tri(2, 3, -1, bool), np.eye(0)
np.indices((2, 3)), np.indices((2, n), float, sparse=True), np.indices(())
np.fromfunction(lambda i, j: i * x[0] + j, (2, 3)), np.arange(4), np.arange(2, 11, 3), np.arange(5, 0, -2)
np.arange(3, 1), np.arange(0.1, 2, 0.1), np.arange(1, 1.3, 0.1), np.arange(3.0), np.arange(3, dtype="f4")
np.arange(0.1, 9, 0.7, "f4"), np.arange(0.3, 9, 0.7, "f2"), np.arange(-3, 3, 0.5, int), np.arange(stop=3)
np.arange(np.int8(3)), np.arange(np.float32(2)), np.arange(9, 0, -3, "u1"), np.arange(0, 1, np.inf)
np.arange(2, dtype=bool), np.arange(n), np.arange(n, 9, n), np.arange(0, -9, -n), np.arange(n, 0)
np.arange(x[0], 3, 0.25), np.arange(np.array(3)), np.linspace(0, 1, 7), np.linspace(0, 9, 4, dtype=int)
np.logspace(0, 1, 3), np.geomspace(1, 8, 4), np.linspace(0, 1, 3, retstep=True)[0], np.mgrid[:3], np.mgrid[0:1:5j]
np.mgrid[:2, 1:7:2], np.mgrid[-1:1:3j, 0:1:0.3], np.mgrid[2:3:1j, :2], np.ogrid[:2, 0:1:4j], np.ogrid[:n, :2]
np.r_[x, 0, x[0]], np.r_[1, 2:5], np.r_[0:1:3j, n], np.r_[x.astype("f4"), 1.0], np.r_["0,2", x, x], np.r_["1,2,0", x, x]
np.r_["-1", G, G], np.c_[x, x], np.c_[G, x[:2]], np.c_[1, 2], np.c_[x], np.r_[[1, 2], True], np.zeros_like(G)
np.ones_like([1, 2]), np.full_like(G, x[0]), np.zeros_like(x, device="cpu"), np.empty_like(G[:0]), np.exp(G)
np.sin([1, 2]), np.dot(G, G), np.concatenate([G, G]), np.split(G, 2), np.add.outer([1], [2]), np.add.accumulate(G)
np.hanning(5), np.triu_indices(3), np.meshgrid([1, 2], [3]), np.linalg.eigh(G), np.linalg.inv(np.eye(2) * 2)
np.fft.fftfreq(4), np.packbits(np.arange(8) > 3), np.roots(np.array([1.0, -3, 2])), np.fft.irfft(np.ones(3))
np.ravel(np.ones((2, 2)), "K"), np.sum([x[0], x[1]]), np.mean([x, x], axis=0), np.sin([x[0], 1])
np.maximum.reduce([x, -x], 0), np.add([n], [x[0]]), np.float32(x[0]), np.float64(n), np.int64(x[2]), np.int8(x)
np.bool(x[0]), np.float32([1, 2]), np.uint8([n, 1]), np.random.default_rng(0).normal(size=2)
np.random.RandomState(0).rand(2), np.random.default_rng(1).choice(np.arange(9), 2)
np.vectorize(lambda a, b: a * b)(x[:, None], [1, 2]), np.vectorize(lambda a: (a, -a), "fi")(x)
np.vectorize(math.erf)(np.arange(2)), np.vectorize(np.dot, signature="(n),(n)->()")(G, x[:2])
np.vectorize(lambda a, p: p[0] * a, excluded=["p"])(x, p=[2]), np.vectorize(lambda a: a * x[0])([1, 2])
special.gammaln(np.arange(1, 4)), np.real(np.exp(1j * np.arange(3))), np.imag([x[0]]), np.require(x[1:], None, "OW")
""".strip().splitlines()


def program(expression, module):
    return eval(
        f"lambda x, n: ({expression})",
        {"np": module, "G": G, "deque": collections.deque, "math": math, "special": special},
    )


@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("jit", [interpreted, tg.jit], ids=["interpreted", "compiled"])
def test_contents_are_numpys(expression, jit):
    def traced(x, n):
        results = program(expression, tnp)(x, n)
        assert [i for i, leaf in enumerate(tg.tree.leaves(results)) if not isinstance(leaf, Tracer)] == []
        return results

    assert_same(jit(traced)(X, 3), program(expression, np)(X, 3), exact=jit is interpreted)


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("np.array([x, 1])", ValueError),
        ("np.array([n * 100], np.int8)", OverflowError),
        ("np.array([x[0], 300], np.int8)", OverflowError),
        ("np.asarray([x], copy=False)", ValueError),
        ("np.asarray(x, int, copy=False)", ValueError),
        ("np.asarray(x, device='cuda')", ValueError),
        ("np.asarray_chkfinite(x * np.inf)", ValueError),
        ("np.zeros(-1)", ValueError),
        ("np.zeros(-n)", ValueError),
        ("np.zeros(2.0)", TypeError),
        ("np.zeros(2, order='X')", ValueError),
        ("np.zeros(2, colour=1)", TypeError),
        ("np.full(2, x)", ValueError),
        ("np.arange(0, 1, 0)", ZeroDivisionError),
        ("np.arange(0, 1, n - 3)", ZeroDivisionError),
        ("np.arange(np.nan)", ValueError),
        ("np.arange(x[0] * np.inf)", ValueError),
        ("np.arange()", TypeError),
        ("np.fromiter(x, float, 4)", ValueError),
        ("np.dot(G, np.ones(3))", ValueError),
        ("np.linalg.inv(np.zeros((2, 2)))", np.linalg.LinAlgError),
    ],
)
def test_errors_are_numpys(expression, error):
    for function in (program(expression, np), tg.jit(program(expression, tnp))):
        with pytest.raises(error) as raised:
            function(X, 3)
        assert not isinstance(raised.value, tg.TracerError)


@pytest.mark.parametrize(
    "expression",
    [
        "np.array(['a', 'b']), np.empty(2, object), np.zeros(2, 'f8,i4'), np.array([1, None])",
        "np.asanyarray(np.ma.ones(2)), np.arange('2020-01', '2020-03', dtype='M8')",
        "np.sqrt(2), np.float32(1), np.prod((2, 3)), np.shape(G), np.result_type(G, 1), np.full(2, 'a')",
    ],
)
def test_other_results_stay_numpys(expression):
    results = []
    tg.jit(lambda x, n: results.extend(program(expression, tnp)(x, n)))(X, 3)
    assert list(map(repr, results)) == list(map(repr, program(expression, np)(X, 3)))


@pytest.mark.parametrize(
    "expression",
    ["np.min_scalar_type(x)", "np.shares_memory(np.ones(2), np.ones(2))"],
)
def test_numpy_never_stands_in_for_a_traced_value(expression):
    with pytest.raises(tg.UnsupportedError):
        tg.jit(program(expression, tnp))(X, 3)


def test_questions_about_traced_values_have_numpys_answers():
    def answers(np, x, n):
        kinds = (np.ndarray, np.generic, np.floating, np.integer, np.float64, np.float32)
        values = (x, x[0], x.argmax(), np.asarray(x[0]), n)
        with np.errstate(all="ignore"):
            limits = np.finfo(x.dtype).eps, np.iinfo(x.argmax().dtype).max, np.issubdtype(x.dtype, np.floating)
        places = [place for place, _ in np.ndenumerate(x[None])]
        return [[np.isscalar(v), np.iterable(v), *(isinstance(v, k) for k in kinds)] for v in values], limits, places

    got = []
    tg.jit(lambda x, n: got.append(answers(tnp, x, n)))(X, 3)
    assert got == [answers(np, X, 3)]


def test_large_arrays_are_not_stored():
    def total(x):
        n = 3000
        flat = tnp.zeros(n * n) + tnp.ones(n * n) + tnp.arange(n * n) + tnp.linspace(0, 1, n * n) * x
        return flat.sum() + (tnp.eye(n) + tnp.tri(n) + tnp.mgrid[:n, :n][0]).sum()

    tg.jit(total).lower(1)
    tracemalloc.start()
    try:
        assert tg.jit(total).lower(1.0).optimized.nodes
        assert tracemalloc.get_traced_memory()[1] < 9e6
    finally:
        tracemalloc.stop()


def test_sizes_may_be_known_only_at_run_time():
    def like(np, ys):
        n = ys.shape[0]
        grid = np.eye(n) + np.tri(n) + np.indices((n, n))[0]
        return np.zeros(ys.shape) + np.arange(n) * ys + np.full(n, 2), np.arange(1, n, 2), np.array([ys, ys]), grid

    def traced(x):
        return like(tnp, tg.scan(lambda c, _: (c / 2, c), x, length=99, until=lambda c: c < 1)[1])

    f = tg.jit(traced)
    for count in (1, 4, 5):
        assert_same(f(2.0 ** (count - 1)), like(np, 2.0 ** np.arange(count)[::-1]))
    assert f.cache_info().traces == 1


def test_a_range_may_start_at_a_loops_counter():
    total = tg.jit(lambda: tg.fori_loop(0, 4, lambda i, s: s + tnp.arange(i, 2 * i).sum() + tnp.eye(4, k=i)[0, 2], 0.0))
    assert total() == 1 + 5 + 12 + 1


def test_derivatives_pass_through():
    def f(u):
        parts = tnp.array([u[0] * u[1], tnp.sin(u[0]), 1.0]), tnp.full(2, u[2]), tnp.r_[u, 0:2] ** 2
        return tnp.sum([part.prod() + part.sum() for part in parts]) + tnp.vectorize(lambda v: v**3)(u).sum()

    tg.verify_grad(f, (X,), order=2)


def test_the_default_float_is_that_of_constructors_in_a_trace():
    def made(x):
        by_default = tnp.zeros(1), tnp.eye(1), tnp.array([0.5, 1]), tnp.full(1, 0.5), tnp.array([x[0], 0.5])
        by_default += tnp.arange(0.1, 1, 0.1), tnp.linspace(0, 1), tnp.mgrid[0:1:3j], tnp.r_[0.5, 0:2], tnp.tri(1)
        return by_default, (tnp.zeros(1, float), tnp.array(G), tnp.array([np.float64(1)]), tnp.linspace(0, G))

    f = tg.jit(made)
    for name in ["float64", "float64", "float32", "float32", "float64"]:
        with tg.config(default_float=name):
            by_default, explicit = f(X.astype(np.float32))
            assert tnp.zeros(1).dtype == np.float64
        assert [x.dtype for x in by_default] == [name] * 10 and [x.dtype for x in explicit] == [np.float64] * 4
        np.testing.assert_array_equal(by_default[5], np.arange(0.1, 1, 0.1).astype(name))
