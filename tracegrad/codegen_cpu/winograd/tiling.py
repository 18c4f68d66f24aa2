"""Where the tiles of an image lie, and what the tasks of both routines have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tracegrad.codegen_cpu import polling
from tracegrad.codegen_cpu.abi import Status, Words
from tracegrad.codegen_cpu.contraction.entry import allocate
from tracegrad.codegen_cpu.contraction.problem import MOST_ROWS, WORDS_PER_AXIS, Block, Problem
from tracegrad.codegen_cpu.contraction.task import most_columns
from tracegrad.codegen_cpu.contraction.tiles import Panels
from tracegrad.codegen_cpu.gemm.geometry import Geometry, divide, divide_up, divide_with_rest, round_up
from tracegrad.codegen_cpu.winograd.transforms import FACTORS, TILE
from tracegrad.loops.llvm import BOOL, I8, I32, I64, PTR, VOID, Module, Reg

MOST_TILES = 64  # that are transformed at once
_ROW_LANES = 8  # a row of addresses is one vector, which runs over into the next


class _Image(Words):
    SIDE = 0  # of a tile, which overlaps the next by what that is more than `TILE`
    HEIGHT = 1  # not counting the overlap
    WIDTH = 2
    DATA = 3
    BATCH_STEP = 4
    ROW_STEP = 5
    COLUMN_STEP = 6
    OUTSIDE = 7  # stands in for the pixels past an edge


def define(module: Module, geometry: Geometry) -> None:
    size = geometry.element.bytes
    with module.function("locate_tile", VOID, (PTR, PTR, I64), export=True) as fn:
        table, image, tile = fn.args
        side, height, width, _, batch_step, row_step, column_step, _ = (word.load(image) for word in _Image)
        rest, across = divide_with_rest(tile, divide_up(width, TILE))
        number, down = divide_with_rest(rest, divide_up(height, TILE))
        rows, columns = height + side - (down + 1) * TILE, width + side - (across + 1) * TILE
        corner = number * batch_step + (down * row_step + across * column_step) * TILE
        first = _Image.DATA.load(image, PTR).offset(corner, geometry.element).to(I64)
        j, outside = fn.constants(I64, range(_ROW_LANES)), _Image.OUTSIDE.load(image)
        first_row = first + j * (column_step * size)
        with fn.loop(0, side, runs=True, opaque=True) as i:
            is_inside = j < fn.select(i < rows, columns, 0)
            fn.store(fn.select(is_inside, first_row + i * row_step * size, outside), table.offset(i * side, PTR))

    with module.function("space_evenly", VOID, (PTR, I64, I64, I64), export=True) as fn:
        table, first, step, count = fn.args
        with fn.loop(0, count, runs=True) as i:
            fn.store(first + i * step * size, table.offset(i, I64))


def axis(problem: Reg, number: int) -> list[Reg]:
    """Its extent, A's stride and B's stride."""
    words = Problem.AXES.address(problem).offset(number * WORDS_PER_AXIS, I64)
    return [problem.fn.load(I64, words.offset(i, I64)) for i in range(WORDS_PER_AXIS)]


class Grid:
    """The tiles of a problem's output, whose three axes start at `first_axis`. A strip is one row of tiles.

    The image's steps are taken from the window's two axes, since the stride of an axis of length 1 means nothing.
    """

    def __init__(self, problem: Reg, first_axis: int, first_window_axis: int) -> None:
        self.fn = problem.fn
        axes = [axis(problem, first_axis + i) for i in (2, 1, 0)]
        (self.batch, self.height, self.width), (batch_step, _, _), self.b_steps = zip(*axes, strict=True)
        self.a_steps = (batch_step, *(axis(problem, first_window_axis + i)[1] for i in (1, 0)))
        self.across, self.down = divide_up(self.width, TILE), divide_up(self.height, TILE)
        self.strips = self.batch * self.down
        self._table = self.fn.stack(PTR, FACTORS + _ROW_LANES)

    def image(self, data: Reg, steps: Sequence[Reg], side: int, outside: Reg) -> Reg:
        named = dict(zip(("batch_step", "row_step", "column_step"), steps, strict=True))
        return _Image.new(self.fn, side=side, height=self.height, width=self.width, data=data, outside=outside, **named)

    def tile(self, image: Reg, number: Reg) -> Reg:
        """The table of its pixels' addresses, which lasts until the next call."""
        self.fn.call("locate_tile", VOID, self._table, image, number)
        return self._table

    def share(self, part: Reg, parts: Reg) -> tuple[Reg, Reg]:
        """The first strip of one of several equal parts, and that of the next."""
        return divide(part * self.strips, parts), divide((part + 1) * self.strips, parts)

    def first_pixel(self, strip: Reg) -> Reg:
        number, down = divide_with_rest(strip, self.down)
        return (number * self.height + down * TILE) * self.width

    def batch_size(self, start: Reg, stop: Reg) -> Reg:
        """How many tiles of these strips to take at once."""
        tiles = (stop - start) * self.across
        return divide_up(tiles, divide_up(tiles, MOST_TILES))

    @contextmanager
    def batches(self, start: Reg, stop: Reg) -> Iterator[tuple[Reg, Reg]]:
        """A loop over the strips, which gives a first tile and a count."""
        size, end = self.batch_size(start, stop), stop * self.across
        with self.fn.loop(start * self.across, end, size, runs=True) as first:
            polling.poll(self.fn)
            yield first, self.fn.minimum(size, end - first)


