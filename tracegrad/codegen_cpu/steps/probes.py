"""Writes a program that also times and counts its own steps, into an array that is its last constant."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

import numpy as np

from tracegrad.codegen_cpu import allocator
from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.steps.blocks import Part, ProgramWriter
from tracegrad.codegen_cpu.steps.placement import Placement
from tracegrad.ir.dtypes import INT64
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Function, Module, Reg, Variable
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Branch, Kernel, LoopProgram, Repeat, Step, all_steps, blocks_of, sizes_of

FIRST_CALLS = 32  # of a step, which are all timed, and keep their start and end
_TOO_SHORT = 20 * WORK_PER_NANOSECOND  # for a clock that takes about as long to read
_BETWEEN_SAMPLES = 4000  # nanoseconds of one step's calls
_MOST_SKIPPED = 60
_CALIBRATIONS = 8


class Totals(Words):
    CLOCK = 0  # nanoseconds to read it
    ALLOCATED = 1
    MOST_ALLOCATED = 2
    RESULTS = 3  # bytes that the caller allocated


class Probe(Words):
    """A step's words. A short step in a loop is timed only now and then, and each sample stands for several calls."""

    CALLS = 0
    SAMPLES = 1
    NANOSECONDS = 2  # of all calls up to the last sample
    LATEST = 3  # the last sample
    UNTIMED = 4  # calls since then
    TO_SKIP = 5
    STARTED = 6  # 0 in a call that is not timed
    MOST_ALLOCATED = 7
    SIZES = 8  # points at a row of run-time sizes for each call
    ROWS = 9  # that there is room for
    TIMES = 10  # from here on, the start and end of the first calls


class _CountingPlacement(Placement):
    totals: Reg

    def allocate(self, itemsize: int, dims: Sequence[Reg | int]) -> Reg:
        memory = super().allocate(itemsize, dims)
        _raise_to(Totals.MOST_ALLOCATED, self.totals, _add(Totals.ALLOCATED, self.totals, _block_bytes(memory)))
        return memory

    def free(self, memory: Reg) -> None:
        _add(Totals.ALLOCATED, self.totals, 0 - _block_bytes(memory))
        super().free(memory)


class ProbedWriter(ProgramWriter):
    """Each step has a `Probe` at its offset in `words`. A branch and a tiny kernel in a loop are only counted."""

    placement = _CountingPlacement
    memory: _CountingPlacement
    spreads_loops = False  # a step has one probe, which threads would share

    def __init__(self, fn: Function, machine: Machine, loops: LoopProgram) -> None:
        loops_of_program = (step for step in all_steps(loops.steps) if isinstance(step, Repeat))
        repeated = {step for loop in loops_of_program for step in all_steps(loop.body)}
        self.offsets: dict[Step, int] = {}
        end = len(Totals)
        for step in all_steps(loops.steps):
            self.offsets[step], end = end, end + Probe.TIMES + 2 * (FIRST_CALLS if step in repeated else 1)
        self.timed = {x for x in self.offsets if not (isinstance(x, Branch) or (x in repeated and _is_tiny(x)))}
        self.arena_in_use: dict[Step, int] = {}
        self.words = np.zeros(end, INT64)
        loops.constants.append(Buffer(INT64, (end,), self.words))
        super().__init__(fn, machine, loops)

        _define_helpers(fn.module)
        self._totals = self.memory.totals = self.memory.address(loops.constants[-1])
        # One register a block, so that counting costs a tiny loop next to nothing.
        blocks = [loops.steps, *(block for step in self.offsets for block in blocks_of(step))]
        self._counters: dict[Step, Variable] = {}
        for block in blocks:
            if untimed := [step for step in block if step not in self.timed]:
                self._counters.update(dict.fromkeys(untimed, fn.variable(I64, 0)))

    def _probe(self, step: Step) -> Reg:
        return self._totals.offset(self.offsets[step], I64)

    def block(self, steps: Sequence[Step], kept: Iterable[Buffer] = ()) -> None:
        if counter := next((self._counters[step] for step in steps if step in self._counters), None):
            counter.set(counter.get() + 1)
        super().block(steps, kept)

    def run(self, part: Part) -> None:
        step = part.step
        self.arena_in_use[step] = max(self.arena_in_use.get(step, 0), self.memory.arena.in_use)
        if step not in self.timed:
            super().run(part)
            return
        with self.unless_copying_onto_itself(step):
            if part.is_first:
                self._note_sizes(step)
                self.fn.call("probe_start", VOID, self._probe(step))
            super().run(part)
            if part.is_last:
                self.fn.call("probe_stop", VOID, self._probe(step), self._totals)

    def _note_sizes(self, step: Step) -> None:
        if sizes := sizes_of(step):
            probe = self._probe(step)
            call = Probe.CALLS.load(probe)
            with self.fn.when(call < Probe.ROWS.load(probe)):
                row = Probe.SIZES.load(probe, PTR).offset(call * len(sizes), I64)
                self.put_words(row, [self.memory.integer(ix.of(ix.Size(size))) for size in sizes])

    def finish(self) -> None:
        fn, memory, loops = self.fn, self.memory, self.loops
        for step, counter in self._counters.items():
            Probe.CALLS.store(self._probe(step), counter.get())
        for position, output in enumerate(loops.outputs):
            if output not in memory.allocated:
                size = fn.coerce(memory.measure(output.bytes), I64)
                for old in (loops.inputs[i] for i, j, _ in self.overwritable if j == position):
                    size = fn.select(memory.address(old) == memory.address(output), 0, size)
                _add(Totals.RESULTS, self._totals, size)
        Totals.CLOCK.store(self._totals, fn.call("probe_calibrate", I64))
        super().finish()


