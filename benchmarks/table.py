"""Print the measurements of `run.py --json FILE` as a Markdown table: python table.py FILE"""

from __future__ import annotations

import json
import statistics
import sys


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"


def main(path: str) -> None:
    with open(path) as file:
        record = json.load(file)
    print("| Workload | tracegrad | Fastest peer | Its time | Speed | First call | JAX's | Compile |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    speeds, compiles = [], []
    for name, results in record.items():
        times = {library: statistics.median(result["bursts"]) for library, result in results.items()}
        ours = times.pop("tracegrad")
        peer = min(times, key=times.__getitem__)
        first, theirs = results["tracegrad"]["first_call"], results["jax"]["first_call"]
        speeds.append(times[peer] / ours)
        compiles.append(theirs / first)
        cells = [name, duration(ours), peer, duration(times[peer]), f"{speeds[-1]:.2f}x"]
        print("|", " | ".join([*cells, duration(first), duration(theirs), f"{compiles[-1]:.2f}x"]), "|")
    speed, compile_ratio = statistics.geometric_mean(speeds), statistics.geometric_mean(compiles)
    print(f"| **Geometric mean** | | | | **{speed:.2f}x** | | | **{compile_ratio:.2f}x** |")


if __name__ == "__main__":
    main(sys.argv[1])
