"""Print the measurements of `run.py --json FILE` as a Markdown table: python table.py FILE"""

from __future__ import annotations

import json
import statistics
import sys


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def mean(ratios: list[float]) -> str:
    return f"**{statistics.geometric_mean(ratios):.2f}x**"


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|")


def main(path: str) -> None:
    with open(path) as file:
        record = json.load(file)
    has_jax = all("jax" in results for results in record.values())
    header = [
        "Workload",
        "tracegrad",
        "Fastest peer",
        "Its time",
        "Speed",
        "First call",
        *["JAX's", "Compile"] * has_jax,
    ]
    print_row(header)
    print("|---|--:|---|" + "--:|" * (len(header) - 3))
    speeds, compiles = [], []
    for name, results in record.items():
        times = {library: statistics.median(result["bursts"]) for library, result in results.items()}
        ours, first = times.pop("tracegrad"), results["tracegrad"]["first_call"]
        peer = min(times, key=times.__getitem__)
        speeds.append(times[peer] / ours)
        cells = [name, duration(ours), peer, duration(times[peer]), f"{speeds[-1]:.2f}x", duration(first)]
        if has_jax:
            compiles.append(results["jax"]["first_call"] / first)
            cells += [duration(results["jax"]["first_call"]), f"{compiles[-1]:.2f}x"]
        print_row(cells)
    print_row(["**Geometric mean**", "", "", "", mean(speeds), "", *(["", mean(compiles)] if has_jax else [])])


if __name__ == "__main__":
    main(sys.argv[1])
