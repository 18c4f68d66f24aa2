"""Hamiltonian Monte Carlo on the eight-schools model. All chains, with their warm-up, are one native call.

The data are the estimated effects of coaching on test scores, from D. B. Rubin, "Estimation in parallel randomized
experiments", Journal of Educational Statistics 6 (1981), rounded as in Gelman and others' "Bayesian Data Analysis".

    mu ~ normal(0, 5),  tau ~ half-Cauchy(5),  theta = mu + tau * normal(0, 1),  effect ~ normal(theta, error)
"""

import time

import numpy as np

import tracegrad as tg
from tracegrad.stats import halfcauchy, norm

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
NAMES = ["mu", "tau", *(f"theta[{school}]" for school in "ABCDEFGH")]
CHAINS, WARM_UP, DRAWS, LEAPS = 4, 1000, 10_000, 16
TARGET_ACCEPTANCE = 0.9


def parameters(position):
    """The chain moves on unbounded numbers, on which the posterior has no narrow funnel."""
    mu, tau = 5 * position[0], np.exp(position[1])
    return mu, tau, mu + tau * position[2:]


def log_density(position):
    mu, tau, theta = parameters(position)
    prior = norm.logpdf(mu, 0, 5) + halfcauchy.logpdf(tau, 0, 5) + np.sum(norm.logpdf(position[2:]))
    return prior + position[1] + np.sum(norm.logpdf(EFFECTS, theta, ERRORS))  # position[1] is the log-Jacobian


def energy(position, momentum):
    return np.sum(momentum**2) / 2 - log_density(position)


def transition(key, position, step):
    """The next position, and the chance that the proposal had."""
    for_momentum, for_step, for_choice = tg.random.split(key, 3)
    step = step * tg.random.uniform(for_step, minval=0.5, maxval=1.5)  # so that no orbit closes every time

    def leap(_, state):
        halfway = state[0] + step / 2 * state[1]
        momentum = state[1] + step * tg.grad(log_density)(halfway)
        return halfway + step / 2 * momentum, momentum

    start = position, tg.random.normal(for_momentum, position.shape)
    end = tg.fori_loop(0, LEAPS, leap, start)
    gain = energy(*start) - energy(*end)
    chance = np.where(np.isnan(gain), 0, np.exp(np.minimum(gain, 0)))
    return np.where(tg.random.uniform(for_choice) < chance, end[0], position), chance


def chain(key):
    for_start, for_warm_up, for_draws = tg.random.split(key, 3)

    def adapt(count, state):
        position, chance = transition(tg.random.fold_in(for_warm_up, count), *state)
        return position, state[1] * np.exp((chance - TARGET_ACCEPTANCE) / np.sqrt(count + 10))

    position, step = tg.fori_loop(0, WARM_UP, adapt, (tg.random.normal(for_start, len(NAMES)), 0.1))

    def draw(position, key):
        position, chance = transition(key, position, step)
        mu, tau, theta = parameters(position)
        return position, (np.hstack([mu, tau, theta]), chance)

    return tg.scan(draw, position, tg.random.split(for_draws, DRAWS))[1]


@tg.jit
def sample(key):
    return tg.vmap(chain)(tg.random.split(key, CHAINS))


def r_hat(draws):
    """Near 1 when the chains agree."""
    return np.sqrt(draws.var() / draws.var(axis=1).mean())


def main():
    sample(tg.random.key(0))  # compiles
    start = time.perf_counter()
    draws, chances = sample(tg.random.key(0))
    seconds = time.perf_counter() - start
    print(f"{CHAINS} chains of {DRAWS} draws in {seconds:.3f} s, {chances.mean():.0%} accepted")
    print(f"{'':10}{'mean':>8}{'sd':>8}{'5%':>8}{'95%':>8}{'R-hat':>8}")
    for name, x in zip(NAMES, np.moveaxis(draws, -1, 0), strict=True):
        low, high = np.percentile(x, [5, 95])
        print(f"{name:10}{x.mean():8.2f}{x.std():8.2f}{low:8.2f}{high:8.2f}{r_hat(x):8.3f}")


if __name__ == "__main__":
    main()
