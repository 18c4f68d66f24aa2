"""The rows of a report, from the readings of several runs."""

from __future__ import annotations

import itertools
import linecache
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracegrad.ir import Origin
from tracegrad.loops import index as ix
from tracegrad.loops.steps import Branch, Repeat, nests_of
from tracegrad.profiling.counting import Sizes, count, work_by_node
from tracegrad.profiling.describing import describe, kind_of, name_of
from tracegrad.profiling.readings import Reading, Span, Transfer


class Line(NamedTuple):
    file: str
    line: int
    text: str

    @classmethod
    def of(cls, origin: Origin) -> Line:
        return cls(origin.file, origin.line, linecache.getline(origin.file, origin.line).strip())


NO_LINE = Line("", 0, "(no line of yours)")


@dataclass
class KernelRow:
    """One step of the program, over all its calls in one call of the function."""

    kind: str
    description: str
    number: int  # its place in the program
    depth: int  # in loops and branches
    calls: int
    seconds: float  # with the steps inside it
    own_seconds: float
    is_estimated: bool  # whether it is too short to time, and has a part of its loop's time instead
    live_bytes: int
    share: float = 0
    bytes: int = 0
    written_bytes: int = 0
    flops: int | None = None
    lines: list[Line] = field(default_factory=list)  # the costliest first
    launches: dict[str, float] = field(default_factory=dict)  # on a GPU, seconds by name
    # The fraction of its own time that each operation is estimated to take.
    fractions: dict[tuple[Line, str], float] = field(default_factory=dict, repr=False)
    spans: list[Span] = field(default_factory=list, repr=False)

    @property
    def gb_per_second(self) -> float | None:
        return self.bytes / self.seconds / 1e9 if self.bytes and self.seconds else None

    @property
    def gflop_per_second(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None


class Total(NamedTuple):
    """The time of one source line, class or operation, which is its `name`."""

    name: Any
    seconds: float
    share: float
    kernels: int


def kernel_rows(runs: Sequence[list[Reading]]) -> list[KernelRow]:
    """Each step has its least time of all runs, and the spans of the first. The steps inside it follow it."""
    builder = _Builder()
    trees = [builder.tree(readings, 0) for readings in zip(*runs, strict=True)]
    rows, whole = list(_slowest_first(trees)), sum(tree.row.seconds for tree in trees)
    for row in rows:
        row.share = row.seconds / whole if whole else 0
    return rows


class _Tree(NamedTuple):
    row: KernelRow
    reading: Reading
    children: list[_Tree]

    @property
    def is_timed(self) -> bool:
        return self.reading.seconds is not None

    def descendants(self, into_timed: bool = True) -> Iterator[_Tree]:
        for child in self.children:
            yield child
            if into_timed or not child.is_timed:
                yield from child.descendants(into_timed)


def _slowest_first(trees: Sequence[_Tree]) -> Iterator[KernelRow]:
    for tree in sorted(trees, key=lambda tree: -tree.row.seconds):
        yield tree.row
        yield from _slowest_first(tree.children)


class _Builder:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def tree(self, readings: Sequence[Reading], depth: int) -> _Tree:
        first = readings[0]
        least = min(readings, key=lambda reading: reading.seconds or 0)
        seconds, is_untimed = least.seconds or 0, first.seconds is None and not first.blocks
        row = KernelRow("", "", next(self._numbers), depth, first.calls, seconds, seconds, is_untimed, first.live_bytes)
        row.spans, row.launches = first.spans, dict(least.launches)
        _explain(row, first)
        inner = zip(*([x for block in reading.blocks for x in block] for reading in readings), strict=True)
        tree = _Tree(row, first, [self.tree(each, depth + 1) for each in inner])
        if first.blocks and not tree.is_timed:
            _add_up(tree)
        elif first.blocks:
            _share_out(tree)
        return tree


def _explain(row: KernelRow, reading: Reading) -> None:
    step = reading.step
    if isinstance(step, Transfer):
        row.kind, row.description, row.bytes = "transfer", step.description, step.bytes
        row.lines = [Line.of(step.origin)] if step.origin else []
        row.fractions = {(row.lines[0] if row.lines else NO_LINE, "transfer"): 1}
        return
    cases = +reading.sizes
    usual = Sizes(step, cases.most_common(1)[0][0] if cases else None)
    row.kind, row.description = kind_of(step), describe(step, usual) + (" (sizes vary)" if len(cases) > 1 else "")
    if isinstance(step, Repeat) and not reading.blocks:
        row.description += ", in one kernel"
    elif isinstance(step, Repeat) and reading.blocks[0]:
        row.description += f", {max(x.calls for x in reading.blocks[0]):,} steps"
    if not isinstance(step, Branch | Repeat) and cases:
        counts = [(count(step, Sizes(step, values)), calls) for values, calls in cases.items()]
        scale = row.calls / cases.total()  # above 1 where not every call's sizes were kept
        row.written_bytes = max(each.written for each, _ in counts)
        row.bytes = round(scale * sum(calls * (each.read + each.written) for each, calls in counts))
        if counts[0][0].flops is not None:
            row.flops = round(scale * sum(calls * (each.flops or 0) for each, calls in counts))
    work = work_by_node(step, usual)
    whole, by_line = sum(work.values()), defaultdict[Line, float](float)
    for node, each in work.items():
        line = Line.of(node.origin) if node.origin.line else NO_LINE
        key = (line, name_of(node))
        row.fractions[key] = row.fractions.get(key, 0) + each / whole
        by_line[line] += each
    row.fractions = row.fractions or {(NO_LINE, "copy"): 1}
    row.lines = sorted((line for line in by_line if line is not NO_LINE), key=lambda line: -by_line[line])


def _add_up(branch: _Tree) -> None:
    branch.row.seconds, branch.row.own_seconds = sum(child.row.seconds for child in branch.children), 0


def _share_out(loop: _Tree) -> None:
    """What the timed steps leave of a loop's time goes to the untimed ones, by their estimated work."""
    own = list(loop.descendants(into_timed=False))
    timed = sum(child.row.seconds for child in loop.children)
    if timed > loop.row.seconds:  # samples can add up to more than the whole
        for inner in loop.descendants():
            inner.row.seconds *= loop.row.seconds / timed
            inner.row.own_seconds *= loop.row.seconds / timed
    rest = max(loop.row.seconds - timed, 0)
    untimed = [(x.row, x.row.calls * _work(x.reading)) for x in own if x.row.is_estimated]
    work = sum(each for _, each in untimed)
    for row, each in untimed if work else ():
        row.seconds = row.own_seconds = rest * each / work
    loop.row.own_seconds = 0 if work else rest
    for branch in (x for x in reversed(own) if x.reading.blocks and not x.is_timed):
        _add_up(branch)


def _work(reading: Reading) -> int:
    assert not isinstance(reading.step, Transfer)
    return sum(ix.estimate(nest.work) for nest in nests_of(reading.step))


def totals(rows: Sequence[KernelRow], name: Callable[[KernelRow, Line, str], Hashable]) -> list[Total]:
    """`name(row, line, operation)` says what a part of a kernel's time counts towards."""
    seconds: dict[Hashable, float] = defaultdict(float)
    kernels: Counter[Hashable] = Counter()
    for row in (row for row in rows if row.calls and (row.own_seconds or row.kind not in ("loop", "branch"))):
        names = [name(row, *key) for key in row.fractions]
        kernels.update(set(names))
        for each, fraction in zip(names, row.fractions.values(), strict=True):
            seconds[each] += fraction * row.own_seconds
    whole = sum(seconds.values()) or 1
    return sorted((Total(x, t, t / whole, kernels[x]) for x, t in seconds.items()), key=lambda total: -total.seconds)
