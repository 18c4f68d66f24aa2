"""Emits one loop nest: scalar loops around an explicit vector loop, with invariants hoisted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.accumulate import RUN, Accumulator, combine_in_memory
from tracegrad.codegen_cpu.frame import Frame, divmod_unsigned
from tracegrad.codegen_cpu.lanes import Lanes
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.schedule import Schedule
from tracegrad.ir.dtypes import is_float
from tracegrad.loops import index as ix
from tracegrad.loops.index import Var
from tracegrad.loops.llvm import I64, Reg, ty
from tracegrad.loops.nest import Check, Loop, Nest, Store

# With fewer elements than these, a nest's code is kept short rather than fast.
_WORTH_INLINING = 256
_WORTH_A_TAIL = 2048
_WORTH_UNROLLING = 1 << 15
_TYPICAL_STEPS = 256  # of an enclosing loop
_WIDEST = 32

Span = tuple[Reg | int, Reg | int]


class Level(NamedTuple):
    """One emitted loop. It counts through `loops` as if they were one, and runs at most about `longest` times."""

    loops: Sequence[Loop]
    longest: int

    @property
    def variables(self) -> list[Var]:
        return [var for loop in self.loops for var in loop.variables]


def whole_levels(loops: Sequence[Loop]) -> list[Level]:
    return [Level([loop], ix.estimate(loop.extent)) for loop in loops]


def _vector_width(nest: Nest, inner: Level, machine: Machine, elements: int) -> int:
    variables = inner.variables
    if any(load.guard and not load.guard.variables.isdisjoint(variables) for load in nest.carried()):
        return 1
    dtypes = {s.dtype for s in nest.scalars if not s.variables.isdisjoint(variables)}
    dtypes |= {store.buffer.dtype for store in nest.stores}
    sizes = [max(4, dtype.itemsize) for dtype in dtypes if is_float(dtype)] or [dtype.itemsize for dtype in dtypes]
    width = machine.vector_bytes // max(sizes)
    # Several vectors a step hide the latency of short bodies and of accumulators.
    regular = all(ix.stride(index, variables[-1]) in (0, 1) for index in nest.indices())
    if regular and elements >= _WORTH_UNROLLING and inner.longest >= 8 * width:
        width *= 4 if nest.weight <= 8 else 2 if nest.weight <= 80 else 1
    return min(width, _WIDEST, 1 << (inner.longest - 1).bit_length())


class NestWriter:
    """Make it, call `write` for each range of the outer levels, and then `finish`."""

    def __init__(self, frame: Frame, nest: Nest, levels: Sequence[Level], plan: Schedule | None = None) -> None:
        self.frame, self.fn, self.nest, self.levels = frame, frame.fn, nest, levels
        self.overwriting = plan.overwriting if plan else set()
        self.prefetched = plan.prefetched.get(nest, []) if plan else []
        self.elements = ix.estimate(nest.elements) * (_TYPICAL_STEPS if frame.repeated else 1)
        self.width = _vector_width(nest, levels[-1], frame.machine, self.elements) if levels else 1
        # By the depth of the outermost level that they last through.
        self.accumulators: dict[int, list[Accumulator]] = {depth: [] for depth in range(len(levels) + 1)}
        self._accumulator_of: dict[Store, Accumulator] = {}
        for store in nest.stores:
            moves = [depth for depth, level in enumerate(levels) if ix.variables(store.offset) & {*level.variables}]
            depth = max(moves, default=-1) + 1
            if store.combine and depth < len(levels):
                terms = ix.product(loop.extent for level in levels[depth:] for loop in level.loops)
                self._accumulator_of[store] = Accumulator(self.fn, store, self.width, ix.estimate(terms) // self.width)
                self.accumulators[depth].append(self._accumulator_of[store])
        self._reset(0)

    def write(self, spans: Sequence[Span] = ()) -> None:
        """`spans` limit the outer levels; the others run whole."""
        extents = [ix.product(loop.extent for loop in level.loops) for level in self.levels[len(spans) :]]
        self._spans = [*spans, *((0, self.frame.integer(extent)) for extent in extents)]
        if self.levels:
            self._level(0, self._scope(), bound=set())
        else:
            self._body(self._scope())

    def finish(self) -> None:
        self._flush(0, self._scope())

    def _scope(self) -> Lanes:
        return Lanes(self.frame, compact=self.elements < _WORTH_INLINING)

    def _reset(self, depth: int) -> None:
        for accumulator in self.accumulators[depth]:
            accumulator.reset()

    def _flush(self, depth: int, scope: Lanes) -> None:
        for accumulator in self.accumulators[depth]:
            accumulator.flush(scope, accumulator.store in self.overwriting)

    def _level(self, depth: int, scope: Lanes, bound: set[Var]) -> None:
        level, (start, stop) = self.levels[depth], self._spans[depth]
        for scalar in self.nest.scalars:
            if scalar.variables <= bound:
                scope.value(scalar)
        if depth == len(self.levels) - 1:
            self._vector_loop(scope, start, stop)
            return
        with self.fn.loop(start, stop) as counter:
            self._bind(level, counter)
            inner = scope.inner()
            self._reset(depth + 1)
            self._level(depth + 1, inner, bound | {*level.variables})
            self._flush(depth + 1, inner)

    def _bind(self, level: Level, counter: Reg | int) -> None:
        self.frame.variables.update(dict.fromkeys(level.variables, 0))
        for loop in reversed(level.loops[1:]):
            counter, self.frame.variables[loop.variables[-1]] = divmod_unsigned(
                counter, self.frame.integer(loop.extent)
            )
        self.frame.variables[level.loops[0].variables[-1]] = counter

    def _vector_loop(self, scope: Lanes, start: Reg | int, stop: Reg | int) -> None:
        fn, width, level = self.fn, self.width, self.levels[-1]
        compensated = [accumulator for accumulator in self._accumulator_of.values() if accumulator.compensated]

        def step(first: Reg | int, active: Reg | int | None) -> None:
            self._bind(level, first)
            self._body(scope.vector(level.loops[0], width, active))

        def steps(low: Reg | int, high: Reg | int, masked: bool) -> None:
            if isinstance(low, int) and isinstance(high, int) and high - low <= width:
                step(low, None if high - low == width else high - low)
                return
            with fn.loop(low, high, width) as first:
                step(first, fn.minimum(high - first, width) if masked else None)

        def runs(low: Reg | int, high: Reg | int, masked: bool) -> None:
            if not compensated or level.longest <= 2 * RUN * width:
                steps(low, high, masked)
                return
            with fn.loop(low, high, RUN * width) as first:
                steps(first, fn.minimum(first + RUN * width, high), masked)
                for accumulator in compensated:
                    accumulator.fold()

        left_over = 0 if width == 1 else (stop - start) & (width - 1)
        if isinstance(left_over, int) and left_over == 0:
            runs(start, stop, masked=False)
        elif level.longest <= width or self.elements < _WORTH_A_TAIL:
            runs(start, stop, masked=True)
        else:
            end = stop - left_over
            runs(start, end, masked=False)
            if isinstance(left_over, int):
                step(end, left_over)
            else:
                with fn.when(left_over != 0):
                    step(end, left_over)
        for accumulator in compensated:
            accumulator.fold()

    def _body(self, scope: Lanes) -> None:
        for buffer, index in self.prefetched:
            scope.prefetch(buffer, index)
        for statement in self.nest.statements:
            if isinstance(statement, Check):
                self._check(scope, statement)
            elif statement in self._accumulator_of:
                self._accumulator_of[statement].add(scope)
            elif statement.combine:
                combine_in_memory(scope, statement)
            else:
                scope.store(statement.buffer, statement.offset, scope.value(statement.value))

    def _check(self, scope: Lanes, check: Check) -> None:
        fn, context, checks = self.fn, self.frame.context, self.frame.checks
        if check.node not in checks:
            checks.append(check.node)
        value, refused = scope.value(check.value), ~scope.value(check.ok).splat(scope.width)
        if scope.mask is not None:
            refused = refused & scope.mask
        with fn.when(refused.any(), unlikely=True):
            number = fn.const(I64, checks.index(check.node) + 1)
            with fn.when(fn.compare_exchange(Context.FAILED_CHECK.address(context), 0, number)):
                bits = refused.view(ty("uint", scope.width, 1)).to(I64)
                first = fn.intrinsic("ctpop", (bits - 1) & ~bits)
                fn.store(value.lane(first).to(I64), Context.FAILED_VALUE.address(context))
            fn.ret(Status.CHECK_FAILED)
