"""Fit a predator-prey model to noisy counts, by differentiating through its Runge-Kutta solver.

The counts are simulated. The plot goes to the file named on the command line, or to fit_ode.png.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import tracegrad as tg

DT, STEPS, COUNTED_EVERY = 0.01, 1500, 25
TRUE_RATES, START = np.array([1.1, 0.4, 0.1, 0.4]), np.array([10.0, 5.0])
RATE_NAMES = ("prey births", "prey eaten", "predator births", "predator deaths")


def simulate(rates):
    def slope(u):
        prey, predators = u
        return np.stack([prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])])

    def step(u, _):
        k1 = slope(u)
        k2 = slope(u + DT / 2 * k1)
        k3 = slope(u + DT / 2 * k2)
        k4 = slope(u + DT * k3)
        return u + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4), u

    return tg.scan(step, START, length=STEPS)[1]


def misfit(log_rates, counts):
    return np.mean(np.log(simulate(np.exp(log_rates))[::COUNTED_EVERY] / counts) ** 2)


@tg.jit
def fit(rates, counts):
    """The optimiser's loop, around the solver's loop and its derivative: all one native call."""
    adam = tg.optim.adam(0.02)

    def improve(_, state):
        log_rates, moments = state
        return adam.update(tg.grad(misfit)(log_rates, counts), moments, log_rates)

    return np.exp(tg.fori_loop(0, 1500, improve, (np.log(rates), adam.init(rates)))[0])


def plot(path, counts, guessed, fitted):
    times, figure = DT * np.arange(STEPS), Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for species, name in enumerate(["prey", "predators"]):
        colour = f"C{species}"
        axes.plot(times[::COUNTED_EVERY], counts[:, species], ".", color=colour, label=f"{name}, counted")
        axes.plot(times, guessed[:, species], ":", color=colour, label="first guess")
        axes.plot(times, fitted[:, species], color=colour, label="fitted")
    axes.set(xlabel="years", ylabel="population")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=120)


def main(path="fit_ode.png"):
    solve, guess = tg.jit(simulate), np.array([0.8, 0.25, 0.15, 0.6])
    truth = solve(TRUE_RATES)[::COUNTED_EVERY]
    counts = truth * np.random.default_rng(0).lognormal(sigma=0.15, size=truth.shape)
    rates = fit(guess, counts)
    for name, true, found in zip(RATE_NAMES, TRUE_RATES, rates, strict=True):
        print(f"{name:16} true {true:.3f}  fitted {found:.3f}")
    plot(path, counts, solve(guess), solve(rates))
    print(f"wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
