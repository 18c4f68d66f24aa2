"""The result of `profile`, and the difference of two."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tracegrad.profiling.chrome import write_trace
from tracegrad.profiling.compiling import StageRow, Stopwatch
from tracegrad.profiling.readings import Run
from tracegrad.profiling.rows import KernelRow, Line, Total, kernel_rows, totals
from tracegrad.profiling.tables import Contents, Entry, Report, Table, located, rate
from tracegrad.units import byte_size, duration

_SHOWN_KERNELS = 20
_SHOWN_ROWS = 10
_SHOWN_LINES = 3  # of one kernel


class Profile(Report):
    """Where one call's time and memory go. Each view is a sequence of rows, and shows as a table.

    seconds: the least time of a plain call, with no instruments
    kernel_seconds: the sum of the kernels' times, of which each `share` is a part
    memory: the bytes of the `arena`, of what is `allocated` at run time, of the `results`, and their sum, the `peak`
    """

    def __init__(self, name: str, device: str, seconds: float, runs: Sequence[Run], stopwatch: Stopwatch) -> None:
        """The quickest run comes first."""
        self.name, self.device, self.seconds = name, device, seconds
        self.memory, self.compile_seconds, self._stopwatch = runs[0].memory, stopwatch.seconds, stopwatch
        rows = kernel_rows([run.readings for run in runs])
        self.kernel_seconds = sum(row.seconds for row in rows if row.depth == 0)
        self.kernels = Table(("share", "time", "calls", "GB/s", "GFLOP/s", "kernel"), rows, _kernel_entry)
        self.lines = _totals("line", totals(rows, lambda row, line, operation: line))
        self.classes = _totals("class", totals(rows, lambda row, line, operation: row.kind))
        self.operations = _totals("operation", totals(rows, lambda row, line, operation: operation))
        self.stages = Table(("share", "time", "calls", "stage of compiling"), stopwatch.rows(), _stage_entry)

    @property
    def memory_by_kernel(self) -> Table[KernelRow]:
        """The kernels by the temporaries that are alive while they run."""
        rows = sorted((row for row in self.kernels if row.calls), key=lambda row: (-row.live_bytes, -row.written_bytes))
        most = max((row.live_bytes for row in rows), default=0) or 1

        def entry(row: KernelRow) -> Entry:
            cells = byte_size(row.live_bytes), byte_size(row.written_bytes)
            return Entry(cells, _title(row), row.live_bytes / most, notes=_notes(row))

        return Table(("alive", "writes", "kernel"), rows, entry)

    @property
    def transfer_share(self) -> float:
        """The part of the time that goes on copies between the host and a GPU."""
        return sum(total.share for total in self.classes if total.name == "transfer")

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the compilation and one run as a timeline, in the JSON that Perfetto and chrome://tracing read."""
        write_trace(path, self.name, self.device, self._stopwatch.spans, self.kernels)

    def __sub__(self, before: Profile) -> Difference:
        return Difference(before, self) if isinstance(before, Profile) else NotImplemented

    def _contents(self) -> Contents:
        memory, transfers = self.memory, f", {self.transfer_share:.0%} of it transfers" * (self.device != "cpu")
        sentences = [
            f"A plain call takes {duration(self.seconds)}. The kernels add up to {duration(self.kernel_seconds)}"
            f"{transfers}. Each time is the least of several runs.",
            f"Peak memory is {byte_size(memory.peak)}: {byte_size(memory.arena)} of arena, "
            f"{byte_size(memory.allocated)} allocated at run time and {byte_size(memory.results)} of results.",
            f"Compiling took {duration(self.compile_seconds)}.",
        ]
        kernels = self.kernels._largest(_SHOWN_KERNELS)
        if any(row.is_estimated for row in kernels):
            sentences.append("A time with ~ is too short for the clock, and is an estimated part of its loop's.")
        others = {name: getattr(self, name)._largest(_SHOWN_ROWS) for name in ("lines", "classes", "stages")}
        return Contents(f"Profile of {self.name} on {self.device}", sentences, {"kernels": kernels, **others})


