"""Gaussian-process regression, with its three scales fitted by SciPy.

The marginal likelihood is plain NumPy. tracegrad compiles it with its gradient, which is all that L-BFGS needs.
The plot goes to the file named on the command line, or to gaussian_process.png.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import tracegrad as tg

NOISE = 0.2


def truth(x):
    return np.sin(x) + 0.5 * np.sin(2.3 * x)


def measurements(count=120):
    """There are none between 1 and 3.5, where the model should say that it does not know."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-6, 3.5, count)
    x[x > 1] += 2.5
    return x, truth(x) + NOISE * rng.normal(size=count)


def covariance(log_scales, a, b):
    length, signal, _ = np.exp(log_scales)
    return signal**2 * np.exp(-0.5 * ((a[:, None] - b) / length) ** 2)


def factor_of(log_scales, x):
    return np.linalg.cholesky(covariance(log_scales, x, x) + np.exp(2 * log_scales[2]) * np.eye(len(x)))


def cost(log_scales, x, y):
    """The negative logarithm of the marginal likelihood."""
    factor = factor_of(log_scales, x)
    whitened = tg.linalg.solve_triangular(factor, y, lower=True)
    return 0.5 * whitened @ whitened + np.log(np.diag(factor)).sum() + 0.5 * len(x) * np.log(2 * np.pi)


@tg.jit
def predict(log_scales, x, y, places):
    """The mean and the standard deviation of the function at `places`."""
    between = covariance(log_scales, x, places)
    weights = tg.linalg.cho_solve((factor_of(log_scales, x), True), between)
    return y @ weights, np.sqrt(np.exp(2 * log_scales[1]) - (between * weights).sum(0))


def plot(path, x, y, places, mean, deviation):
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    axes.fill_between(places, mean - 2 * deviation, mean + 2 * deviation, alpha=0.2, label="two standard deviations")
    axes.plot(places, mean, label="posterior mean")
    axes.plot(places, truth(places), "--", color="black", linewidth=1, label="true function")
    axes.plot(x, y, ".", color="tab:orange", label="measurements")
    axes.set(xlabel="x", ylabel="y", title="Gaussian-process regression", xlim=places[[0, -1]])
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)


def main(path="gaussian_process.png"):
    x, y = measurements()
    fit = scipy.optimize.minimize(tg.jit(tg.value_and_grad(cost)), np.zeros(3), (x, y), "L-BFGS-B", jac=True)
    length, signal, noise = np.exp(fit.x)
    print(f"log likelihood {-fit.fun:.3f} after {fit.nfev} evaluations")
    print(f"length {length:.3f}, signal {signal:.3f}, noise {noise:.3f} (really {NOISE})")

    places = np.linspace(-7, 7, 400)
    mean, deviation = predict(fit.x, x, y, places)
    print(f"the band holds {np.mean(abs(mean - truth(places)) < 2 * deviation):.0%} of the true function")
    plot(path, x, y, places, mean, deviation)
    print(f"wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
