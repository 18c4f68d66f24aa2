"""Complex values in the transforms. A gradient is `dL/dx + i dL/dy`, so a step against it lowers a real cost."""

import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import assert_same
from tracegrad import nn

rng = np.random.default_rng(0)
Z, W, A = (rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in (3, 3, (3, 3)))


def energy(z):
    return np.sum(abs(z) ** 2)


def test_the_convention():
    assert_same(tg.grad(energy)(Z), 2 * Z)
    assert_same(tg.jit(tg.grad(lambda z: np.sum(W * z).real))(Z.astype(np.complex64)), W.conj().astype(np.complex64))
    assert_same(tg.vjp(lambda z: A @ z, Z)[1](W)[0], A.conj().T @ W)
    assert_same(tg.jvp(lambda z: A @ z.conj(), (Z,), (W,))[1], A @ W.conj())
    assert_same(tg.grad(lambda x: np.sum(x * W).imag)(Z.real), W.imag)
    assert tg.grad(abs)(3 + 4j) == pytest.approx(0.6 + 0.8j)
    assert_same(tg.hvp(lambda z: energy(A @ z), Z, W), 2 * A.conj().T @ A @ W)


def test_gradients_between_values():
    def function(z):
        y = A @ z
        return tg.gradients(energy(y), z), tg.Lop(y, z, W), tg.gradients(None, z, known_grads={y: W}), tg.Rop(y, z, W)

    assert_same(tg.jit(function)(Z), (2 * A.conj().T @ A @ Z, A.conj().T @ W, A.conj().T @ W, A @ W))


def test_gradients_at_zero_and_in_unselected_branches():
    zeros = np.zeros(2, complex)
    for function in (abs, np.angle, np.linalg.norm, lambda z: np.where(z == 0, 0, np.log(z)).real):
        assert_same(tg.grad(lambda z, function=function: function(z).sum())(zeros), zeros)


def test_an_embeddings_padding_has_no_gradient():
    gradient = tg.grad(lambda table: energy(nn.embedding(table, np.arange(3), padding_idx=1)))(A)
    assert_same(gradient, 2 * A * [[1], [0], [1]])


def test_mistakes():
    with pytest.raises(TypeError, match="cost must be real"):
        tg.grad(np.sum)(Z)
    with pytest.raises(TypeError, match="is real"):
        tg.jvp(np.sin, (Z.real,), (W,))
    for jacobian in (tg.jacfwd, tg.jacrev):
        with pytest.raises(TypeError, match="no one matrix"):
            jacobian(np.sin)(Z)
    with pytest.raises(TypeError, match="complex"):
        tg.random.normal(tg.random.key(0), (2,), complex)
    for function in (nn.relu, nn.softmax, nn.pack_signs, lambda z: nn.top_k(z, 1), lambda z: nn.pool(z[None, None], 2)):
        with pytest.raises(TypeError, match="complex"):
            function(Z)


@pytest.mark.parametrize("jacobian", [tg.jacfwd, tg.jacrev])
def test_jacobians_with_one_complex_side(jacobian):
    assert_same(jacobian(lambda x: A @ x)(Z.real), A)
    assert_same(jacobian(lambda z: (A @ z).real)(Z), A.conj())


def test_second_order_through_loops_and_vmap():
    def function(z, c):
        final, ys = tg.scan(lambda state, x: (np.tanh(state * c) + x.conj(), state), z[0], z)
        return tg.cond(c.real > 0, lambda: final * np.cumprod(ys), lambda: tg.vmap(np.exp)(z) * 1j)

    tg.verify_grad(tg.jit(function), (Z / 2, np.array(0.3 + 0.2j)), order=2, n_tests=1)


def squaring(bwd):
    square = tg.custom_vjp(lambda z: z * z)
    square.defvjp(lambda z: (z * z, z), bwd)
    return square


def test_custom_rules_and_verify_grad():
    tg.verify_grad(squaring(lambda z, ct: (2 * z.conj() * ct,)), (Z,), n_tests=1)
    with pytest.raises(tg.GradientError):
        tg.verify_grad(squaring(lambda z, ct: (2 * z * ct,)), (Z,), n_tests=1)
    square = tg.custom_jvp(lambda z: z * z)
    square.defjvps(lambda t, out, z: 2 * z * t)
    tg.verify_grad(square, (Z,), n_tests=1)


def test_implicit_solvers():
    def jacobi(matvec, b):
        return tg.fori_loop(0, 30, lambda _, x: x + (b - matvec(x)) / 9, np.zeros_like(b))

    def solved(a, b, transpose_solve=None):
        return tg.custom_linear_solve(lambda v: 9 * v + a @ v, b, jacobi, transpose_solve)

    def root(c):
        return tg.custom_root(
            lambda z: 9 * z + z.conj() * c - 1j, c, lambda f, z: tg.fori_loop(0, 30, lambda _, z: z - f(z) / 9, z)
        )

    for function in (lambda z: solved(A * z, z), lambda z: solved(A * z, z, jacobi), root):
        cost = tg.jit(lambda z, function=function: np.sum(function(z) * W).real, mode="interpret")
        slope = (cost(Z + 1e-6 * W) - cost(Z - 1e-6 * W)) / 2e-6
        assert np.vdot(tg.grad(cost)(Z), W).real == pytest.approx(slope, rel=1e-6)


