"""Time the gradients of models that factorise matrices: python science.py [workload ...]

The options and the method are those of run.py. Each library uses its own Cholesky factor and its own solves with it.
"""

from __future__ import annotations

import sys

import numpy as np
import run
from workloads import f64, workload


def cholesky_solvers(lib):
    """Given a lower factor and a matrix: the solve with that factor, and the solve with the whole."""
    if lib.xp.__name__ == "torch":
        return lambda c, b: lib.xp.linalg.solve_triangular(c, b, upper=False), lambda c, b: lib.xp.cholesky_solve(b, c)
    if lib.xp is np:
        from tracegrad import linalg
    else:
        from jax.scipy import linalg
    return lambda c, b: linalg.solve_triangular(c, b, lower=True), lambda c, b: linalg.cho_solve((c, True), b)


@workload("science", "jax")
def kalman(lib, d):
    """The log likelihood of 1,000 pairs of measurements of 4 states, and its gradient by the model's matrices."""
    xp, (half_solve, solve) = lib.xp, cholesky_solvers(lib)

    def log_likelihood(params, ys):
        transition, sensor, drift, noise = params

        def step(state, y):
            mean, covariance = transition @ state[0], transition @ state[1] @ transition.T + drift @ drift.T
            residual, seen = y - sensor @ mean, sensor @ covariance
            factor = xp.linalg.cholesky(seen @ sensor.T + noise @ noise.T)
            gain, whitened = solve(factor, seen).T, half_solve(factor, residual)
            term = -0.5 * whitened @ whitened - xp.log(xp.diagonal(factor)).sum()
            return (mean + gain @ residual, covariance - gain @ seen), term

        return lib.scan(step, (xp.zeros(4), xp.eye(4)), ys)[1].sum()

    params = (0.8 * np.eye(4) + d.normal(f64, 4, 4, std=0.05), d.normal(f64, 2, 4), 0.3 * np.eye(4), 0.5 * np.eye(2))
    return lib.value_and_grad(log_likelihood), (params, d.normal(f64, d.size(1000), 2))


@workload("science", "jax torch")
def gaussian_process(lib, d):
    """The marginal likelihood of 500 points under a squared-exponential kernel, and its gradient by three scales."""
    xp, n, (half_solve, _) = lib.xp, d.size(500), cholesky_solvers(lib)

    def cost(logs, x, y):
        length, signal, noise = xp.exp(logs)
        kernel = signal * xp.exp(-0.5 * ((x[:, None] - x[None, :]) / length) ** 2) + noise * xp.eye(n, dtype=x.dtype)
        factor = xp.linalg.cholesky(kernel)
        return 0.5 * (half_solve(factor, y[:, None]) ** 2).sum() + xp.log(xp.diagonal(factor)).sum()

    x = d.normal(f64, n, std=2)
    return lib.value_and_grad(cost), (np.log([1, 1, 0.1]), x, np.sin(x) + d.normal(f64, n, std=0.3))


if __name__ == "__main__":
    sys.exit(run.main(module="science", names=["science"]))
