"""Eigenvalues, singular values, QR and least squares, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg
from numpy import linalg as la

import tracegrad as tg
from tests.linalg.slopes import assert_smooth, matrix, with_spectrum

MODES = ("interpret", "compile")


def assert_like(got, want):
    assert type(got) is type(want) or not isinstance(want, tuple)
    if isinstance(want, tuple | list):
        for ours, theirs in zip(got, want, strict=True):
            assert_like(ours, theirs)
    else:
        tolerance = 2e-5 if np.result_type(want).char in "fF" else 1e-10
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


def of_any(a):
    orthogonal = [la.qr(a, mode) for mode in ("reduced", "complete", "r", "raw")]
    return la.svd(a), la.svd(a, False), la.svdvals(a), orthogonal, la.pinv(a), la.matrix_rank(a)


def of_square(a):
    return la.eigh(a), la.eigh(a, "u"), la.eigvalsh(a, "U"), la.eig(a), la.eigvals(a), la.svd(a, hermitian=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [float, complex])
def test_any_shape_from_one_program(dtype, mode):
    jitted = tg.jit(of_any, dynamic=True, mode=mode)
    for shape in [(2, 5, 3), (2, 3, 5), (1, 4, 4), (2, 40, 7), (2, 7, 40), (2, 3, 0), (2, 0, 3), (0, 2, 2), (2, 1, 1)]:
        assert_like(jitted(a := matrix(*shape, dtype=dtype)), of_any(a))
    jitted = tg.jit(of_square, dynamic=True, mode=mode)
    for shape in [(2, 4, 4), (2, 30, 30), (2, 0, 0)]:
        assert_like(jitted(a := matrix(*shape, dtype=dtype)), of_square(a))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int16])
def test_dtypes(dtype):
    def f(a):
        return of_any(a), of_square(a), la.lstsq(a[:, :2], a[0]), la.cond(a), la.norm(a, "nuc")

    a = (4 * matrix(3, 3, dtype=np.result_type(dtype, np.float32))).astype(dtype)
    assert_like(tg.jit(f, mode="compile" if dtype is np.float32 else "interpret")(a), f(a))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("shape", [(4, 3), (3, 4), (2, 7), (2, 3, 3)], ids=str)
def test_derivatives_follow_the_signs_and_phases_of_lapack(shape, dtype):
    a = matrix(*shape, dtype=dtype)
    assert_smooth(lambda a: (la.svd(a, False), la.qr(a), la.qr(a, "r"), la.pinv(a)), a, step=3e-4, tolerance=1e-5)
    if len(shape) == 3:
        assert_smooth(of_square, a, step=3e-4, tolerance=1e-5)


def test_real_eigenvalues_have_a_real_dtype_where_that_can_be_known():
    jitted, turn, stretch = tg.jit(la.eig), np.array([[0.0, -1], [1, 0]]), np.array([[2.0, 1], [0, 3]])
    for a in (turn, stretch, 2 * turn, 2 * stretch):
        assert_like(jitted(a), la.eig(a))
    assert jitted.cache_info().traces == 2
    for f in (tg.vmap(la.eigvals), lambda a: tg.map(la.eigvals, a), tg.linalg.eigvals):
        assert_like(f(stretch[None]), np.array([[2, 3]], complex))


@pytest.mark.parametrize("mode", MODES)
def test_least_squares_of_every_rank_and_shape(mode):
    def f(a, b):
        return la.lstsq(a, b), la.lstsq(a, b[:, 0], rcond=0.3), la.pinv(a, rtol=None), la.matrix_rank(a, 0.7)

    jitted = tg.jit(f, dynamic=True, mode=mode)
    for a in (matrix(5, 3), matrix(3, 5), matrix(3, 3), with_spectrum([2, 0.5, 0], (5, 3)), np.zeros((3, 2))):
        assert_like(jitted(a, b := matrix(len(a), 2)), f(a, b))


def test_residuals_under_vmap_do_not_depend_on_the_rank():
    a, b = np.stack([matrix(4, 2), np.ones((4, 2))]), matrix(4)
    x, residuals, ranks, _ = tg.vmap(la.lstsq, (0, None))(a, b)
    assert_like(residuals, np.sum((a @ x[..., None] - b[:, None]) ** 2, axis=1))
    assert ranks.tolist() == [2, 1]


def test_cutoffs_for_each_matrix_and_norms_over_any_axes():
    def f(a, cutoffs):
        ranks = la.matrix_rank(a, cutoffs), la.matrix_rank(a, rtol=cutoffs), la.matrix_rank(a, hermitian=True)
        norms = [la.norm(a, order, (2, 0), keepdims=True) for order in (2, -2, "nuc")]
        return ranks, norms, la.pinv(a, cutoffs), la.pinv(a, hermitian=True), la.matrix_rank(a[0, 0])

    assert_like(tg.jit(f)(*(args := (matrix(2, 3, 3), np.array([0.1, 0.8])))), f(*args))


def test_condition_numbers():
    def f(a):
        return [la.cond(a, p) for p in (None, -2, 1, -np.inf, "fro", "nuc")]

    a = np.stack([matrix(3, 3), np.zeros((3, 3)), np.diag([1.0, 2, 0])])
    assert_like(tg.jit(lambda a: f(a[:1]))(a), f(a[:1]))
    assert_like(tg.jit(lambda a: [la.cond(a, p) for p in (2, 1)])(a), [la.cond(a, p) for p in (2, 1)])


def test_polynomial_fits():
    def f(x, y, w):
        return np.polyfit(x, y, 2, full=True), np.polyfit(x, y, 1, w=w, cov=True), np.polyfit(x, w, 2, cov="unscaled")

    assert_like(tg.jit(f)(*(args := (matrix(7), matrix(7, 2), np.arange(1, 8)))), f(*args))


@pytest.mark.parametrize("p", [[1.0, -3, 2], [0, 2.0, 0, 1, 0, 0], [0.0, 0], [3.0], [1j, 2, 3], [1, 0, -4]], ids=str)
def test_roots(p):
    assert_like(tg.jit(np.roots, mode="interpret")(np.array(p)), np.roots(p))


def test_roots_move_with_a_last_coefficient_of_zero():
    assert_smooth(lambda p: np.sum(np.exp(np.roots(p))), np.array([1.0, 1, 2, 0]))
    sums = tg.jit(tg.vmap(lambda p: np.roots(p).sum()))(np.array([[1.0, 2, 3], [0, 2, 1]]))
    assert_like(sums, np.array([-2, -0.5], complex))


def test_characteristic_polynomials():
    a = matrix(2, 4, 4)
    assert_like(tg.jit(tg.vmap(np.poly))(a), np.stack([*map(np.poly, a)]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", [la.eigh, la.eigvals, la.svd, la.pinv], ids=lambda f: f.__name__)
def test_failure_raises_or_gives_nan(function, mode):
    a = np.stack([np.full((3, 3), np.nan), with_spectrum([1, 2, 3])])
    with pytest.raises(la.LinAlgError, match="converge"):
        tg.jit(function, mode=mode)(a)
    results = tg.jit(function, mode=mode, linalg_errors="nan")(a)
    for got, want in zip(*map(tg.tree.leaves, (results, function(a[1]))), strict=True):
        assert np.isnan(got[0]).all()
        assert_like(got[1], want)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (la.eigh, la.LinAlgError),
        (la.eig, la.LinAlgError),
        (lambda a: la.svd(a[0]), la.LinAlgError),
        (lambda a: la.svd(a.astype(np.float16)), TypeError),
        (lambda a: la.eigh(a[:2], "X"), ValueError),
        (lambda a: la.qr(a, "thin"), ValueError),
        (lambda a: la.lstsq(a, a[0]), la.LinAlgError),
        (lambda a: la.pinv(a, 0.1, rtol=0.1), ValueError),
        (lambda a: la.cond(a[:0]), la.LinAlgError),
        (lambda a: np.polyfit(a[0], a[:, 0], 1), TypeError),
        (lambda a: np.polyfit(a[0], a[1], 1, cov=True), ValueError),
    ],
)
def test_errors_are_numpys(f, error):
    for run in (f, tg.jit(f)):
        with pytest.raises(error):
            run(matrix(3, 2))


@pytest.mark.parametrize(("kind", "lower", "dtype"), [(1, True, float), (2, False, complex), (3, False, float)])
def test_generalised_problems(kind, lower, dtype):
    pair = matrix(2, 3, 3, dtype=dtype) + np.array([0, 6])[:, None, None] * np.eye(3)
    ours, theirs = (lambda x, m=m: m.eigh(x[0], x[1], lower=lower, type=kind) for m in (tg.linalg, scipy.linalg))
    assert_like(tg.jit(ours)(pair), theirs(pair))
    assert_smooth(ours, pair, theirs, step=3e-4, tolerance=1e-5)
    with pytest.raises(la.LinAlgError, match="positive definite"):
        tg.linalg.eigvalsh(pair[0], -pair[1])


def test_scipys_conventions():
    def f(m, a, b):
        square, modes = a[:3], ("full", "economic", "r", "raw")
        factors = m.svd(a), m.svdvals(a), [m.qr(a, mode=mode) for mode in modes], m.eigvals(square)
        fits = m.pinv(a, atol=1.0, return_rank=True), m.lstsq(a, b), m.lstsq(a.T, b[:3, 0], cond=0.5)
        return factors, fits, m.lstsq(a, b[:, 0]), m.eigvalsh(square, lower=False, subset_by_index=(1, 2))

    a, b = matrix(5, 3), matrix(5, 2)
    for got, want in zip(*map(tg.tree.leaves, (f(tg.linalg, a, b), f(scipy.linalg, a, b))), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)
        assert np.shape(got) == np.shape(want)
