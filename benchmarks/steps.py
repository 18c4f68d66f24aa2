"""How the gradients of loops scale: compile time, run time and memory at ten times the steps, as ratios."""

from __future__ import annotations

import multiprocessing
import time
import timeit

import numpy as np
from run import peak_mb

import tracegrad as tg


def pendulum(steps):
    def f(x):
        return tg.scan(lambda u, _: (u + 0.01 * np.stack([u[1], -np.sin(u[0])]), None), x, length=steps)[0][0]

    return f, np.ones(2)


def recurrent(steps):
    xs = np.ones((steps // 1000, 32, 128), "float32")

    def f(w):
        return tg.foldl(lambda h, x: np.tanh(h @ w + x), xs[0], xs).sum()

    return f, np.eye(128, dtype="float32")


def unbounded_while(steps):
    def f(x):
        return tg.while_loop(lambda y: y < steps, lambda y: y + x + 0.1 * np.sin(y), 0.0)

    return f, 1.0


def indexing(steps):
    def f(x):
        return tg.fori_loop(1, steps, lambda i, total: total * 0.5 + np.sin(x[i] * x[i - 1] + total), 0.0)

    return f, np.ones(steps)


def measure(build, steps):
    tg.config.cache = "off"
    tg.jit(lambda x: np.exp(x @ x))(np.ones((200, 200), "float32"))  # what a process compiles once is not charged
    idle = peak_mb()
    f, x = build(steps)
    gradient, start = tg.jit(tg.grad(f)), time.perf_counter()
    gradient.lower(x).assembly()  # apart from a run, whose first touch of memory grows with the steps
    compiling = time.perf_counter() - start
    return compiling, min(timeit.repeat(lambda: gradient(x), number=1, repeat=9)), peak_mb() - idle


if __name__ == "__main__":
    print("| Gradient of | Compile time | Run time | Memory |\n|---|--:|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for build in (pendulum, recurrent, unbounded_while, indexing):
            short, long = (pool.apply(measure, (build, steps)) for steps in (200_000, 2_000_000))
            ratios = " | ".join(f"{b / a:.1f}x" for a, b in zip(short, long, strict=True))
            print(f"| {build.__name__} | {ratios} |")
