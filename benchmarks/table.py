"""Print the measurements of `run.py --json FILE` as a Markdown table, and draw them."""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    results: dict  # by library

    def seconds(self, library: str) -> float:
        return statistics.median(self.results[library]["bursts"])

    @property
    def peer(self) -> str:
        return min(self.results.keys() - {"tracegrad"}, key=self.seconds)

    @property
    def speed(self) -> float:
        return self.seconds(self.peer) / self.seconds("tracegrad")

    @property
    def compile(self) -> float:
        return self.results["jax"]["first_call"] / self.results["tracegrad"]["first_call"]


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def table(rows: list[Row], limits: dict) -> str:
    columns = {
        "Workload": lambda row: row.name,
        "tracegrad": lambda row: duration(row.seconds("tracegrad")),
        "Fastest peer": lambda row: row.peer,
        "Its time": lambda row: duration(row.seconds(row.peer)),
        "Speed": lambda row: f"{row.speed:.2f}x",
        "Of the limit": lambda row: "{share:.0%} ({bound})".format(**limits[row.name]),
        "First call": lambda row: duration(row.results["tracegrad"]["first_call"]),
        "Compile": lambda row: f"{row.compile:.2f}x",
        "MB, and JAX's": lambda row: ", ".join(f"{row.results[x]['peak_mb']:.0f}" for x in ("tracegrad", "jax")),
    }
    if not limits:
        del columns["Of the limit"]
    if not all("jax" in row.results for row in rows):
        del columns["Compile"], columns["MB, and JAX's"]
    means = {"Workload": "**Geometric mean**"}
    for name in {"Speed", "Compile"} & columns.keys():
        means[name] = f"**{statistics.geometric_mean(getattr(row, name.lower()) for row in rows):.2f}x**"
    cells = [columns, *([cell(row) for cell in columns.values()] for row in rows), [means.get(x, "") for x in columns]]
    header, *lines = (f"| {' | '.join(line)} |" for line in cells)
    return "\n".join([header, "|---|--:|---|" + "--:|" * (len(columns) - 3), *lines])


def draw(rows: list[Row], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tracegrad"})
    figure, panels = plt.subplots(1, 2, figsize=(9, 1 + 0.26 * len(rows)), sharey=True, layout="constrained")
    titles = {"speed": "Speed over the fastest peer's", "compile": "Speed of the first call over JAX's"}
    for panel, (ratio, title) in zip(panels, titles.items(), strict=True):
        values = [getattr(row, ratio) for row in rows]
        colours = ["tab:blue" if value >= 1 else "tab:red" for value in values]
        bars = panel.barh([row.name for row in rows], [value - 1 for value in values], left=1, color=colours)
        panel.bar_label(bars, [f"{value:.2f}x" for value in values], padding=3, fontsize=8)
        panel.set(title=title, xscale="log", xlim=(min(0.9, min(values) / 2), 3 * max(values)))
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.axvline(1, color="black", linewidth=0.8)
    panels[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--limits", type=Path, help="from `limits.py --json`")
    parser.add_argument("--chart", help="a picture to write; it needs JAX among the peers")
    options = parser.parse_args()
    rows = [Row(*item) for item in json.loads(options.results.read_text()).items()]
    print(table(rows, json.loads(options.limits.read_text()) if options.limits else {}))
    if options.chart:
        draw(rows, options.chart)


if __name__ == "__main__":
    main()
