"""A formula whose coupling is not supplied is refused at repeated values, and only where its gradient needs that."""

import numpy as np
import pytest
from numpy import linalg as la

import tracegrad as tg
from tests.linalg.slopes import assert_smooth, loss_of, matrix, with_spectrum
from tracegrad.errors import UnsupportedError

REPEATED, DISTINCT = with_spectrum([0.5, 0.5, 1.5]), with_spectrum([0.5, 1, 1.5])


def by_columns(a, f=np.exp, columns=range(3)):
    w, v = la.eigh(a)
    return sum(f(w[i]) * np.outer(v[:, i], v[:, i].conj()) for i in columns)


def by_singular_columns(a, columns=range(2)):
    u, s, vh = la.svd(a)
    return sum(np.tanh(s[i]) * (u[:, i : i + 1] @ vh[i : i + 1]) for i in columns)


def exponential(w, v):
    return v * np.exp(w) @ v.T


def hermitian_svd(a):
    u, s, vh = la.svd(a, hermitian=True)
    return u * np.exp(s) @ vh


def in_a_loop(a):
    w, v = la.eigh(a)
    return tg.map(lambda pair: np.exp(pair[0]) * np.outer(pair[1], pair[1]), (w, v.T)).sum(0)


def with_a_rule(a):
    w, v = la.eigh(a)
    exp = tg.custom_vjp(lambda x: np.exp(x))
    exp.defvjp(lambda x: (np.exp(x), np.exp(x)), lambda y, ct: (y * ct,))
    return v * exp(w) @ v.T


LOST = {
    "columns": by_columns,
    "singular columns": by_singular_columns,
    "hermitian svd": hermitian_svd,
    "solve": lambda a: (f := la.eigh(a))[1] @ la.solve(f[0] * np.eye(3), f[1].T),
    "identity matrix": lambda a: (f := la.eigh(a))[1] @ (np.exp(f[0]) * np.eye(3)) @ f[1].T,
    "loop": in_a_loop,
    "branch": lambda a: tg.cond(a[0, 0] > 0, exponential, lambda w, v: v, *la.eigh(a)),
    "into a checkpoint": lambda a: tg.checkpoint(exponential)(*la.eigh(a)),
    "out of a checkpoint": lambda a: exponential(*tg.checkpoint(lambda a: tuple(la.eigh(a)))(a)),
    "custom rule": with_a_rule,
}


@pytest.mark.parametrize("name", LOST)
def test_refused_at_repeated_values_and_right_elsewhere(name):
    with pytest.raises(UnsupportedError, match="repeated eigenvalues"):
        tg.grad(loss_of(LOST[name]))(REPEATED)
    loss, step = loss_of(LOST[name]), 1e-6 * matrix(3, 3)
    wanted = (loss(DISTINCT + step) - loss(DISTINCT - step)) / 2
    np.testing.assert_allclose(np.sum(tg.grad(loss)(DISTINCT) * step), wanted, rtol=1e-6)


def test_refused_though_every_cotangent_of_the_factors_is_zero():
    with pytest.raises(UnsupportedError, match="repeated eigenvalues"):
        tg.grad(lambda a: by_columns(a, np.log)[1, 0])(np.eye(3))


def test_one_singular_value_of_zero_in_a_tall_matrix():
    with pytest.raises(UnsupportedError, match="repeated eigenvalues"):
        tg.grad(loss_of(by_singular_columns))(with_spectrum([1, 0], (4, 2)))


@pytest.mark.parametrize("name", ["columns", "into a checkpoint"])
def test_compiled_code_decides_at_run_time(name):
    slope = tg.grad(loss_of(LOST[name]))
    compiled = tg.jit(slope)
    np.testing.assert_allclose(compiled(DISTINCT), slope(DISTINCT), atol=1e-12)
    with pytest.raises(UnsupportedError, match="repeated eigenvalues") as caught:
        compiled(REPEATED)
    assert "test_unresolved_repeats.py" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


@pytest.mark.parametrize("name", ["columns", "into a checkpoint"])
def test_nan_in_place_of_the_error(name, monkeypatch):
    monkeypatch.setattr(tg.config, "linalg_errors", "nan")
    slopes = tg.grad(lambda a: tg.vmap(loss_of(LOST[name]))(a).sum())(np.stack([REPEATED, DISTINCT]))
    assert np.isnan(slopes[0]).any()
    np.testing.assert_allclose(slopes[1], tg.grad(loss_of(LOST[name]))(DISTINCT), atol=1e-12)


def projector(v):
    return v[:, :2] @ v[:, :2].T


UNAFFECTED = {
    "symmetric": lambda w, v: sum(np.exp(x) for x in w) * np.outer(v[:, 2], v[:, 2]),
    "a pair that stands apart": lambda w, v: w[2] * np.outer(v[:, 2], v[:, 2]),
    "projector": lambda w, v: (projector(v) * (w[0] + w[1]), sum(np.outer(x, x) for x in v.T[:2]) * w[2]),
    "flat there": lambda w, v: sum(np.maximum(w[i] - 1, 0) * np.outer(v[:, i], v[:, i]) for i in range(3)),
    "normalised": lambda w, v: exponential(w, v) / sum(w),
    "quadratic form": lambda w, v: np.sum((matrix(3) @ v) ** 2 * np.exp(w)) * w[0] * w[1],
    "top of a checkpoint": tg.checkpoint(lambda w, v: w.sum() * np.outer(v[:, 2], v[:, 2])),
}


@pytest.mark.parametrize("name", UNAFFECTED)
def test_what_needs_no_coupling_is_not_refused(name):
    assert_smooth(lambda a: UNAFFECTED[name](*la.eigh(a)), REPEATED, order=1)


def test_the_top_components_of_a_matrix_of_low_rank():
    assert_smooth(lambda a: by_singular_columns(a, [0]), with_spectrum([2, 0, 0], (5, 3)))


def test_subgradients():
    for f in (lambda a: la.eigh(a)[0][-1], lambda a: la.norm(a, 2)):
        np.testing.assert_allclose(np.trace(tg.grad(f)(np.eye(3))), 1)


@pytest.mark.parametrize("name", ["columns", "into a checkpoint"])
def test_an_unselected_branch(name):
    def f(a):
        return tg.cond(np.trace(a) > 2.75, loss_of(LOST[name]), np.sum, a)

    slopes = tg.grad(lambda a: tg.vmap(f)(a).sum())(np.stack([REPEATED, DISTINCT]))
    np.testing.assert_allclose(slopes, [np.ones((3, 3)), tg.grad(f)(DISTINCT)], atol=1e-12)
