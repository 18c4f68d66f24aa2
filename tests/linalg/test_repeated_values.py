"""Functions that are smooth where eigenvalues or singular values are repeated have the right derivatives there."""

import numpy as np
import pytest
import scipy.linalg
from numpy import linalg as la

import tracegrad as tg
from tests.linalg.slopes import assert_smooth, loss_of, matrix, with_spectrum
from tracegrad.errors import UnsupportedError

Y = matrix(4)
OF_EIGENVALUES = {
    "sum": lambda w, v: w.sum(),
    "sums of functions": lambda w, v: (np.log(w + 2).sum(), np.var(w), w @ w, np.sum(np.sqrt(1 + w * w) / w.size)),
    "product": lambda w, v: np.prod(w + 2),
    "logsumexp": lambda w, v: np.log(np.sum(np.exp(w))),
    "scaled columns": lambda w, v: (v * np.exp(w)) @ v.conj().T,
    "scaled rows": lambda w, v: v @ (v.conj().T / np.sqrt(w + 2)[:, None]),
    "diag": lambda w, v: (v @ np.diag(np.sin(w)) @ v.conj().T, v @ (np.diag(w**3) @ v.conj().T)),
    "roots of diag": lambda w, v: [v @ d @ v.conj().T for d in (np.sqrt(np.diag(w)), np.diag(w) ** 1.5)],
    "arithmetic on diag": lambda w, v: v @ ((d := np.diag(w)).T @ d / 3 - 2 * d**2 + d * -d) @ v.conj().T,
    "inverse of diag": lambda w, v: (
        v @ la.inv(np.sqrt(np.diag(w))) @ v.conj().T,
        v @ la.solve(np.diag(w) + 2 * np.eye(len(w)), v.conj().T),
        v @ (2 * la.inv(np.diag(w))) @ v.conj().T,
    ),
    "einsum": lambda w, v: np.einsum("ij,j,kj->ik", v, np.tanh(w), v.conj()),
    "solve": lambda w, v: v @ (v.conj().T @ Y / (w + 2)),
    "quadratic form": lambda w, v: np.sum((Y @ v) * (Y @ v).conj() / (w + 2)),
    "normalised": lambda w, v: v * (np.exp(w) / np.exp(w).sum()) @ v.conj().T,
    "factor": lambda w, v: (root := v[:, ::-1] * np.sqrt(w[::-1] + 2)) @ root.conj().T,
    "sorted": lambda w, v: v[:, (order := np.argsort(-w))] * np.exp(w[order]) @ v[:, order].conj().T,
    "masked": lambda w, v: v[:, w < 1] * np.exp(w[w < 1]) @ v[:, w < 1].conj().T,
    "many times": lambda w, v: (v * np.exp(np.arange(2.0)[:, None, None] * w * w.mean())) @ v.conj().T,
}


@pytest.mark.parametrize("name", OF_EIGENVALUES)
def test_functions_of_a_hermitian_matrix(name):
    assert_smooth(lambda a: OF_EIGENVALUES[name](*la.eigh(a)), with_spectrum([0.5, 0.5, 0.5, 1.5]))


@pytest.mark.parametrize(
    "a", [np.eye(4), np.zeros((4, 4)), with_spectrum([1, 1, 2, 2], dtype=complex)], ids=["identity", "zero", "complex"]
)
def test_other_repeated_spectra(a):
    names = "diag", "quadratic form", "scaled rows"
    assert_smooth(lambda a: [OF_EIGENVALUES[name](*la.eigh(a, "U")) for name in names], a)
    assert_smooth(lambda a: np.cos(la.eigvalsh(a)).sum(), a)


def test_stacks_loops_and_compiled_code():
    def exponential(a):
        w, v = la.eigh(a)
        return (v * np.exp(w)[..., None, :]) @ v.mT

    stack = np.stack([np.eye(3), with_spectrum([1, 1, 2])])
    assert_smooth(exponential, stack)
    wanted = tg.grad(loss_of(exponential))(stack)
    for f in (tg.vmap(exponential), lambda a: tg.map(exponential, a)):
        np.testing.assert_allclose(tg.jit(tg.grad(loss_of(f)), dynamic=False)(stack), wanted, atol=1e-11)

    def total(a):
        return np.sum(exponential(a) ** 2) + np.sum(la.eigvalsh(a) ** 3)

    def curvature(a):
        return tg.hvp(total, a, np.cos(a))

    np.testing.assert_allclose(tg.jit(curvature, dynamic=True)(stack), curvature(stack), atol=1e-9)


@pytest.mark.parametrize("name", ["diag", "roots of diag", "arithmetic on diag", "inverse of diag"])
def test_diagonal_matrices_under_vmap(name):
    stack = np.stack([np.eye(3), with_spectrum([1, 1, 2])])

    def each(a):
        return sum(np.sin(row).sum() for row in tg.tree.leaves(OF_EIGENVALUES[name](*la.eigh(a))))

    slopes, wanted = tg.grad(lambda stack: tg.vmap(each)(stack).sum()), [tg.grad(each)(a) for a in stack]
    np.testing.assert_allclose(slopes(stack), wanted, atol=1e-11)
    if name == "diag":
        np.testing.assert_allclose(tg.jit(slopes, dynamic=True, mode="interpret")(stack), wanted, atol=1e-11)


def test_one_factorisation_for_many_instances():
    def at_times(a):
        w, v = la.eigh(a)
        return tg.vmap(lambda t: (v @ np.diag(np.exp(t * w)) @ v.T, v @ (np.diag(t + w * w) @ v.T)))(np.arange(2.0))

    assert_smooth(at_times, with_spectrum([0.5, 0.5, 0.5, 1.5]))


