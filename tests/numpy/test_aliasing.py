"""Traced arrays share memory exactly where NumPy's do, and captured arrays are never stale."""

import operator

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_like_numpy

X = np.arange(9.0).reshape(3, 3)


def test_every_name_of_an_array_sees_the_update():
    def f(x):
        y = alias = x * 2
        before = y.copy()
        y += x[0]
        total = x.sum()
        same_total = total
        total += 1
        return alias, before, total, same_total

    assert_like_numpy(f, X)


def test_gradient_through_an_accumulator():
    def f(x):
        total = np.zeros_like(x[0])
        for row in x:
            total += row**2
            total *= 2
        return total.sum()

    np.testing.assert_array_equal(tg.grad(f)(X), 2 * X * [[8], [4], [2]])


@pytest.mark.parametrize(
    "derive",
    [
        *(np.ravel, np.transpose, np.squeeze, np.flip, np.diagonal, np.diag, np.atleast_3d, np.rot90),
        *(np.copy, np.cumsum, np.positive, np.tril, np.round, np.diagflat),
        lambda y: y[1:],
        lambda y: y[1:][0][::2],
        lambda y: y[0, 0, ...],
        lambda y: y[0, 0],
        lambda y: y[[0]],
        lambda y: y[np.int64(1)],
        lambda y: y[np.array(1)],
        lambda y: y.reshape(-1),
        lambda y: y.T.reshape(-1),
        lambda y: y.T.ravel("F"),
        lambda y: y[:, ::2].reshape(-1),
        lambda y: y[:, 0].ravel(),
        lambda y: y[:, 0].reshape(-1, 1),
        lambda y: y[::-1, ::-1].reshape(-1),
        lambda y: y[1:].ravel(),
        lambda y: y.flat[1:],
        lambda y: y.imag,
        lambda y: np.lib.stride_tricks.sliding_window_view(y, 2, 0),
        lambda y: y.flatten(),
        lambda y: y.swapaxes(0, 1),
        lambda y: y.astype(float),
        lambda y: np.moveaxis(y, 0, 1),
        lambda y: np.expand_dims(y, 0),
        lambda y: np.broadcast_to(y, (2, 3, 3)),
        lambda y: np.split(y, 3)[1],
        lambda y: np.einsum("ii->i", y),
        lambda y: np.einsum("ij->i", y),
        lambda y: np.meshgrid(y, y[0], copy=False, sparse=True)[0],
        lambda y: y.view(),
        lambda y: np.concatenate([y]),
        lambda y: np.pad(y, 0),
        lambda y: np.roll(y, 0),
        lambda y: np.tile(y, 1),
    ],
)
def test_updates_show_exactly_where_numpy_shares_memory(derive):
    def update_original(x):
        y = x + 1
        other = derive(y)
        y += 1
        return y, other

    def update_derived(x):
        y = x + 1
        other = derive(y)
        other += 1
        return y, other

    for function in (update_original, update_derived):
        assert_like_numpy(function, X)


@pytest.mark.parametrize(
    "same", [np.real, lambda y: y.conj(), lambda y: y.astype(float, copy=False), lambda y: np.diff(y, 0)]
)
def test_functions_that_give_their_operand_back(same):
    def f(x):
        y = x + 1
        other = same(y)
        y += 1
        return other

    assert_like_numpy(f, X)


@pytest.mark.parametrize("write", ["original", "reshaped"])
@pytest.mark.parametrize("flatten", [np.ravel, lambda y: y.T.reshape(-1)])
def test_a_write_that_depends_on_the_layout_is_refused(flatten, write):
    def f(x, prepare):
        y = prepare(x)
        flat = flatten(y)
        (y if write == "original" else flat)[1] = -1
        return y, flat

    for prepare in (lambda x: x.T * 2, lambda x: x.copy("F"), lambda x: np.zeros_like(x.T), lambda x: x[:, [0, 1]]):
        with pytest.raises(tg.UnsupportedError, match=r"x\.copy\(\)"):
            tg.jit(f)(X, prepare)
        assert_like_numpy(lambda x, prepare=prepare: f(x, lambda x: prepare(x).copy()), X)
    jitted = tg.jit(lambda x: f(x, np.exp))
    for _ in range(2):
        assert_like_numpy(lambda x: f(x, np.exp), X, jit=lambda _: jitted)
        with pytest.raises(tg.UnsupportedError, match=r"x\.copy\(\)"):
            jitted(np.asfortranarray(X))


def test_an_update_keeps_the_shape():
    assert_like_numpy(lambda x: operator.iadd(x[0] + 1, x), X)


@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_captured_arrays_are_read_on_every_call(mode):
    index, exponent, shift, fill = np.array([0, 1]), np.array(2.0), np.array(1), np.array(0.0)

    def f(x):
        return x[index], x**exponent, np.roll(x, shift), np.pad(x, 1, constant_values=fill), x * [fill, fill, 1]

    jitted = tg.jit(f, mode=mode)
    jitted(X)
    index[0], exponent[()], shift[()], fill[()] = 2, 3, 2, 7
    for got, want in zip(jitted(X), f(X), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-15)


@pytest.mark.parametrize("mode", ["interpret", "compile"])
@pytest.mark.parametrize(
    ("use", "values"),
    [(operator.getitem, [False, False, False]), (np.reshape, [9, 1]), (np.pad, [2, 1]), (np.tile, [2, 1])],
)
def test_an_array_that_fixed_a_shape_may_change(use, values, mode):
    captured = np.array(values)
    jitted = tg.jit(lambda x: use(x, captured), mode=mode)
    np.testing.assert_array_equal(jitted(X), use(X, captured))
    captured[:2] = 1, 9
    np.testing.assert_array_equal(jitted(X), use(X, captured))
