"""Each operation against SciPy's own: compiled on one case, and interpreted on random ones."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.sparse.matrices import KINDS, close, dense, holey, normal, same_as_scipy, scrambled, with_indices

# `m` is the module, `a` and `b` are sparse, and `x` is dense, all of one shape.
PRODUCTS = "a @ x.T; x @ a.T; a @ x[0]; x[:, 0] @ a; a @ b.T; a.T @ b; a.dot(x.T); a.dot(2); a.T * 3"
ELEMENTWISE = """a + b; a - b; a - a; a.multiply(b); a.multiply(x); a.multiply(x[0]); a.multiply(x[:, :1]); 2 * a; a / 4
a + x; x - a; a + 0; 0 - a; -a; abs(a); a.power(2); a.tanh(); a.expm1(); a.sign(); a.rint(); a.maximum(b); a.minimum(0)
a.maximum(0.5); a / (x * x + 1); a.multiply(b[[0], :]); a.astype(np.float32); a.astype(bool)"""
COMPARISONS = """a < b; a != b; a > 0.5; 0.5 < a; a <= b; a == 0; a >= x; (a > 0) + (b > 0); (a > 0) @ (b > 0).T
sum([a > 0, b > 0])"""
REDUCTIONS = """a.sum(); a.sum(0); a.sum(axis=-1); a.mean(); a.mean(1); (a > 0).sum(0); a.max(); a.min(); a.trace()
a.diagonal(); a.diagonal(1); a.diagonal(-1); a.toarray()"""
ARRANGING = """a.T; a.tocsc(); a.tocsr(); a.reshape(1, -1); a.reshape((-1, 1), order='F'); m.hstack([a, b])
m.vstack([a, b, a]); m.tril(a); m.triu(a, 1, 'csc'); m.csc_array(a); m.csr_matrix(x * (x > 0)); m.diags_array(x[0])
m.eye_array(3, 4, k=1); m.diags_array([x[0], 2.0], offsets=[0, -1], format='csc')"""
INDEXING = """a[1:]; a[:, 1:]; a[::2, ::2]; a[::-1, ::-1]; a[0, -1]; a[[0, -1, 0]]; a[:, [-1, 0]]; a[[0, -1], [0, 0]]
a[np.ix_([0, 0], [-1, 0])]; a[:0]; a[..., :1]"""
FAMILIES = {
    name.lower(): globals()[name].replace("\n", ";").split(";")
    for name in ("PRODUCTS", "ELEMENTWISE", "COMPARISONS", "REDUCTIONS", "ARRANGING", "INDEXING")
}


def results(family, m, a, b, x):
    return [eval(formula.strip(), {"np": np, "m": m, "a": a, "b": b, "x": x}) for formula in FAMILIES[family]]


def compare(family, a, b, x, mode):
    found = tg.jit(lambda *args: results(family, tg.sparse, *args), mode=mode)(a, b, x)
    a, b = a.copy(), b.copy()
    a.sum_duplicates(), b.sum_duplicates()
    with warnings.catch_warnings(action="ignore"):  # of inefficient comparisons
        expected = results(family, sp, a, b, x)
    for formula, ours, theirs in zip(FAMILIES[family], found, expected, strict=True):
        try:
            same_as_scipy(ours, theirs)
        except AssertionError as error:
            raise AssertionError(f"{formula}: {error}") from None


@pytest.mark.parametrize("family", FAMILIES)
def test_compiled(family):
    compare(family, sp.csr_array(holey(5, 4)), sp.csr_array(holey(5, 4, seed=1)), normal(5, 4, seed=2), "compile")


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(2, 6), st.integers(2, 6)),
    kind=st.integers(0, 3),
    other_format=st.booleans(),
    densities=st.tuples(*[st.sampled_from([0.4, 0, 1])] * 2),
    index=st.sampled_from([np.int32, np.int64]),
    is_scrambled=st.booleans(),
    seed=st.integers(0, 99),
)
def test_on_random_matrices(family, shape, kind, other_format, densities, index, is_scrambled, seed):
    a = with_indices(KINDS[kind](holey(*shape, seed=seed, density=densities[0])), index)
    b = KINDS[kind ^ other_format](holey(*shape, seed=seed + 1, density=densities[1]))
    compare(family, scrambled(a) if is_scrambled else a, b, normal(*shape, seed=seed + 2), "interpret")


@pytest.mark.parametrize("kind", KINDS)
def test_star_and_power_follow_the_class(kind):
    def f(a, x):
        return a * a, a * x, x * a, a**2, a**3, np.eye(4)[::-1] * a

    a, x = kind(holey(4, 4)), normal(4, 4)
    for found, expected in zip(tg.jit(f, mode="interpret")(a, x), f(a, x), strict=True):
        same_as_scipy(found, expected)


@pytest.mark.parametrize(
    "dtypes", ["f4 f4", "f4 f8", "i1 i1", "u8 u8", "i4 f4", "? ?", "? f8", "c16 f8", "f8 c8", "c8 c8"]
)
def test_products_in_other_dtypes(dtypes):
    def cast(x, dtype):
        return (x + 2j * x[::-1] if dtype[0] == "c" else x).astype(dtype)

    whole = np.rint(9 * abs(holey(5, 4))), np.rint(9 * abs(holey(4, 3, seed=1)))
    a, x = map(cast, whole, dtypes.split())
    found = tg.jit(lambda a, b, x: (a @ x, b @ x))(sp.csr_array(a), sp.csc_array(a), x)
    close(found[0], a @ x), close(found[1], a @ x)


def test_products_with_stacks_and_empty_shapes():
    product = tg.jit(lambda a, b: a @ b)
    a = holey(5, 4)
    close(product(sp.csr_array(a), normal(2, 4, 3)), a @ normal(2, 4, 3))
    close(product(normal(2, 3, 5), sp.csr_array(a)), normal(2, 3, 5) @ a)
    for m, n, k in [(0, 3, 2), (3, 0, 2), (3, 2, 0)]:
        for kind in KINDS[:2]:
            close(product(kind(np.ones((m, n))), np.ones((n, k))), np.full((m, k), float(n)))


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_matrix])
def test_extremes_along_an_axis(kind):
    a = np.array([[-1, -2, -3], [0, 0, 0], [np.nan, 4, 1], [-5, 0, -6], [1, 2, 3]])
    f = tg.jit(
        lambda a: (a.max(0), a.max(1), a.min(0), a.min(1)), mode="compile" if kind is sp.csr_array else "interpret"
    )
    keep = {"keepdims": kind is sp.csc_matrix}
    for found, expected in zip(
        f(kind(a)), (a.max(0, **keep), a.max(1, **keep), a.min(0, **keep), a.min(1, **keep)), strict=True
    ):
        close(found, expected)


def test_reductions_along_an_axis_that_is_too_long_for_memory():
    a = sp.csr_array(([1.0, 2, -4], ([0, 2, 2], [5, 7, 2**49])), shape=(3, 2**50))
    found = tg.jit(lambda a: (a.sum(1), a.T.mean(0) * 2**50, a.max(1), a.getnnz(1)))(a)
    np.testing.assert_array_equal(found, [[1, 0, -2], [1, 0, -2], [1, 0, 2], [1, 0, 2]])
    np.testing.assert_array_equal(tg.grad(lambda a: a.sum(1) @ np.arange(3.0))(a).data, [0, 2, 2])


def test_ufuncs_and_structured_functions():
    def f(a, b, x):
        return (
            np.sin(a),
            np.multiply(x, a),
            tg.sparse.structured(np.exp, a),
            tg.sparse.structured(np.add, a, x[0]),
            tg.sparse.structured(np.maximum, a, b),
            tg.sparse.sampled_dot(a, x @ x.T, x),
        )

    a, b, x = holey(5, 4), holey(5, 4, seed=1), normal(5, 4)
    expected = np.sin(a), x * a, np.exp(a), a + x[0], np.maximum(a, b), x @ x.T @ x
    for kind in KINDS[:2]:
        for run in (f, tg.jit(f)) if kind is sp.csc_array else (tg.jit(f, mode="interpret"),):
            for found, values in list(zip(run(kind(a), kind(b), x), expected, strict=True))[2 * (run is f) :]:
                close(found, values * (a != 0))


def test_a_product_of_infinity_and_an_absent_entry_is_nan_as_in_scipy():
    a, b = sp.csr_array([[np.inf, 1, 0]]), sp.csr_array([[0.0, 0, 1]])
    same_as_scipy(tg.jit(lambda a, b: a * b)(a, b), a * b)


def test_zeros_that_arise_are_stored_until_they_are_eliminated():
    def f(a):
        b = tg.sparse.with_data(a, np.maximum(a.data, 0))
        before = b.nnz
        b.eliminate_zeros()
        return before, b, b.count_nonzero(), b.getnnz(0), b.nonzero(), tg.sparse.find(b)

    a = holey(5, 4)
    before, b, count, by_column, places, triplets = tg.jit(f)(sp.csc_array(a))
    assert (before, b.nnz, count) == ((a != 0).sum(), (a > 0).sum(), (a > 0).sum())
    np.testing.assert_array_equal(by_column, (a > 0).sum(0))
    np.testing.assert_array_equal(places, np.nonzero(a > 0))
    np.testing.assert_array_equal(triplets, [*places, a[a > 0]])


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_matrix])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_setting_a_diagonal(kind):
    def f(a, x):
        copies = [a.copy() for _ in range(4)]
        for b, arguments in zip(copies, [(0,), (x, 1), (x[:2], -1), (x[0], -4)], strict=True):
            b.setdiag(*arguments)
        return copies

    a, x = kind(holey(5, 4, density=0.7)), normal(4)
    for found, expected in zip(tg.jit(f, mode="interpret")(a, x), f(a, x), strict=True):
        same_as_scipy(found, expected)
    tg.verify_grad(lambda a, x: sum(b.tanh().sum() for b in f(a, x)), (a, x))


@pytest.mark.parametrize(
    "other", ["a.T", "a.transpose(copy=True)", "a.tocsr()", "a.tocsr(True)", "a.astype(float, copy=False)", "a + 0"]
)
def test_data_is_shared_where_scipy_shares_it(other):
    def f(a):
        a = a.copy()
        eval(other).data *= 2
        return a

    a = sp.csr_array(holey(5, 4))
    same_as_scipy(tg.jit(f, mode="interpret")(a), f(a))


def test_construction_from_traced_arrays():
    from_parts = tg.jit(lambda *parts: tg.sparse.csc_array(parts, shape=(5, 4)))
    from_triplets = tg.jit(lambda data, i, j: tg.sparse.csr_matrix((data, (i, j)), shape=(5, 4)))
    a = scrambled(sp.csc_array(holey(5, 4)))
    same_as_scipy(from_parts(a.data, a.indices, a.indptr), a)
    triplets = a.tocoo()
    same_as_scipy(from_triplets(triplets.data, *triplets.coords), sp.csr_matrix(dense(a)))
    with pytest.raises(ValueError, match="indices has 5, which is out of bounds for size 5"):
        from_parts(a.data, np.full_like(a.indices, 5), a.indptr)
    for indptr in (a.indptr[::-1].copy(), a.indptr + 1, a.indptr * 2, a.indptr // 2):
        with pytest.raises(ValueError, match="indptr must rise"):
            from_parts(a.data, a.indices, indptr)
    with pytest.raises(ValueError, match="col has -1"):
        from_triplets(triplets.data, triplets.row, np.full_like(triplets.col, -1))
    same_as_scipy(tg.sparse.csr_array((2, 3)), sp.csr_array((2, 3)))


def test_a_constructor_knows_a_pattern_that_it_is_given_back():
    f = tg.jit(lambda a: tg.sparse.csr_array((a.data**2, a.indices, a.indptr), shape=a.shape))
    a = sp.csr_array(holey(5, 4))
    close(f(a), a * a)
    assert not any(node.op.name == "argsort" for node in f.lower(a).graph.nodes)


def test_traced_indices():
    f = tg.jit(lambda a, ids, i: (a[ids], a[ids, ids], a[i, 1], a[[i]], a[ids[:, None], ids]))
    a = holey(5, 4, density=0.7)
    for ids, i in [(np.array([3, 0, -1]), 2), (np.array([1, 1, 2]), -1)]:
        expected = a[ids], a[ids, ids], a[i, 1], a[[i]], a[ids[:, None], ids]
        for found, values in zip(f(sp.csr_array(a), ids, i), expected, strict=True):
            close(found, values)
    assert f.cache_info().compiles == 1
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        f(sp.csr_array(a), np.array([0, 7, 0]), 0)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda a: a @ np.ones(5), ValueError, "4 columns against 5 rows"),
        (lambda a: a @ 2, ValueError, "no scalar"),
        (lambda a: a + a.T, ValueError, r"\(5, 4\) and \(4, 5\)"),
        (lambda a: a * np.ones(3), ValueError, "cannot broadcast"),
        (lambda a: a + 1, NotImplementedError, "nonzero scalar"),
        (lambda a: a + a.sum(), NotImplementedError, "nonzero scalar"),
        (lambda a: a > -abs(a.sum()), ValueError, "does not keep zeros"),
        (lambda a: np.exp(a), tg.UnsupportedError, "tg.sparse.structured"),
        (lambda a: np.dot(a, np.ones(4)), tg.UnsupportedError, "takes no sparse operand"),
        (lambda a: np.asarray(a), tg.TracerError, "toarray"),
        (lambda a: sp.csr_array(a), tg.TracerError, "functions of tg.sparse"),
        (lambda a: sp.diags(a.sum(0)), tg.TracerError, "functions of tg.sparse"),
        (lambda a: sp.csr_array((2, -1)), ValueError, "^(?!.*traced)"),
        (lambda a: a.setdiag(1, 4), ValueError, "do not fit diagonal 4"),
        (lambda a: a[0], tg.UnsupportedError, r"x\[\[i\], :\]"),
        (lambda a: a[9, 0], IndexError, "index 9"),
        (lambda a: a.indices.__setitem__(0, 99), ValueError, "read-only"),
        (lambda a: tg.sparse.hstack([a, a.T]), ValueError, "equally many rows"),
        (lambda a: tg.sparse.csr_array((a.data, (a.indices, a.indices))), ValueError, "pass shape="),
        (lambda a: tg.sparse.sampled_dot(a, np.ones((5, 2)), np.ones((2, 5))), ValueError, r"shape \(5, 4\)"),
    ],
)
def test_mistakes(f, error, message):
    with pytest.raises(error, match=message):
        tg.jit(f, mode="interpret")(sp.csr_array(holey(5, 4)))


@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csc_matrix])
def test_part_of_one_row_or_column_of_a_matrix_keeps_its_direction(kind):
    def parts(a):
        return a[[0, 3, 1], 2], a[1, [3, 0]], a[np.array([True, False, True, True, False]), -1]

    a = kind(holey(5, 4))
    for found, expected in zip(tg.jit(parts, mode="interpret")(a), parts(a), strict=True):
        assert sp.issparse(found) and found.shape == expected.shape
        close(found.toarray(), expected.toarray())


@pytest.mark.parametrize(("data", "dtype"), [([True, True], float), (np.int8([100, 100]), int), ([0.6, 0.6], int)])
def test_duplicates_are_summed_in_the_dtype_that_is_asked_for(data, dtype):
    for arrays in ((data, ([0, 0], [1, 1])), (data, [1, 1], [0, 2, 2])):
        found, expected = (m.csr_array(arrays, shape=(2, 2), dtype=dtype).toarray() for m in (tg.sparse, sp))
        np.testing.assert_array_equal(found, expected, strict=True)
