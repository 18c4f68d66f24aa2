"""Derivatives without `jit`: their time over the autograd package's, when called again and for a graph never seen.

Name some programs on the command line to run only those.
"""

from __future__ import annotations

import itertools
import sys
import time

import autograd
import autograd.numpy
import numpy as np

import tracegrad as tg
import tracegrad.numpy
from tracegrad.trace.memo import forget_all

ROUNDS = 9
BURST = 0.02  # seconds
PROGRAMS = {}


def program(name, *sizes):
    """Enters a function from `(numpy, library, rng, *sizes)` to a derivative and to argument lists that it takes."""

    def enter(make):
        PROGRAMS[name] = lambda xp, library: make(xp, library, np.random.default_rng(0), *sizes)
        return make

    return enter


@program("tanh formula", 1)
@program("tanh formula, third derivative", 3)
def tanh_formula(xp, library, rng, order):
    def f(x):
        y = xp.exp(-2.0 * x)
        return (1.0 - y) / (1.0 + y)

    for _ in range(order):
        f = library.grad(f)
    return f, [(1.0,)]


@program("logistic regression, 4 x 3", 4, 3)
@program("logistic regression, 20000 x 100", 20000, 100)
def logistic_regression(xp, library, rng, rows, columns):
    inputs, targets = rng.normal(size=(rows, columns)), rng.random(rows) < 0.5

    def loss(weights):
        p = 0.5 * (xp.tanh(xp.dot(inputs, weights) / 2) + 1)
        return -xp.sum(xp.log(p * targets + (1 - p) * (1 - targets)))

    return library.grad(loss), [(rng.normal(size=columns) / columns,)]


@program("ridge regression, data as arguments")
def ridge_regression(xp, library, rng):
    def loss(weights, x, y):
        return xp.mean((x @ weights - y) ** 2) + 0.1 * xp.sum(weights**2)

    return library.grad(loss), [(rng.normal(size=20), rng.normal(size=(500, 20)), rng.normal(size=500))]


@program("MLP, batch of 32", 32, (20, 32, 32, 10))
@program("MLP, batch of 256", 256, (784, 200, 100, 10))
def mlp(xp, library, rng, batch, widths):
    def loss(layers, x, labels):
        for w, b in layers:
            logits = xp.dot(x, w) + b
            x = xp.tanh(logits)
        return -xp.sum(labels * (logits - xp.log(xp.sum(xp.exp(logits), axis=1, keepdims=True))))

    layers = [(0.1 * rng.normal(size=shape), rng.normal(size=shape[1])) for shape in itertools.pairwise(widths)]
    batches = [(rng.normal(size=(batch, widths[0])), np.eye(10)[rng.integers(10, size=batch)]) for _ in range(3)]
    return library.grad(loss), [(layers, *each) for each in batches]


def rosenbrock(xp, x):
    return xp.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@program("Rosenbrock")
def rosenbrock_gradient(xp, library, rng):
    return library.grad(lambda x: rosenbrock(xp, x)), [(rng.normal(size=100),)]


@program("Hessian-vector product")
def hessian_times_vector(xp, library, rng):
    gradient = library.grad(lambda x: rosenbrock(xp, x))
    return library.grad(lambda x, v: xp.dot(gradient(x), v)), [tuple(rng.normal(size=(2, 100)))]


@program("Hessian of 10 variables")
def hessian(xp, library, rng):
    return library.hessian(lambda x: rosenbrock(xp, x)), [(rng.normal(size=10),)]


@program("RNN, 200 steps")
def rnn(xp, library, rng):
    def loss(parameters, inputs):
        w, u, b = parameters
        state = np.zeros((8, 16))
        for x in inputs:
            state = xp.tanh(xp.dot(state, w) + xp.dot(x, u) + b)
        return xp.sum(state**2)

    parameters = [0.2 * rng.normal(size=shape) for shape in ((16, 16), (4, 16), 16)]
    return library.grad(loss), [(parameters, rng.normal(size=(200, 8, 4)))]


