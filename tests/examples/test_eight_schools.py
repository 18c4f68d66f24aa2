import numpy as np
from scipy import stats

from examples import eight_schools
from examples.eight_schools import EFFECTS, ERRORS


def exact_posterior():
    """Means and deviations. Given mu and tau each theta is normal, which leaves a grid over those two."""
    mu, tau = np.meshgrid(np.linspace(-20, 30, 101), np.arange(0.05, 100, 0.1), indexing="ij")
    mu, tau = mu.reshape(-1, 1), tau.reshape(-1, 1)
    likelihood = stats.norm.pdf(EFFECTS, mu, np.hypot(tau, ERRORS)).prod(axis=1, keepdims=True)
    weights = (stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5) * likelihood).ravel()
    trust = tau**2 / (tau**2 + ERRORS**2)
    means = np.hstack([mu, tau, mu + trust * (EFFECTS - mu)])
    variances = np.hstack([0 * mu, 0 * tau, trust * ERRORS**2])
    mean = np.average(means, 0, weights)
    return mean, np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights))


def test_the_chains_find_the_posterior(capsys):
    eight_schools.main()
    table = np.array([line.split()[1:] for line in capsys.readouterr().out.splitlines()[2:]], float)
    mean, deviation = exact_posterior()
    # Four standard errors, if every fourth draw is as good as independent.
    np.testing.assert_array_less(abs(table[:, 0] - mean), 0.04 * deviation)
    np.testing.assert_allclose(table[:, 1], deviation, rtol=0.05)
    assert table[:, 4].max() < 1.01
