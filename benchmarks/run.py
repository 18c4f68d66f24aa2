"""Time tracegrad beside its peers on the same work, in one run.

    python run.py [workload or group ...] [--scale 1.3] [--peers jax,torch] [--need 1.5]

Each library lives in its own process and they take turns, so that thread pools
never compete and drift in the machine hits all alike. A result counts only if
it agrees with the first peer's. `speed` is the fastest peer's time over
tracegrad's, `compile` is JAX's first call over tracegrad's: above 1 is ahead.
"""

from __future__ import annotations

import argparse
import importlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection

import numpy as np
from libraries import LIBRARIES, leaves, tree_map
from workloads import WORKLOADS, Data

ROUNDS, BURST_SECONDS, PAUSE_SECONDS, SETUP_SECONDS = 7, 0.1, 0.12, 600


@dataclass
class Result:
    first_call: float = float("nan")
    peak_mb: float = float("nan")
    bursts: list[float] = field(default_factory=list)
    error: str = ""
    difference: float | None = None  # the largest from the first peer's result, if the workload bounds it

    @property
    def seconds(self) -> float:
        return statistics.median(self.bursts)


def nudged(array: object) -> np.ndarray:
    copy = np.array(array)
    if copy.dtype.kind == "f":
        copy *= 0.9
    return copy


def peak_mb() -> float:
    with open("/proc/self/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) / 1024


def worker(module: str, name: str, library: str, scale: float, caches: str, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, PYTENSOR_FLAGS=f"base_compiledir={caches}")
    try:
        importlib.import_module(module)
        lib = LIBRARIES[library]()
        # Start-up of the library itself is not charged to the workload.
        lib.wait(lib.jit(lambda x: x * 3.0 - 1.0)(lib.put(np.ones(5))))
        idle_mb = peak_mb()
        fn, args = WORKLOADS[name].build(lib, Data(scale))
        fn = fn if WORKLOADS[name].compiles_itself else lib.jit(fn)
        args, wait = tree_map(lib.put, args), lib.wait
        start = time.perf_counter()
        out = fn(*args)
        wait(out)
        first_call = time.perf_counter() - start
        del out
        # Checked on other inputs than it was compiled with, so that nothing can be remembered.
        other = tree_map(lambda a: lib.put(nudged(a)), args)
        outputs = [np.array(leaf) for leaf in leaves(fn(*other))]
        del other
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}".splitlines()[0][:90])
        return
    pipe.send((first_call, outputs))
    calls = 1
    while pipe.recv():
        wait(fn(*args))
        while True:
            start = time.perf_counter()
            for _ in range(calls):
                wait(fn(*args))
            elapsed = time.perf_counter() - start
            if elapsed > BURST_SECONDS / 2:
                break
            calls *= 2
        pipe.send((elapsed / calls, peak_mb() - idle_mb))


def disagreement(outputs: list[np.ndarray], reference: list[np.ndarray]) -> str:
    if [(o.shape, o.dtype) for o in outputs] != [(r.shape, r.dtype) for r in reference]:
        return "wrong shapes or dtypes"
    for out, ref in zip(outputs, reference, strict=True):
        tolerance = 2e-3 if ref.dtype == np.float32 else 1e-9
        if not np.linalg.norm((out - ref).ravel()) <= tolerance * np.linalg.norm(ref.ravel()):
            return "wrong values"
    return ""