@program("pendulum, 300 steps")
def pendulum(xp, library, rng):
    def final_angle(damping):
        angle, speed = 1.0, 0.0
        for _ in range(300):
            speed = speed - 0.01 * (xp.sin(angle) + damping * speed)
            angle = angle + 0.01 * speed
        return angle

    return library.grad(final_angle), [(0.3,)]


@program("Newton's while loop")
def newton(xp, library, rng):
    def root(a):
        x = a
        while xp.abs(x * x - a) > 1e-12 * a:
            x = 0.5 * (x + a / x)
        return x

    return library.grad(root), [(2.0,), (50.0,), (1e4,)]


@program("Taylor's while loop")
def taylor(xp, library, rng):
    def sine(x):
        total = term = x
        i = 0
        while xp.abs(term) > 1e-9:
            term = -term * x**2 / ((2 * i + 3) * (2 * i + 2))
            total, i = total + term, i + 1
        return total

    return library.grad(sine), [(0.5,), (2.0,), (6.0,)]


@program("single elements, 200", 200)
def single_elements(xp, library, rng, count):
    def chain(x):
        return sum((x[i + 1] - x[i]) ** 2 * x[i] for i in range(count - 1))

    return library.grad(chain), [(rng.normal(size=count),)]


@program("predators and prey, 100 steps")
def lotka_volterra(xp, library, rng):
    def survivors(p):
        y = xp.array([1.0, 0.5])
        for _ in range(100):
            y = y + 0.01 * xp.array([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])
        return xp.sum(y)

    return library.grad(survivors), [(rng.random(4),)]


@program("picking by labels")
def picking(xp, library, rng):
    def loss(x, labels):
        return xp.mean(xp.log(xp.sum(xp.exp(x), axis=1)) - x[np.arange(50), labels])

    return library.grad(loss), [(rng.normal(size=(50, 5)), rng.integers(5, size=50)) for _ in range(3)]


@program("boolean mask")
def masked(xp, library, rng):
    return library.grad(lambda x: xp.sum(x[x > 0] ** 2)), [(rng.normal(size=50),) for _ in range(3)]


@program("a new number on every call", rosenbrock)
@program("a new number on every call, with exp", lambda xp, x: xp.sum(xp.exp(-x * x)))
def annealed(xp, library, rng, energy):
    steps = itertools.count(1)
    return library.grad(lambda x: energy(xp, x) + xp.sum(x * x) / next(steps) ** 0.5), [(rng.normal(size=100),)]


def seconds(function, calls, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        for arguments in calls:
            function(*arguments)
    return (time.perf_counter() - start) / (repeats * len(calls))


def cold_seconds(function, calls):
    forget_all()
    return seconds(function, calls[-1:], 1)


def compare(make):
    """Seconds a call of autograd and of tracegrad, and the ratio for a first call."""
    (theirs, calls), (ours, _) = make(autograd.numpy, autograd), make(tracegrad.numpy, tg)
    for arguments in calls:
        tg.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-7, 1e-10), ours(*arguments), theirs(*arguments))
    repeats = max(1, int(BURST / seconds(theirs, calls, 1) / len(calls)))
    warm = np.min([[seconds(f, calls, repeats) for f in (theirs, ours)] for _ in range(ROUNDS)], axis=0)
    cold = np.min([[seconds(theirs, calls[-1:], repeats), cold_seconds(ours, calls)] for _ in range(3)], axis=0)
    return *warm, cold[1] / cold[0]


if __name__ == "__main__":
    print("| Program | autograd, µs | tracegrad, µs | Ratio | Ratio for a new graph |\n|---|--:|--:|--:|--:|")
    for name, make in PROGRAMS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            theirs, ours, cold = compare(make)
            print(f"| {name} | {theirs * 1e6:.0f} | {ours * 1e6:.0f} | {ours / theirs:.2f} | {cold:.1f} |", flush=True)