def _is_tiny(step: Step) -> bool:
    if not isinstance(step, Kernel) or sizes_of(step):
        return False
    # A nest with no loops has a whole register for each number.
    return sum(ix.estimate(nest.work) * (1 if nest.variables else 8) for nest in step.nests) < _TOO_SHORT


def _block_bytes(memory: Reg) -> Reg:
    return allocator.Header.BYTES.load(memory.offset(-allocator.ALIGNMENT))


def _add(word: Words, record: Reg, amount: Reg | int) -> Reg:
    total = word.load(record) + amount
    word.store(record, total)
    return total


def _raise_to(word: Words, record: Reg, value: Reg) -> None:
    word.store(record, record.fn.maximum(word.load(record), value))


def _define_helpers(module: Module) -> None:
    with module.function("probe_now", I64, ()) as fn:
        moment = fn.stack(I64, 2, align=None)
        fn.call("clock_gettime", I32, fn.const(I32, time.CLOCK_MONOTONIC), moment)
        fn.ret(fn.load(I64, moment) * 1_000_000_000 + fn.load(I64, moment.offset(1, I64)))

    with module.function("probe_calibrate", I64, ()) as fn:
        least = fn.variable(I64, 1 << 60)
        with fn.loop(0, _CALIBRATIONS):
            start = fn.call("probe_now", I64)
            least.set(fn.minimum(least.get(), fn.call("probe_now", I64) - start))
        fn.ret(least.get())

    with module.function("probe_start", VOID, (PTR,)) as fn:
        (probe,) = fn.args
        with fn.when(Probe.UNTIMED.load(probe) >= Probe.TO_SKIP.load(probe)):
            Probe.STARTED.store(probe, fn.call("probe_now", I64))

    with module.function("probe_stop", VOID, (PTR, PTR)) as fn:
        probe, totals = fn.args
        start, end = Probe.STARTED.load(probe), fn.variable(I64, 0)
        with fn.when(start != 0):
            end.set(fn.call("probe_now", I64))
        calls, stands_for = _add(Probe.CALLS, probe, 1), _add(Probe.UNTIMED, probe, 1)
        _raise_to(Probe.MOST_ALLOCATED, probe, Totals.ALLOCATED.load(totals))
        with fn.when(start != 0):
            sample = end.get() - start
            _add(Probe.SAMPLES, probe, 1)
            _add(Probe.NANOSECONDS, probe, sample * stands_for)
            Probe.LATEST.store(probe, sample)
            Probe.STARTED.store(probe, 0)
            Probe.UNTIMED.store(probe, 0)
            skipped = fn.minimum(_BETWEEN_SAMPLES // fn.maximum(sample, 1), _MOST_SKIPPED)
            Probe.TO_SKIP.store(probe, fn.select(calls < FIRST_CALLS, 0, skipped))
            with fn.when(calls <= FIRST_CALLS):
                times = Probe.TIMES.address(probe).offset(2 * (calls - 1), I64)
                fn.store(start, times)
                fn.store(end.get(), times.offset(1, I64))
