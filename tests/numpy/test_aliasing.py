"""In-place operators are traced only where NumPy's sharing of memory cannot show; written arrays are never stale."""

import operator

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_like_numpy, interpreted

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
        lambda y: y.flatten(),
        lambda y: y.swapaxes(0, 1),
        lambda y: y.astype(float),
        lambda y: np.moveaxis(y, 0, 1),
        lambda y: np.expand_dims(y, 0),
        lambda y: np.broadcast_to(y, (2, 3, 3)),
        lambda y: np.split(y, 3)[1],
        lambda y: np.einsum("ii->i", y),
        lambda y: np.einsum("ij->i", y),
        lambda y: np.meshgrid(y, y, copy=False)[0],
        lambda y: np.concatenate([y]),
        lambda y: np.pad(y, 0),
        lambda y: np.roll(y, 0),
        lambda y: np.tile(y, 1),
    ],
)
def test_updates_are_refused_exactly_where_numpy_shares_memory(derive):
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
        if np.shares_memory(X, derive(X)):
            with pytest.raises(tg.UnsupportedError, match=r"x = x \+ y"):
                interpreted(function)(X)
        else:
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


def test_a_view_that_is_gone_is_no_obstacle():
    def f(x):
        y = x + 1
        y += y.T.sum(0)
        return y

    assert_like_numpy(f, X)


def test_arguments_and_outer_values_are_not_updated():
    def outer(x):
        y = x + 1
        return tg.grad(lambda z: operator.iadd(y, z).sum())(x)

    for function in (outer, lambda x: operator.iadd(x, 1), lambda x: operator.iadd(np.zeros(3), x[0])):
        with pytest.raises(tg.UnsupportedError, match=r"x = x \+ y"):
            interpreted(function)(X)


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
def test_an_array_that_fixed_a_shape_must_not_change(use, values, mode):
    captured = np.array(values)
    jitted = tg.jit(lambda x: use(x, captured), mode=mode)
    np.testing.assert_array_equal(jitted(X), use(X, captured))
    captured[:2] = 1, 9
    with pytest.raises(ValueError, match=r"clear_cache\(\)"):
        jitted(X)
    jitted.clear_cache()
    np.testing.assert_array_equal(jitted(X), use(X, captured))
