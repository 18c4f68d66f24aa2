"""The functions that are built on sorting, on ties, NaN, empty arrays, every dtype and bad arguments."""

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import DTYPES, assert_like_numpy, assert_same, interpreted

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

rng = np.random.default_rng(0)
A, NAN, INF = np.array, np.nan, np.inf
CUBE, TIES = rng.normal(size=(3, 4, 5)), rng.integers(0, 3, (4, 6))
HOLES = A([[1, NAN, 3, 0.5], [NAN, NAN, NAN, NAN], [4, 2, 2, 8], [NAN, 7, NAN, NAN]])
VECTORS = [
    A([]),
    A([2.0]),
    A([NAN]),
    A([0.0, 0]),
    A([3, 1.0]),
    A([0, 3, 0, 1, 3, 1, 5.0, 0]),
    A([NAN, 1, -INF, NAN, 1, INF]),
]
METHODS = [
    *("inverted_cdf", "averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf", "hazen", "weibull"),
    *("linear", "median_unbiased", "normal_unbiased", "lower", "higher", "midpoint", "nearest"),
]
FEW, MANY = A([3, NAN, 0]), np.append(np.arange(1.0, 40, 2), NAN)

OF_A_VECTOR = {
    "sorts": lambda x: (np.sort(x), np.argsort(x, kind="stable"), np.lexsort((-x, x > 1)), np.lexsort(x[None])),
    "searches": lambda x: (np.searchsorted(np.sort(x), FEW), np.searchsorted(MANY, x, "right"), np.digitize(x, [3, 1])),
    "medians": lambda x: (np.median(x), np.nanmedian(x)),
    "quantiles": lambda x: (np.quantile(x, 0.4), np.percentile(x, [0, 50, 100]), np.quantile(x, 1.0, method="lower")),
    "nanquantile": lambda x: np.nanquantile(x, 0.4),
    "selections": lambda x: (np.nonzero(x), np.argwhere(x > 1), np.extract(x > 0, x), np.compress(x < 2, x)),
    "trim_zeros": lambda x: [np.trim_zeros(x, trim) for trim in ("f", "b", "FB")],
    "unique": lambda x: (np.unique(x), np.unique(x, True, True, True), np.unique_all(x)),
    "isin": lambda x: (np.isin(x, FEW), np.isin(x, MANY), np.isin(FEW, x), np.isin(x, x)),
    "sets": lambda x: [f(x, FEW) for f in (np.union1d, np.intersect1d, np.setdiff1d, np.setxor1d)],
    "intersect1d": lambda x: np.intersect1d(FEW, x, return_indices=True),
    "bincount": lambda x: (np.bincount(x > 1), np.bincount((x > 2).astype(np.uint8), minlength=3)),
    "histogram": lambda x: np.histogram(x, 3),
    "histogram in a range": lambda x: (np.histogram(x, 3, (0, 3)), np.histogram(x, [-INF, 1, 1, 3])),
    "estimated bins": lambda x: np.histogram(x, "sqrt", (0.5, 9)),
    "histogram2d": lambda x: np.histogram2d(x, -x, (2, [-3, -1, 0]), [(0, 5), None]),
    "interp at": lambda x: np.interp(x, [0, 1, 1, 5], [1, 2, 4, -1], -7),
    "interp between": lambda x: np.interp([-1, 0, 0.5, 1, 2, 3, 9, NAN], np.cumsum(x == x) - 1, x),
}


@pytest.mark.parametrize("name", OF_A_VECTOR)
def test_vectors_with_ties_nan_or_next_to_nothing(name):
    for x in VECTORS:
        assert_like_numpy(OF_A_VECTOR[name], x)


