"""Emits a nest that turns an array round. It reads whole vectors, and writes a few long streams at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from tracegrad.codegen_cpu.kernels.frame import Frame
from tracegrad.codegen_cpu.kernels.lanes import Lanes
from tracegrad.codegen_cpu.kernels.nests import NestWriter
from tracegrad.codegen_cpu.kernels.schedule import Schedule
from tracegrad.codegen_cpu.kernels.vectorizing import Level
from tracegrad.ir.dtypes import BOOL
from tracegrad.loops.addressing import divmod_unsigned
from tracegrad.loops.conversions import register_type
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.llvm import I64, Function, Reg, Ty
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.scalars import Buffer, Load
from tracegrad.loops.turning import STRIP, turned_loop

_WORTH_SQUARES = 1 << 15  # elements
_HEAVIEST_IN_SQUARES = 40  # a heavier body hides the cost of single lanes, and would be written once more


class _Square:
    """Room on the stack for as many vectors as each has lanes."""

    def __init__(self, fn: Function, element: Ty) -> None:
        self._fn, self._element, self._address = fn, element, fn.stack(element, STRIP * STRIP)

    def __getitem__(self, column: Reg | int) -> Reg:
        return self._fn.load(self._element.vector(STRIP), self._address.offset(column * STRIP, self._element))

    def __setitem__(self, column: Reg | int, vector: Reg) -> None:
        self._fn.store(vector.splat(STRIP), self._address.offset(column * STRIP, self._element))


class StripWriter(NestWriter):
    """The last loop of the level at `depth` goes a strip at a time, and each strip is the vector of the body."""

    def __init__(self, frame: Frame, nest: Nest, levels: Sequence[Level], depth: int) -> None:
        super().__init__(frame, nest, [*levels, Level(levels[depth].loops[-1:], STRIP)])
        self.width, self._depth = STRIP, depth
        self._strip: tuple[Reg, Reg | None]

    def _vector_loop(self, scope: Lanes, start: Reg | int, stop: Reg | int) -> None:
        self._step(scope, *self._strip)

    def _level(self, depth: int, scope: Lanes, bound: set[Var]) -> None:
        if self._depth < depth == len(self.levels) - 2 and self._strip[1] is None and self._suits_squares():
            self._in_squares(depth, scope, bound)
            return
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

    def _suits_squares(self) -> bool:
        across = self.levels[-2]
        is_light = self.nest.weight <= _HEAVIEST_IN_SQUARES
        return is_light and self.elements >= _WORTH_SQUARES and len(across.loops) == 1 and across.longest >= STRIP

    def _lying_across(self) -> tuple[list[Load], list[Store]]:
        (across,), (down,) = (level.loops for level in self.levels[-2:])
        loads, stores = self.nest.loads, self.nest.stores
        passed_on = {x.buffer for x in loads} & {x.buffer for x in stores} | self.frame.registers

        def crosses(buffer: Buffer, index: Integer) -> bool:
            is_turned = across.stride(index) == 1 and down.stride(index) not in (0, 1, None)
            return is_turned and buffer.dtype != BOOL and buffer not in passed_on

        whole = (x for x in loads if x.guard is None)
        return [x for x in whole if crosses(x.buffer, x.index)], [x for x in stores if crosses(x.buffer, x.offset)]

    def _in_squares(self, depth: int, scope: Lanes, bound: set[Var]) -> None:
        """What lies across the strip is read or written in whole vectors too, and turned round a square at a time."""
        fn, (start, stop), level = self.fn, self._ranges[depth], self.levels[depth]
        loads, stores = self._lying_across()
        squares: dict[Load | Store, _Square] = {x: _Square(fn, register_type(x.dtype)) for x in loads}
        squares |= {x: _Square(fn, register_type(x.buffer.dtype)) for x in stores}
        end = stop - ((stop - start) & (STRIP - 1))
        with fn.loop(start, end, STRIP) as first:
            for load in loads:
                rows = [row.load(load.buffer, load.index) for row in self._rows_of_square(scope, first)]
                for i, column in enumerate(_transposed(rows)):
                    squares[load][i] = column
            with fn.loop(0, STRIP) as number:
                self._bind(level, first + number)
                inner = scope.inner()
                for load in loads:
                    inner.know(load, squares[load][number])
                self.body.diverted = {store: partial(squares[store].__setitem__, number) for store in stores}
                self._level(depth + 1, inner, bound | {*level.variables})
                self.body.diverted = {}
            for store in stores:
                rows = _transposed([squares[store][i] for i in range(STRIP)])
                for row, values in zip(self._rows_of_square(scope, first), rows, strict=True):
                    row.store(store.buffer, store.offset, values)
        if not (isinstance(end, int) and end == stop):
            self._ranges[depth] = end, stop
            super()._level(depth, scope, bound)
            self._ranges[depth] = start, stop

    def _rows_of_square(self, scope: Lanes, first: Reg) -> Iterator[Lanes]:
        for number in range(STRIP):
            self._bind(self.levels[-2], first)
            self._bind(self.levels[-1], self._strip[0] + number)
            yield scope.vector(self.levels[-2].loops[0], STRIP, None, None)


def _transposed(rows: list[Reg]) -> list[Reg]:
    """Exchanges the blocks beside the diagonal, at every size."""
    count = size = len(rows)
    while size := size // 2:
        upper = [count + lane - size if lane & size else lane for lane in range(count)]
        lower = [pick + size for pick in upper]
        rows = [rows[i & ~size].shuffle(lower if i & size else upper, rows[i | size]) for i in range(count)]
    return rows


def writer_for(frame: Frame, nest: Nest, levels: Sequence[Level], plan: Schedule) -> NestWriter:
    down = turned_loop(nest)
    depth = next((depth for depth, level in enumerate(levels) if level.loops[-1] == down), None)
    return NestWriter(frame, nest, levels, plan) if depth is None else StripWriter(frame, nest, levels, depth)
