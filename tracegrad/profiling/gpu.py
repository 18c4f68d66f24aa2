"""Times a GPU's launches, library calls and transfers by events on their stream."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from tracegrad.codegen_ptx.plan import Launch, Plan, Routine
from tracegrad.configuration import config
from tracegrad.cuda.array import DeviceArray
from tracegrad.cuda.devices import Device
from tracegrad.cuda.streams import Event, Stream
from tracegrad.ir import Graph
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import HostCall, LibraryCall, Product, Step, all_steps, sizes_of
from tracegrad.passes.running import CompileOptions
from tracegrad.profiling import readings
from tracegrad.profiling.effects import Effects
from tracegrad.profiling.readings import Memory, Reading, Span, Transfer
from tracegrad.runtime.gpu.executable import GpuExecutable
from tracegrad.runtime.gpu.journal import Journal
from tracegrad.runtime.gpu.layout import Stage
from tracegrad.runtime.gpu.program import Program
from tracegrad.runtime.gpu.steps import Run

_FIRST_CALLS = 32  # of a step, which are all timed
_LATER_CALLS_PER_SAMPLE = 7
_DOWN, _UP = "to the host", "to the GPU"


class GpuBuilds(GpuExecutable):
    """The host walks a plan, so one build serves: it is measured once there is a `log`."""

    def __init__(self, graph: Graph, device: Device, options: CompileOptions, effects: Effects) -> None:
        self._sources: dict[Any, Step] = {}
        self._effects, self.program = effects, self
        self.log: _Log | None = None
        self.sent = Journal()  # only the first run sends messages, since ranks may make different numbers of runs
        super().__init__(graph, device, options)

    def ordinary(self) -> GpuBuilds:
        return self

    def instrumented(self) -> GpuBuilds:
        self.reset()
        return self

    def reset(self) -> None:
        self.log = _Log(self._device.stream, self._sources)

    def read(self) -> readings.Run:
        assert self.log
        return self.log.read()

    def _load(self, plan: Plan, cudnn: str) -> Program:
        for call in (step for step in all_steps(plan.steps) if type(step) is HostCall):
            self._sources[call], call.node = dataclasses.replace(call), self._effects.once(call.node)
        return _Program(self, plan, self._device, cudnn)


class _Program(Program):
    def __init__(self, builds: GpuBuilds, plan: Plan, device: Device, cudnn: str) -> None:
        super().__init__(plan, device, cudnn, title=None)
        self._builds = builds

    def __call__(self, arrays: Sequence[Any], journal: Journal | None = None) -> list[DeviceArray]:
        if not (log := self._builds.log):
            return super().__call__(arrays, journal)
        self._replays = None  # a graph cannot record events
        arena = self._layout.arena_bytes + self.library_calls.prepare(config.allow_tf32).workspace_bytes
        results = sum(x.bytes for x in self._fixed.buffers if isinstance(x.bytes, int))
        log.begin(self._layout.stages, Memory(arena, 0, results), arrays)
        return super().__call__(arrays, journal)

    def _sent_so_far(self, journal: Journal | None) -> Journal:
        self._builds.sent.rewind()
        return self._builds.sent

    def _new_run(self, *parts: Any) -> Run:
        log = self._builds.log
        return _TimedRun(log, *parts) if log else Run(*parts)


@dataclasses.dataclass
class _Notes:
    """Of a step of the plan, or of one of its transfers."""

    calls: int = 0
    timed_calls: int = 0
    bytes: int = 0
    allocated: int = 0
    sizes: Counter[tuple[int, ...]] = dataclasses.field(default_factory=Counter)
    events: list[tuple[str, Event, Event]] = dataclasses.field(default_factory=list)
    shown_events: int = 0

    @property
    def is_timing(self) -> bool:
        return self.calls <= _FIRST_CALLS or self.calls % _LATER_CALLS_PER_SAMPLE == 0

    def count(self) -> None:
        self.calls += 1
        self.timed_calls += self.is_timing


class _Log:
    """One run."""

    def __init__(self, stream: Stream, sources: dict[Any, Step]) -> None:
        self.stream, self.sources = stream, sources
        firsts = {source: step for step, source in reversed(sources.items())}
        self._sizes = {step: sizes_of(source) for source, step in firsts.items()}

    def sizes_to_read(self, step: Any) -> list[Buffer]:
        """Of several launches that make one kernel, the first notes the sizes."""
        return self._sizes.get(step, [])

    def begin(self, stages: list[Stage], memory: Memory, arrays: Sequence[Any]) -> None:
        self.notes: dict[Hashable, _Notes] = defaultdict(_Notes)
        self._stages, self._memory = stages, memory
        self._sent = [array.nbytes for array in arrays if type(array) is not DeviceArray]
        self._zero = self.stream.record(timing=True)

    def end_of_arguments(self) -> None:
        if self._sent:
            events = [("", self._zero, self.stream.record(timing=True))]
            self.notes[_UP] = _Notes(1, 1, sum(self._sent), events=events, shown_events=1)

    @contextmanager
    def timing(self, notes: _Notes, name: str = "") -> Iterator[None]:
        start = self.stream.record(timing=True) if notes.is_timing else None
        yield
        if start:
            notes.events.append((name, start, self.stream.record(timing=True)))
            notes.shown_events += notes.calls <= _FIRST_CALLS

    def read(self) -> readings.Run:
        sent = [self._reading(Transfer(f"of the arguments {_UP}", sum(self._sent)), [_UP])] if self._sent else []
        allocated = max((notes.allocated for notes in self.notes.values()), default=0)
        return readings.Run([*sent, *self._block(self._stages, 0)], self._memory._replace(allocated=allocated))

    def _block(self, stages: Sequence[Stage], in_arena: int) -> list[Reading]:
        found = []
        for source, group in itertools.groupby(stages, lambda stage: self.sources[stage.step]):
            parts = list(group)
            reading = self._reading(source, [part.step for part in parts])
            for step, born, dead, blocks, _ in parts:
                in_arena += _fixed_bytes(born)
                reading.live_bytes = max(reading.live_bytes, in_arena + self.notes[step].allocated)
                reading.blocks += [self._block(block, in_arena) for block in blocks]
                in_arena -= _fixed_bytes(dead)
            if type(step) is HostCall:
                down, up = (self._transfer(step, way) for way in (_DOWN, _UP))
                found += [*down, reading, *up]
            else:
                found.append(reading)
        return found

    def _transfer(self, call: HostCall, way: str) -> list[Reading]:
        transfer = Transfer(way, self.notes[call, way].bytes, call.node.origin)
        return [self._reading(transfer, [(call, way)])] if (call.operands if way == _DOWN else call.results) else []

    def _reading(self, source: Step | Transfer, keys: Sequence[Hashable]) -> Reading:
        first = self.notes[keys[0]]
        reading, seconds = Reading(source, first.calls, sizes=first.sizes), 0.0
        for notes in (self.notes[key] for key in keys):
            for number, (name, start, end) in enumerate(notes.events):
                sample = end.seconds_since(start)
                seconds += (weighted := sample * notes.calls / notes.timed_calls)
                if name:
                    reading.launches[name] = reading.launches.get(name, 0) + weighted
                if number < notes.shown_events:
                    reading.spans.append(Span(start.seconds_since(self._zero), sample, name))
        reading.seconds = seconds
        return reading


def _fixed_bytes(buffers: Sequence[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers if isinstance(buffer.bytes, int))


class _TimedRun(Run):
    def __init__(self, log: _Log, *parts: Any) -> None:
        super().__init__(*parts)
        self._log = log
        log.end_of_arguments()

    def _step(self, step: Any, blocks: Sequence[Sequence[Stage]]) -> None:
        memory, notes = self._memory, self._log.notes[step]
        self._notes = notes
        notes.count()
        notes.sizes[tuple(map(memory.read, self._log.sizes_to_read(step)))] += 1
        if isinstance(step, Launch | Routine) or type(step) is HostCall:  # these time their parts
            super()._step(step, blocks)
        else:
            name = "cuBLAS" if isinstance(step, Product) else "cuDNN" if type(step) is LibraryCall else ""
            with self._log.timing(notes, name):
                super()._step(step, blocks)
        notes.allocated = max(notes.allocated, sum(block.nbytes for block in memory.blocks.values()))

    def _launch(self, launch: Launch) -> None:
        with self._log.timing(self._notes, launch.name):
            super()._launch(launch)

    def _call_host(self, call: HostCall, operands: list[np.ndarray]) -> Sequence[np.ndarray]:
        with self._log.timing(self._notes):
            return super()._call_host(call, operands)

    def _download(self, call: HostCall) -> list[np.ndarray]:
        with self._transferring(call, _DOWN, call.operands):
            return super()._download(call)

    def _upload(self, call: HostCall, results: Sequence[np.ndarray]) -> None:
        with self._transferring(call, _UP, call.results):
            super()._upload(call, results)

    def _transferring(self, call: HostCall, way: str, buffers: Sequence[Buffer]) -> AbstractContextManager[None]:
        notes = self._log.notes[call, way]
        notes.count()
        notes.bytes += sum(self._memory.integer(buffer.bytes) for buffer in buffers)
        return self._log.timing(notes)
