"""Each distribution of one variable against SciPy: inside the support, at its edges, outside, and when invalid."""

import inspect
import itertools
import pickle

import numpy as np
import pytest
import scipy.stats

import tracegrad as tg

inf, nan = np.inf, np.nan
POSITIVE, CHANCES, COUNTS = [0.4, 1, 2, 3.5, 40, 0, -1, nan], [0, 1e-3, 0.3, 1, -0.1, 1.1], [0, 1, 7, 60, 2.5, -1]
SHAPES = {
    **dict.fromkeys(["norm", "halfnorm", "cauchy", "halfcauchy", "laplace", "logistic", "uniform", "expon"], ()),
    **dict.fromkeys(["lognorm", "gamma", "invgamma", "chi2", "weibull_min", "pareto", "vonmises"], (POSITIVE,)),
    "gumbel_r": (),
    "t": ([*POSITIVE, inf],),
    "truncnorm": ([-inf, -2, 0, 1, 12], [-1, 0.5, 1, 30, inf]),
    "beta": (POSITIVE, POSITIVE),
    "bernoulli": (CHANCES,),
    "geom": (CHANCES,),
    "poisson": (POSITIVE,),
    "binom": (COUNTS, CHANCES),
    "nbinom": (POSITIVE, CHANCES),
    "betabinom": (COUNTS, POSITIVE, POSITIVE),
}
POINTS = [-inf, -25, -1, 0, 0.25, 0.5, 1, 2, 2.5, 7, 13, 30, 45, 60, inf, nan]


def methods(name):
    return [method for method in dir(getattr(tg.stats, name)) if method != "name"]


def is_discrete(name):
    return "pmf" in methods(name)


def grid(name):
    """Flat arrays of the point, the shape parameters, `loc` and `scale`."""
    scales = [] if is_discrete(name) else [[2, 0, -1]]
    z, *rest = np.array(list(itertools.product(POINTS, *SHAPES[name], [3], *scales)), float).T
    return [(z if is_discrete(name) else 2 * z) + 3, *rest]


def by_scipy(name, method, *args):
    with np.errstate(all="ignore"):
        want = getattr(getattr(scipy.stats, name), method)(*args)
        is_valid = ~np.isnan(getattr(scipy.stats, name).support(*args[1:])[0])
    # Some of SciPy's densities are NaN at infinity and not the limit, and some tails overlook invalid parameters.
    limit = np.where(np.isnan(want), -inf if "log" in method else 0, want)
    return np.where(is_valid, np.where(np.isinf(args[0]), limit, want), nan)


@pytest.mark.parametrize("name", SHAPES)
def test_values_are_scipys(name):
    args = grid(name)
    results = tg.jit(lambda *args: {m: getattr(getattr(tg.stats, name), m)(*args) for m in methods(name)})(*args)
    for method, got in results.items():
        want = by_scipy(name, method, *args)
        # SciPy's tail can underflow before its logarithm is taken; test_accuracy.py has those.
        underflows = (want == -inf) & (got < -700) & (method in ("logcdf", "logsf"))
        atol = 1e-14 if "log" in method else 1e-300
        np.testing.assert_allclose(got, np.where(underflows, got, want), rtol=1e-11, atol=atol, err_msg=method)


@pytest.mark.parametrize("name", SHAPES)
def test_gradients_are_zero_where_the_density_is_and_match_differences_inside(name):
    args, step = grid(name), 1e-6
    counts = {0, len(args) - 1, *([1] if name in ("binom", "betabinom") else [])} if is_discrete(name) else set()
    for method in methods(name):
        function = getattr(getattr(tg.stats, name), method)
        value, pull = tg.vjp(function, *args)
        for position, gradient in enumerate(pull(np.ones_like(value))):
            assert not np.isnan(gradient).any(), (method, position)
            assert not gradient[~np.isfinite(value)].any(), (method, position)
            if position in counts:
                continue
            sides = ([x + h * (i == position) for i, x in enumerate(args)] for h in (step, -step))
            with np.errstate(all="ignore"):
                above, below = (function(*side) for side in sides)
                slope, bend = (above - below) / (2 * step), abs(above + below - 2 * value)
                smooth = (bend < 1e-10 * abs(value) + 1e-14) & (abs(value) < 1e4) & np.isfinite(slope)
            assert smooth.any()
            np.testing.assert_allclose(gradient[smooth], slope[smooth], 1e-5, 2e-6, err_msg=f"{method} {position}")


