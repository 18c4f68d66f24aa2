import ml_dtypes
import numpy as np
import pytest
from scipy import special, stats

import tracegrad as tg
from tracegrad import random

KEY, DRAWS = random.key(1), 50_000
UNLIKELY = 1e-4


def assert_continuous(draws, distribution):
    assert stats.kstest(draws.astype(float), distribution.cdf).pvalue > UNLIKELY


def assert_discrete(draws, distribution):
    """Chi-squared, on bins of about equal mass."""
    edges = np.unique(distribution.ppf([0.0005, *np.linspace(0.01, 0.99, 50), 0.9995]))
    expected = len(draws) * np.diff([0, *distribution.cdf(edges), 1])
    found = np.bincount(np.searchsorted(edges, draws), minlength=len(expected))
    assert not found[expected == 0].any()
    assert stats.chisquare(found[expected > 0], expected[expected > 0]).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_formulas_of_one_word(dtype):
    cases = [
        (random.uniform(KEY, DRAWS, dtype), stats.uniform()),
        (random.uniform(KEY, DRAWS, dtype, -2, 3), stats.uniform(-2, 5)),
        (random.normal(KEY, DRAWS, dtype, 1, 3), stats.norm(1, 3)),
        (random.exponential(KEY, DRAWS, dtype, 4), stats.expon(0, 4)),
        (random.gumbel(KEY, DRAWS, dtype), stats.gumbel_r()),
        (random.gumbel(KEY, DRAWS, dtype, 1, 3), stats.gumbel_r(1, 3)),
        (random.lognormal(KEY, DRAWS, dtype, 1, 0.5), stats.lognorm(0.5, scale=np.e)),
        (random.laplace(KEY, DRAWS, dtype, 1, 3), stats.laplace(1, 3)),
        (random.logistic(KEY, DRAWS, dtype, 1, 3), stats.logistic(1, 3)),
    ]
    for draws, distribution in cases:
        assert draws.dtype == dtype
        assert_continuous(draws, distribution)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision(dtype):
    uniform, normal = random.uniform(KEY, DRAWS, dtype), random.normal(KEY, DRAWS, dtype)
    assert uniform.dtype == normal.dtype == dtype and uniform.max() < 1
    assert_continuous(uniform, stats.uniform())
    assert_continuous(normal, stats.norm())


def test_uniform_never_reaches_its_bound():
    assert set(random.uniform(KEY, 1000, float, 2.0**53, 2.0**53 + 4)) == {2.0**53, 2.0**53 + 2}


def test_gamma():
    a = np.array([0.02, 0.5, 1, 1.01, 3.7, 1e3, 1e9, 1e12])
    for shape, draws in zip(a, random.gamma(KEY, a[:, None], (len(a), DRAWS)), strict=True):
        assert_continuous(draws, stats.gamma(shape) if shape < 1e8 else stats.norm(shape, shape**0.5))
    assert random.gamma(KEY, 0.0) == 0


def test_beta():
    pairs = np.array([(0.3, 0.4), (0.02, 3), (1, 1), (2, 5), (3e4, 1e5)])
    for pair, draws in zip(pairs, random.beta(KEY, pairs[:, :1], pairs[:, 1:], (len(pairs), DRAWS)), strict=True):
        assert_continuous(draws, stats.beta(*pair))
    with tg.config(mode="interpret"):
        assert abs(random.beta(KEY, 1e-5, 3e-5, DRAWS).mean() - 0.25) < 0.01  # both gammas underflow


@pytest.mark.parametrize(("sample", "distribution"), [(random.chisquare, stats.chi2), (random.standard_t, stats.t)])
def test_degrees_of_freedom(sample, distribution):
    degrees = np.array([0.1, 1, 4.5, 1e4])
    for df, draws in zip(degrees, sample(KEY, degrees[:, None], (len(degrees), DRAWS)), strict=True):
        assert_continuous(draws, distribution(df))
    with tg.config(mode="interpret"), pytest.raises(ValueError, match="df"):
        sample(KEY, 0)


def test_dirichlet():
    alpha = np.array([0.2, 1, 6, 0])
    draws = random.dirichlet(KEY, alpha, DRAWS)
    np.testing.assert_allclose(draws.sum(1), 1)
    assert not draws[:, 3].any()
    for a, shares in zip(alpha[:3], draws.T, strict=False):
        assert_continuous(shares, stats.beta(a, alpha.sum() - a))
    with tg.config(mode="interpret"):
        np.testing.assert_allclose(random.dirichlet(KEY, [1e-5, 3e-5], DRAWS).mean(0), [0.25, 0.75], atol=0.01)
    slope = tg.grad(lambda alpha: random.dirichlet(KEY, alpha, 5000)[:, 0].mean())(np.array([1.0, 3]))
    np.testing.assert_allclose(slope, [3 / 16, -1 / 16], atol=0.005)


