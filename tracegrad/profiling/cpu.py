"""Builds a program with probes, and reads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tracegrad.codegen_cpu.generate import NewWriter, generate
from tracegrad.codegen_cpu.machine import host
from tracegrad.codegen_cpu.steps.blocks import ProgramWriter
from tracegrad.codegen_cpu.steps.probes import FIRST_CALLS, Probe, ProbedWriter, Totals
from tracegrad.cuda.devices import Device
from tracegrad.ir import Graph
from tracegrad.ir.dtypes import INT64
from tracegrad.loops.steps import Step, all_steps, blocks_of, sizes_of
from tracegrad.passes.running import CompileOptions
from tracegrad.profiling.effects import Effects
from tracegrad.profiling.readings import Memory, Reading, Run, Span
from tracegrad.runtime.executable import load, packed
from tracegrad.runtime.pipeline import optimize
from tracegrad.runtime.residence import by_way_of_host

_MOST_ROWS = 1 << 20  # of sizes, for one step; later calls are taken to be like those


class CpuBuilds:
    """A function that uses lists runs on the CPU, even if its arrays are on a `device`."""

    def __init__(self, graph: Graph, device: Device | None, options: CompileOptions, effects: Effects) -> None:
        self._graph, self._device, self._options, self._effects = graph, device, options, effects
        self._optimized = optimize(packed(graph), options)

    def ordinary(self) -> Any:
        return self._build(ProgramWriter)

    def instrumented(self) -> CpuInstrument:
        return CpuInstrument(self._build)

    def _build(self, new_writer: NewWriter) -> Any:
        def replayable(*arguments: Any) -> Any:
            writer = new_writer(*arguments)
            writer.sends_by_python = True
            return writer

        program = generate(self._optimized, host(), self._options, replayable)
        executable = load(self._graph, replace(program, host_calls=[*map(self._effects.once, program.host_calls)]))
        return by_way_of_host(executable, self._device) if self._device else executable


class CpuInstrument:
    def __init__(self, build: Callable[[NewWriter], Any]) -> None:
        self.program = build(self._new_writer)
        dynamic = {step: len(sizes) for step in self._writer.offsets if (sizes := sizes_of(step))}
        self._sizes = {step: np.zeros((1, count), INT64) for step, count in dynamic.items()}

    def _new_writer(self, *arguments: Any) -> ProbedWriter:
        self._writer = ProbedWriter(*arguments)
        return self._writer

    def _probe(self, step: Step) -> np.ndarray:
        return self._writer.words[self._writer.offsets[step] :]

    def reset(self) -> None:
        """Makes room for the sizes of as many calls as the last run made."""
        for step, rows in self._sizes.items():
            if (calls := min(self._probe(step)[Probe.CALLS], _MOST_ROWS)) > len(rows):
                self._sizes[step] = np.zeros((calls, rows.shape[1]), INT64)
        self._writer.words.fill(0)
        for step, rows in self._sizes.items():
            self._probe(step)[[Probe.SIZES, Probe.ROWS]] = rows.ctypes.data, len(rows)

    def read(self) -> Run:
        writer, words = self._writer, self._writer.words
        memory = Memory(writer.memory.arena.size, int(words[Totals.MOST_ALLOCATED]), int(words[Totals.RESULTS]))
        return Run(self._block(writer.loops.steps, 0), memory)

    def _block(self, steps: Sequence[Step], allocated: int) -> list[Reading]:
        return [self._reading(step, allocated) for step in steps]

    def _reading(self, step: Step, allocated_around: int) -> Reading:
        writer, probe = self._writer, self._probe(step)
        words, is_timed = probe[: Probe.TIMES].tolist(), step in writer.timed
        calls, allocated = words[Probe.CALLS], words[Probe.MOST_ALLOCATED] if is_timed else allocated_around
        reading = Reading(step, calls, live_bytes=writer.arena_in_use[step] + allocated)
        reading.blocks = [self._block(block, allocated) for block in blocks_of(step)]
        rows = self._sizes.get(step)
        reading.sizes = Counter({(): calls} if rows is None else map(tuple, rows[:calls].tolist()))
        if is_timed:
            inner = (x for block in blocks_of(step) for x in all_steps(block))
            # A sample takes in one reading of the clock, and both of each sample inside it.
            clock_reads = calls + 2 * sum(int(self._probe(x)[Probe.SAMPLES]) for x in inner)
            nanoseconds = words[Probe.NANOSECONDS] + words[Probe.UNTIMED] * words[Probe.LATEST]
            reading.seconds = max(nanoseconds - clock_reads * int(writer.words[Totals.CLOCK]), calls) * 1e-9
            times = probe[Probe.TIMES :][: 2 * min(calls, FIRST_CALLS)].reshape(-1, 2).tolist()
            reading.spans = [Span(start * 1e-9, (end - start) * 1e-9) for start, end in times]
        return reading
