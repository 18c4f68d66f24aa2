import mpmath as mp
import numpy as np
import pytest
import scipy.stats

import tracegrad as tg

rng = np.random.default_rng(0)
X, MEAN, ROOTS = rng.normal(size=(5, 3)), rng.normal(size=3), rng.normal(size=(4, 3, 3))
COVS = ROOTS @ ROOTS.mT + np.eye(3)
SHARES, ALPHA = rng.dirichlet(np.ones(3), 4), np.array([0.5, 2, 30])
COUNTS = np.array([[0, 0, 40], [11, 14, 15], [1, 2, 3], [-1, 1, 40], [0.5, 0.5, 39]])


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-11, atol=1e-300, strict=True)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *(("multivariate_normal", (X, MEAN, cov)) for cov in (COVS[0], ALPHA, 2.0)),
        ("multivariate_normal", (X[0], None, COVS[0])),
        ("multivariate_normal", (X[0], 1.0, 2.0)),
        ("multivariate_normal", (0.5,)),
        ("multivariate_normal", (0.5, MEAN)),
        *(("multivariate_t", (X, MEAN, COVS[0], df)) for df in (0.5, 50)),
        ("wishart", (COVS[1:].T, 2.5, COVS[0])),
        ("wishart", (COVS[1], 40, ALPHA)),
        ("wishart", (ALPHA, 3, 2.0)),
        ("dirichlet", (SHARES.T, ALPHA)),
        ("dirichlet", (SHARES[0, :2], ALPHA)),
        ("dirichlet", (np.array([[0, 0.5, 0.5], [0.5, 0, 0.5]]).T, np.array([1.0, 2, 3]))),
        ("multinomial", (COUNTS[:, None], 40, SHARES)),
        ("multinomial", (COUNTS[:3], np.array([40, 40, 6]), np.array([0.0, 0, 1]))),
        ("multinomial", (np.zeros(3), 0, SHARES[0])),
    ],
)
def test_values_are_scipys(name, args):
    for method in ("logpmf", "pmf") if name == "multinomial" else ("logpdf", "pdf"):
        ours, want = getattr(getattr(tg.stats, name), method), getattr(getattr(scipy.stats, name), method)(*args)
        close((tg.jit(ours) if "log" in method else ours)(*args), want)


def test_a_t_of_infinite_freedom_is_normal():
    want = scipy.stats.multivariate_normal.logpdf(X, MEAN, COVS[0])
    close(tg.stats.multivariate_t.logpdf(X, MEAN, COVS[0], np.inf), want)


def test_stacks_broadcast_at_run_time_sizes():
    def densities(x, means, covs):
        return (
            tg.stats.multivariate_normal.logpdf(x[:, None], means, covs),
            tg.stats.multivariate_t(means, covs, df=4).logpdf(x[:, None]),
            tg.stats.wishart.logpdf(covs[0], 5, covs),
        )

    function = tg.jit(densities, dynamic=True)
    for d in (3, 2):
        x, means, covs = X[:, :d], SHARES[:, :d], COVS[:, :d, :d]
        normal, student, wishart = function(x, means, covs)
        for i, (mean, cov) in enumerate(zip(means, covs, strict=True)):
            close(normal[:, i], scipy.stats.multivariate_normal.logpdf(x, mean, cov))
            close(student[:, i], scipy.stats.multivariate_t.logpdf(x, mean, cov, 4))
            close(wishart[i], scipy.stats.wishart.logpdf(covs[0], 5, cov))


def test_a_vector_is_one_point_or_in_one_dimension_many():
    function = tg.jit(tg.stats.multivariate_normal.logpdf, dynamic=True)
    for mean in (X[:, 1], MEAN[:1]):
        close(function(X[:, 0], mean), scipy.stats.multivariate_normal.logpdf(X[:, 0], mean))