def test_poisson():
    means = np.array([0, 0.01, 1, 9.99, 10, 14.5, 33.3, 1e4, 1e9, 4e18])
    draws = random.poisson(KEY, means[:, None], (len(means), DRAWS))
    assert not draws[0].any()
    for mean, row in zip(means[1:-1], draws[1:], strict=False):
        assert_discrete(row, stats.poisson(mean))
    assert_continuous(draws[-1] - 4 * 10**18, stats.norm(0, 2e9))
    assert_discrete(draws[-1] % 16, stats.randint(0, 16))


def test_binomial():
    cases = [(1, 0.3), (19, 0.5), (20, 0.5), (45, 0.73), (1000, 0.999), (10**4, 0.0011), (10**9, 0.4), (10**12, 3e-12)]
    n, p = (np.array(x)[:, None] for x in zip(*cases, (0, 0.5), (7, 0), (7, 1), (2**62, 0.25), strict=True))
    draws = random.binomial(KEY, n, p, (len(n), DRAWS))
    for case, row in zip(cases, draws, strict=False):
        assert_discrete(row, stats.binom(*case))
    assert (draws[-4:-1].T == [0, 0, 7]).all()
    assert_continuous(draws[-1] - 2**60, stats.norm(0, (3 * 2**58) ** 0.5))


def test_multinomial():
    p = np.array([[0.1, 0, 0.6, 0.3], [0.7, 0.2, 0.1, 0]])
    draws = random.multinomial(KEY, np.array([5, 10**17]), p, (DRAWS, 2))
    assert (draws.sum(-1) == [5, 10**17]).all() and not draws[:, p == 0].any()
    for category in (0, 2, 3):
        assert_discrete(draws[:, 0, category], stats.binom(5, p[0, category]))
    assert_discrete(draws[:, 0, 0] + draws[:, 0, 3], stats.binom(5, 0.4))
    assert_continuous(draws[:, 1, 1], stats.norm(2e16, 1.6e16**0.5))


def test_bernoulli_and_categorical():
    flips = random.bernoulli(KEY, np.array([0, 0.2, 1]), (DRAWS, 3))
    assert not flips[:, 0].any() and flips[:, 2].all()
    assert_discrete(flips[:, 1], stats.bernoulli(0.2))
    logits = np.array([[0, 1, -np.inf, 2], [2**23, 2**23 + 1, 2**23 - 1, 2**23]], np.float32)
    for row, draws in zip(logits, random.categorical(KEY, logits.T, 0, (DRAWS, 2)).T, strict=True):
        assert_discrete(draws, stats.rv_discrete(values=(range(4), special.softmax(row.astype(float)))))


def test_integers():
    assert_discrete(random.integers(KEY, DRAWS, -3, 4), stats.randint(-3, 4))
    assert_discrete(random.integers(KEY, DRAWS, -128, 128, np.int8), stats.randint(-128, 128))
    assert_continuous(random.integers(KEY, DRAWS, -(2**63), 2**63), stats.uniform(-(2.0**63), 2.0**64))
    # Without rejection, a remainder would favour the low third of this range, and a product every third number.
    wide = random.integers(KEY, DRAWS, 0, 3 * 2**62, np.uint64)
    assert_continuous(wide, stats.uniform(0, 3 * 2.0**62))
    assert_discrete(wide % 3, stats.randint(0, 3))
    traced = tg.jit(lambda key, high: random.integers(key, (500, 2), 1, high, endpoint=True))(KEY, np.array([1, 4]))
    assert set(traced[:, 0]) == {1} and set(traced[:, 1]) == {1, 2, 3, 4}


