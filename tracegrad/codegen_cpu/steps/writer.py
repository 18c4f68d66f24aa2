"""What the writers of a program's steps share: its memory, its records of arguments, and the call of a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.codegen_cpu import polling
from tracegrad.codegen_cpu.abi import Status
from tracegrad.codegen_cpu.kernels.frame import Frame, Target
from tracegrad.codegen_cpu.kernels.schedule import Schedule
from tracegrad.codegen_cpu.kernels.tasks import write_kernel, write_task
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.steps.placement import Placement
from tracegrad.ir import Node
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I32, I64, Reg
from tracegrad.loops.nest import Check
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Product, Step, buffers

# In a loop, a kernel with no more elements than this is written into the loop itself, and shares its registers.
_MOST_INLINE_ELEMENTS = 1024
WORK_PER_STEP = 2 * WORK_PER_NANOSECOND
# What a program may do in unoptimised kernels, which are several times slower: a little, and a share of the rest.
_SLOW_WORK, _WORK_PER_SLOW_WORK = 4 * WORK_PER_NANOSECOND, 2000


def needs_of(step: Step | None, *plans: Schedule) -> list[Buffer]:
    scheduled = (buffer for plan in plans for buffer in (*plan.cuts, *buffers(plan.kernel)))
    return list(dict.fromkeys([*(buffers(step) if step else ()), *scheduled]))


class Writer:
    """`work` adds up what the steps so far are estimated to cost."""

    def __init__(self, memory: Placement, machine: Machine) -> None:
        self.fn, self.context, self.memory = memory.fn, memory.context, memory
        self.target = Target(machine, checks=[])
        self.work: Integer = 0
        self._slow_work = 0
        self.host_calls: list[Node] = []
        self.has_messages = False  # that may be in flight
        self.sends_by_python = False  # so that a profile can send each message once
        self.packed: dict[Product, Buffer] = {}

    def put_words(self, record: Reg, words: Sequence[Reg | int]) -> Reg:
        for i, word in enumerate(words):
            self.fn.store(word if isinstance(word, Reg) else self.fn.const(I64, word), record.offset(i, I64))
        return record

    def record(self, words: Sequence[Reg | int]) -> Reg:
        return self.put_words(self.fn.stack(I64, max(1, len(words)), align=8), words)

    def return_on_failure(self, status: Reg) -> None:
        with self.fn.when(status != Status.OK, unlikely=True):
            self.fn.ret(status)

    def _can_be_slow(self, work: Integer) -> bool:
        """Whether a kernel is so small a share of the call that only the time to compile it counts."""
        if self.target.repeated or not isinstance(work, int):
            return False
        allowed = _SLOW_WORK + (self.work // _WORK_PER_SLOW_WORK if isinstance(self.work, int) else 0)
        fits = self._slow_work + work <= allowed
        self._slow_work += work if fits else 0
        return fits

    def kernel(self, plan: Schedule, arguments: Sequence[Buffer]) -> None:
        fn, nests = self.fn, plan.kernel.nests
        addresses = {buffer: self.memory.address(buffer) for buffer in arguments}
        work: Integer = sum(nest.work for nest in nests)
        self.work += work
        is_tiny = plan.tasks == 1 and sum(ix.estimate(nest.elements) for nest in nests) <= _MOST_INLINE_ELEMENTS
        if not nests or (self.target.repeated and is_tiny):
            write_task(Frame(fn, self.target, addresses), plan, fn.const(I64, 0))
            return
        name = write_kernel(fn.module, self.target, plan, arguments, optimized=not self._can_be_slow(work))
        record = self.record([*addresses.values()])
        if plan.tasks != 1:
            time = self.memory.measure(work) // WORK_PER_NANOSECOND
            counts = (fn.coerce(count, I64) for count in (self.memory.integer(plan.tasks), time))
            self.return_on_failure(fn.call("tg_parallel", I32, self.context, fn.symbol(name), record, *counts))
            return
        status = fn.call(name, I32, self.context, record, fn.const(I64, 0))
        may_stop = polling.is_long(work + plan.demand.work)  # one of run-time size may also run out of memory
        if may_stop or any(isinstance(statement, Check) for nest in nests for statement in nest.statements):
            self.return_on_failure(status)
