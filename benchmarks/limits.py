"""How close each workload is to this machine's limits: python limits.py [workload or group ...] [--json FILE]

A limit is the longer of two times: the program's operations at the peak rate of multiply-adds, and one pass over its
arguments and results at the rate of a copy of that size. It is a bound, and no estimate: it takes `exp` for one
operation, and knows nothing of steps that must wait for each other.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from libraries import leaves, tracegrad
from workloads import WORKLOADS, Data

import tracegrad as tg
from tracegrad.codegen_cpu.machine import Library, host
from tracegrad.loops.llvm import F32, I64, PTR, VOID

CHAINS = 12  # independent sums: enough to fill the pipelines, and few enough for the registers
ROUNDS, BURST_SECONDS = 9, 0.05


def probes() -> Library:
    module, vector = host().module(), F32.vector(host().vector_bytes // 4)
    with module.function("multiply_add", VOID, (PTR, I64, I64), export=True) as fn:
        data, _, repeats = fn.args
        factor, sums = fn.load(vector, data), [fn.variable(vector, chain) for chain in range(CHAINS)]
        with fn.loop(0, repeats):
            for total in sums:
                total.set(fn.intrinsic("fmuladd", factor, factor, total.get()))
        for chain, total in enumerate(sums, 1):
            fn.store(total.get(), data.offset(chain * vector.lanes, F32))
    with module.function("copy", VOID, (PTR, I64, I64), export=True) as fn:
        data, half, repeats = fn.args
        with fn.loop(0, repeats), fn.loop(0, half, 4 * vector.lanes) as i:
            fn.store(fn.load(F32.vector(4 * vector.lanes), data.offset(i, F32)), data.offset(half + i, F32))
    return Library(host().object_code(module), ["multiply_add", "copy"])


def seconds_a_repeat(address: int, elements: int) -> float:
    """On all threads at once, each with memory of its own."""
    probe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(address)
    arrays = [np.ones(elements + 1024, np.float32) for _ in range(tg.config.threads)]
    with ThreadPoolExecutor(len(arrays)) as pool:

        def run(repeats: int) -> None:
            list(pool.map(lambda x: probe(x.ctypes.data + -x.ctypes.data % 64, elements // 128 * 64, repeats), arrays))

        return least(run)


def least(run) -> float:
    """The time of one repeat, in the quickest burst."""

    def burst(repeats: int) -> float:
        start = time.perf_counter()
        run(repeats)
        return time.perf_counter() - start

    repeats = 1
    while burst(repeats) < BURST_SECONDS:
        repeats *= 2
    return min(burst(repeats) for _ in range(ROUNDS)) / repeats


def measured(name: str, library: Library, peak: float) -> dict:
    function, arguments = WORKLOADS[name].build(tracegrad(), Data(1.0))
    jitted = tg.jit(function)
    arrays = [np.asarray(leaf) for leaf in leaves((arguments, jitted(*arguments)))]
    flops = sum(row.flops or 0 for row in tg.profile(jitted, *arguments).kernels if row.kind not in ("loop", "branch"))
    widest = max(array.itemsize for array in arrays if array.dtype.kind == "f")
    elements = max(128, sum(array.nbytes for array in arrays) // 4 // tg.config.threads)
    limits = {"arithmetic": flops / peak * widest / 4, "memory": seconds_a_repeat(library["copy"], elements)}

    def run(repeats: int) -> None:
        for _ in range(repeats):
            jitted(*arguments)

    bound = max(limits, key=limits.__getitem__)
    return {"bound": bound, "share": limits[bound] / least(run)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--json")
    options, library = parser.parse_args(), probes()
    flops_a_repeat = tg.config.threads * CHAINS * 2 * host().vector_bytes // 4
    peak = flops_a_repeat / seconds_a_repeat(library["multiply_add"], 128)
    print(f"peak {peak / 1e9:.0f} GFLOP/s in float32")
    record = {}
    for name, work in WORKLOADS.items():
        if not options.names or {name, work.group} & set(options.names):
            record[name] = measured(name, library, peak)
            print(f"{name:16}{record[name]['share']:5.0%} of its limit, by {record[name]['bound']}", flush=True)
    if options.json:
        with open(options.json, "w") as file:
            json.dump(record, file, indent=1)


if __name__ == "__main__":
    main()
