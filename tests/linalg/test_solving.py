"""Solves, inverses, determinants and their factorisations, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import LinAlgError

import tracegrad as tg
from tests.linalg.problems import LARGE, SMALL, assert_close, assert_like, definite, general, primitives, regular

la = np.linalg


def of_numpy(a, p, b):
    return (
        *(la.solve(a, b), la.solve(a, b[0, :, 0]), la.inv(a), la.det(a), la.slogdet(a)),
        *(la.cholesky(p), la.cholesky(p, upper=True), la.matrix_power(a, -2)),
    )


@pytest.mark.parametrize(
    ("n", "dtype"), [(1, "d"), (2, "D"), (3, "f"), (6, "d"), (LARGE, "f"), (LARGE, "d"), (LARGE, "F"), (LARGE, "D")]
)
def test_numpys_functions(n, dtype):
    args = regular(2, n, n, dtype=dtype), definite(2, n, n, dtype=dtype), general(2, n, 3, dtype=dtype)
    assert_like(of_numpy, of_numpy, *args)


def test_one_compilation_serves_every_size_and_empty_ones():
    f = tg.jit(of_numpy, dynamic=True)
    for count, n, columns in [(2, 5, 3), (3, 2, 200), (2, 0, 2)]:
        args = regular(count, n, n), definite(count, n, n), general(count, n, columns)
        assert_close(f(*args), of_numpy(*args))
    assert f.cache_info().compiles == 1
    with pytest.raises(LinAlgError, match="square"):
        f(np.ones((2, 3, 4)), definite(2, 3, 3), np.ones((2, 3, 2)))


@pytest.mark.parametrize("shape", [(0, 3, 3), (0, LARGE, LARGE), (2, 0, 0)])
def test_empty_stacks_and_matrices(shape):
    def f(a):
        return la.solve(a, a[..., :0]), la.inv(a), la.det(a), la.slogdet(a), la.cholesky(a)

    assert_like(f, f, np.ones(shape))
    assert tg.jit(tg.grad(lambda a: sum(x.sum() for x in tg.tree.leaves(f(a)))))(np.ones(shape)).shape == shape


def test_stacks_broadcast_and_a_shared_matrix_is_factorised_once():
    a, b = regular(2, 1, LARGE, LARGE), general(4, 1, 3, LARGE, 2)
    assert_like(la.solve, la.solve, a, b)
    assert_like(la.solve, la.solve, a, b[0, 0, 0])
    for f, args in [(la.solve, (a[0, 0], b)), (tg.vmap(la.solve, (None, 0)), (a[0, 0], b[:, 0, 0]))]:
        graph = tg.jit(f).lower(*args).optimized
        assert {
            np.prod(node.inputs[0].shape) for node in graph.nodes if node.op.name in ("lu", "triangular_solve")
        } == {LARGE**2}


def test_dtypes_and_result_types_are_numpys():
    def f(i, single):
        return la.solve(i, single), la.solve(single, single), la.inv(i > 1), la.det(i), la.slogdet(single)

    args = np.array([[2, 1], [1, 3]], np.int8), regular(2, 2, dtype="f")
    assert_like(f, f, *args)
    result = tg.jit(f)(*args)
    assert type(result[-1]) is type(f(*args)[-1]) and type(result[-2]) is np.float64


def test_tensors():
    def f(a, b):
        return la.tensorsolve(a, b), la.tensorsolve(a.transpose(2, 0, 1), b, axes=(0,)), la.tensorinv(a)

    assert_like(f, f, regular(6, 6).reshape(2, 3, 6), general(2, 3))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda a: la.inv(a[:2]), LinAlgError, r"square.*\(2, 3\)"),
        (lambda a: la.det(a[0]), LinAlgError, "1-dimensional"),
        (lambda a: la.solve(a, a[:2]), ValueError, r"3 rows.*\(2, 3\)"),
        (lambda a: la.solve(a, 1.0), ValueError, "vector of length 3"),
        (lambda a: la.inv(a.astype(np.float16)), TypeError, "float16"),
        (lambda a: la.tensorsolve(a[:2], a[0]), LinAlgError, r"\(2, 3\)"),
        (lambda a: la.tensorinv(a, 0), ValueError, "positive"),
        (lambda a: tg.linalg.cholesky(a), TypeError, "lower"),
        (lambda a: tg.linalg.solve(a, a, assume_a="psd"), ValueError, "positive definite"),
        (lambda a: tg.linalg.solve_triangular(a, a, trans=3), ValueError, "trans"),
        (lambda a: tg.linalg.lu_solve((a, np.array([0, 3, 2])), a), IndexError, "pivot 3"),
        (lambda a: tg.linalg.lu_solve((a, np.array([0, 1])), a), ValueError, r"\(3,\)"),
        (lambda a: tg.linalg.inv(a / 0, check_finite=True), ValueError, "infs or NaNs"),
    ],
)
def test_mistakes(f, error, message):
    with pytest.raises(error, match=message):
        tg.jit(f, mode="interpret")(np.eye(3))


def of_scipy(module, a, p, b):
    hermitian = p - 1j * np.diag(p.diagonal().imag) if np.iscomplexobj(p) else p
    return [
        *(module.solve(a, b, assume_a=kind) for kind in ("diagonal", "tridiagonal", "lower triangular")),
        *(
            module.solve(hermitian, b, lower, assume_a=kind)
            for kind in ("sym", "her", "pos")
            for lower in (False, True)
        ),
        module.solve(a.real, b.real, transposed=True),
        *(module.solve_triangular(a, b, trans, lower) for trans in "NC" for lower in (False, True)),
        module.solve_triangular(a, b[:, 0], "T", unit_diagonal=True, check_finite=False),
        *(module.cho_solve(module.cho_factor(p, lower), b) for lower in (False, True)),
        *(module.lu_solve(module.lu_factor(a), b, trans) for trans in range(3)),
        *(module.inv(a), module.det(a), module.cholesky(p, lower=False)),
    ]


@pytest.mark.parametrize(("n", "dtype"), [(SMALL, "d"), (LARGE, "D")])
def test_scipys_functions(n, dtype):
    args = regular(n, n, dtype=dtype), definite(n, n, dtype=dtype), general(n, 2, dtype=dtype)
    want = of_scipy(scipy.linalg, *args)
    assert_close(of_scipy(tg.linalg, *args), want)
    assert_close(tg.jit(lambda *args: of_scipy(tg.linalg, *args))(*args), want)


def test_structures_by_theanos_names_and_transposed():
    a, p, b = regular(3, 3, dtype="D"), definite(3, 3, dtype="D"), general(3, dtype="D")
    assert_close(tg.linalg.solve(a, b, assume_a="upper_triangular", transposed=True), la.solve(np.triu(a).T, b))
    whole = p @ p.conj().T
    assert_close(tg.linalg.solve(whole, b, assume_a="positive_definite", transposed=True), la.solve(whole.T, b))
    assert_close(tg.linalg.inv(np.triu(whole), assume_a="pos"), la.inv(whole))
    assert_close(tg.linalg.inv(a, assume_a="lower_triangular"), la.inv(np.tril(a)))


@pytest.mark.parametrize("shape", [(4, 4), (4, 2), (2, 3), (LARGE, 6), (6, LARGE)])
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_lu_picks_lapacks_pivots(shape):
    def of(module):
        return lambda a: (module.lu(a), module.lu(a, True), module.lu(a, p_indices=True), module.lu_factor(a))

    a = general(*shape, dtype="D" if shape[0] > shape[1] else "d")
    a[:, 1] *= shape[0] != shape[1]  # a column with no pivot
    assert_like(of(tg.linalg), of(scipy.linalg), a)


def test_lu_of_an_empty_matrix():
    assert_close(tg.jit(tg.linalg.lu)(np.ones((3, 0))), (np.eye(3), np.ones((3, 0)), np.ones((0, 0))))


def test_block_diag():
    blocks = general(2, 3), np.arange(2), np.float32(4), np.ones((0, 2))
    assert_like(tg.linalg.block_diag, scipy.linalg.block_diag, *blocks)
    assert tg.linalg.block_diag().shape == (1, 0)
    assert_close(tg.linalg.block_diag(general(2, 2, 2), 1.0)[1], scipy.linalg.block_diag(general(2, 2, 2)[1], 1.0))


def test_a_determinant_survives_a_product_that_overflows_on_the_way():
    assert_close(tg.jit(la.det)(np.diag([1e200, -1e200, 1e-200, 1e-200])), np.float64(-1), 1e-12)


def cofactors(a):
    """Of a real matrix, by the definition."""
    n = len(a)
    minors = [[la.det(np.delete(np.delete(a, i, 0), j, 1)) for j in range(n)] for i in range(n)]
    return np.array(minors) * (-1) ** np.add.outer(range(n), range(n))


@pytest.mark.parametrize("n", [4, 5, LARGE])
def test_the_gradient_of_det_at_singular_matrices(n):
    twice, low = regular(n, n), regular(n, n)
    twice[2], low[:, :2] = twice[0], 0
    stack = np.stack([regular(n, n), twice, np.eye(n, k=1), low, np.zeros((n, n))])
    assert_like(tg.vmap(tg.grad(la.det)), lambda stack: np.stack([*map(cofactors, stack)]), stack)
    direction = general(n, n, seed=1)
    for a in stack if n == 4 else stack[:2]:
        want = (cofactors(a + 1e-6 * direction) - cofactors(a - 1e-6 * direction)) / 2e-6
        np.testing.assert_allclose(tg.hvp(la.det, a, direction), want, atol=1e-7 * max(1, abs(want).max()))


@pytest.mark.parametrize("n", [2, 7])
def test_complex_derivatives(n):
    def f(a, p, b):
        results = (*of_numpy(a[None], p, b[None]), *tg.linalg.lu(b), tg.linalg.solve(p, b, assume_a="pos"))
        results += tg.linalg.cho_solve((a, False), b), tg.linalg.lu_solve(tg.linalg.lu_factor(a), b, 2)
        return sum(((x + 1j) * (x + 2)).real.sum() for x in tg.tree.leaves(results))

    point = regular(n, n, dtype="D"), definite(n, n, dtype="D"), general(n, 3, dtype="D")
    direction = tuple(general(*x.shape, dtype="D", seed=3) for x in point)
    above, below = ([x + step * u for x, u in zip(point, direction, strict=True)] for step in (1e-6, -1e-6))
    gradient = tg.grad(f, (0, 1, 2))
    first, second = tg.jvp(gradient, point, direction)
    slope = sum(np.vdot(g, u).real for g, u in zip(first, direction, strict=True))
    assert_close(slope, (f(*above) - f(*below)) / 2e-6, 1e-7)
    assert_close(second, [(x - y) / 2e-6 for x, y in zip(gradient(*above), gradient(*below), strict=True)], 1e-6)


def test_a_solve_its_derivatives_and_a_determinant_share_one_factorisation():
    def cost(a, b):
        return la.solve(a, b) @ b + la.slogdet(a)[1] + la.inv(a).sum() + tg.linalg.lu_factor(a)[0].sum()

    names = primitives(lambda a, b: tg.hvp(lambda a: cost(a, b), a, a), regular(LARGE, LARGE), general(LARGE))
    assert names.count("lu") == 1


def test_a_solve_is_known_to_be_linear_in_its_right_hand_side():
    a, b = regular(3, 3), general(3)

    def root(b):
        return tg.custom_linear_solve(lambda x: a @ x, b, lambda _, b: la.solve(a, b)) @ np.arange(3.0)

    assert_close(tg.grad(root)(b), la.solve(a.T, np.arange(3.0)))


def kalman(transition, ys, scan=tg.scan):
    def step(state, y):
        mean, covariance = transition @ state[0], transition @ state[1] @ transition.T + 0.1 * np.eye(4)
        innovation, residual = covariance + np.eye(4), y - mean
        gain = covariance @ la.inv(innovation)
        whitened = la.solve(la.cholesky(innovation), residual)
        cost = whitened @ whitened + np.log(la.det(innovation))
        return (mean + gain @ residual, covariance - gain @ covariance), cost

    return scan(step, (np.zeros(4), np.eye(4)), ys)[1].sum()


def test_a_kalman_filters_gradient_calls_no_library():
    def by_python(step, state, ys):
        return None, np.array([(state := step(state[0] if i else state, y))[1] for i, y in enumerate(ys)])

    a, ys, direction = regular(4, 4) / 3, general(20, 4), general(4, 4, seed=1)
    f = tg.jit(tg.grad(kalman))
    code = f.lower(a, ys).llvm_ir()
    assert "tg_driver" not in code and "tg_gemm" not in code
    assert "tg_driver" in tg.jit(la.inv).lower(regular(LARGE, LARGE)).llvm_ir()
    above, below = (kalman(a + step * direction, ys, by_python) for step in (1e-6, -1e-6))
    assert_close(np.sum(f(a, ys) * direction), (above - below) / 2e-6, 1e-7)