@pytest.mark.parametrize("name", OF_A_VECTOR)
def test_those_vectors_compiled_once_for_all_lengths(name):
    function = OF_A_VECTOR[name]
    jitted = tg.jit(function, dynamic=True)
    for x in VECTORS:
        assert_like_numpy(function, x, jit=lambda _: jitted)
    assert jitted.cache_info().compiles == 1


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("name", ["sorts", "medians", "quantiles", "unique", "histogram", "interp between"])
def test_the_shortest_fixed_lengths_compiled(name, length):
    assert_like_numpy(OF_A_VECTOR[name], np.ones(length), jit=tg.jit)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.name != "bfloat16"], ids=str)
def test_dtypes(dtype):
    for function in (
        lambda x: (np.sort(x), np.unique(x, return_counts=True), np.median(x, 0), np.nanmedian(x)),
        lambda x: (np.quantile(x, 0.25), np.nanpercentile(x, 75), np.percentile(x, [25]), np.quantile(x, 1)),
        lambda x: (np.quantile(x, np.float32(0.25)), np.quantile(x, 0.25, method="midpoint")),
        lambda x: np.quantile(x, [0.3], method="higher"),
        lambda x: (np.searchsorted(np.sort(x[0]), [0.5, 300]), np.isin(x, [2, 257]), np.union1d(x, A([-1], np.int8))),
        lambda x: (np.histogram(x, 4), np.histogram(x, 4, (0, 2), True), np.histogram(TIES, 2, weights=x)),
        lambda x: (np.histogramdd(x[:, :2], 2), np.interp(x, [0, 4], x[0, :2]), np.bincount(TIES[0], x[0])),
    ):
        assert_like_numpy(function, TIES.astype(dtype))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_of_quantiles(method):
    def quantiles(x, q):
        return np.quantile(x, q, method=method), np.nanquantile(np.append(x, NAN), q, method=method)

    for length in (1, 2, 5, 8, 10):
        assert_like_numpy(quantiles, rng.normal(size=length), np.append(np.linspace(0, 1, 41), np.arange(17) / 16))