@pytest.mark.parametrize(
    ("function", "at", "first", "second"),
    [
        (lambda x: tg.stats.expon.logpdf(x), 0, -1, 0),
        (lambda x: tg.stats.gamma.logpdf(x, 1), 0, -1, 0),
        (lambda x: tg.stats.gamma.pdf(x, 2), 0, 1, -2),
        (lambda x: tg.stats.chi2.pdf(x, 6), 0, 0, 1 / 8),
        (lambda x: tg.stats.weibull_min.logpdf(x, 1), 0, -1, 0),
        (lambda x: tg.stats.beta.logpdf(x, 1, 3), 0, -2, -2),
        (lambda a: tg.stats.beta.logpdf(1, a, 1), 4, 1 / 4, -1 / 16),
        (lambda a: tg.stats.beta.logpdf(0.5, a, 1), 1, 1 - np.log(2), -1),
        (lambda x: tg.stats.logistic.logpdf(x), 0, 0, -0.5),
        (lambda x: tg.stats.laplace.cdf(x, 0, 2), 0, 0.25, -0.125),
        (lambda kappa: tg.stats.vonmises.logpdf(0, kappa), 0, 1, -0.5),
        (lambda p: tg.stats.bernoulli.logpmf(1, p), 1, 1, -1),
        (lambda p: tg.stats.bernoulli.pmf(1, p), 0, 1, 0),
        (lambda p: tg.stats.binom.logpmf(0, 50, p), 0, -50, -50),
        (lambda p: tg.stats.binom.pmf(49, 50, p), 1, -50, -4900),
        (lambda p: tg.stats.nbinom.logpmf(0, 2.5, p), 1, 2.5, -2.5),
        (lambda p: tg.stats.binom.logcdf(0, 5, p), 0, -5, -5),
        (lambda p: tg.stats.binom.cdf(3, 5, p), 1, 0, 20),
        (lambda p: tg.stats.geom.logpmf(1, p), 1, 1, -1),
        (lambda p: tg.stats.geom.cdf(2, p), 1, 0, -2),
        (lambda mu: tg.stats.poisson.logpmf(0, mu), 0, -1, 0),
        (lambda mu: tg.stats.poisson.pmf(1, mu), 0, 1, -2),
        (lambda mu: tg.stats.poisson.cdf(0, mu), 0, -1, 1),
        (lambda a: tg.stats.gamma.logpdf(-1, a), 2, 0, 0),
    ],
)
def test_derivatives_at_edges(function, at, first, second):
    at = float(at)
    got = tg.grad(function)(at), tg.jvp(function, (at,), (1.0,))[1], tg.hessian(function)(at)
    np.testing.assert_allclose(got, (first, first, second), rtol=1e-12, atol=1e-14)


def test_signatures_frozen_parameters_and_dtypes():
    frozen = pickle.loads(pickle.dumps(tg.stats.norm(1.0, scale=2.0)))
    assert tg.jit(tg.grad(lambda prior: prior.logpdf(0)))(frozen).parameters == {"loc": -0.25, "scale": -0.375}
    assert str(inspect.signature(tg.stats.gamma.logpdf)) == "(x, a, loc=0, scale=1)"
    np.testing.assert_allclose(tg.stats.gamma(2, scale=[1, 3]).sf(1.5), scipy.stats.gamma(2, scale=[1, 3]).sf(1.5))
    assert type(tg.stats.poisson.logpmf(k=2, mu=3)) is np.float64
    assert tg.stats.norm.logpdf(np.zeros((0, 3)), tg.shared(np.ones(3))).shape == (0, 3)
    with pytest.raises(TypeError, match=r"gamma.logpdf\(x, a, loc=0, scale=1\): missing"):
        tg.stats.gamma.logpdf(1.0)
    with pytest.raises(TypeError, match="complex128"):
        tg.stats.norm.logpdf(1j)
    with pytest.raises(AttributeError, match="it has logpdf, pdf"):
        tg.stats.beta(1, 2).rvs(3)


@pytest.mark.parametrize("name", SHAPES)
def test_single_precision(name):
    args = grid(name)
    for method in methods(name):
        function = getattr(getattr(tg.stats, name), method)
        got, want = function(*(x.astype(np.float32) for x in args)), function(*args)
        assert got.dtype == np.float32
        np.testing.assert_allclose(got[~(want < -80)], want[~(want < -80)], rtol=1e-4, atol=1e-5, err_msg=method)
    assert function(*(x[:2].astype(np.float16) for x in args)).dtype == np.float16
