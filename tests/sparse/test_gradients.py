"""Derivatives through sparse values, against those of the same function of dense arrays."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import tracegrad as tg
from tests.sparse.matrices import KINDS, close, holey, normal, scrambled

A, B, X = holey(5, 4, density=0.6), holey(5, 4, seed=1), normal(4, 3)


def solid(x):
    return x.toarray() if tg.sparse.issparse(x) else x


def cost(a, b, x):
    parts = a @ x, x[:, 0] @ a.T, a @ b.T, a * b, np.tanh(a) - b, a.sum(0), a.mean(1), a[1:, ::2], a[[0, 0, 3]]
    parts += a * x[:, 0], a.diagonal(), a[[0, 1], [2, 2]], a.reshape(2, 10)
    return sum(np.sin(solid(part) + 1).sum() for part in parts)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_structured_and_regular_gradients(kind):
    expected = tg.grad(cost, (0, 1, 2))(A, B, X)
    gradient = tg.grad(cost, (0, 1, 2))
    by_a, by_b, by_x = (tg.jit(gradient) if kind is sp.csr_array else gradient)(scrambled(kind(A)), kind(B), X)
    assert type(by_a) is kind and np.array_equal(by_a.indices, kind(A).indices)
    close(by_a, expected[0] * (A != 0)), close(by_b, expected[1] * (B != 0)), close(by_x, expected[2])
    for found, wanted in zip(tg.sparse.regular_grad(cost, (0, 1, 2))(kind(A), kind(B), X), expected, strict=True):
        assert type(found) is np.ndarray
        close(found, wanted)


def test_a_regular_gradient_refuses_what_reads_the_pattern():
    for f in (lambda a: a.data.sum(), lambda a: tg.sparse.structured(np.exp, a).sum()):
        with pytest.raises(tg.UnsupportedError, match="which entries are stored"):
            tg.sparse.regular_grad(f)(sp.csr_array(A))


def test_an_explicit_zero_has_a_gradient_and_the_pattern_is_not_shared():
    a = sp.csr_array(A)
    a.data[0] = 0
    gradient = tg.grad(lambda a: (a @ X).sum())(a)
    close(gradient, X.sum(1) * (A != 0))
    assert not np.shares_memory(gradient.indices, a.indices)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_higher_orders_by_differences(kind):
    a = kind(A)

    def f(data, x):
        b = tg.sparse.with_data(a, data)
        return np.sin(tg.sparse.sampled_dot(b, np.sin(b @ x), x.T).data * data).sum()

    def slope(data, x):
        return sum((g**2).sum() for g in tg.grad(f, (0, 1))(data, x))

    point, direction = (a.data, X), (normal(a.nnz, seed=4), normal(4, 3, seed=5))
    for function in (f, slope):
        ends = [function(*(x + step * d for x, d in zip(point, direction, strict=True))) for step in (1e-6, -1e-6)]
        gradients = tg.jit(tg.grad(function, (0, 1)))(*point)
        along = sum((g * d).sum() for g, d in zip(gradients, direction, strict=True))
        close(along, (ends[0] - ends[1]) / 2e-6, 1e-6)
        close(tg.jvp(function, point, direction)[1], along)


@pytest.mark.parametrize("compiled", [tg.jit, lambda f: f])
def test_sparse_tangents_and_cotangents(compiled):
    a = sp.csr_array(A)
    v = tg.sparse.with_data(a, normal(a.nnz, seed=3))
    expected = np.cos(A) * v.toarray()
    close(compiled(lambda a, v: tg.jvp(np.sin, (a,), (v,))[1])(a, v), expected)
    close(compiled(lambda a, v: tg.vjp(np.sin, a)[1](v)[0])(a, v), expected)
    close(tg.jit(lambda a, v: tg.Rop(np.sin(a), a, v))(a, v), expected)
    close(tg.jit(lambda a: tg.gradients(np.sin(a).sum(), a))(a), np.cos(A) * (A != 0))
    for f in (lambda a, v: tg.jvp(np.sin, (a,), (v,)), lambda a, v: tg.vjp(np.sin, a)[1](v)):
        with pytest.raises(ValueError, match="same entries"):
            compiled(f)(a, sp.csr_array(A[:, ::-1]))


@pytest.mark.parametrize("kind", KINDS[:2])
def test_vmap(kind):
    def f(a, scales, xs):
        by_x = tg.vmap(lambda a, x: a @ x, (None, 0))(a, xs)
        by_data = tg.vmap(lambda s, x: (a * s) @ x)(scales, xs)
        per_example = tg.vmap(lambda x: solid(tg.grad(lambda a: np.sin(a @ x).sum())(a)))(xs)
        return by_x, by_data, per_example * (A != 0)

    arguments = normal(2), normal(2, 4, 3)
    for found, expected in zip(tg.jit(f)(kind(A), *arguments), f(A, *arguments), strict=True):
        close(found, expected)


def test_through_a_loop_a_checkpoint_and_custom_rules():
    @tg.custom_jvp
    def doubled(a):
        return a * 2

    doubled.defjvp(lambda primals, tangents: (primals[0] * 2, tangents[0] * 2))

    @tg.custom_vjp
    def tripled(a):
        return a * 3

    tripled.defvjp(lambda a: (a * 3, None), lambda _, ct: (ct * 3,))

    def f(a, x):
        step = tg.checkpoint(lambda a, h: (a * 0.5, np.tanh(a.T @ (a @ h))))
        a, h = tg.fori_loop(0, 3, lambda _, state: step(*state), (tripled(doubled(a)), x))
        return h.sum() + a.sum()

    close(tg.jit(tg.grad(f))(sp.csr_array(A), X), tg.grad(f)(A, X) * (A != 0))


def test_an_optimiser_trains_the_stored_entries():
    optimiser = tg.optim.adam(0.1)

    def step(params, state):
        return optimiser.update(tg.grad(lambda p: ((p["a"] @ X) * normal(5, 3)).sum())(params), state, params)

    ours, theirs, compiled = {"a": sp.csr_array(A)}, {"a": A}, tg.jit(step)
    ours, theirs = (ours, optimiser.init(ours)), (theirs, optimiser.init(theirs))
    for _ in range(2):
        ours, theirs = compiled(*ours), step(*theirs)
    close(ours[0]["a"], theirs[0]["a"] * (A != 0))


def test_complex_gradients():
    def f(a, x):
        return (abs(a @ x) ** 2).sum()

    a, x = A + 1j * A**2, X + 1j * X[::-1]
    found, expected = tg.jit(tg.grad(f, (0, 1)))(sp.csr_array(a), x), tg.grad(f, (0, 1))(a, x)
    close(found[0], expected[0] * (A != 0)), close(found[1], expected[1])


def lookups(table, ids):
    return np.sin(table[ids]).sum() + (tg.nn.embedding(table, ids[0]) ** 2).sum() + table[2].sum() + table[1:3].sum()


def test_a_gradient_by_rows():
    table, ids = normal(9, 3), np.array([[7, 0], [7, 4]])
    rows = tg.jit(lambda table, ids: tg.sparse.by_rows(tg.grad(lookups)(table, ids)))(table, ids)
    assert rows.indices.tolist() == [0, 1, 2, 4, 7]
    close(rows.values, tg.grad(lookups)(table, ids)[rows.indices])
    with pytest.raises(tg.UnsupportedError, match="only through lookups"):
        tg.jit(lambda table: tg.sparse.by_rows(tg.grad(lambda t: lookups(t, ids) + (t * t).sum())(table)))(table)
    with pytest.raises(TypeError, match="inside the function"):
        tg.sparse.by_rows(table)


def test_an_update_by_rows_touches_no_other_memory():
    start, ids = normal(100_000, 8), np.array([[7, 99_999], [7, 4]])
    table = tg.shared(start)

    @tg.jit
    def step(ids):
        rows = tg.sparse.by_rows(tg.grad(lambda: lookups(table, ids), wrt=table)())
        table[rows.indices] -= 0.1 * rows.values

    whole = [node.op.name for node in step.lower(ids).optimized.nodes if node.outputs[0].shape == start.shape]
    assert whole in (["scatter"], ["scatter_onto"])
    step(ids)
    close(table.get_value(), start - 0.1 * tg.grad(lookups)(start, ids))
    step(ids)
    tracemalloc.start()
    step(ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < start.nbytes / 100


def test_an_update_by_rows_does_not_even_read_the_others():
    """The other rows lie in memory that may not be touched."""
    code = """import ctypes, mmap, numpy as np, tracegrad as tg
table = tg.shared(np.ones((100_000, 8)))

@tg.jit
def step(ids):
    rows = tg.sparse.by_rows(tg.grad(lambda: table[ids].sum(), wrt=table)())
    table[rows.indices] -= rows.values

for _ in range(3):
    step(np.array([3, 5, 3]))
page = ctypes.c_void_p((table.get_value(borrow=True).ctypes.data + 3_000_000) & -mmap.PAGESIZE)
assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
step(np.array([3, 5, 3]))
assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE) == 0
assert table.get_value()[:6, 0].tolist() == [1, 1, 1, -7, 1, -3]"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_custom_rule_may_multiply_its_tangent_by_a_sparse_matrix():
    def total(a, x):
        f = tg.custom_jvp(lambda a, x: np.sin(a @ x))
        f.defjvp(lambda p, t: (f(*p), np.cos(p[0] @ p[1]) * (p[0] @ t[1])))
        return f(a, x).sum()

    np.testing.assert_allclose(tg.grad(total, argnums=1)(sp.csr_array(A), X), A.T @ np.cos(A @ X))