WEIGHTED = {"method": "inverted_cdf"}
CASES = {
    "axes": (lambda x: [np.sort(x, axis) for axis in (0, -2, None)], CUBE),
    "no axes": (lambda x: (np.argsort(x), np.median(x), np.quantile(x, 0.5), np.unique(x), np.argwhere(x)), A(2.0)),
    "empty axes": (
        lambda x: (np.sort(x), np.argsort(x, 0), np.median(x, 0), np.median(x, 1), x.nonzero()),
        CUBE[0, :0],
    ),
    "lexsort on an axis": (lambda x: (np.lexsort(x, 0), np.lexsort(tuple(x), 0), np.lexsort(x[0, 0])), CUBE > 0),
    "lexsort of wide keys": (lambda x: np.lexsort((x, 0.5 + 0 * x)), 2**60 + A([2, 0, 1])),
    "a scalar search": (lambda x, v: (np.searchsorted(x, v), np.digitize(v, x), np.isin(v, x)), A([1.0, 2]), 2),
    "level bins": (lambda x: (np.digitize(x, [1, 1]), np.digitize(x, [2, 2, 0], True), np.digitize(x, [])), TIES),
    "q of two axes": (lambda x: np.quantile(x, [[0.1], [0.7]], (2, 0), keepdims=True), CUBE),
    "traced q": (lambda x, q: (np.percentile(x, q, 1), np.nanpercentile(x, q, 0)), CUBE.astype(np.float32), 30.0),
    "rows of nan": (lambda x: [f(x, axis=1) for f in (np.median, np.nanmedian)], HOLES),
    "quantiles of nan": (lambda x: [f(x, [0, 0.6, 1], 1) for f in (np.quantile, np.nanquantile)], HOLES),
    "weights": (lambda x, w: np.quantile(x, [0, 0.5, 1], (1, 0), weights=w, **WEIGHTED), CUBE, TIES[:, :3]),
    "weights and nan": (
        lambda x, w: [f(x, [0, 0.5, 1], 1, weights=w, **WEIGHTED) for f in (np.quantile, np.nanquantile)],
        HOLES,
        TIES[:, :4] + 1,
    ),
    "short condition": (lambda x: (np.compress([0, 1], x, 1), np.compress([1, 0, 0, 0, 0], x, 0)), CUBE),
    "unique slices": (lambda x: np.unique(x, True, False, True, axis=-2), (CUBE[:2, :, :1] > 0).astype(int)),
    "unique rows with nan": (lambda x: np.unique(x[[0, 2, 0, 2]], return_counts=True, axis=0), HOLES),
    "unique empty rows": (lambda x: (np.unique(x, axis=0), np.unique(x, axis=1)), TIES[:, :0]),
    "assumed unique": (
        lambda x, y: (np.intersect1d(x, y, True, True), np.setxor1d(x, y, True), np.setdiff1d(x, y, True)),
        A([5, 1, 4, 2]),
        A([2, 7, 5]),
    ),
    "traced bins": (lambda x, n, top: np.histogram(x, n, (-1, top)), CUBE.astype(np.float32), 5, 1.5),
    "estimators": (lambda x: [np.histogram(x, name) for name in ("doane", "fd", "rice", "scott", "sturges")], CUBE),
    "estimators on integers": (lambda x: [np.histogram(x, name) for name in ("auto", "doane", "sqrt")], TIES),
    "boolean weights": (lambda x: np.histogram(x, 3, weights=x > 0), CUBE),
    "empty margins": (lambda x: np.trim_zeros(np.pad(x[0, 0], 2)), CUBE),
    "shared edges": (lambda x: np.histogram2d(x[0], x[1], A([0, 1, 2]), density=True), TIES),
    "bins in arrays": (lambda x: np.histogramdd((x[0], x[1]), A([2, 3]), A([[0, 2], [0, 1]])), TIES),
    "a sample of one axis": (lambda x: np.histogramdd(x[0], 2), TIES),
    "negative period": (lambda x: np.interp(9 * x, [5, -1, 2.5], [1, 2, 4], 0, 0, -4), CUBE),
    "infinite values": (lambda x: np.interp(x, np.arange(5), [1, INF, INF, -INF, 2]), np.arange(-1, 10) / 2),
}


@pytest.mark.parametrize("jit", [interpreted, tg.jit], ids=["interpret", "compile"])
@pytest.mark.parametrize("name", CASES)
def test_keywords_and_corners(name, jit):
    function, *args = CASES[name]
    assert_same(jit(function)(*args), function(*args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sort(x[0]),
        lambda x: np.sort(x, kind="best"),
        lambda x: np.argsort(x, kind="stable", stable=True),
        lambda x: np.sort(x, order="field"),
        lambda x: np.lexsort((x, x[1:])),
        lambda x: np.partition(x, 3),
        lambda x: np.argpartition(x, [0, -4]),
        lambda x: np.partition(x, 1.0),
        lambda x: np.searchsorted(x[None], 1),
        lambda x: np.searchsorted(x, 1, "middle"),
        lambda x: np.searchsorted(x, 1, sorter=A([0, 3, 1])),
        lambda x: np.searchsorted(x, 1, sorter=A([0, -1, 1])),
        lambda x: np.searchsorted(x, 1, sorter=A([0, 1])),
        lambda x: np.searchsorted(x, 1, sorter=x),
        lambda x: np.digitize(1, x),
        lambda x: np.median(x, (0, 0)),
        lambda x: np.quantile(x, x[0]),
        lambda x: np.percentile(x, [50, NAN]),
        lambda x: np.quantile(x, 0.5, method="mean"),
        lambda x: np.quantile(x, 0.5, weights=abs(x)),
        lambda x: np.quantile(x, 0.5, weights=x, **WEIGHTED),
        lambda x: np.quantile(x, 0.5, weights=0 * abs(x), **WEIGHTED),
        lambda x: np.compress([0, 0, 0, 1], x),
        lambda x: np.compress([[1]], x),
        lambda x: np.trim_zeros(x, "x"),
        lambda x: np.isin(x, x, kind="table"),
        lambda x: np.bincount(x),
        lambda x: np.bincount(x.astype(int)),
        lambda x: np.bincount(x > 0, x[1:]),
        lambda x: np.bincount(x > 0, minlength=-1),
        lambda x: np.histogram(x, 0),
        lambda x: np.histogram(x, 2.5),
        lambda x: np.histogram(x, x),
        lambda x: np.histogram(x, "best"),
        lambda x: np.histogram(x, "fd", weights=x),
        lambda x: np.histogram(x, 2, (x[0], x[1])),
        lambda x: np.histogram(x, 2, (0, INF)),
        lambda x: np.histogram(1 + x * 1e-16, 50),
        lambda x: np.histogramdd(x[None], (2, 2)),
        lambda x: np.histogram2d(x, x[1:]),
        lambda x: np.interp(x, x, x[1:]),
        lambda x: np.interp(x, x, x, period=0),
    ],
)
def test_mistakes_raise_what_numpy_raises(function):
    x = A([2.0, -1, 3])
    with pytest.raises((TypeError, ValueError, IndexError)):
        function(x)
    assert_like_numpy(function, x, jit=tg.jit)


