"""Show how a first call's time grows with the size of the graph, for several kinds of graph."""

from __future__ import annotations

import sys
import time

import numpy as np

import tracegrad as tg

SIZES = (500, 5_000, 50_000)  # operations, after differentiation


def chain(steps):
    """One long elementwise formula."""

    def f(x):
        for step in range(steps):
            x = np.abs(x * (1 + step / steps) - 0.5)
        return x

    return f, np.ones(1000)


def scalars(steps):
    """The gradient of a simulation whose loop Python unrolls."""

    def f(rate):
        angle, speed = rate, 0.0
        for _ in range(steps):
            angle, speed = angle + 0.01 * speed, speed - rate * np.sin(angle)
        return angle

    return tg.grad(f), np.float64(0.01)


def layers(steps):
    """The gradient of a deep network, each of whose layers has weights of its own."""

    def f(weights):
        x = weights[0]
        for w in weights:
            x = np.tanh(x @ w)
            x = x - x.mean(-1, keepdims=True)
        return (x**2).sum()

    return tg.grad(f), [np.eye(32, dtype="float32") for _ in range(steps)]


def wide(steps):
    """Many small results that do not depend on each other."""
    return (lambda x: [(x[step % 64] * step + 1).sum() for step in range(steps)]), np.ones((64, 64))


def operations(build, steps: int) -> int:
    function, argument = build(steps)
    return len(tg.jit(function).lower(argument).graph.nodes)


def first_call(build, size: int) -> float:
    function, argument = build(round(size * 20 / (operations(build, 40) - operations(build, 20))))
    start = time.perf_counter()
    tg.jit(function)(argument)
    return time.perf_counter() - start


def main() -> None:
    tg.config.cache = "off"
    print(
        f"| Graph | {' | '.join(f'{size:,}' for size in SIZES)} | The last ten times the size |\n|---|--:|--:|--:|--:|"
    )
    for build in (chain, scalars, layers, wide):
        if build.__name__ in sys.argv or len(sys.argv) == 1:
            first_call(build, 100)  # what a process loads and compiles once is not charged
            seconds = [first_call(build, size) for size in SIZES]
            cells = [build.__name__, *(f"{each:.2f} s" for each in seconds), f"{seconds[-1] / seconds[-2]:.1f}x"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
