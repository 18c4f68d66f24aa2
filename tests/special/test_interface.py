"""Dtypes, SciPy's ufuncs and their options, and the functions that SciPy writes in Python."""

import itertools
import subprocess
import sys

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest
import scipy.special

import tracegrad as tg
from tests.numpy.compare import assert_same
from tracegrad import special

inf, nan = np.inf, np.nan
X = np.array([[0.3, 1.7, 4.0], [2.5, 0.9, 11.0]])


@pytest.mark.parametrize("name", ["gammaln", "ndtri", "xlogy", "rel_entr"])
def test_dtypes_are_scipys(name):
    ufunc = getattr(scipy.special, name)
    kinds = [*(np.ones(2, dtype) for dtype in ("?", "i1", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16)), 1, 1.0]
    for args in itertools.product(kinds, repeat=ufunc.nin):
        expected, got = ufunc(*args), tg.jit(lambda *xs: ufunc(*xs), mode="interpret")(*args)
        assert (type(got), got.dtype) == (type(expected), expected.dtype), args
        stays_single = {x.dtype.name for x in args if np.ndim(x)} == {"float32"}
        assert getattr(special, name)(*args).dtype == (np.float32 if stays_single else expected.dtype), args


def test_ufunc_options_and_broadcasting():
    def run(x):
        out = x * 0
        scipy.special.gammaln(x[0], out=out[1])
        return out, scipy.special.betaln.outer(x[0], x[1]), scipy.special.betainc(x[:, :1], x[0], 0.3)

    assert_same(tg.jit(run)(X), run(X))


def test_complex_arguments_are_refused():
    for function in (special.erf, scipy.special.erf, special.logsumexp):
        with pytest.raises(tg.UnsupportedError, match="real arguments only"):
            tg.jit(lambda z, function=function: function(z))(X * 1j)


def test_scipy_is_imported_by_the_user_at_any_time():
    program = """
import sys, numpy as np, tracegrad as tg
tg.jit(lambda x: tg.special.gammaln(np.sinc(x)))(np.ones(3))
assert "scipy" not in sys.modules
import scipy.special
assert tg.jit(lambda x: scipy.special.gamma(x))(5.0) == 24
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["polygamma", "logsumexp", "softmax", "log_softmax", "multigammaln"])
def test_scipys_python_functions_point_to_ours(name):
    def run(x):
        args = {"polygamma": (1, x), "multigammaln": (x, 1)}.get(name, (x,))
        return getattr(scipy.special, name)(*args).sum()

    with pytest.raises(tg.TracerError, match=f"use tg.special.{name}"):
        tg.grad(run)(X)


@pytest.mark.parametrize(
    ("module", "call", "advice"),
    [
        ("stats", lambda stats, x: stats.norm(1).logpdf(x), "tg.stats"),
        ("special", lambda special, x: special.comb(x, 2), "tg.special"),
        ("signal", lambda signal, x: signal.fftconvolve(x, x), "np.convolve"),
        ("fft", lambda fft, x: fft.dct(x), "Fourier"),
    ],
)
def test_the_rest_of_scipy_says_what_to_use(module, call, advice):
    with pytest.raises(tg.TracerError, match=f"scipy.{module} needs plain NumPy arrays.*{advice}"):
        tg.grad(lambda x: call(getattr(scipy, module), x).sum())(X)


def test_factorials_are_exact():
    np.testing.assert_array_equal(tg.jit(special.gamma)(np.arange(2.0, 24)), np.cumprod(np.arange(1.0, 23)))


def test_empty_arrays_loops_and_chi2sf():
    def run(x):
        return special.gammainc(x, x), special.betainc(x, x, 0.5), special.polygamma(2, x), special.logsumexp(x, 1, x)

    assert [y.shape for y in tg.jit(run)(X[:0])] == [(0, 3)] * 3 + [(0,)]
    total = tg.jit(lambda xs: tg.scan(lambda c, x: (c + special.chi2sf(x, 3), None), 0.0, xs)[0])(X[0])
    np.testing.assert_allclose(total, scipy.special.chdtrc(3, X[0]).sum(), rtol=1e-14)


def test_polygamma():
    orders, x = np.arange(4)[:, None], np.array([-2.3, 0, -1, 0.4, 30, inf, nan])
    for function in (special.polygamma, tg.jit(special.polygamma)):
        np.testing.assert_allclose(function(orders, x), scipy.special.polygamma(orders, x), rtol=1e-13)
        for order in (-1, 1.5, 171):
            with pytest.raises(ValueError, match="whole number from 0 to 170"):
                function(order, x)
        np.testing.assert_allclose(function(170, 300.0), float(mp.polygamma(170, 300)), rtol=1e-13)
    assert_same(special.polygamma(0, X), scipy.special.psi(X))


def test_multigammaln():
    assert_same(tg.jit(lambda a: special.multigammaln(a, 3))(X + 1), scipy.special.multigammaln(X + 1, 3))
    with pytest.raises(ValueError, match=r"needs a > 1\.0"):
        tg.jit(lambda a: special.multigammaln(a, 3))(X)
    with pytest.raises(ValueError, match="must be positive"):
        special.multigammaln(X, 0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [None, 0, (0, 1)])
def test_softmax_is_over_all_axes_by_default(name, axis):
    assert_same(getattr(special, name)(X, axis), getattr(scipy.special, name)(X, axis))


@pytest.mark.parametrize("return_sign", [False, True])
@pytest.mark.parametrize("b", [None, 2.0, np.array([1.0, -1, 0]), np.array([1.0, 0, 0.5]), np.zeros(3)])
def test_logsumexp(b, return_sign):
    a = np.array(
        [[0, -50, -60], [900, 901, 2000], [1, 1, -inf], [-inf] * 3, [inf, 1, 2], [nan, 1, 2], [-900, -901, -902]]
    )
    with np.errstate(all="ignore"):
        expected = scipy.special.logsumexp(a, 1, b, True, return_sign)
    if b is not None and not np.any(b):  # SciPy multiplies 0 by what is infinite or NaN there
        expected = (np.full((7, 1), -inf), np.zeros((7, 1))) if return_sign else np.full((7, 1), -inf)
    got = tg.jit(lambda a, b: special.logsumexp(a, 1, b, True, return_sign))(a, b)
    np.testing.assert_allclose(got, expected, rtol=1e-14)


def test_derivatives_of_a_weighted_logsumexp():
    a, b = np.array([700.0, 701, 702, 3000]), np.array([3.0, -0.5, 0, 0])
    by_a, by_b = tg.grad(lambda a, b: special.logsumexp(a, b=b), (0, 1))(a, b)
    shares = np.append(np.exp([0, 1, 2]), 0) / (3 - 0.5 * np.e)
    np.testing.assert_allclose([by_a, by_b], [b * shares, shares], rtol=1e-14)
    tg.verify_grad(lambda a, b: special.logsumexp(a, 1, b, return_sign=True)[0], (X, X[::-1] - 2), order=2)
