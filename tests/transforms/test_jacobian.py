"""Jacobians and Hessians against formulas and finite differences."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import normal
from tests.numpy.compare import assert_same
from tracegrad.trace import Cell, assign, lift, wrap

both_modes = pytest.mark.parametrize("jacobian", [tg.jacfwd, tg.jacrev])


def differences(f, x, step=1e-6):
    columns = [(f(x + step * unit) - f(x - step * unit)) / (2 * step) for unit in np.eye(x.size).reshape(-1, *x.shape)]
    return np.stack(columns, -1).reshape(np.shape(columns[0]) + x.shape)


@both_modes
@pytest.mark.parametrize("outer", [lambda f: f, tg.jit], ids=["eager", "compile"])
def test_trees_in_and_out(jacobian, outer):
    def f(p, label, b, *, power):
        return {"y": np.tanh(p["w"] @ p["x"]) * b, "z": (p["w"] ** power, 1.0)}

    w, x, b = normal(2, 3), normal(3, seed=1), np.float64(0.7)
    got = outer(lambda *args: jacobian(f, (0, -1))(*args, power=3))({"w": w, "x": x}, "label", b)
    for pick in (lambda r: r["y"], lambda r: r["z"][0], lambda r: r["z"][1]):

        def plain(w=w, x=x, b=b, pick=pick):
            return pick(f({"w": w, "x": x}, "", b, power=3))

        by_p = {"w": differences(lambda w: plain(w=w), w), "x": differences(lambda x: plain(x=x), x)}
        want = (by_p, differences(lambda b: plain(b=b), b))
        tg.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8, strict=True), pick(got), want)


@both_modes
def test_aux_is_returned_and_does_not_spoil_a_masked_branch(jacobian):
    def f(x):
        root = np.sqrt(x)
        return np.where(x > 0, root, 0).sum(), {"root": root, "name": "roots"}

    slopes, aux = jacobian(f, has_aux=True)(np.array([4.0, 0.0]))
    assert_same([slopes, aux["root"]], [np.array([0.25, 0]), np.array([2.0, 0])])
    assert aux["name"] == "roots"


@both_modes
def test_scalars_dtypes_and_empty_arrays(jacobian):
    assert_same(jacobian(lambda x: x**3 if x > 0 else x)(2.0), np.float64(12))
    assert_same(jacobian(np.square)(np.ones(2, np.float32)), 2 * np.eye(2, dtype=np.float32))
    assert_same(jacobian(lambda x: x.sum() + np.ones(2))(np.ones(0)), np.ones((2, 0)))
    assert not jacobian(np.argmax)(np.arange(3.0)).any()


@both_modes
def test_run_time_sizes(jacobian):
    def powers(x, n):
        return tg.scan(lambda c, _: (c * x, c), 1.0, length=n)[1]

    f = tg.jit(lambda x, n: (jacobian(powers)(x, n), jacobian(np.cumsum)(powers(x, n))))
    assert_same(f(2.0, 4), (np.array([0, 1, 4, 12.0]), np.tri(4)))


@both_modes
def test_state_is_written_once_and_never_forked(jacobian):
    class Stream(Cell):
        def fork(self, count):
            raise AssertionError("the columns of a Jacobian belong to one call")

    def f(x):
        assign(cell, wrap(lift(cell)) + 1)
        return x * wrap(lift(cell))

    cell = Stream(np.array(2.0))
    assert_same(jacobian(f)(np.ones(2)), 3 * np.eye(2))
    assert cell.array == 3


@both_modes
def test_errors(jacobian):
    with pytest.raises(TypeError, match="dtype int64"):
        jacobian(np.sin)(np.arange(3))
    with pytest.raises(TypeError, match="argnums"):
        jacobian(np.sin, 1)(1.0)
    with pytest.raises(TypeError, match="must return a pair"):
        jacobian(np.sin, has_aux=True)(1.0)


def test_hessian_in_every_order_of_modes():
    def f(x):
        return np.log(np.exp(a @ x).sum())

    a, x, v = normal(4, 3), normal(3, seed=1), normal(3, seed=2)
    p = np.exp(a @ x) / np.exp(a @ x).sum()
    want = a.T @ (np.diag(p) - np.outer(p, p)) @ a
    for outer in (tg.jacfwd, tg.jacrev):
        for inner in (tg.jacfwd, tg.jacrev):
            assert_same(outer(inner(f))(x), want)
    assert_same(tg.jit(tg.hessian(f))(x), want)
    assert_same(tg.hvp(f, x, v), want @ v)


def test_hessian_by_several_arguments():
    blocks, aux = tg.hessian(lambda x, y: ((x**2).sum() * y, y), (0, 1), has_aux=True)(np.array([1.0, 3.0]), 5.0)
    assert_same(blocks, ((10 * np.eye(2), np.array([2, 6.0])), (np.array([2, 6.0]), np.float64(0))))
    assert aux == 5


@both_modes
@pytest.mark.parametrize("outer", [lambda f: f, tg.jit], ids=["eager", "compile"])
def test_shared_variables_among_the_arguments(jacobian, outer):
    values, x = normal(3), np.array([1.0, 2.0, 3.0])
    w = tg.shared(values)
    found = outer(jacobian(lambda tree: tree["w"] * w * tree["x"]))({"w": w, "x": x})
    np.testing.assert_allclose(found["w"], np.diag(2 * values * x))
    np.testing.assert_allclose(found["x"], np.diag(values**2))
    np.testing.assert_allclose(outer(tg.hessian(lambda v: np.sum(v * w * w)))(w), np.diag(6 * values))


@both_modes
def test_a_bool_is_refused_as_by_grad(jacobian):
    with pytest.raises(TypeError, match="bool"):
        jacobian(lambda x, flag: x * flag, (0, 1))(1.0, True)
