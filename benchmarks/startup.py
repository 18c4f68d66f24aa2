"""Time what a new process pays once, with the disk cache off and warm, beside JAX without and with its own cache."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from libraries import LIBRARIES, tree_map
from workloads import WORKLOADS, Data

ROUNDS = 9
STEPS = ("Import", "A trivial function", "Then `transformer`")


def probe(library: str, cache: str) -> list[float]:
    """Each step's seconds, in this process."""
    start = time.perf_counter()
    lib = LIBRARIES[library]()
    seconds = [time.perf_counter() - start]
    settings = sys.modules[library].config
    if library == "tracegrad":
        settings.cache = cache
    elif cache != "off":
        settings.update("jax_compilation_cache_dir", cache)
        settings.update("jax_persistent_cache_min_compile_time_secs", 0)

    start = time.perf_counter()
    lib.wait(lib.jit(lambda x: x * 3.0 - 1.0)(lib.put(np.ones(5))))
    seconds.append(time.perf_counter() - start)

    function, arguments = WORKLOADS["transformer"].build(lib, Data(1.0))
    function, arguments = lib.jit(function), tree_map(lib.put, arguments)
    start = time.perf_counter()
    lib.wait(function(*arguments))
    return [*seconds, time.perf_counter() - start]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cases = [(name, cache) for name in ("tracegrad", "jax") for cache in ("off", os.path.join(folder, name))]
        runs: dict[tuple[str, str], list[list[float]]] = {case: [] for case in cases}
        for _ in range(1 + ROUNDS):  # the first fills the caches
            for case in cases:
                printed = subprocess.check_output([sys.executable, __file__, *case], text=True)
                runs[case].append([*map(float, printed.split())])
    print(f"| Library | Cache | {' | '.join(STEPS)} | In all |\n|---|---|--:|--:|--:|--:|")
    for (library, cache), (_, *rounds) in runs.items():
        medians = [statistics.median(times) for times in (*zip(*rounds, strict=True), [*map(sum, rounds)])]
        cells = [library, "off" if cache == "off" else "warm", *(f"{seconds * 1e3:.0f} ms" for seconds in medians)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(*probe(*sys.argv[1:]))
    else:
        main()
