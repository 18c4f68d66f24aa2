"""How n single-element writes scale: the time at ten times as many, as a ratio. Linear is 10."""

from __future__ import annotations

import time
import timeit

import tracegrad as tg
import tracegrad.numpy as np


def python_loop(low, high, step, state):
    for i in range(low, high):
        step(i, state)


def smoothed(x, loop):
    out = np.zeros(len(x))

    def step(i, _):
        out[i] = 0.5 * out[i - 1] + x[i] * x[i - 1]

    loop(1, len(x), step, None)
    return out


def measure(function, n):
    x, start = np.ones(n), time.perf_counter()
    function(x)
    first = time.perf_counter() - start
    repeats = max(1, int(0.002 / timeit.timeit(lambda: function(x), number=1)))
    return first, min(timeit.repeat(lambda: function(x), number=repeats, repeat=9)) / repeats


if __name__ == "__main__":
    tg.config.cache = "off"
    tg.jit(np.exp)(np.ones(2))  # what a process compiles once is not charged
    print("| Loop | Writes | First call | Later calls | ns a write |\n|---|--:|--:|--:|--:|")
    for name, loop, n in (("`tg.fori_loop`", tg.fori_loop, 100_000), ("Python's `for`", python_loop, 300)):
        value = lambda x, loop=loop: smoothed(x, loop)  # noqa: E731
        for what, function in ((name, value), ("its gradient", tg.grad(lambda x, f=value: f(x).sum()))):
            short, long = (measure(tg.jit(function), size) for size in (n, 10 * n))
            ratios = " | ".join(f"{b / a:.1f}x" for a, b in zip(short, long, strict=True))
            print(f"| {what} | {n:,} and {10 * n:,} | {ratios} | {long[1] / n * 1e8:.1f} |")