def measure(module: str, name: str, libraries: list[str], scale: float) -> dict[str, Result]:
    context = multiprocessing.get_context("spawn")
    results = {library: Result() for library in libraries}
    pipes, processes, reference = {}, [], None
    with tempfile.TemporaryDirectory() as caches:
        for library, result in results.items():
            pipe, far_end = context.Pipe()
            processes.append(context.Process(target=worker, args=(module, name, library, scale, caches, far_end)))
            processes[-1].start()
            far_end.close()
            try:
                reply = pipe.recv() if pipe.poll(SETUP_SECONDS) else "no result in time"
            except EOFError:
                reply = "crashed"
            if isinstance(reply, str):
                result.error = reply
            else:
                result.first_call, outputs = reply
                reference = reference or outputs
                result.error = disagreement(outputs, reference)
                if not result.error and (within := WORKLOADS[name].within) and outputs is not reference:
                    result.difference = max(float(abs(a - b).max()) for a, b in zip(outputs, reference, strict=True))
                    result.error = f"differs by {result.difference:.1e}" if result.difference > within else ""
            if result.error:
                processes[-1].kill()
            else:
                pipes[library] = pipe
        for _ in range(ROUNDS):
            for library, pipe in pipes.items():
                time.sleep(PAUSE_SECONDS)
                pipe.send(True)
                seconds, results[library].peak_mb = pipe.recv()
                results[library].bursts.append(seconds)
        for pipe in pipes.values():
            pipe.send(False)
        for process in processes:
            process.join()
    return results


def describe(library: str, result: Result) -> str:
    if result.error:
        return f"  {library:14}{result.error}"
    first_call = f"first call {result.first_call:6.2f} s"
    difference = "" if result.difference is None else f"   differs by {result.difference:.1e}"
    return f"  {library:14}{result.seconds * 1e6:12,.1f} us   {first_call}   {result.peak_mb:5.0f} MB{difference}"


def main(**defaults: object) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="workloads or groups (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="stretch the problem sizes")
    parser.add_argument("--peers", help="comma-separated subset of the peers")
    parser.add_argument("--module", default="workloads", help="a module that registers more workloads")
    parser.add_argument("--need", type=float, default=0.0, help="fail below this geometric mean of speed")
    parser.add_argument("--floor", type=float, default=0.0, help="fail if any workload's speed is below this")
    parser.add_argument("--need-compile", type=float, default=0.0, help="fail below this geometric mean of compile")
    parser.add_argument("--json", help="write every measurement to this file")
    parser.set_defaults(**defaults)
    options = parser.parse_args()
    importlib.import_module(options.module)
    if unknown := set(options.names) - set(WORKLOADS) - {work.group for work in WORKLOADS.values()}:
        parser.error(f"no such workload or group: {', '.join(sorted(unknown))}")

    record, speeds, compiles, missing = {}, {}, [], []
    for name, work in WORKLOADS.items():
        if options.names and not {name, work.group} & set(options.names):
            continue
        peers = [p for p in work.peers if not options.peers or p in options.peers.split(",")]
        results = measure(options.module, name, [*peers, "tracegrad"], options.scale)
        record[name] = {library: asdict(result) for library, result in results.items()}
        print(name, *(describe(*item) for item in results.items()), sep="\n", flush=True)
        ours = results["tracegrad"]
        if not peers or any(result.error for result in results.values()):
            missing.append(name)
            continue
        best = min(peers, key=lambda p: results[p].seconds)
        speeds[name] = results[best].seconds / ours.seconds
        print(f"  speed {speeds[name]:.2f}x against {best}", flush=True)
        if "jax" in peers:
            compiles.append(results["jax"].first_call / ours.first_call)
    if options.json:
        with open(options.json, "w") as file:
            json.dump(record, file, indent=1)
    if missing or not speeds:
        print(f"{len(missing)} of {len(record)} workloads have no ratio: {' '.join(missing)}")
        return 1
    speed, worst = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.__getitem__)
    compile_ratio = statistics.geometric_mean(compiles) if compiles else 0.0
    compiling = f", compile {compile_ratio:.2f}x" if compiles else ""
    print(f"speed {speed:.2f}x (worst: {worst} {speeds[worst]:.2f}x){compiling}")
    return int(speed < options.need or speeds[worst] < options.floor or compile_ratio < options.need_compile)


if __name__ == "__main__":
    sys.exit(main())