def test_an_infinite_second_derivative_leaves_the_gradient_alone():
    def f(a):
        w, v = la.eigh(a)
        return np.trace(v * np.abs(w) ** 1.5 @ v.T) + np.sum(np.abs(w) ** 1.5)

    np.testing.assert_allclose(tg.grad(f)(np.diag([0.0, 0, 4])), np.diag([0, 0, 6]), atol=1e-14)


@pytest.mark.parametrize("dtype", [float, complex])
def test_a_vector_that_stands_apart(dtype):
    def top(vectors):
        return np.outer(vectors, vectors.conj())

    assert_smooth(lambda a: top(la.eigh(a)[1][:, -1]), with_spectrum([1, 1, 1, 3], dtype=dtype))
    for shape in [(4, 3), (3, 4)]:
        rank_one = with_spectrum([2, 0, 0], shape, dtype)
        assert_smooth(lambda a: np.outer((f := la.svd(a)).U[:, 0], f.Vh[0]), rank_one)


@pytest.mark.parametrize(("shape", "dtype"), [((3, 3), float), ((5, 3), complex), ((3, 4), float)])
def test_functions_of_repeated_singular_values(shape, dtype):
    def f(a):
        u, s, vh = la.svd(a)
        u, vh = u[:, :3], vh[:3]
        shrunk = u * np.maximum(s - 0.5, 0) @ vh
        return u @ vh, shrunk, u @ (np.log(s)[:, None] * vh), vh.conj().T @ np.diag(1 / s) @ u.conj().T

    a = with_spectrum([2, 2, 1], shape, dtype)
    assert_smooth(f, a)
    assert_smooth(lambda a: la.norm(a, "nuc"), a)
    assert_smooth(lambda a: np.sum(np.cos(la.svdvals(a))), 0 * a)


@pytest.mark.parametrize("order", [2, -2, "nuc"])
def test_norms_are_flat_at_zero(order):
    assert not tg.grad(lambda a: la.norm(a, order))(np.zeros((3, 2))).any()


@pytest.mark.parametrize(("shape", "dtype"), [((4, 3), complex), ((3, 4), float)])
def test_odd_functions_of_singular_values_of_zero(shape, dtype):
    def f(a):
        u, s, vh = la.svd(a, full_matrices=False)
        return u @ np.diag(np.tanh(s)) @ vh, vh.conj().T @ (u.conj().T @ Y[: len(a)] / (s * s + 1) * s)

    assert_smooth(f, with_spectrum([2, 0, 0], shape, dtype))


def test_functions_of_a_general_spectrum():
    def f(a):
        w, v = la.eig(a)
        return np.sum(np.exp(w)), v * np.exp(w) @ la.inv(v)

    assert_smooth(f, np.eye(3), lambda a: (np.trace(scipy.linalg.expm(a)), scipy.linalg.expm(a)))
    assert_smooth(np.poly, np.eye(3) + np.eye(3, k=1))


@pytest.mark.parametrize(("shape", "dtype"), [((5, 3), float), ((3, 4), complex)])
def test_least_squares_at_constant_rank(shape, dtype):
    a, b = with_spectrum([1, 1, 0], shape, dtype), matrix(shape[0], 2)
    left, right = (matrix(n, n) / 4 for n in shape)

    def along(t):
        return (a + t * left @ a) @ (np.eye(shape[1]) + t * right)

    assert_smooth(lambda a: (la.pinv(a, 1e-14), la.lstsq(a, b * a[0, 0], 1e-14)[0]), a, along=along)


def test_a_cutoff_that_drops_more_than_noise():
    b = matrix(5)
    assert_smooth(lambda a: (la.pinv(a, 0.5), la.lstsq(a, b, 0.5)[0]), with_spectrum([2, 2, 0.5], (5, 3)))
    assert_smooth(lambda a: la.pinv(a, 0.5, hermitian=True), with_spectrum([-2, 2, 2, 0.5]))


@pytest.mark.parametrize("dtype", [float, complex])
def test_the_square_root(dtype):
    assert_smooth(tg.linalg.sqrtm, a := with_spectrum([1, 1, 3], dtype=dtype), scipy.linalg.sqrtm)
    np.testing.assert_allclose(tg.jit(tg.linalg.sqrtm)(a), scipy.linalg.sqrtm(a), atol=1e-14)
    for other in (-a, np.triu(a)):
        with pytest.raises(la.LinAlgError, match="no negative eigenvalue"):
            tg.linalg.sqrtm(other)


@pytest.mark.parametrize("basis", [lambda a: la.svd(a).U, lambda a: la.qr(a, "complete").Q], ids=["svd", "qr"])
def test_the_columns_that_complete_a_basis(basis):
    a = matrix(5, 2)
    assert_smooth(lambda a: ((q := basis(a))[:, :2], q[:, 2:] @ q[:, 2:].T), a)
    assert_smooth(lambda a: (q := basis(a))[:, 2:] @ q[:, 2:].conj().T, matrix(4, 2, dtype=complex), order=1)
    assert_smooth(basis, matrix(3, 2))  # one real column has no freedom
    for run in (lambda f: f, tg.jit):
        with pytest.raises(UnsupportedError, match="which columns complete"):
            run(tg.grad(loss_of(basis)))(a)


def test_reflectors_refuse_only_a_derivative_that_is_used():
    a = matrix(3, 2)
    with pytest.raises(UnsupportedError, match="mode 'raw'"):
        tg.grad(lambda a: la.qr(a, "raw")[1].sum())(a)
    gradient, _ = tg.grad(lambda a: (a.sum(), la.qr(a, "raw")), has_aux=True)(a)
    assert (gradient == 1).all()
