"""Workloads from other fields, which the compiler has not been tuned on. They show whether its speed is general.

python benchmarks/run.py unseen --module unseen
"""

from __future__ import annotations

import numpy as np
from workloads import f32, f64, workload


@workload("unseen", "jax torch inductor")
def option_greeks(lib, d):
    """Finance: the price of an Asian option by Monte Carlo, and its sensitivities."""
    xp, paths, steps = lib.xp, d.size(20_000), 64

    def price(market, noise):
        spot, rate, volatility = market[0], market[1], market[2]
        drift = (rate - 0.5 * volatility**2) / steps
        prices = spot * xp.exp(xp.cumsum(drift + volatility * steps**-0.5 * noise, 1))
        return xp.exp(-rate) * lib.relu(prices.mean(1) - 100).mean()

    return lib.value_and_grad(price), (np.array([100, 0.03, 0.2]), d.normal(f64, paths, steps))


@workload("unseen", "jax torch inductor")
def mixture(lib, d):
    """Clustering: the log likelihood of a mixture of Gaussians with diagonal covariances."""
    xp, points, clusters, dims = lib.xp, d.size(10_000), d.size(24), 12

    def likelihood(params, x):
        weights, means, log_scales = params
        z = (x[:, None, :] - means) * xp.exp(-log_scales)
        terms = lib.log_softmax(weights) - log_scales.sum(-1) - 0.5 * (z**2).sum(-1)
        return xp.log(xp.exp(terms).sum(-1)).mean()

    params = (d.normal(f64, clusters), d.normal(f64, clusters, dims), d.normal(f64, clusters, dims, std=0.1))
    return lib.value_and_grad(likelihood), (params, d.normal(f64, points, dims))


@workload("unseen", "jax torch inductor")
def denoising(lib, d):
    """Imaging: the total variation of a colour photograph, and its distance from a noisy one."""
    xp, height, width = lib.xp, d.size(600), d.size(800)

    def energy(image, noisy):
        down, across = image[1:, :-1] - image[:-1, :-1], image[:-1, 1:] - image[:-1, :-1]
        return xp.sqrt((down**2 + across**2).sum(-1) + 1e-3).mean() + ((image - noisy) ** 2).mean()

    return lib.value_and_grad(energy), (d.normal(f32, height, width, 3), d.normal(f32, height, width, 3))


@workload("unseen", "jax torch inductor")
def recommender(lib, d):
    """Recommendation: a low-rank model of the ratings that some users gave to some items."""
    users, items, count, rank = d.size(6000), d.size(4000), d.size(100_000), 32

    def loss(params, user, item, rating):
        tastes, traits, bias = params
        predicted = (tastes[user] * traits[item]).sum(-1) + bias[item]
        return ((predicted - rating) ** 2).mean() + 1e-6 * ((tastes**2).sum() + (traits**2).sum())

    params = (d.normal(f32, users, rank, std=0.2), d.normal(f32, items, rank, std=0.2), d.normal(f32, items))
    seen = (d.rng.integers(users, size=count), d.rng.integers(items, size=count), d.normal(f32, count))
    return lib.value_and_grad(loss), (params, *seen)


@workload("unseen", "jax torch")
def hidden_markov(lib, d):
    """Speech and genetics: the forward algorithm on a batch of sequences, rescaled at each step."""
    xp, steps, batch, states = lib.xp, d.size(300), 16, d.size(48)

    def likelihood(params, signal, start):
        logits, levels = params
        moves = lib.softmax(logits)

        def step(carry, seen):
            joint = (carry[0] @ moves) * xp.exp(-0.5 * (seen[:, None] - levels) ** 2)
            total = joint.sum(-1)
            return (joint / total[:, None],), xp.log(total)

        return lib.scan(step, (start,), signal)[1].sum()

    params = (d.normal(f64, states, states), d.normal(f64, states))
    return lib.value_and_grad(likelihood), (params, d.normal(f64, steps, batch), np.full((batch, states), 1 / states))
