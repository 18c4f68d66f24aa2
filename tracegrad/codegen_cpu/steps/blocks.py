"""Writes the body of a program: its steps in order, with the branches and loops among them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.kernels.schedule import Schedule, schedule
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.steps.calls import write_call
from tracegrad.codegen_cpu.steps.forecast import foreseen_outputs, is_foreseen
from tracegrad.codegen_cpu.steps.placement import Placement
from tracegrad.codegen_cpu.steps.products import room_for_packing, write_product
from tracegrad.codegen_cpu.steps.repeat import write_repeat
from tracegrad.codegen_cpu.steps.writer import WORK_PER_STEP, Writer, needs_of
from tracegrad.errors import GuardError
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.in_place import only_copies, overwritable
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I64, VOID, Function, Reg
from tracegrad.loops.nest import size_buffers
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Branch, Kernel, LoopProgram, Product, Repeat, Step, all_steps

_UNKNOWN_STEPS = 1 << 24  # enough that the caller treats the call as a long one
_WORK_BETWEEN_POLLS = 10_000 * WORK_PER_NANOSECOND


class Part(NamedTuple):
    """A step runs in parts: first itself, with any followers, and then each kernel that combines partial results."""

    step: Step
    plans: list[Schedule]
    needs: list[Buffer]
    is_first: bool
    is_last: bool


def _parts(step: Step) -> list[Part]:
    if isinstance(step, Kernel):
        own, scheduled = None, [schedule(step)]
    elif isinstance(step, Product):
        own, scheduled = step, [schedule(kernel) for kernel, _ in step.followers]
    else:
        return [Part(step, [], needs_of(step), True, True)]
    firsts, folds = [plans[0] for plans in scheduled], [fold for plans in scheduled for fold in plans[1:]]
    rest = (Part(step, [fold], needs_of(None, fold), False, fold is folds[-1]) for fold in folds)
    return [Part(step, firsts, needs_of(own, *firsts), True, not folds), *rest]


class ProgramWriter(Writer):
    placement = Placement
    spreads_loops = True

    def __init__(self, fn: Function, machine: Machine, loops: LoopProgram) -> None:
        self.loops, self.overwritable = loops, overwritable(loops)
        self.work_to_last_guard: Integer = 0
        first_output = len(loops.inputs) + len(loops.constants)
        self._outputs = list(enumerate(zip(loops.outputs, loops.output_shapes, strict=True), first_output))
        slots = {buffer: slot for slot, buffer in enumerate([*loops.inputs, *loops.constants])}
        slots |= {buffer: slot for slot, (buffer, shape) in self._outputs if not size_buffers(shape)}
        given = {loops.outputs[i]: first_output + i for i in foreseen_outputs(loops)}
        super().__init__(self.placement(fn, slots, given), machine)

    def write(self) -> None:
        memory = self.memory
        sized = [(slot, buffer, shape) for slot, (buffer, shape) in self._outputs if buffer not in memory]
        self.block(self.loops.steps, kept=[x for _, buffer, shape in sized for x in (*size_buffers(shape), buffer)])
        for slot, buffer, shape in sized:
            memory.place([buffer])  # an empty output has no step
            self.put_words(memory.slot(slot), [memory.address(buffer), *map(memory.integer, shape)])
        self.finish()

    def finish(self) -> None:
        self.fn.ret(Status.OK)

    def block(self, steps: Sequence[Step], kept: Iterable[Buffer] = ()) -> None:
        planned = [part for step in steps for part in _parts(step)]
        last_need = {buffer: i for i, part in enumerate(planned) for buffer in part.needs if buffer not in self.memory}
        for buffer in kept:
            last_need.pop(buffer, None)
        for i, part in enumerate(planned):
            checks, work = len(self.target.checks), self.work
            self._place(part)
            self.run(part)
            if self.has_messages and ix.estimate(self.work - work) > _WORK_BETWEEN_POLLS:
                self.fn.call("tg_ranks_progress", VOID)  # MPI moves a message on only while it is being called
            if any(issubclass(node.params["error"], GuardError) for node in self.target.checks[checks:]):
                self.work_to_last_guard = self.work
            self.memory.release(buffer for buffer in part.needs if last_need.get(buffer) == i)

    def _place(self, part: Part) -> None:
        step = part.step
        growing = {y.whole for y in step.writes} if isinstance(step, Repeat) and step.stop else set()
        for plan in (plan for plan in part.plans if plan.cuts):
            self._decide_cuts(plan)
        self.memory.place((buffer for buffer in part.needs if buffer not in growing), self.target.repeated)

    def run(self, part: Part) -> None:
        step = part.step
        if isinstance(step, Kernel) or not part.is_first:
            self._commit_if_overwriting(step)
            with self.unless_copying_onto_itself(step):
                self.kernel(part.plans[0], part.needs)
        elif isinstance(step, Product):
            write_product(self, step, part.plans)
        elif isinstance(step, Branch):
            self._branch(step, 0)
        elif isinstance(step, Repeat) and self._suits_threads(step):
            from tracegrad.codegen_cpu.steps.spread import write_spread

            self.work += write_spread(self, step, partial(self._some_steps, step))
        elif isinstance(step, Repeat):
            self._repeat(step)
        else:
            write_call(self, step)

    def _decide_cuts(self, plan: Schedule) -> None:
        self.memory.place(plan.cuts, in_registers=True)
        for buffer, number in zip(plan.cuts, plan.demand.cuts(self.memory.measure), strict=True):
            self.put_words(self.memory.address(buffer), [number])

    def _commit_if_overwriting(self, step: Step) -> None:
        """Once an input is being overwritten, the call must run to its end."""
        for old, new, first_writer in self.overwritable:
            if first_writer is step:
                address = self.memory.address
                with self.fn.when(address(self.loops.inputs[old]) == address(self.loops.outputs[new])):
                    Context.INTERRUPT.store(self.context, 0)

    def unless_copying_onto_itself(self, step: Step) -> AbstractContextManager[None]:
        """So that writing a few rows of a shared variable or a donated argument costs those rows."""
        for i, j, first_writer in self.overwritable:
            old, new = self.loops.inputs[i], self.loops.outputs[j]
            if first_writer is step and only_copies(step, old, new):
                return self.fn.when(self.memory.address(old) != self.memory.address(new))
        return nullcontext()

    def _branch(self, branch: Branch, first: int) -> None:
        if first == len(branch.blocks) - 1:
            self.block(branch.blocks[first])
            return
        chosen = self.fn.load(I64, self.memory.address(branch.index)) <= first
        self.fn.choose(chosen, lambda: self.block(branch.blocks[first]), lambda: self._branch(branch, first + 1))

    def _suits_threads(self, loop: Repeat) -> bool:
        if loop.carries or self.target.is_spread or not self.spreads_loops:
            return False
        from tracegrad.codegen_cpu.steps.spread import suits_threads

        return suits_threads(loop, self.memory)

    def _some_steps(self, loop: Repeat, fn: Function, shared: list[Buffer], start: Reg, stop: Reg) -> Writer:
        inner = ProgramWriter(fn, self.target.machine, LoopProgram(shared, [], [], [], [loop], self.loops.foreseen))
        inner.target = self.target._replace(is_spread=True)
        inner._repeat(loop, (start, stop))
        inner.finish()
        return inner

    def _repeat(self, loop: Repeat, span: tuple[Reg, Reg] | None = None) -> None:
        packed = [buffer for step in all_steps(loop.body) if (buffer := room_for_packing(self, step, loop))]
        self.memory.place(packed)
        for buffer in packed:
            self.put_words(self.memory.address(buffer), [0])
        outer_target, outer_work = self.target, self.work
        self.target, self.work = self.target._replace(repeated=True), WORK_PER_STEP
        write_repeat(self.memory, loop, lambda: self.block(loop.body), span, self.target.is_spread)
        steps = loop.length if is_foreseen(self.loops, loop.length) else _UNKNOWN_STEPS
        self.target, self.work = outer_target, outer_work + steps * self.work
        self.memory.release(packed)
