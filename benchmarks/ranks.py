"""Data-parallel throughput on two ranks, the cost of a message, and what a model makes of them for many ranks.

    python benchmarks/ranks.py [--latency 2e-6 --bandwidth 12.5e9] [--rounds 15]

It starts its own job of two single-thread ranks. All ways of running take turns, so that drift hits them alike.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from libraries import tracegrad
from workloads import WORKLOADS, Data

import tracegrad as tg

LENGTHS = (8, 2**10, 2**16, 2**20, 2**24)  # of messages, in bytes
GREETING_BYTES = 224
BUCKET_BYTES = 2**20
BACKWARD_SHARE = 2 / 3  # of a step: it has two products for each of the forward pass's
BURST_SECONDS = 0.3


class Network(NamedTuple):
    latency: float  # of one hop, in seconds
    bandwidth: float  # in bytes a second

    def all_reduce(self, length: int, ranks: int) -> float:
        """The faster of recursive doubling, and reduce-scatter followed by all-gather."""
        hops = math.ceil(math.log2(ranks))
        doubling = hops * (self.latency + length / self.bandwidth)
        return min(doubling, 2 * hops * self.latency + 2 * (ranks - 1) / ranks * length / self.bandwidth)

    def message(self, length: int, ranks: int) -> float:
        return self.all_reduce(GREETING_BYTES, ranks) + self.all_reduce(length, ranks)

    def overlapped(self, compute: float, buckets: list[int], ranks: int) -> float:
        """A step's time, if gradients are finished at an even rate and buckets travel one after another."""
        done, free = 0, 0.0
        for length in buckets:
            done += length
            ready = compute * (1 - BACKWARD_SHARE + BACKWARD_SHARE * done / sum(buckets))
            free = max(free, ready) + self.message(length, ranks)
        return free


def fitted(seconds: dict[int, float]) -> Network:
    """Between two ranks a message is two hops, the greeting and the payload, and its length travels once."""
    shortest = min(seconds)
    return Network(seconds[shortest] / 2, (BUCKET_BYTES - shortest) / (seconds[BUCKET_BYTES] - seconds[shortest]))


