"""Far tails and huge parameters, where the textbook formulas cancel, against those formulas in many digits."""

import mpmath as mp
import numpy as np
import pytest

import tracegrad as tg

lg = mp.loggamma


def log_beta(a, b):
    return lg(a) + lg(b) - lg(a + b)


def log_choose(n, k):
    return lg(n + 1) - lg(k + 1) - lg(n - k + 1)


def log_upper_gamma(x, a):
    return mp.log(mp.gammainc(a, x, regularized=True))


def log_lower_gamma(x, a):
    return mp.log(mp.gammainc(a, 0, x, regularized=True))


def log_lower_beta(x, a, b):
    return mp.log(mp.betainc(a, b, 0, x, regularized=True))


def log_t_cdf(x, df):
    tail = mp.betainc(df / 2, 0.5, 0, df / (df + x * x), regularized=True) / 2
    return mp.log(tail) if x < 0 else mp.log1p(-tail)


CASES = {
    "poisson.logpmf": (
        lambda k, mu: k * mp.log(mu) - mu - lg(k + 1),
        [(1e15, 1e15 + 3e7), (1e9, 1.2e9), (1e9, 1e-300), (0, 1e-20), (9, 9.5), (8, 7.5), (1e6, 1001)],
    ),
    "gamma.logpdf": (
        lambda x, a: (a - 1) * mp.log(x) - x - lg(a),
        [(1e14 - 2e7, 1e14), (1e-200, 1e-20), (1e30, 3), (12.4, 10), (12.6, 10)],
    ),
    "binom.logpmf": (
        lambda k, n, p: log_choose(n, k) + k * mp.log(p) + (n - k) * mp.log1p(-p),
        [(2**48 + 1e7, 2**50, 0.25), (0, 1e14, 1e-30), (3, 1e14, 2e-14), (40, 1e14, 3e-13), (1e9, 1e9, 1 - 1e-12)],
    ),
    "nbinom.logpmf": (
        lambda k, n, p: log_choose(k + n - 1, k) + n * mp.log(p) + k * mp.log1p(-p),
        [(2**40 + 3e6, 2**40, 0.5), (3, 1e12, 1 - 2e-12), (1e12, 0.5, 1e-12), (2, 1e-20, 0.3), (0, 1e-20, 0.3)],
    ),
    "beta.logpdf": (
        lambda x, a, b: (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - log_beta(a, b),
        [(0.25, 2**40 + 1e6, 3 * 2**40), (1e-13, 0.5, 1e13), (0.3, 1e-20, 2e-20), (1e-300, 50, 60)],
    ),
    "betabinom.logpmf": (
        lambda k, n, a, b: log_choose(n, k) + log_beta(k + a, n - k + b) - log_beta(a, b),
        [(3e11, 1e12, 2, 3), (3, 10, 1e12, 2e12), (4e9, 1e10, 4e3, 7e3), (10, 10, 2, 1e-20), (0, 9, 1e-3, 2)],
    ),
    "t.logpdf": (
        lambda x, df: lg((df + 1) / 2) - lg(df / 2) - mp.log(df * mp.pi) / 2 - (df + 1) / 2 * mp.log1p(x * x / df),
        [(2, 1e14), (1e200, 3), (30, 1e3), (0.5, 20), (0.5, 1e-10)],
    ),
    "truncnorm.logpdf": (
        lambda x, a, b: mp.log(mp.npdf(x) / (mp.ncdf(-a) - mp.ncdf(-b))),
        [(40.5, 40, 41), (0.1, -9, 8), (1 + 5e-10, 1, 1 + 1e-9), (1e-13, -1e-12, 1e-12), (0.51, 0.5, 0.519)],
    ),
    "truncnorm.logcdf": (
        lambda x, a, b: mp.log((mp.ncdf(x) - mp.ncdf(a)) / (mp.ncdf(b) - mp.ncdf(a))),
        [(2e-20, 1e-20, 3), (-8.999, -9, 1)],
    ),
    "vonmises.logpdf": (lambda x, k: k * mp.cos(x) - mp.log(2 * mp.pi * mp.besseli(0, k)), [(1e-3, 1e3), (1e-6, 1e13)]),
    "cauchy.logpdf": (lambda x: -mp.log(mp.pi * (1 + x * x)), [(1e300,), (1e-100,)]),
    "cauchy.logsf": (lambda x: mp.log(mp.acot(x) / mp.pi), [(1e30,)]),
    "norm.logsf": (lambda x: mp.log(mp.ncdf(-x)), [(1e3,), (-9,)]),
    "halfnorm.logsf": (lambda x: mp.log(mp.erfc(x / mp.sqrt(2))), [(100,), (1e-20,)]),
    "logistic.logpdf": (lambda x: -x - 2 * mp.log1p(mp.exp(-x)), [(-2000,), (2000,)]),
    "laplace.logcdf": (lambda x: x - mp.log(2) if x < 0 else mp.log1p(-mp.exp(-x) / 2), [(-2000,), (60,)]),
    "expon.logcdf": (lambda x: mp.log(-mp.expm1(-x)), [(1e-200,), (50,)]),
    "gumbel_r.logsf": (lambda x: mp.log(-mp.expm1(-mp.exp(-x))), [(2000,), (-4,)]),
    "weibull_min.logcdf": (lambda x, c: mp.log(-mp.expm1(-(x**c))), [(1e-30, 40), (7, 2)]),
    "gamma.logsf": (
        log_upper_gamma,
        [(500, 3), (1e-5, 3), (1e5, 0.3), (1e30, 2), (2e4, 1e4), (12850, 1e4), (325, 0.5)],
    ),
    "gamma.logcdf": (log_lower_gamma, [(1e-200, 3), (1, 500), (7650, 1e4), (5e3, 1e4), (80, 3)]),
    "chi2.logsf": (lambda x, df: log_upper_gamma(x / 2, df / 2), [(5000, 7)]),
    "invgamma.logcdf": (lambda x, a: log_upper_gamma(1 / x, a), [(1e-4, 2.5)]),
    "poisson.logsf": (lambda k, mu: log_lower_gamma(mu, k + 1), [(1000, 3), (2, 1e-150)]),
    "poisson.logcdf": (lambda k, mu: log_upper_gamma(mu, k + 1), [(3, 2000)]),
    "beta.logcdf": (log_lower_beta, [(1e-100, 5, 0.5), (0.3, 2000.5, 1500), (0.35, 3000, 2000), (0.9, 1e4, 0.1)]),
    "binom.logsf": (lambda k, n, p: log_lower_beta(p, k + 1, n - k), [(900, 1000, 0.1), (2, 10, 1e-200)]),
    "binom.logcdf": (lambda k, n, p: log_lower_beta(1 - p, n - k, k + 1), [(3, 5000, 0.5), (2, 1e12, 1e-9)]),
    "nbinom.logsf": (lambda k, n, p: log_lower_beta(1 - p, k + 1, n), [(5000, 2.5, 0.3)]),
    "t.logcdf": (log_t_cdf, [(-1e200, 0.1), (-1e30, 20), (-60, 1e3), (-28, 3e3), (1e-3, 3), (-3e-3, 3), (1e5, 4)]),
}
COUNTS = {"poisson": 1, "nbinom": 1, "binom": 2, "betabinom": 2}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    (formula, points), (family, method) = CASES[name], name.split(".")
    function, first = getattr(getattr(tg.stats, family), method), COUNTS.get(family, 0)

    def with_gradients(*args):
        value, pull = tg.vjp(function, *args)
        return value, *pull(np.ones_like(value))[first:]

    def exact(*point):
        yield formula(*point)
        for i in range(first, len(point)):
            ends = ([x * (1 + h * (i == j)) for j, x in enumerate(point)] for h in (mp.mpf(1e-25), -mp.mpf(1e-25)))
            yield mp.fsub(*(formula(*end) for end in ends)) / (2 * mp.mpf(1e-25) * point[i])

    with mp.workdps(260 if family == "cauchy" else 90):
        want = np.array([[*exact(*map(mp.mpf, point))] for point in points], float)
    got = np.transpose(with_gradients(*np.array(points, float).T))
    np.testing.assert_allclose(got[:, 0], want[:, 0], rtol=1e-12, atol=0)
    np.testing.assert_allclose(got[:, 1:], want[:, 1:], rtol=1e-8, atol=0)