SAMPLERS = {
    "gamma": lambda key, x: random.gamma(key, x, 5),
    "beta": lambda key, x: random.beta(key, 2, x, 5),
    "poisson": lambda key, x: random.poisson(key, 100 * x, 5),
    "binomial": lambda key, x: random.binomial(key, 100, x, 5),
    "multinomial": lambda key, x: random.multinomial(key, 100, [x, 0.1, 0.9 - x]),
    "bernoulli": lambda key, x: random.bernoulli(key, x, 5),
    "uniform": lambda key, x: random.uniform(key, 5, maxval=x),
    "choice": lambda key, x: random.choice(key, 3, 2, False, [x, 1, 1]),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_vmap_agrees_with_the_interpreter_and_refuses_bad_parameters(name):
    sample, keys, parameters = SAMPLERS[name], random.split(KEY, 3), np.array([0.03, 0.4, 0.8])
    batched = tg.jit(tg.vmap(sample))
    with tg.config(mode="interpret"):
        expected = [sample(key, x) for key, x in zip(keys, parameters, strict=True)]
    np.testing.assert_allclose(batched(keys, parameters), expected, rtol=1e-12)
    for bad in (np.nan, np.inf, -1):
        with pytest.raises(ValueError, match="must"):
            batched(keys, np.array([0.5, bad, 0.5]))


@pytest.mark.parametrize(
    ("error", "message", "draw"),
    [
        (ValueError, "negative", lambda: random.normal(KEY, (2, -1))),
        (ValueError, "scale", lambda: random.normal(KEY, scale=-1)),
        (ValueError, "broadcast", lambda: random.normal(KEY, 3, loc=np.zeros((2, 3)))),
        (TypeError, "float dtype", lambda: random.normal(KEY, 3, int)),
        (ValueError, "empty", lambda: random.integers(KEY, 3, 5, 5)),
        (ValueError, "empty", lambda: random.integers(KEY, 3, 0, 0, np.uint64)),
        (ValueError, "out of bounds", lambda: random.integers(KEY, 3, 0, 257, np.uint8)),
        (ValueError, "out of bounds", lambda: random.integers(KEY, 3, -1, 2, np.uint64)),
        (TypeError, "integer", lambda: random.binomial(KEY, 2.5, 0.5)),
        (ValueError, "negative", lambda: random.binomial(KEY, -1, 0.5)),
        (OverflowError, "fit", lambda: random.poisson(KEY, 1e3, dtype=np.int8)),
        (ValueError, "above 1", lambda: random.multinomial(KEY, 3, [0.6, 0.6, 0])),
        (ValueError, "logits", lambda: random.categorical(KEY, [0, np.nan])),
    ],
)
def test_errors(error, message, draw):
    with tg.config(mode="interpret"), pytest.raises(error, match=message):
        draw()


@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_empty_and_run_time_sizes(mode):
    def draws(key, n):
        continuous = random.normal(key, (n, 2)), random.gamma(key, 2.0, n), random.beta(key, 0.5, 2.0, n)
        counts = random.poisson(key, 40.0, n), random.multinomial(key, 90, [0.3, 0.7], n), random.integers(key, n, 0, 9)
        return *continuous, *counts, random.permutation(key, n), random.choice(key, 3, n, p=[1, 2, 3])

    jitted = tg.jit(draws, mode=mode)
    for n in (0, 37):
        with tg.config(mode="interpret"):
            expected = draws(KEY, n)
        for found, fixed in zip(jitted(KEY, n), expected, strict=True):
            np.testing.assert_allclose(found, fixed, rtol=1e-12, strict=True)


def test_location_and_scale_differentiate():
    def total(low, high):
        return np.sum(random.uniform(KEY, 5, float, low, high) * random.normal(KEY, 5, float, low, high))

    tg.verify_grad(total, (0.5, 2.0), order=2)
    tg.verify_grad(
        lambda scale: random.exponential(KEY, 5, float, scale) + random.gamma(KEY, 2, 5, float, scale), (2.0,)
    )


def test_gamma_differentiates_as_its_quantile():
    a = np.repeat([0.05, 0.3, 0.99, 1, 2.5, 30, 1e4], 300)

    def slope(a):
        return tg.grad(lambda a: np.sum(np.log(random.gamma(KEY, a))))(a)

    first, second = tg.jit(lambda a: tg.jvp(slope, (a,), (np.ones_like(a),)))(a)
    rank, h = special.gammainc(a, random.gamma(KEY, a)), 2e-3 * a
    far_left, left, middle, right, far_right = (np.log(special.gammaincinv(a + i * h, rank)) for i in range(-2, 3))
    np.testing.assert_allclose(first, (8 * (right - left) - (far_right - far_left)) / (12 * h), rtol=1e-8)
    np.testing.assert_allclose(second, (right - 2 * middle + left) / h**2, rtol=1e-3)
    huge = np.repeat([1e9, 1e11, 1e200], 20)
    np.testing.assert_allclose(
        slope(huge), (1 + random.gamma(KEY, huge) / huge) / 2 / random.gamma(KEY, huge), rtol=1e-8
    )


def test_beta_differentiates_as_its_mean():
    by_a, by_b = tg.jit(tg.grad(lambda a, b: random.beta(KEY, a, b, 200_000).mean(), (0, 1)))(0.5, 2.0)
    np.testing.assert_allclose([by_a, by_b], [2 / 2.5**2, -0.5 / 2.5**2], rtol=0.01)


def test_a_parameter_in_the_place_of_the_dtype_raises():
    for draw in (lambda: random.uniform(KEY, 3, -1.0, 1.0), lambda: random.poisson(KEY, 2.0, 3, 4)):
        with pytest.raises(TypeError, match="by keyword"):
            draw()
