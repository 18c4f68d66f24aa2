"""A factorisation that fails raises, or gives NaN."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import tracegrad as tg
from tests.linalg.problems import LARGE, SMALL, assert_close, definite

FAILING = {
    "cholesky": (np.linalg.cholesky, "not positive definite"),
    "solve": (lambda a: np.linalg.solve(a, np.ones(a.shape[-1])), "Singular"),
    "inv times a matrix": (lambda a: np.linalg.inv(a) @ (a + 1), "Singular"),
    "triangular": (lambda a: tg.linalg.solve_triangular(a, a + 1), "Singular"),
}


def with_one_bad(n):
    stack = definite(3, n, n)
    stack[1, -1] = 0
    return stack


@pytest.mark.parametrize("n", [SMALL, LARGE])
@pytest.mark.parametrize("name", FAILING)
def test_one_bad_matrix_raises_or_is_nan_alone(name, n):
    (f, message), stack = FAILING[name], with_one_bad(n)

    def with_gradient(a):
        return f(a), tg.grad(lambda a: f(a).sum())(a)

    for mode in ("interpret", "compile"):
        with pytest.raises(LinAlgError, match=rf"{message}.*test_failures\.py:\d+"):
            tg.jit(lambda a: f(a), mode=mode)(stack)
        value, gradient = tg.jit(with_gradient, mode=mode, linalg_errors="nan")(stack)
        assert np.isnan(value[1]).all() and np.isnan(gradient[1].diagonal()).all()
        assert_close((value[::2], gradient[::2]), with_gradient(stack[::2]))


def test_the_setting_serves_grad_without_jit_and_is_part_of_the_key():
    bad, f = -np.eye(2), tg.jit(np.linalg.cholesky)
    slope = tg.grad(lambda a: np.linalg.cholesky(a).sum())
    for _ in range(3):  # the later calls go through the native entry
        with tg.config(linalg_errors="nan"):
            assert np.isnan(f(bad)).all() and np.isnan(slope(bad)[0, 0])
        for function in (f, slope):
            with pytest.raises(LinAlgError):
                function(bad)
    assert f.cache_info().traces == 2


def test_the_innermost_choice_holds():
    def nested(inner, outer):
        f = tg.jit(np.linalg.cholesky, linalg_errors=inner)
        return tg.jit(lambda a: tg.map(f, a), linalg_errors=outer, mode="interpret")(-np.ones((2, 1, 1)))

    assert np.isnan(nested(None, "nan")).all() and np.isnan(nested("nan", "raise")).all()
    with pytest.raises(LinAlgError):
        nested("raise", "nan")
    with pytest.raises(ValueError, match="linalg_errors must be one of 'raise', 'nan'"):
        tg.jit(abs, linalg_errors="ignore")


@pytest.mark.parametrize("n", [SMALL, LARGE])
def test_an_unselected_branch_never_raises_under_vmap(n):
    def cost(a):
        return tg.cond(a[-1, -1] > 0, lambda: np.linalg.cholesky(a).sum() + np.linalg.inv(a).sum(), lambda: a.sum())

    stack = with_one_bad(n)
    got = tg.jit(tg.vmap(tg.value_and_grad(cost)))(stack)
    assert_close(got, [np.stack(parts) for parts in zip(*map(tg.value_and_grad(cost), stack), strict=True)])


def test_nor_does_a_shared_matrix_that_no_instance_uses_or_a_loop_that_has_finished():
    def shared(x, a):
        return tg.cond(x > 0, lambda: np.linalg.cholesky(a).sum() * x, lambda: x)

    def shrink(a):  # one more step would meet a matrix that is not positive definite
        return tg.while_loop(lambda a: a[0, 0] > 0, lambda a: np.linalg.cholesky(a) ** 2 - np.eye(2), a)

    assert tg.jit(tg.vmap(shared, (0, None)))(-np.ones(2), -np.eye(2)).tolist() == [-1, -1]
    assert_close(tg.jit(tg.vmap(shrink))(np.multiply.outer([0.5, 3.5], np.eye(2))), np.stack([-0.5 * np.eye(2)] * 2))


def test_a_failed_call_changes_no_shared_variable():
    count = tg.shared(np.zeros(100))

    @tg.jit
    def step(a):
        count.set_value(count + 1)
        return np.linalg.cholesky(a)

    with pytest.raises(LinAlgError):
        step(-np.eye(LARGE))
    assert not count.get_value().any()


@pytest.mark.parametrize("n", [SMALL, 200])
def test_nan_and_infinity_spread_and_do_no_harm(n):
    f = tg.jit(lambda a: (np.linalg.inv(a), np.linalg.det(a), np.linalg.cholesky(a)), linalg_errors="nan")
    stack = definite(4, n, n)
    stack[1, 1, 0], stack[2], stack[3] = np.nan, np.nan, np.inf
    for result in f(stack):
        assert [np.isnan(x).any() for x in result] == [False, True, True, True]
