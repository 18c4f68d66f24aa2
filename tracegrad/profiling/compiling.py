"""Times the stages of a compilation."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tracegrad.profiling.readings import Span


class StageRow(NamedTuple):
    """A stage, with the names of those around it in its `path`. Its time includes the stages inside it."""

    path: tuple[str, ...]
    calls: int
    seconds: float
    share: float

    @property
    def name(self) -> str:
        return self.path[-1]


class Stopwatch:
    """An observer of stages. The outermost is the whole compilation, and has no row."""

    def __init__(self) -> None:
        self.spans: list[tuple[tuple[str, ...], Span]] = []
        self._open: tuple[str, ...] = ()

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        outer, start = self._open, time.perf_counter()
        self._open = (*outer, name)
        try:
            yield
        finally:
            self.spans.append((self._open, Span(start, time.perf_counter() - start)))
            self._open = outer

    @property
    def seconds(self) -> float:
        return sum(span.seconds for path, span in self.spans if len(path) == 1)

    def rows(self) -> list[StageRow]:
        """In the order that they first began, each after the one around it."""
        calls: Counter[tuple[str, ...]] = Counter()
        seconds: dict[tuple[str, ...], float] = {}
        for (_, *path), span in sorted(self.spans, key=lambda pair: (pair[1].start, len(pair[0]))):
            if key := tuple(path):
                calls[key] += 1
                seconds[key] = seconds.get(key, 0) + span.seconds
        whole = self.seconds
        calls["other",] += 1
        seconds["other",] = whole - sum(each for path, each in seconds.items() if len(path) == 1)
        order = {path: i for i, path in enumerate(seconds)}
        paths = sorted(seconds, key=lambda path: [order[path[: i + 1]] for i in range(len(path))])
        return [StageRow(path, calls[path], seconds[path], seconds[path] / whole) for path in paths]