def test_grad_clip_clips_each_part():
    gradient = tg.grad(lambda z: energy(tg.grad_clip(z, -0.5, 1.0)))(Z)
    assert_same(gradient, np.clip(2 * Z.real, -0.5, 1) + 1j * np.clip(2 * Z.imag, -0.5, 1))


def test_optimisers_and_ravel():
    adam, params = tg.optim.adam(0.1, eps=0), {"z": Z.astype(np.complex64), "x": np.ones(2)}
    stepped, state = tg.jit(adam.update)({"z": W, "x": np.ones(2)}, adam.init(params), params)
    assert_same(stepped["z"], (Z - 0.1 * W / abs(W)).astype(np.complex64))
    assert state["square"]["z"].dtype == np.float32
    assert_same(tg.optim.clip_by_global_norm([Z], 0.1), [Z * 0.1 / np.linalg.norm(Z)])
    with pytest.raises(TypeError, match="complex128"):
        adam.update({"z": W, "x": W[:2]}, state, params)
    vector, unravel = tg.tree.ravel(params)
    assert_same(unravel(vector), params)


def test_python_numbers():
    scaled = tg.jit(lambda x, c: (x * c, c * c + 1, c.imag, abs(c), c.conjugate(), 1j))
    for c in (1 + 2j, -3j, 1 + 2j):
        single = np.ones(2, np.float32)
        assert_same(scaled(single, c), (single * c, c * c + 1, c.imag, abs(c), c.conjugate(), 1j))
    by_value = tg.jit(lambda z: z * z * complex(tnp.ones(1, complex)[0]) if z else z)
    assert [by_value(z) for z in (2j, 3j, 0j, 2j)] == [-4, -9, 0, -4]
    guarded = tg.jit(lambda n: (n * 1j).item())
    assert [guarded(np.int64(n)) for n in (2, 3, 2)] == [2j, 3j, 2j]
    for refused in (int, float, lambda z: z < 1, round):
        with pytest.raises(TypeError):
            tg.jit(refused)(1j)
    with tg.config(default_float="float32"):
        made = tg.jit(lambda x: (tnp.array([1j, x]), tnp.linspace(0, 1j, 3), tnp.r_[1j, 2], tnp.complex64(x)))(1.0)
    assert {z.dtype for z in made} == {np.dtype(np.complex64)}


def test_parts_are_views_and_casts_warn():
    def function(a):
        z = a.copy()
        real, imag = z.real, z[1:].imag
        z[0] *= 1j
        real[:, ::2] = 7
        imag.T[0] += real[1:, 1]
        z.imag[z.real < 0] = 0
        z[2].real = 5
        z.real.ravel()[0] = 9  # a copy
        return z, real, imag, z.view(float), z.astype(np.complex64).view(np.uint32), z.astype(bool)

    assert_same(tg.jit(function)(A), function(A))
    for _ in range(2):
        with pytest.warns(np.exceptions.ComplexWarning):
            assert_same(tg.jit(lambda z: np.sum(z, dtype=np.float64))(Z), Z.real.sum())


def test_shared_variables_lists_and_captured_arrays():
    state, captured = tg.shared(Z), np.ones(5000, complex)
    step = tg.jit(lambda c: state.set_value(state * c + captured[:3]))
    step(1j)
    captured[0] = 2j
    step(1j)
    assert_same(state.get_value(), (Z * 1j + 1) * 1j + captured[:3])
    with pytest.raises(TypeError, match="could change it"):
        tg.shared(1.0).set_value(1j)

    def listed(a):
        xs = tg.List([a[:1]]).append(a * 1j).append(a.real)
        return xs[1], xs.concatenate(), xs.count(a * 1j), tg.List([a[0, 0], 2j])[0]

    assert_same(tg.jit(listed)(A), (A * 1j, np.concatenate([A[:1], A * 1j, A.real]), 1, A[0, 0]))
    assert_same(list(tg.List([Z, W[:2]])), [Z, W[:2]])
    assert_same(tg.jit(tg.grad(lambda a: energy(listed(a)[0])))(A), 2 * A)


def test_stabilising_rules_leave_complex_formulas_alone():
    def function(z):
        return np.log(np.exp(z)), np.log(1 + z) / ((1 + z) - 1j), np.log(1 + np.exp(z)), np.log(abs(z) + 1)

    assert_same(tg.jit(function)(4 * Z), function(4 * Z))


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_slope_along_a_branch_cut_is_that_of_the_values(zero):
    """As for Snell's law beyond the critical angle."""
    functions = [np.arcsin, np.arccos, np.arccosh, np.arctanh, np.arcsinh, np.arctan, np.sqrt, np.log, lambda z: z**0.3]
    places = [-3, -0.4, 0.4, 2]

    def points(shift):
        return np.array([complex(x + shift, zero) for x in places] + [complex(zero, x + shift) for x in places])

    def values(z):
        return np.stack([f(z) for f in functions])

    def slopes(z):
        return tg.jvp(values, (z,), (np.repeat([1, 1j], len(places)),))[1]

    want = (values(points(1e-6)) - values(points(-1e-6))) / 2e-6
    for run in (slopes, tg.jit(slopes)):
        np.testing.assert_allclose(run(points(0)), want, rtol=1e-7)