@pytest.mark.parametrize("largest", [2**50, 2**63 - 1])
def test_a_count_of_more_bins_than_memory_holds(largest):
    with pytest.raises(MemoryError):
        tg.jit(lambda x: np.bincount(x))(A([0, largest]))


def test_a_stable_sort_keeps_the_order_of_zeros():
    assert_like_numpy(lambda x: np.sort(x, stable=True), A([0.0, -0.0, 1, 0.0, -0.0]), exact=True, jit=tg.jit)


def test_one_mask_gives_one_size():
    def twice(mask, x):
        return np.compress(mask, x) + np.flatnonzero(mask)

    assert "check" not in str(tg.jit(twice).lower(TIES[0] > 0, TIES[1]).graph)


@pytest.mark.parametrize(
    ("function", "x", "gradient"),
    [
        (lambda x: np.sort(x) @ A([1.0, 2, 3, 4]), [5.0, 1, 5, 1], [3, 1, 4, 2]),
        (np.median, [2.0, 2, 2, 9, 0], [0, 1, 0, 0, 0]),
        (np.nanmedian, [NAN, 3, 1, NAN], [0, 0.5, 0.5, 0]),
        (lambda x: np.nanquantile(x, 1.0), [NAN, 3, 1], [0, 1, 0]),
        (lambda x: np.unique(x).sum(), [4.0, 1, 4], [1, 1, 0]),
        (lambda x: np.interp(x, [0, 1, 2], [0, 3, 1]).sum(), [-INF, 0, 1, 2, 5, INF], [0, 3, -2, -2, 0, 0]),
        (lambda fp: np.interp([-INF, 1, 9], [1, 1], fp).sum(), [1.0, 2], [1, 2]),
    ],
)
def test_derivatives_at_ties_and_beside_nan(function, x, gradient):
    np.testing.assert_array_equal(tg.jit(tg.grad(function))(A(x)), gradient)


def test_vmap_stacks_results_only_once_their_size_is_stated():
    with pytest.raises(tg.UnsupportedError, match="differs from one instance to the next"):
        tg.vmap(np.unique)(TIES)
    counted = tg.jit(tg.vmap(lambda row: np.bincount(row, minlength=3).reshape(3)))(TIES)
    np.testing.assert_array_equal(counted, (TIES[..., None] == np.arange(3)).sum(1))


def test_vmap_over_q_sorts_once():
    jitted, q = tg.jit(tg.vmap(lambda x, q: np.quantile(x, q, 1), (None, 0))), A([0, 0.3, 1])
    assert_same(jitted(CUBE, q), np.quantile(CUBE, q, 1))
    assert "scan" not in str(jitted.lower(CUBE, q).graph)
