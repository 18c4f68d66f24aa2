"""What `dynamic=True` costs: each workload's time with run-time sizes, over its time with fixed ones."""

from __future__ import annotations

import argparse
import math
import time
import timeit

import libraries
import numpy as np
from workloads import WORKLOADS, Data

import tracegrad as tg

BURST = 0.01  # seconds


def measure(name, scale, seconds):
    """The best time of a call and the time of the first, for fixed sizes and for run-time ones."""
    function, args = WORKLOADS[name].build(libraries.tracegrad(), Data(scale))
    variants = [tg.jit(function), tg.jit(function, dynamic=True)]
    first = [timeit.timeit(lambda f=f: f(*args), number=1) for f in variants]
    for fixed, dynamic in zip(*(libraries.leaves(f(*args)) for f in variants), strict=True):
        np.testing.assert_allclose(dynamic, fixed, rtol=0, atol=1e-3 * np.abs(fixed).max())
    timers = [timeit.Timer(lambda f=f: f(*args)) for f in variants]
    calls = math.ceil(BURST / timers[0].timeit(1))
    best, end = [math.inf] * 2, time.perf_counter() + seconds
    while time.perf_counter() < end:  # by turns, so that a busy machine slows both alike
        best = [min(old, timer.timeit(calls) / calls) for old, timer in zip(best, timers, strict=True)]
    return best, first


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["fused", "mlp"], help="workloads, or groups of them")
    parser.add_argument("--scale", type=float, default=1.0, help="stretches the sizes")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each workload")
    options = parser.parse_args()
    tg.config.cache = "off"
    tg.jit(lambda x: np.exp(x @ x))(np.ones((200, 200), "float32"))  # what a process compiles once is not charged
    print("| Workload | Fixed, µs | Dynamic, µs | Ratio | Ratio of first calls |\n|---|--:|--:|--:|--:|")
    for name, workload in WORKLOADS.items():
        if {name, workload.group} & set(options.names):
            (fixed, dynamic), first = measure(name, options.scale, options.seconds)
            times = f"{fixed * 1e6:.1f} | {dynamic * 1e6:.1f} | {dynamic / fixed:.2f}"
            print(f"| {name} | {times} | {first[1] / first[0]:.1f} |", flush=True)
