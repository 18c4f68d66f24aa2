"""Emits one loop nest: scalar loops around an explicit vector loop, with invariants hoisted."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from tracegrad.codegen_cpu import polling
from tracegrad.codegen_cpu.kernels.accumulate import RUN, Accumulators, total_in_lanes
from tracegrad.codegen_cpu.kernels.body import Body
from tracegrad.codegen_cpu.kernels.frame import Frame
from tracegrad.codegen_cpu.kernels.lanes import Lanes
from tracegrad.codegen_cpu.kernels.margins import margin
from tracegrad.codegen_cpu.kernels.schedule import Schedule
from tracegrad.codegen_cpu.kernels.vectorizing import (
    WORTH_UNROLLING,
    Level,
    interleaved,
    just_stored,
    run_time_edges,
    short_rows,
    tile_width,
    vector_widths,
)
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import divmod_unsigned, times
from tracegrad.loops.index import Var
from tracegrad.loops.llvm import BOOL, I64, Reg, Variable
from tracegrad.loops.nest import Nest
from tracegrad.loops.scalars import Load, edge

# With fewer elements than these, a nest's code is kept short rather than fast.
_WORTH_INLINING = 256
_WORTH_A_TAIL = 2048
_TYPICAL_STEPS = 256  # of an enclosing loop
_MOST_PIECES = 6

Span = tuple[Reg | int, Reg | int]


class NestWriter:
    """Make it, call `write` for each range of the outer levels, and then `finish`."""

    def __init__(self, frame: Frame, nest: Nest, levels: Sequence[Level], plan: Schedule | None = None) -> None:
        inside = plan.inside.get(nest) if plan else None  # a register tile's loops over its terms leave the levels
        self._terms = [level.loops[0] for level in levels[len(levels) - 1 - (inside or 0) : -1]]
        levels = [*levels[: len(levels) - 1 - len(self._terms)], *levels[-1:]]
        self.frame, self.fn, self.nest, self.levels = frame, frame.fn, nest, levels
        self.prefetched = plan.prefetched.get(nest, []) if plan else []
        self._plan, self._is_tiled = plan, bool(plan and plan.tile)
        self.elements = ix.estimate(nest.elements) * (_TYPICAL_STEPS if frame.repeated else 1)
        self.width, self._register = vector_widths(nest, levels[-1], frame.machine, self.elements) if levels else (1, 1)
        self._totals_in_lanes = inside is not None and nest.variables[-1] in ix.variables(nest.stores[0].offset)
        if inside is not None:
            self.width = tile_width(nest, levels[-1], frame.machine, self._register)
        if in_lanes := short_rows(nest, levels, self._register) if inside is None else []:
            self.width = 1 << (levels[-1].longest - 1).bit_length()
        self._totals = Accumulators(self.fn, nest, levels, self.width, in_lanes, plan.overwriting if plan else ())
        self._span: range | None = None
        side_by_side = interleaved(nest, levels[-1].variables[-1], self._register) if self.width > 1 else {}
        self.body = Body(nest, self._totals.by_store, side_by_side)
        self._edges = run_time_edges(nest) if self.width > 1 else {}
        carried = just_stored(nest, levels[-1]) if levels and levels[-1].loops and self.width == 1 else {}
        self._carried = carried if inside is None else {}
        self._previous: dict[Load, Variable] = {}
        self._totals.reset(0)

    def write(self, spans: Sequence[Span] = ()) -> None:
        """`spans` limit the outer levels; the others run whole."""
        extents = [ix.product(loop.extent for loop in level.loops) for level in self.levels[len(spans) :]]
        self._ranges = [*spans, *((0, self.frame.integer(extent)) for extent in extents)]
        if self.levels:
            self._level(0, self._scope(), bound=set())
        else:
            self._write_body(self._scope())

    def finish(self) -> None:
        self._totals.flush(0, self._scope())

    def _scope(self) -> Lanes:
        return Lanes(self.frame, compact=self.elements < _WORTH_INLINING)

    def _level(self, depth: int, scope: Lanes, bound: set[Var]) -> None:
        level, (start, stop) = self.levels[depth], self._ranges[depth]
        for scalar in self.nest.scalars:
            if scalar.variables <= bound:
                scope.value(scalar)
        if depth == len(self.levels) - 1:
            if len(level.loops) == 1 and level.longest > self.width:
                scope.find_rows(
                    level.loops[0], [*self.nest.accesses(), *self.prefetched], {*self.nest.variables} - bound
                )
            self._row(scope, start, stop)
            return
        with self._loop(depth, start, stop, 1, opaque=not self._has_long_strides(depth)) as counter:
            self._bind(level, counter)
            inner = scope.inner()
            self._totals.reset(depth + 1)
            self._level(depth + 1, inner, bound | {*level.variables})
            self._totals.flush(depth + 1, inner)

    @contextmanager
    def _loop(self, depth: int | None, start: Reg | int, stop: Reg | int, step: int, opaque: bool) -> Iterator[Reg]:
        """That of a level. If it may be long, it goes in blocks, between which Ctrl-C stops it."""
        fn, steps = self.fn, None if depth is None else self._steps_between_polls(depth, step)
        if steps is None:
            with fn.loop(start, stop, step, opaque=opaque) as counter:
                yield counter
            return
        with polling.blocks(fn, start, stop, times(steps, step)) as block:
            with fn.loop(*block, step, runs=True, opaque=opaque) as counter:
                yield counter

    def _steps_between_polls(self, depth: int, step: int) -> Reg | int | None:
        """None if the level needs no polls. Epilogues and transpositions, which have no plan, are short."""
        if not self._plan:
            return None
        level, nest = self.levels[depth], self.nest
        inner = [*(loop for deeper in self.levels[depth + 1 :] for loop in deeper.loops), *self._terms]
        work_of_an_element = ix.estimate(nest.work) // max(ix.estimate(nest.elements), 1)
        work = ix.product(loop.extent for loop in inner) * work_of_an_element
        extent = ix.product(loop.extent for loop in level.loops)
        if depth == 0 and self._is_tiled:
            extent = ix.exact_quotient(extent, self._plan.kernel.rows) or extent  # of one of a tile's few rows
        if isinstance(extent, int):
            is_long = polling.is_long(work * level.longest)
        else:  # in each of many short rows, blocks would cost too much
            is_long = depth == 0 or depth < len(self.levels) - 1
        return polling.steps_between_polls(self.frame.integer(work * step)) if is_long else None

    def _has_long_strides(self, depth: int) -> bool:
        """Whether a level is a hot innermost loop, with multiplications that LLVM should turn into additions.

        A `depth` of -1 is the vector loop.
        """
        level = self.levels[depth]
        is_innermost = depth == -1 or (depth == len(self.levels) - 2 and self.levels[-1].longest <= self.width)
        if not (is_innermost and level.loops and self.elements >= WORTH_UNROLLING):
            return False
        strides = {ix.stride(index, level.variables[-1]) for _, index in self.nest.accesses()}
        return len(level.loops) > 1 or not strides <= {0, 1, None}

    def _bind(self, level: Level, counter: Reg | int) -> None:
        self.frame.variables.update(dict.fromkeys(level.variables, 0))
        for loop in reversed(level.loops[1:]):
            counter, self.frame.variables[loop.variables[-1]] = divmod_unsigned(
                counter, self.frame.integer(loop.extent)
            )
        for loop in level.loops[:1]:  # an epilogue's one row has none
            self.frame.variables[loop.variables[-1]] = counter

    def _row(self, scope: Lanes, start: Reg | int, stop: Reg | int) -> None:
        found = margin(self.nest, self.levels[-1].variables) if self.elements >= WORTH_UNROLLING else None
        if not found:
            self._vector_loop(scope, start, stop)
            return
        inside, outside = scope.inner(), scope.inner()
        for condition in found.implied(self.nest):
            inside.assume(condition)
        outside.know(found.guard, self.fn.const(BOOL, False))
        self.fn.choose(
            reduce(operator.and_, map(scope.value, found.conditions)),
            lambda: self._vector_loop(inside, start, stop),
            lambda: self._vector_loop(outside, start, stop),
        )

    def _vector_loop(self, scope: Lanes, start: Reg | int, stop: Reg | int) -> None:
        if self._carried:
            self._bind(self.levels[-1], start)
            first = {load: scope.inner().value(load) for load in self._carried}
            self._previous = {load: self.fn.variable(value.ty, value) for load, value in first.items()}
        pieces = self._pieces(start, stop) if isinstance(start, int) and isinstance(stop, int) else [(start, stop)]
        for low, high in pieces:
            self._span = range(low, high) if isinstance(low, int) and isinstance(high, int) else None
            self._vectors_and_tail(scope, low, high)
        self._totals.end_row()

    def _pieces(self, start: int, stop: int) -> list[Span]:
        """Cuts the loop at whole vectors around the edges of pads and joins, which are then settled in each piece."""
        var, cuts = self.levels[-1].variables[-1], {start, stop}
        for index in filter(None, map(edge, self.nest.scalars)):
            for stride in (1, -1):
                if isinstance(offset := index - ix.of(var) * stride, int):
                    turn = -offset if stride == 1 else offset + 1  # the first value on the other side
                    cuts |= {turn - (turn - start) % self.width, turn + (start - turn) % self.width}
        ordered = sorted(cut for cut in cuts if start <= cut <= stop)
        worthwhile = self.elements >= WORTH_UNROLLING and stop - start > self.width > 1
        return list(itertools.pairwise(ordered)) if worthwhile and len(ordered) <= _MOST_PIECES + 1 else [(start, stop)]

    def _vectors_and_tail(self, scope: Lanes, start: Reg | int, stop: Reg | int) -> None:
        level = self.levels[-1]
        if isinstance(stop, Reg) and self.width > 1 and level.grain % self.width == 0:  # only the last span has a tail
            extent = ix.estimate(level.loops[0].extent)
            rest = extent % self.width
            if not rest or self.elements >= _WORTH_A_TAIL:
                self._runs(scope, start, self.fn.minimum(stop, extent - rest) if rest else stop, masked=False)
                if rest:
                    with self.fn.when(stop == extent):
                        self._tail(scope, extent - rest, rest)
                return
        left_over = 0 if self.width == 1 else (stop - start) & (self.width - 1)
        if isinstance(left_over, int) and left_over == 0:
            self._runs(scope, start, stop, masked=False)
        elif level.longest <= self.width or self.elements < _WORTH_A_TAIL:
            self._runs(scope, start, stop, masked=True)
        else:
            end = stop - left_over
            self._runs(scope, start, end, masked=False)
            self._tail(scope, end, left_over)

    def _tail(self, scope: Lanes, start: Reg | int, count: Reg | int) -> None:
        """Less than a step. Its code is as narrow as it can be, since every register of it takes time to compile."""
        fn, width, stop = self.fn, min(self.width, self._register), start + count
        if isinstance(count, int):
            width = max(width, 1 << (count - 1).bit_length())
            self._step(scope, start, None if count == width else count, width)
            return
        if width < self.width and not isinstance(self.nest.elements, int):  # rows of run-time length may be all tail
            begin, start = start, stop - (count & (width - 1))
            with fn.loop(begin, start, width, opaque=True) as first:
                self._step(scope, first, None, width)
        elif width < self.width:
            with fn.loop(start, stop, width, opaque=True) as first:
                self._step(scope, first, fn.minimum(stop - first, width), width)
            return
        with fn.when(fn.coerce(start, I64) < stop):
            self._step(scope, start, stop - start, width)

    def _runs(self, scope: Lanes, start: Reg | int, stop: Reg | int, masked: bool) -> None:
        """The steps, with a pause after each `RUN` of them if float sums must be folded."""
        length = RUN * self.width
        if not self._totals.compensated or self.levels[-1].longest <= 2 * length:
            self._steps(scope, start, stop, masked, len(self.levels) - 1)
            return
        with self._loop(len(self.levels) - 1, start, stop, length, opaque=True) as first:
            self._steps(scope, first, self.fn.minimum(first + length, stop), masked, None)
            self._totals.fold()

    def _steps(self, scope: Lanes, start: Reg | int, stop: Reg | int, masked: bool, depth: int | None) -> None:
        """`depth` is that of the level, or None for a short run of it."""
        if not (isinstance(start, int) and isinstance(stop, int) and stop - start <= self.width):
            with self._loop(depth, start, stop, self.width, opaque=not self._has_long_strides(-1)) as first:
                if self._edges and not masked:
                    self._step_by_place(scope, first)
                else:
                    self._step(scope, first, self.fn.minimum(stop - first, self.width) if masked else None)
        elif start < stop:
            self._step(scope, start, None if stop - start == self.width else stop - start)

    def _step_by_place(self, scope: Lanes, first: Reg) -> None:
        """A loop of run-time length has no fixed pieces, so each step asks whether it is inside every pad."""
        self._bind(self.levels[-1], first)
        var, inside, is_inside = self.levels[-1].variables[-1], scope.inner(), self.fn.const(BOOL, True)
        for condition, index in self._edges.items():
            least = index - (self.width - 1) if ix.coefficient(index, var) == -1 else index
            is_inside = is_inside & (self.fn.coerce(self.frame.integer(least), I64) >= 0)
            inside.assume(condition)
        self.fn.choose(is_inside, lambda: self._step(inside, first, None), lambda: self._step(scope, first, None))

    def _step(self, scope: Lanes, first: Reg | int, active: Reg | int | None, width: int | None = None) -> None:
        self._bind(self.levels[-1], first)
        lanes = scope.vector(self.levels[-1].loops[0], width or self.width, active, self._span)
        for load, previous in self._previous.items():
            lanes.know(load, previous.get())
        self._write_body(lanes)
        for load, previous in self._previous.items():
            previous.set(lanes.value(self._carried[load].value))

    def _write_body(self, scope: Lanes) -> None:
        for buffer, index in self.prefetched:
            scope.prefetch(buffer, index, soon=not self._is_tiled)
        if self._totals_in_lanes:
            total_in_lanes(scope, self.nest.stores, self._terms)
        else:
            self.body.write(scope)
