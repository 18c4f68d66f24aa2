"""What an instrumented program tells of one run, on any device."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tracegrad.ir import Origin
from tracegrad.loops.steps import Step


class Transfer(NamedTuple):
    """A copy between the host and a GPU."""

    description: str
    bytes: int  # over all calls
    origin: Origin | None = None


class Span(NamedTuple):
    start: float  # in seconds, from any moment that is the same through a run
    seconds: float
    launch: str = ""


@dataclass
class Reading:
    """Of one step, over all its calls. `sizes` counts the calls by the values of `sizes_of(step)`."""

    step: Step | Transfer
    calls: int = 0
    seconds: float | None = None  # None where it was not timed
    sizes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    live_bytes: int = 0
    spans: list[Span] = field(default_factory=list)  # of the first calls
    blocks: list[list[Reading]] = field(default_factory=list)
    launches: dict[str, float] = field(default_factory=dict)


class Memory(NamedTuple):
    """The bytes that a call needs besides its arguments."""

    arena: int  # for temporaries of a fixed size
    allocated: int  # the most at once, for arrays whose size shows only at run time
    results: int

    @property
    def peak(self) -> int:
        return self.arena + self.allocated + self.results


class Run(NamedTuple):
    readings: list[Reading]
    memory: Memory


class Instrument(Protocol):
    program: Any  # takes the place of the ordinary executable

    def reset(self) -> None: ...

    def read(self) -> Run: ...


class Builds(Protocol):
    """Of one graph, for one device. Neither comes from the disk cache."""

    def ordinary(self) -> Any: ...

    def instrumented(self) -> Instrument: ...
