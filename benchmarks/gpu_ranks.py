"""One rank for each GPU: the cases that otherwise run on the stand-in for NCCL, and then all-reduce's bandwidth.

    TRACEGRAD_TEST_GPU=real PYTHONPATH=. mpiexec -n 8 python benchmarks/gpu_ranks.py

`gpu.py` runs this. Rank 0 prints the name of each case that has passed, and then a line for each size.
"""

from __future__ import annotations

import runpy
import time
from collections.abc import Iterator

import numpy as np

import tracegrad as tg
from tracegrad import distributed as dist

SIZES = (4, 1 << 20, 1 << 28)  # bytes


def bandwidths(sizes: tuple[int, ...] = SIZES, calls: int = 20) -> Iterator[str]:
    """In a ring, each link carries 2 (n - 1) / n times the array. NCCL's own tests call that rate the bus's."""
    summed, ranks = tg.jit(lambda x: dist.all_reduce(x)), dist.size()
    for nbytes in sizes:
        x = tg.device_put(np.ones(nbytes // 4, np.float32))
        assert float(summed(x).min()) == ranks
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            summed(x)
        tg.cuda.synchronize()
        seconds = dist.all_reduce(time.perf_counter() - start, "max") / calls
        rate = nbytes / seconds / 1e9
        where = f"{rate * 2 * (ranks - 1) / ranks:,.1f} GB/s on the bus" if ranks > 1 else "which one rank only copies"
        yield f"all_reduce of {nbytes:,} bytes on {ranks} GPUs: {seconds * 1e6:,.1f} us, {rate:,.1f} GB/s, {where}"


if __name__ == "__main__":
    runpy.run_module("tests.distributed.ranks.on_gpus")
    for line in bandwidths():
        if dist.rank() == 0:
            print(line)