def _title(row: KernelRow) -> str:
    if row.kind in ("loop", "branch") or row.description.startswith(f"{row.kind} "):
        return row.description
    return f"{row.kind} {row.description.removesuffix(' copy') if row.kind == 'copy' else row.description}"


def _notes(row: KernelRow) -> list[str]:
    shown = row.lines if len(row.lines) <= _SHOWN_LINES + 1 else row.lines[:_SHOWN_LINES]
    notes = [*map(located, shown), *[f"and {len(row.lines) - len(shown)} more lines"] * (shown is not row.lines)]
    if len(row.launches) > 1:
        notes.append("launches: " + ", ".join(f"{name} {duration(each)}" for name, each in row.launches.items()))
    return notes


def _kernel_entry(row: KernelRow) -> Entry:
    time = "~" * row.is_estimated + duration(row.seconds)
    cells = f"{row.share:.1%}", time, f"{row.calls:,}", rate(row.gb_per_second), rate(row.gflop_per_second)
    return Entry(cells, _title(row), row.share, row.depth, _notes(row))


def _totals(heading: str, rows: Sequence[Total]) -> Table[Total]:
    return Table(("share", "time", "kernels", heading), rows, _total_entry)


def _total_entry(total: Total) -> Entry:
    name = located(total.name) if isinstance(total.name, Line) else total.name
    return Entry((f"{total.share:.1%}", duration(total.seconds), str(total.kernels)), name, total.share)


def _stage_entry(row: StageRow) -> Entry:
    return Entry((f"{row.share:.1%}", duration(row.seconds), str(row.calls)), row.name, row.share, len(row.path) - 1)


class Change(NamedTuple):
    """Seconds in two profiles, or None in one that has no such row."""

    name: str
    before: float | None
    after: float | None

    @property
    def change(self) -> float:
        return (self.after or 0) - (self.before or 0)


class Difference(Report):
    """`after - before`, with the largest changes first. Lines are matched by their text, since edits move them."""

    def __init__(self, before: Profile, after: Profile) -> None:
        self.before, self.after = before, after
        self.kernels = self._changes("kernel", lambda p: ((_title(row), row.own_seconds) for row in p.kernels))
        self.lines = self._changes("line", lambda p: ((x.name.text or located(x.name), x.seconds) for x in p.lines))
        self.classes = self._changes("class", lambda p: ((x.name, x.seconds) for x in p.classes))
        self.operations = self._changes("operation", lambda p: ((x.name, x.seconds) for x in p.operations))
        self.stages = self._changes("stage", lambda p: ((" > ".join(x.path), x.seconds) for x in p.stages))

    def _changes(self, heading: str, times: Callable[[Profile], Iterable[tuple[str, float]]]) -> Table[Change]:
        before, after = (_summed(times(profile)) for profile in (self.before, self.after))
        rows = [Change(name, before.get(name), after.get(name)) for name in {**before, **after}]
        rows.sort(key=lambda row: -abs(row.change))
        most = max((abs(row.change) for row in rows), default=0) or 1

        def entry(row: Change) -> Entry:
            sides = ("" if side is None else duration(side) for side in (row.before, row.after))
            return Entry(("+" * (row.change > 0) + duration(row.change), *sides), row.name, abs(row.change) / most)

        return Table(("change", "before", "after", heading), rows, entry)

    def _contents(self) -> Contents:
        a, b = self.before, self.after
        sentences = [
            f"A plain call: {duration(a.seconds)} -> {duration(b.seconds)}, {b.seconds / a.seconds:.2f} times as long.",
            f"Peak memory: {byte_size(a.memory.peak)} -> {byte_size(b.memory.peak)}.",
            f"Compiling: {duration(a.compile_seconds)} -> {duration(b.compile_seconds)}.",
        ]
        tables = {name: getattr(self, name)._largest(_SHOWN_ROWS) for name in ("kernels", "lines", "classes")}
        return Contents(f"From {a.name} on {a.device} to {b.name} on {b.device}", sentences, tables)


def _summed(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for name, seconds in pairs:
        sums[name] += seconds
    return sums