def test_invalid_parameters_give_nan():
    stats, covs = tg.stats, np.array([-COVS[0], COVS[0]])
    for pair in [
        stats.multivariate_normal.logpdf(X[0], MEAN, covs),
        [stats.multivariate_normal.logpdf(X[0], MEAN, cov) for cov in (0, 1)],
        stats.multivariate_t.logpdf(X[0], MEAN, COVS[0], [0, 1]),
        stats.wishart.logpdf(COVS[0], [2, 2.1], COVS[1]),
        stats.wishart.logpdf(COVS[0], 4, covs),
        stats.dirichlet.logpdf(SHARES[0], np.array([-ALPHA, ALPHA]).T),
        stats.multinomial.logpmf(COUNTS[1], 40, [[0.5, 0.5, 0.5], [0.2, 0.3, 0.5]]),
    ]:
        assert np.isnan(pair[0])
        assert np.isfinite(pair[1])


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (tg.stats.multivariate_normal.logpdf, (np.array([np.inf, 0, 0]), MEAN, COVS[0])),
        (tg.stats.multivariate_t.logpdf, (np.array([np.inf, 0, 0]), MEAN, COVS[0], 3.0)),
        (tg.stats.wishart.logpdf, (-COVS[0], 4.0, COVS[1])),
        (tg.stats.dirichlet.logpdf, (np.array([-0.5, 1, 0.5]), ALPHA)),
        (tg.stats.dirichlet.logpdf, (np.array([0.5, 0.5, 0.5]), ALPHA)),
        (tg.stats.multinomial.logpmf, (COUNTS[1], 40.0, np.array([0, 0.5, 0.5]))),
    ],
)
def test_outside_the_support_gradients_are_zero(function, args):
    value, gradients = tg.value_and_grad(lambda args: function(*args))(args)
    assert value == -np.inf
    assert not any(np.any(gradient) for gradient in gradients)


def test_gradients_on_the_simplex_are_those_of_the_usual_formula():
    close(tg.grad(tg.stats.dirichlet.logpdf)(SHARES[0], ALPHA), (ALPHA - 1) / SHARES[0])
    close(tg.grad(tg.stats.multinomial.logpmf, 2)([0, 3, 1], 4, np.array([0, 0.5, 0.5])), np.array([0.0, 6, 2]))
    close(tg.grad(tg.stats.multinomial.pmf, 2)([1, 1], 2, np.array([0.0, 1])), np.array([2.0, 0]))


def test_large_counts():
    counts, shares = [2**48 + 10**7, 2**48 - 10**7, 2**49], [0.25, 0.25, 0.5]
    with mp.workdps(50):
        terms = (k * mp.log(p) - mp.loggamma(k + 1) for k, p in zip(counts, shares, strict=True))
        want = mp.loggamma(2**50 + 1) + sum(terms)
        close(tg.stats.multinomial.logpmf(counts, 2**50, shares), float(want))
        close(tg.stats.dirichlet.logpdf(shares, np.add(counts, 1)), float(want + mp.log((2**50 + 1) * (2**50 + 2))))


@pytest.mark.parametrize(
    "call",
    [
        lambda: tg.stats.multivariate_normal.logpdf(X.T, MEAN),
        lambda: tg.stats.multivariate_normal.logpdf(X, MEAN, np.eye(2)),
        lambda: tg.stats.multivariate_normal.logpdf(X),
        lambda: tg.stats.wishart.logpdf(COVS, 4, COVS[0]),
        lambda: tg.stats.dirichlet.logpdf(SHARES, ALPHA),
        lambda: tg.stats.multinomial.logpmf([1, 2], 3, SHARES),
    ],
)
def test_shapes_that_do_not_fit_are_named(call):
    with pytest.raises(ValueError, match=r"has shape \("):
        call()


def test_none_stands_for_a_default():
    x, centre = np.array([1.0, 2.0]), np.zeros(2)
    for name, nones in (("multivariate_normal", [None]), ("multivariate_t", [None, None])):
        found, expected = (getattr(module, name).logpdf(x, centre, *nones) for module in (tg.stats, scipy.stats))
        np.testing.assert_allclose(found, expected)
    with pytest.raises(TypeError, match="needs its scale"):
        tg.stats.wishart.logpdf(2.0, 3, None)
