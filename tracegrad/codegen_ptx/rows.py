"""Emits the kernel of a `Schedule`."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce

from tracegrad.codegen_ptx.body import combiner, finish, nothing_yet, write_body
from tracegrad.codegen_ptx.frame import Context, Frame, count
from tracegrad.codegen_ptx.lanes import Lanes
from tracegrad.codegen_ptx.plan import ALIGNMENT, MOST_LOOPING_BLOCKS, Launch
from tracegrad.codegen_ptx.schedule.sweeps import PART, Schedule, Sweep
from tracegrad.codegen_ptx.threads import WARP
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import divmod_unsigned, memory_type, plus, times
from tracegrad.loops.index import Var
from tracegrad.loops.llvm import Reg, Variable
from tracegrad.loops.nest import Check, Store
from tracegrad.loops.steps import Kernel, buffers

_TRIPS_IF_NARROW = 4


def write_kernel(context: Context, plan: Schedule) -> Launch:
    nests = [sweep.nest for sweep in plan.sweeps]
    used = buffers(Kernel(nests, private={*plan.registers, *plan.shared}))
    frame = Frame(context, used, nests, plan.threads)
    frame.registers = plan.registers
    frame.load_sizes(size for nest in nests for size in nest.sizes())
    _Rows(frame, plan).write()
    name, groups = frame.fn.finish(), plan.threads // plan.group
    if plan.parts is None:
        (sweep,) = plan.sweeps
        at_once = sweep.width if sweep.width > 1 or sweep.serial else _TRIPS_IF_NARROW
        return Launch(name, used, plan.threads, count(sweep.spread), plan.threads * at_once, MOST_LOOPING_BLOCKS // 8)
    if plan.blocks:
        return Launch(name, used, plan.threads, plan.blocks, 1)
    return Launch(name, used, plan.threads, plan.rows * plan.parts, groups, MOST_LOOPING_BLOCKS)


class _Rows:
    def __init__(self, frame: Frame, plan: Schedule) -> None:
        self.frame, self.fn, self.plan = frame, frame.fn, plan
        self.groups = plan.threads // plan.group
        thread, self.block, self.blocks = map(frame.as_word, (self.fn.thread, self.fn.block, self.fn.blocks))
        self.thread = thread
        # The group's number in the block, and the thread's in the group.
        self.slot: Reg | int = thread >> (plan.group.bit_length() - 1) if self.groups > 1 else 0
        self.member: Reg | int = thread & (plan.group - 1) if plan.group > 1 else 0
        # The thread's place among all that share its row, and their number.
        self.lane: Reg | int = self.member
        self.lanes: Reg | int = plan.group * (plan.parts or 1)
        self.active: Reg | None = None
        self.block_totals = {x: self._total(x) for sweep in plan.sweeps for x in sweep.by_block}
        self.column_totals = {
            sweep: [{x: self._total(x, sweep.width) for x in sweep.by_column} for _ in range(self._trips(sweep))]
            for sweep in plan.sweeps
            if sweep.by_column
        }

    def _total(self, store: Store, lanes: int = 1) -> Variable:
        start = nothing_yet(self.fn, store, lanes)
        return self.fn.variable(start.ty, start)

    def _trips(self, sweep: Sweep) -> int:
        return -(-ix.estimate(count(sweep.spread)) // (self.plan.group * sweep.width))

    def write(self) -> None:
        frame, plan = self.frame, self.plan
        for buffer in plan.shared:
            size, element = ix.estimate(buffer.size // plan.rows), memory_type(buffer.dtype)
            frame.addresses[buffer] = self.fn.shared(element, size * self.groups).offset(
                times(self.slot, size), element
            )
            frame.local[buffer] = math.gcd(size * buffer.dtype.itemsize, ALIGNMENT)
        if plan.parts is None:
            self.lane, self.lanes = self.block * plan.threads + self.thread, self.blocks * plan.threads
            self._sweep(plan.sweeps[0])
            return
        items = frame.integer(plan.rows * plan.parts)
        # All of a block's threads go round equally often, since they meet at barriers.
        with self.fn.loop(self.block * self.groups, items, self.blocks * self.groups) as first:
            item = frame.as_word(plus(first, self.slot))
            self.active = item < items if not ix.divides(self.groups, plan.rows * plan.parts) else None
            frame.row, part = divmod_unsigned(item, plan.parts) if plan.parts > 1 else (item, 0)
            self.lane = plus(times(part, plan.group), self.member)
            self._set_part(plan.rows if plan.chunked else plan.parts, frame.row if plan.chunked else part)
            for sweep, may_have_failed in zip(plan.sweeps, self._may_have_failed(), strict=True):
                self._sweep(sweep)
                if len(plan.sweeps) > 1:
                    self._meet(may_have_failed)
        self.active = None
        self._finish_across_rows()

    def _set_part(self, parts: ix.Integer, value: Reg | int) -> None:
        self.frame.set(Var(PART, parts), value)

    def _may_have_failed(self) -> list[bool]:
        """After each sweep. A warp that saw another block's failure at the start has left its share undone."""
        checks = [any(isinstance(x, Check) for x in sweep.nest.statements) for sweep in self.plan.sweeps]
        return [any(checks) if self.plan.group > WARP else checks[0], *checks[1:]]

    def _meet(self, may_have_failed: bool) -> None:
        if self.plan.group > 1:
            (self.fn.barrier if self.plan.group > WARP else self.fn.warp_barrier)()
            if may_have_failed:
                self.fn.leave_if_failed()

    def _when(self, *conditions: Reg | bool | None) -> AbstractContextManager[None]:
        remaining = [x for x in conditions if isinstance(x, Reg)]
        assert all(x is not False for x in conditions)
        return self.fn.when(reduce(operator.and_, remaining)) if remaining else nullcontext()

    def _sweep(self, sweep: Sweep) -> None:
        frame = self.frame
        totals = {**self.block_totals, **{store: self._total(store) for store in sweep.by_group}}
        with self._when(self.active):
            for scope, columns in self._spread(sweep):
                self._serial(sweep, scope, {**totals, **columns})
        if sweep.by_group:
            results = self._combined(sweep.by_group, totals, self.plan.group)
            with self._when(self.active, self.member == 0):
                frame.bind(sweep.spread, 0)
                for store, result in zip(sweep.by_group, results, strict=True):
                    finish(Lanes(frame), store, result, store not in sweep.continued)

    def _combined(self, stores: Sequence[Store], totals: dict[Store, Variable], size: int) -> list[Reg]:
        return self.fn.combine_group([totals[store].get() for store in stores], size, [*map(combiner, stores)])

    def _spread(self, sweep: Sweep) -> Iterator[tuple[Lanes, dict[Store, Variable]]]:
        """Opens each of the thread's steps along the spread axes."""
        frame, fn, width = self.frame, self.fn, sweep.width
        total = frame.integer(count(sweep.spread))
        whole = total if ix.divides(width, count(sweep.spread)) else total & -width
        first, stride = times(self.lane, width), times(self.lanes, width)
        if sweep.by_column or (isinstance(whole, int) and isinstance(stride, int) and whole <= stride):
            for trip, columns in enumerate(self.column_totals.get(sweep, [{}])):
                position = plus(first, times(stride, trip))
                is_full = isinstance(whole, int) and isinstance(stride, int) and (trip + 1) * stride <= whole
                with self._when(is_full or position < whole):
                    yield self._step(sweep, position, width), columns
        else:
            with fn.loop(frame.as_word(first), whole, stride) as position:
                yield self._step(sweep, position, width), {}
        if whole is not total:
            with fn.loop(frame.as_word(plus(whole, self.lane)), total, self.lanes) as position:
                yield self._step(sweep, position, 1), {}

    def _step(self, sweep: Sweep, position: Reg | int, width: int) -> Lanes:
        self.frame.bind(sweep.spread, position)
        return Lanes(self.frame).inner(sweep.spread[-1].loops[-1] if width > 1 else None, width)

    def _serial(self, sweep: Sweep, scope: Lanes, totals: dict[Store, Variable]) -> None:
        own = {store: self._total(store, scope.width) for store in sweep.by_thread}
        with self._serial_loop(sweep, scope) as inner:
            write_body(inner, sweep.nest, {**totals, **own}, sweep.atomic)
        for store, total in own.items():
            finish(scope, store, total.get(), store not in sweep.continued)

    @contextmanager
    def _serial_loop(self, sweep: Sweep, scope: Lanes) -> Iterator[Lanes]:
        frame, plan = self.frame, self.plan
        if not sweep.serial:
            yield scope
            return
        moving = frozenset().union(*(axis.variables for axis in sweep.serial))
        written = {store.buffer for store in sweep.nest.stores}
        if not any(load.buffer in written for load in sweep.nest.loads):
            for scalar in sweep.nest.scalars:
                if moving.isdisjoint(scalar.variables):
                    scope.value(scalar)
        start, step = (frame.row, ix.estimate(plan.rows)) if plan.chunked else (0, 1)
        with self.fn.loop(frame.as_word(start), frame.integer(count(sweep.serial)), step) as position:
            frame.bind(sweep.serial, position)
            yield scope.inner()

    def _finish_across_rows(self) -> None:
        frame, blocks = self.frame, self.plan.blocks or 1
        for sweep in self.plan.sweeps:
            if sweep.by_block:
                results = self._combined(sweep.by_block, self.block_totals, self.plan.threads)
                self._set_part(blocks, self.block)
                with self.fn.when(self.thread == 0):
                    for store, result in zip(sweep.by_block, results, strict=True):
                        finish(Lanes(frame), store, result, store not in sweep.continued)
            if sweep.by_column:
                self._set_part(blocks * self.groups, plus(self.block * self.groups, self.slot))
                frame.row, self.lane = 0, self.member
                for scope, columns in self._spread(sweep):
                    for store, total in columns.items():
                        finish(scope, store, total.get(), store not in sweep.continued)
