"""SciPy's objects as arguments, results, carries and captured variables."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import tracegrad as tg
from tests.sparse.matrices import KINDS, close, holey, normal, scrambled, with_indices

A, X = holey(6, 5), normal(5, 3)


@pytest.mark.parametrize("kind", KINDS)
def test_the_class_comes_back_and_the_count_of_entries_never_recompiles(kind):
    f = tg.jit(lambda tree: {"twice": 2 * tree["a"][0], "product": tree["a"][0] @ tree["x"]})
    for density in (0.5, 0, 1, 0.04, 0.5):
        a = holey(6, 5, density=density)
        found = f({"a": [kind(a)], "x": X})
        assert type(found["twice"]) is kind
        close(found["twice"], 2 * a), close(found["product"], a @ X)
    assert f.cache_info()[:2] == (1, 1)


def test_canonical_input_is_not_copied():
    a = sp.csr_array(A)
    leaves = tg.tree.flatten(a, sparse="whole")[0]
    assert all(x is y for x, y in zip(leaves, (a.data, a.indices, a.indptr), strict=True))


def test_dynamic_axes_leave_the_shape_fixed():
    f = tg.jit(lambda a, x: a @ x, dynamic=True)
    for columns in (3, 1, 40, 0):
        close(f(sp.csr_array(A), normal(5, columns)), A @ normal(5, columns))
    assert f.cache_info().compiles == 1


def test_other_formats_become_csr():
    f = tg.jit(lambda a: a * 2)
    for format in ("coo", "lil", "dok", "dia", "bsr"):
        found = f(sp.csr_array(A).asformat(format))
        assert type(found) is sp.csr_array
        close(found, 2 * A)
    with pytest.raises(TypeError, match="two axes"):
        f(sp.coo_array(np.ones(3)))
    corrupt = sp.coo_array(A)
    corrupt.row[0] = 10**6
    with pytest.raises(ValueError, match="exceeds"):
        f(corrupt)


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_unsorted_and_duplicate_indices(index):
    f = tg.jit(tg.value_and_grad(lambda a: np.sin(a).sum()))
    a = with_indices(scrambled(sp.csc_array(A)), index)
    a.has_canonical_format = True  # which nothing relies on
    before = [x.copy() for x in (a.data, a.indices, a.indptr)]
    value, gradient = f(a)
    close(value, np.sin(A).sum()), close(gradient, np.cos(A) * (A != 0))
    assert all(np.array_equal(x, y) for x, y in zip(before, (a.data, a.indices, a.indptr), strict=True))


CORRUPTIONS = {
    "out of bounds for size 5": lambda a: a.indices.__setitem__(-1, 5),
    "index -1": lambda a: a.indices.__setitem__(0, -1),
    "falls": lambda a: a.indptr.__setitem__(2, 10**9),
    "falls from": lambda a: a.indptr.__setitem__(2, -(10**9)),
    "run from 0": lambda a: a.indptr.__setitem__(0, 1),
    "at most": lambda a: a.indptr.__setitem__(-1, 99),
    "one length": lambda a: setattr(a, "data", a.data[:-1]),
    "indptr must have shape": lambda a: setattr(a, "indptr", a.indptr[:-1]),
    "integers": lambda a: setattr(a, "indices", a.indices.astype(float)),
}


@pytest.mark.parametrize("is_captured", [False, True])
def test_corruption_between_calls_raises(is_captured):
    a = sp.csr_array(A)
    f = tg.jit(lambda x: a @ x) if is_captured else tg.jit(lambda x, a: a @ x)
    for message, corrupt in CORRUPTIONS.items():
        good = sp.csr_array(A)
        a.data, a.indices, a.indptr = good.data, good.indices, good.indptr
        arguments = (X,) if is_captured else (X, a)
        close(f(*arguments), A @ X), close(f(*arguments), A @ X)
        corrupt(a)
        with pytest.raises(ValueError, match=message):
            f(*arguments)


def test_a_matrix_that_no_watch_reaches_is_checked_too():
    many = [None] * 5000 + [sp.csr_array(A)]
    f = tg.jit(lambda x: next(filter(sp.issparse, many)) @ x)
    close(f(X), A @ X), close(f(X), A @ X)
    assert f.cache_info().traces == 1
    many[-1].indices[0] = 10**9
    with pytest.raises(ValueError, match="corrupt"):
        f(X)


def test_a_write_to_the_data_reaches_the_caller():
    @tg.jit
    def scale(a):
        a.data *= 2
        a *= 3

    a = sp.csr_array(A)
    scale(a), scale(a)
    close(a, 36 * A)
    with pytest.raises(ValueError, match="read-only"):
        scale(scrambled(a))


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_matrix])
def test_a_captured_matrix_is_read_in_place(kind):
    a = kind(A)
    f = tg.jit(lambda x, y: (a @ x, y @ a, a.T @ y, a.dot(x)))
    y = normal(6)

    def check():
        for found, expected in zip(f(X, y), (a @ X, y @ a, a.T @ y, a @ X), strict=True):
            close(found, expected)

    for _ in range(3):
        check()
        a.data *= 2
    assert f.cache_info().traces == 1
    a.indices[:] = 0  # duplicates
    check()
    a.data *= 2
    check()
    a = kind(holey(6, 5, seed=3))
    check()
    a.data = a.data + 1
    check()


def test_what_scipy_makes_of_a_captured_matrix_is_never_stale():
    a, b = sp.csr_array(A), sp.coo_array(A)
    for f in (
        lambda x: a @ x + (2 * a) @ x,
        lambda x: a @ x + a.sum(),
        lambda x: a @ x + b @ x,
        lambda x: a @ x + a @ np.ones(x.shape),
    ):
        compiled = tg.jit(f)
        for changed in (a, b, a):
            close(compiled(X), f(X)), close(compiled(X), f(X))
            changed.data[0] += 1


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_operators_of_a_captured_matrix(kind):
    a, w = kind(holey(4, 4)), tg.shared(normal(4))

    def f(x, b, w):
        return a * x, x * a, a + x, x - a, a / x, a < x, a * x[0, 0], a @ b, b @ a, a + b, a * b, a @ w

    x, b = normal(4, 4), kind(holey(4, 4, seed=1))
    for found, expected in zip(tg.jit(lambda x, b: f(x, b, w))(x, b), f(x, b, w.get_value()), strict=True):
        close(found, expected)
    close(tg.jit(lambda x: np.matmul(a, x))(x), a @ x)
    for mistake in (lambda x: a.multiply(x), lambda x: a[x[0].astype(int) * 0]):
        with pytest.raises(tg.TracerError, match=r"tg\.sparse\.csr_array"):
            tg.jit(mistake)(x)


@pytest.mark.parametrize("compiled", [tg.jit, lambda f: f])
def test_loops_and_branches(compiled):
    def f(a, x, flag):
        b, ys = tg.scan(lambda b, row: (b - 0.5 * a, b @ row), a, x.T)
        c = tg.cond(flag, lambda: b * 2, lambda: a)
        return tg.while_loop(lambda c: abs(c).sum() < 100, lambda c: c * 3, c), ys

    for flag in (np.True_, np.False_):
        c, ys = compiled(f)(sp.csc_array(A), X, flag)
        expected = -A if flag else A
        while abs(expected).sum() < 100:
            expected = expected * 3
        assert type(c) is sp.csc_array
        close(c, expected), close(ys, (A @ X * [1, 0.5, 0]).T)


def test_sparse_values_cannot_be_stacked():
    a = sp.csr_array(A)
    for f in (tg.vmap(lambda s: a * s), lambda xs: tg.scan(lambda c, s: (c, a * s), 0, xs)):
        with pytest.raises(tg.UnsupportedError, match="cannot be stacked"):
            f(np.ones(3))
    with pytest.raises(tg.UnsupportedError, match="in_axes=None"):
        tg.vmap(lambda a: a.sum())(a)
    with pytest.raises(TypeError, match="cannot loop over a sparse array"):
        tg.scan(lambda c, row: (c, None), 0, a)
    with pytest.raises(tg.UnsupportedError, match="dense array is needed"):
        tg.shared(a)


def test_a_tree_has_only_the_data_as_a_leaf():
    a = sp.csr_array(A)
    close(tg.tree.map(lambda x, y: x * y, {"a": a}, {"a": a.copy()})["a"], A * A)
    with pytest.raises(ValueError, match="same entries"):
        tg.tree.map(np.add, a, sp.csr_array(A[::-1]))
    f = tg.jit(lambda a, b: tg.tree.map(np.add, a, b))
    close(f(a, a.copy()), 2 * A)
    with pytest.raises(ValueError, match="same entries"):
        f(a, sp.csr_array(A[:, ::-1]))


def test_scipy_is_not_imported_for_a_function_that_makes_its_own_matrix():
    code = """import sys, numpy as np, tracegrad as tg
assert tg.jit(lambda x: tg.sparse.csr_array(x) @ x)(np.eye(2)).trace() == 2
assert "scipy" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize("compiled", [tg.jit, lambda f: f])
def test_the_pattern_may_change_in_a_branch_or_a_loop(compiled):
    def f(a, b, flag):
        chosen = tg.cond(flag, lambda: {"m": a + b}, lambda: {"m": b})["m"]
        return tg.fori_loop(0, 2, lambda _, power: power @ a + b, chosen)

    a, b = holey(6, 6, density=0.2), holey(6, 6, seed=1, density=0.1)
    both = compiled(lambda *args: (f(*args), tg.grad(lambda *args: np.sin(f(*args)).sum())(*args)))
    for flag in (np.True_, np.False_):
        found, gradient = both(sp.csr_array(a), sp.csr_array(b), flag)
        close(found, f(a, b, flag))
        close(gradient, tg.grad(lambda *args: np.sin(f(*args)).sum())(a, b, flag) * (a != 0))
