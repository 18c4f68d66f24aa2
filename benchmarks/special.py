"""Special functions of a million elements: nanoseconds for each, and how many times faster that is than the peers."""

from __future__ import annotations

import importlib.util
import sys
import time
import timeit
from functools import partial

import numpy as np
import scipy.special

import tracegrad as tg

SIZE, ROUNDS = 1_000_000, 3
LINE, UNIT, POSITIVE = (-6, 6), (0, 1), (0.1, 20)
# The range of each argument.
RANGES = {
    **dict.fromkeys(("erf", "erfc", "erfcx", "ndtr", "log_ndtr"), (LINE,)),
    **dict.fromkeys(("erfinv", "ndtri", "logit"), (UNIT,)),
    **dict.fromkeys(("gamma", "gammaln", "digamma", "polygamma", "i0", "i1e"), (POSITIVE,)),
    **dict.fromkeys(("xlogy", "betaln", "gammainc"), (POSITIVE, POSITIVE)),
    "betainc": (POSITIVE, POSITIVE, UNIT),
}


def function(module, name):
    return partial(module.polygamma, 1) if name == "polygamma" else getattr(module, name)


def seconds(call):
    return min(timeit.repeat(call, number=1, repeat=ROUNDS))


def seconds_in_jax(name, args):
    import jax
    import jax.scipy.special

    jax.config.update("jax_enable_x64", True)
    if not hasattr(jax.scipy.special, name):
        return np.nan
    jitted, args = jax.jit(function(jax.scipy.special, name)), jax.device_put(args)
    return seconds(lambda: jitted(*args).block_until_ready())


def report(name, dtype, with_jax):
    rng = np.random.default_rng(0)
    args = [rng.uniform(*bounds, SIZE).astype(dtype) for bounds in RANGES[name]]
    jitted, start = tg.jit(function(tg.special, name)), time.perf_counter()
    jitted(*args)
    first, ours = time.perf_counter() - start, seconds(lambda: jitted(*args))
    others = [
        seconds(lambda: function(scipy.special, name)(*args)),
        *([seconds_in_jax(name, args)] if with_jax else []),
    ]
    ratios = (f"{theirs / ours:7.1f}x" for theirs in others)
    print(f"{name:11}{dtype:8}{(first - ours) * 1e3:12.0f}{ours / SIZE * 1e9:8.1f}", *ratios, flush=True)


def main(names):
    has_jax = importlib.util.find_spec("jax") is not None
    print(f"{'':19}{'compile, ms':>12}{'ns':>8} {'SciPy':>8} {'JAX' * has_jax:>8}")
    for name in names or RANGES:
        for dtype in ("float32", "float64"):
            report(name, dtype, has_jax)


if __name__ == "__main__":
    main(sys.argv[1:])