def table(first: Reg | int, step: Reg | int, count: Reg | int, into: Reg) -> Reg:
    """Addresses or offsets in bytes, `step` elements apart."""
    fn = into.fn
    first = first.to(I64) if isinstance(first, Reg) else first
    fn.call("space_evenly", VOID, into, *(fn.coerce(x, I64) for x in (first, step, count)))
    return into


@contextmanager
def scratch(geometry: Geometry, context: Reg, zeros: Reg, *sizes: Reg) -> Iterator[list[Reg]]:
    """Regions of so many elements, the first of them cleared."""
    fn, ends = context.fn, [context.fn.const(I64, 0)]
    for size in (zeros, *sizes):
        ends.append(ends[-1] + round_up(size, geometry.line) * geometry.element.bytes)
    memory = allocate(context, ends.pop())
    fn.call("llvm.memset.p0.i64", VOID, memory, fn.const(I8, 0), ends[1], fn.const(BOOL, False))
    yield [memory.offset(start) for start in ends]
    fn.call("tg_free", VOID, context, memory)


def multiply_factors(panels: Reg, tables: Sequence[Reg], row_offsets: Reg, rows: Reg) -> None:
    """The tables have the addresses of A, B and C for each factor."""
    fn = panels.fn
    with fn.loop(0, FACTORS) as factor:
        a, b, c = (fn.load(PTR, addresses.offset(factor, PTR)) for addresses in tables)
        Panels.A.store(panels, a)
        fn.call("multiply_panels", VOID, panels, b, row_offsets, c, rows)


def multiply_directly(geometry: Geometry, problem: Reg, sums: Reg, *spans: tuple[Reg, Reg]) -> None:
    """The spans are of the rows, the columns and the depth."""
    fn, ((top, bottom), (left, right), (front, back)) = problem.fn, spans
    with fn.loop(top, bottom, MOST_ROWS) as row, fn.loop(left, right, most_columns(geometry)) as column:
        rows, columns = fn.minimum(bottom - row, MOST_ROWS), fn.minimum(right - column, most_columns(geometry))
        block = Block.new(
            fn, top=row, rows=rows, left=column, columns=columns, front=front, depth=back - front, sums=sums
        )
        status = fn.call("multiply_block", I32, fn.args[0], problem, block)
        with fn.when(status != Status.OK, unlikely=True):
            fn.ret(status)