def in_turns(world, runs: dict, rounds: int, burst: float = BURST_SECONDS) -> dict:
    """For each function, the time of a call in each round, on the slower rank. None stands for a rank that rests."""

    def timed(run, calls):
        world.Barrier()
        start = time.perf_counter()
        for _ in range(calls if run else 0):
            run()
        seconds = time.perf_counter() - start
        arrived = world.Ibarrier()
        while not arrived.Test():
            time.sleep(0.002)  # MPI's own waiting would keep a core busy
        return max(world.allgather(seconds)) / calls

    for run in runs.values():
        timed(run, 2)
    calls = {name: max(1, round(burst / timed(run, 5))) for name, run in runs.items()}
    turns = [{name: timed(run, calls[name]) for name, run in runs.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in runs}


def steps(world, rounds: int) -> tuple[dict, int, int]:
    """Also the number of sequences in a rank's batch, and the gradient's bytes."""
    step, (params, x, mask) = WORKLOADS["transformer"].build(tracegrad(), Data(1.0))
    both = np.concatenate([x, x[::-1] * 0.5])
    alone, together = tg.jit(step), tg.jit(tg.distributed.data_parallel(step, (None, 0, None)))
    halves = [tg.tree.ravel(alone(params, half, mask))[0] for half in np.split(both, 2)]
    found = tg.tree.ravel(together(params, both, mask))[0]
    np.testing.assert_allclose(found, np.mean(halves, axis=0), rtol=1e-4, atol=1e-6)
    runs = {
        "One rank": None if world.rank else lambda: alone(params, x, mask),
        "Two processes, no messages": lambda: alone(params, x, mask),
        "Two ranks, `data_parallel`": lambda: together(params, both, mask),
    }
    return in_turns(world, runs, rounds), len(x), sum(p.nbytes for p in params)


def messages(world, rounds: int) -> dict:
    ours, runs = tg.jit(lambda x: tg.distributed.all_reduce(x)), {}
    for length in LENGTHS:
        x, y = np.ones((2, length // 4), np.float32)
        runs["ours", length] = lambda x=x: ours(x)
        runs["mpi4py", length] = lambda x=x, y=y: world.Allreduce(x, y)
    return {name: statistics.median(times) for name, times in in_turns(world, runs, rounds, 0.03).items()}


def table(header: list[str], rows: list[list[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(header) - 1), *lines[1:], ""])


def throughput_table(times: dict, batch: int) -> str:
    rows, single = [], times["One rank"]
    for name, each in times.items():
        seconds, count = statistics.median(each), 1 if each is single else 2
        shares = [one / two for one, two in zip(single, each, strict=True)]
        share = f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})" if count > 1 else ""
        rows.append([name, f"{seconds * 1e3:.1f} ms", f"{count * batch / seconds:.0f}", share])
    return table(["Transformer", "Step", "Sequences a second", "Of twice one rank's: median (range)"], rows)


def message_table(seconds: dict) -> str:
    def cells(name, length):
        return [f"{seconds[name, length] * 1e6:,.1f} µs", f"{length / seconds[name, length] / 1e9:.3f}"]

    rows = [[f"{length:,}", *cells("ours", length), *cells("mpi4py", length)] for length in LENGTHS]
    return table(["Bytes", "`all_reduce` under `jit`", "GB/s", "mpi4py's `Allreduce`", "GB/s"], rows)


def model_table(network: Network, compute: float, gradient_bytes: int) -> str:
    whole, rest = divmod(gradient_bytes, BUCKET_BYTES)
    buckets, rows = [BUCKET_BYTES] * whole + [rest] * bool(rest), []
    for ranks in (2**power for power in range(1, 10)):
        talk = sum(network.message(length, ranks) for length in buckets)
        shares = (compute / (compute + talk), compute / network.overlapped(compute, buckets, ranks))
        rows.append([ranks, f"{talk * 1e3:.2f} ms", *(f"{share:.1%}" for share in shares)])
    inputs = (
        f"The model, for a latency of {network.latency * 1e6:.1f} µs, {network.bandwidth / 1e9:.2f} GB/s, a step of "
        f"{compute * 1e3:.1f} ms and {gradient_bytes / 1e6:.1f} MB of gradients in {len(buckets)} buckets:\n\n"
    )
    return inputs + table(["Ranks", "Messages a step", "Efficiency, no overlap", "Efficiency, full overlap"], rows)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive, not {text}")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--latency", type=positive, help="of one hop, in seconds; by default as measured")
    parser.add_argument("--bandwidth", type=positive, help="for one rank, in bytes a second; by default as measured")
    parser.add_argument("--step", type=positive, help="one rank's step, in seconds; by default the transformer's")
    parser.add_argument("--gradient-bytes", type=positive, help="by default the transformer's")
    parser.add_argument("--launched", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()

    if None not in (options.latency, options.bandwidth, options.step, options.gradient_bytes):
        network = Network(options.latency, options.bandwidth)
        print(model_table(network, options.step, math.ceil(options.gradient_bytes)))
        return
    if tg.distributed.size() == 1 and not options.launched:
        beside = Path(sys.executable).with_name("mpiexec")
        command = [beside if beside.exists() else "mpiexec", "-n", "2", sys.executable, *sys.argv, "--launched"]
        sys.exit(subprocess.run(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}).returncode)
    if tg.distributed.size() != 2:
        parser.error(f"this is for 2 ranks, not {tg.distributed.size()}")

    from mpi4py.MPI import COMM_WORLD as world

    tg.config.threads = 1
    times, batch, gradient_bytes = steps(world, math.ceil(options.rounds))
    seconds = messages(world, math.ceil(options.rounds))
    if world.rank == 0:
        measured = fitted({length: seconds["ours", length] for length in LENGTHS})
        network = Network(options.latency or measured.latency, options.bandwidth or measured.bandwidth)
        compute = options.step or statistics.median(times["One rank"])
        model = model_table(network, compute, math.ceil(options.gradient_bytes or gradient_bytes))
        print(throughput_table(times, batch), message_table(seconds), model, sep="\n")


if __name__ == "__main__":
    main()
