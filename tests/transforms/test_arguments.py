"""Functions that write to their arguments, and arguments that are not plain arrays."""

import array

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tracegrad as tg
from tests.numpy.compare import assert_same

X = np.random.default_rng(0).normal(size=(4, 6))


def centre(x, y=0.0):
    x[1:] -= x.mean()
    return (x * x + y).sum()


@pytest.mark.parametrize("mode", ["compile", "interpret"])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[::-1, ::2]])
@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
def test_the_callers_array_changes(mode, part, dtype):
    f, ours, theirs = tg.jit(centre, mode=mode), X.astype(dtype), X.copy()
    for _ in range(3):
        assert_same((f(ours[part]), ours.astype(float)), (centre(theirs[part]), theirs))


@pytest.mark.parametrize("outer", [lambda f: f, tg.jit])
@pytest.mark.parametrize("inner", [tg.grad, tg.hessian, tg.checkpoint, tg.jit, lambda f: lambda x: tg.jvp(f, [x], [x])])
def test_through_other_transforms(inner, outer):
    ours, theirs = X.copy(), X.copy()
    got = outer(lambda x: inner(centre)(x[:3]))(ours)
    centre(theirs[:3])
    assert_same(ours, theirs)
    assert_same(tg.tree.leaves(got)[0], tg.tree.leaves(inner(lambda x: centre(x.copy()))(X[:3]))[0])


def test_a_failed_call_changes_nothing():
    f, x = tg.jit(lambda x, i: centre(x) + x[i]), X.copy()
    f(X.copy(), 0)
    with pytest.raises(IndexError):
        f(x, 9)
    assert_same(x, X)


def test_overlap_raises_on_any_call():
    x = X.copy()
    f, captures = tg.jit(centre), tg.jit(lambda y: centre(y, x[0]))
    for call in [
        lambda: f(x[:2], x[1:3]),
        lambda: captures(x[:2]),
        lambda: f(np.lib.stride_tricks.as_strided(x, (2, 6), (8, 8)), X[:2]),
        lambda: tg.grad(centre, (0, 1))(x, x),
        lambda: tg.jit(lambda x: tg.grad(centre)(x, x))(x),
        lambda: tg.jit(lambda x: tg.grad(centre, 1)(x, x))(x),
    ]:
        for _ in range(2):
            with pytest.raises(ValueError, match="shares memory"):
                call()
            f(X[:2].copy(), X[:2]), captures(X[:2].copy())
    assert_same(x, X)
    assert_same(f(x[::2], x[1::2]), centre(X[::2].copy(), X[1::2]))


def test_a_plain_write_that_reaches_an_argument_raises():
    def f(x, scratch):
        total = (x * x).sum()
        scratch += 1
        return total

    x = X.copy()
    for call in [
        lambda: tg.grad(f)(x, x[0]),
        lambda: tg.jacfwd(f)(x[0], scratch=x),
        lambda: tg.jit(f, static_argnums=1)(x, x),
        lambda: tg.jit(lambda row: f(row, x))(x[1]),
    ]:
        with pytest.raises(ValueError, match="shares memory"):
            call()
    assert_same(tg.grad(f)(x[0], x[1]), 2 * x[0])


def test_what_cannot_be_written_raises():
    f, frozen = tg.jit(centre), X.copy()
    f(X.copy())
    frozen.flags.writeable = False
    for x, message in [(frozen, "read-only"), (pd.DataFrame(X), "DataFrame")]:
        for function in (f, tg.grad(centre)):
            with pytest.raises(ValueError, match=message):
                function(x)


class Wrapped:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


class Tagged(np.ndarray):
    pass


@pytest.mark.parametrize(
    "wrap",
    [
        pd.Series,
        pd.Index,
        lambda x: pd.DataFrame({"a": x, "b": 2 * x}),
        xr.DataArray,
        Wrapped,
        memoryview,
        lambda x: array.array("d", x),
        lambda x: x.view(Tagged),
    ],
)
def test_array_likes(wrap):
    def cube(x):
        return (x**3).sum()

    f = tg.jit(cube)
    for row in X:
        plain = np.asarray(wrap(row))
        assert_same((f(wrap(row)), tg.grad(cube)(wrap(row))), (cube(plain), 3 * plain**2))
        assert_same(tg.vmap(np.sin)(wrap(row)), np.sin(plain))
    assert f.cache_info().traces == 1


def test_a_memory_map_is_read_and_written(tmp_path):
    mapped, theirs = np.memmap(tmp_path / "x", float, "w+", shape=X.shape), X.copy()
    mapped[:] = X
    assert_same((tg.jit(centre)(mapped), np.fromfile(tmp_path / "x")), (centre(theirs), theirs.ravel()))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(("wrap", "name"), [(np.ma.array, "masked arrays"), (np.matrix, r"np\.matrix")])
def test_arrays_that_compute_otherwise_are_refused(wrap, name):
    for function in (tg.jit(np.sum), tg.grad(np.sum), lambda y: tg.jit(lambda x: x * y)(X)):
        with pytest.raises(tg.UnsupportedError, match=name):
            function(wrap(X))
