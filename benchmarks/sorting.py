"""Sorting and what is built on it: the time of a call, and how many times faster it is than NumPy's, and JAX's."""

from __future__ import annotations

import importlib.util
import timeit

import numpy as np

import tracegrad as tg

ROUNDS = 5
VECTORS = [(1000,), (1_000_000,)]
ALL = [*VECTORS, (1000, 100)]
KNOTS = np.linspace(-3, 3, 1000)


def same(x):
    return (x,)


# By name: the function, for a NumPy-like module; its shapes; and its arguments, from normal numbers.
FIXED_SIZE = {
    "sort float64": (lambda xp, x: xp.sort(x), ALL, same),
    "sort float32": (lambda xp, x: xp.sort(x), ALL, lambda x: (x.astype(np.float32),)),
    "sort int64": (lambda xp, x: xp.sort(x), ALL, lambda x: ((x * 1e9).astype(np.int64),)),
    "stable argsort float64": (lambda xp, x: xp.argsort(x, stable=True), ALL, same),
    "stable argsort int16": (lambda xp, x: xp.argsort(x, stable=True), ALL, lambda x: ((x * 99).astype(np.int16),)),
    "argpartition, first 10": (lambda xp, x: xp.argpartition(x, 9)[..., :10], ALL, same),
    "partition, whole": (lambda xp, x: xp.partition(x, 9), ALL, same),
    "median": (lambda xp, x: xp.median(x, -1), ALL, same),
    "searchsorted": (lambda xp, a, v: xp.searchsorted(a, v), VECTORS, lambda x: (np.sort(x), x)),
    "searchsorted, in order": (lambda xp, a, v: xp.searchsorted(a, v), VECTORS, lambda x: (np.sort(x), np.sort(-x))),
    "histogram": (lambda xp, x: xp.histogram(x, 50), VECTORS, same),
    "interp": (lambda xp, x: xp.interp(x, KNOTS, KNOTS), VECTORS, same),
}
# JAX cannot compile these.
RUN_TIME_SIZE = {
    "nonzero": (lambda xp, x: xp.nonzero(x), ALL, lambda x: (x > 0,)),
    "nonzero, sparse": (lambda xp, x: xp.nonzero(x), VECTORS, lambda x: (x > 3,)),
    "unique": (lambda xp, x: xp.unique(x, return_counts=True), VECTORS, lambda x: (x.round(2),)),
    "bincount": (lambda xp, x: xp.bincount(x), VECTORS, lambda x: ((abs(x) * 99).astype(np.int64),)),
}


def seconds(function, inputs):
    """For one call. Inputs take turns, or the processor would learn the branches of a short one."""
    function(*inputs[0])
    return min(timeit.repeat(lambda: [function(*args) for args in inputs], number=1, repeat=ROUNDS)) / len(inputs)


def seconds_in_jax(function, inputs):
    import jax

    jax.config.update("jax_enable_x64", True)
    jitted = jax.jit(lambda *args: function(jax.numpy, *args))
    return seconds(lambda *args: jax.block_until_ready(jitted(*args)), jax.device_put(inputs))


def report(name, function, shape, prepare, with_jax):
    rng = np.random.default_rng(0)
    inputs = [prepare(rng.normal(size=shape)) for _ in range(max(1, 50_000 // np.prod(shape)))]

    def plain(*args):
        return function(np, *args)

    ours = seconds(tg.jit(plain), inputs)
    others = [seconds(plain, inputs), *([seconds_in_jax(function, inputs)] if with_jax else [])]
    print(f"{name:24}{shape!s:13}{ours * 1e6:10.1f}", *(f"{theirs / ours:7.1f}x" for theirs in others), flush=True)


def main():
    has_jax = importlib.util.find_spec("jax") is not None
    print(f"{'':37}{'µs':>10} {'NumPy':>8} {'JAX' * has_jax:>8}")
    for name, (function, shapes, prepare) in (FIXED_SIZE | RUN_TIME_SIZE).items():
        for shape in shapes:
            report(name, function, shape, prepare, has_jax and name in FIXED_SIZE)


if __name__ == "__main__":
    main()
