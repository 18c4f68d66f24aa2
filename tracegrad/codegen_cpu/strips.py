"""Emits a nest that turns an array round. It reads whole vectors, and writes a few long streams at a time."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.codegen_cpu.frame import Frame
from tracegrad.codegen_cpu.lanes import Lanes
from tracegrad.codegen_cpu.nests import Level, NestWriter
from tracegrad.codegen_cpu.schedule import Schedule
from tracegrad.loops.addressing import divmod_unsigned
from tracegrad.loops.index import Var
from tracegrad.loops.llvm import I64, Reg
from tracegrad.loops.nest import Nest
from tracegrad.loops.turning import STRIP, turned_loop


class StripWriter(NestWriter):
    """The last loop of the level at `depth` goes a strip at a time, and each strip is the vector of the body."""

    def __init__(self, frame: Frame, nest: Nest, levels: Sequence[Level], depth: int) -> None:
        super().__init__(frame, nest, [*levels, Level(levels[depth].loops[-1:], STRIP)])
        self.width, self._depth = STRIP, depth
        self._strip: tuple[Reg, Reg | None]

    def _vector_loop(self, scope: Lanes, start: Reg | int, stop: Reg | int) -> None:
        self._step(scope, *self._strip)

    def _level(self, depth: int, scope: Lanes, bound: set[Var]) -> None:
        if depth != self._depth:
            super()._level(depth, scope, bound)
            return
        fn, (*outer, down) = self.fn, self.levels[depth].loops
        start, stop, length = (fn.coerce(x, I64) for x in (*self._ranges[depth], self.frame.integer(down.extent)))
        bound = bound.union(*(loop.variables for loop in outer))
        with fn.loop(divmod_unsigned(start, length)[0], divmod_unsigned(stop + length - 1, length)[0]) as counter:
            if outer:
                self._bind(Level(outer, 0), counter)
            low, high = fn.maximum(start - counter * length, 0), fn.minimum(stop - counter * length, length)
            left_over = (high - low) & (STRIP - 1)
            with fn.loop(low, high - left_over, STRIP) as first:
                self._strip = first, None
                self._level(depth + 1, scope.inner(), bound)
            with fn.when(left_over != 0):
                self._strip = high - left_over, left_over
                self._level(depth + 1, scope.inner(), bound)


def writer_for(frame: Frame, nest: Nest, levels: Sequence[Level], plan: Schedule) -> NestWriter:
    down = turned_loop(nest)
    depth = next((depth for depth, level in enumerate(levels) if level.loops[-1] == down), None)
    return NestWriter(frame, nest, levels, plan) if depth is None else StripWriter(frame, nest, levels, depth)
