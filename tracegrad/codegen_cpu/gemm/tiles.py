"""The micro-kernels: a few rows of A, broadcast element by element, times a panel of B a few vectors wide."""

from __future__ import annotations

from functools import partial

from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.gemm.geometry import LINE_BYTES, TILE_ROWS, Geometry
from tracegrad.codegen_cpu.gemm.helpers import Helper
from tracegrad.codegen_cpu.gemm.sums import Sums
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg, Variable

SHORT_TILE_ROWS = 4
NARROW_TILE_ROWS = 8  # a tile one vector wide needs more rows to hide the latency of its sums
UNROLL = 4  # where two threads share a core, each instruction that is no multiply-add costs time


class Panels(Words):
    """A product, not empty, whose B and C have adjacent columns, and are whole panels or one narrower one.

    The rows of B are readable to the end of their last vector. Without cheap masks, those of C are whole vectors too.
    """

    A_ROW = 0
    A_COLUMN = 1
    B_ROW = 2
    B_PANEL = 3  # the stride from one to the next
    C_ROW = 4
    DEPTH = 5
    ACCUMULATES = 6  # adds to C if not zero, and overwrites it otherwise
    SOURCE = 7  # if not null, B is whole panels that are yet to be filled from here
    SOURCE_ROW = 8
    PREFETCHES_C = 9
    AHEAD = 10  # how many bytes past its place in B a tile prefetches
    SOURCE_AHEAD = 11
    # The unrolled loop prefetches from here instead, and moves on by so many bytes for each panel, tile and turn.
    WANTED = 12
    WANTED_PANEL = 13
    WANTED_TILE = 14
    WANTED_TURN = 15
    LAST_COLUMNS = 16  # scratch: how many are in a tile's last vector


def define(module: Module, geometry: Geometry) -> None:
    """Defines `void multiply_panels(ptr panels, ptr a, ptr b, ptr c, i64 rows, i64 columns)`."""
    widest, element, width = geometry.panel_vectors, geometry.element, geometry.panel_columns
    widest_kernel = define_tile(module, geometry, widest)

    with module.function("multiply_panels", VOID, (PTR, PTR, PTR, PTR, I64, I64)) as fn:
        panels, a, first_b, first_c, rows, columns = fn.args
        kernel = fn.symbol(widest_kernel)
        for vectors in reversed(range(1, widest)):
            kernel = fn.select(columns > vectors * geometry.lanes, kernel, Helper.tile(vectors).function(fn))
        if geometry.machine.has_cheap_masks:
            Panels.LAST_COLUMNS.store(panels, ((columns - 1) & (geometry.lanes - 1)) + 1)
        full_height = fn.select(columns > geometry.lanes, fn.const(I64, TILE_ROWS), NARROW_TILE_ROWS)
        is_widest = columns > (widest - 1) * geometry.lanes
        # Two short tiles finish seven or eight rows with at most one to spare.
        closing_height = fn.select(is_widest, fn.const(I64, SHORT_TILE_ROWS), full_height)

        next_top, next_panel = fn.variable(I64, 0), fn.variable(I64, 0)
        wanted = fn.variable(PTR, Panels.WANTED.load(panels, PTR))
        with fn.forever() as tiling:
            top, panel, c_row = next_top.get(), next_panel.get(), Panels.C_ROW.load(panels)
            rest, left, source = rows - top, panel * width, Panels.SOURCE.load(panels, PTR)
            height = fn.minimum(rest, fn.select((rest + 1) >> 1 == SHORT_TILE_ROWS, closing_height, full_height))
            b = first_b.offset(panel * Panels.B_PANEL.load(panels), element)
            c = first_c.offset(top * c_row + left, element)
            with fn.when(Panels.PREFETCHES_C.load(panels) != 0):
                for row in range(TILE_ROWS):
                    for column in range(geometry.line - 1, width + geometry.line - 1, geometry.line):
                        fn.prefetch(c.offset(row * c_row + column, element), write=True)
            tile_a = a.offset(top * Panels.A_ROW.load(panels), element)
            source = fn.select((source != 0) & (top == 0), source.offset(left, element), 0)
            fn.call(kernel, VOID, panels, tile_a, b, c, height, source, wanted.get())
            wanted.set(wanted.get().offset(Panels.WANTED_TILE.load(panels)))
            next_top.set(top + height)
            tiling.repeat_if(height < rest)
            tiling.leave_if(left + width >= columns)
            next_top.set(0)
            wanted.set(Panels.WANTED.load(panels, PTR).offset((panel + 1) * Panels.WANTED_PANEL.load(panels)))
            next_panel.set(panel + 1)


def define_tile(module: Module, geometry: Geometry, vectors: int) -> str:
    """The widest tile has four loops, which share the rest of its code: that takes LLVM as long as a loop does."""
    height = TILE_ROWS if vectors > 1 else NARROW_TILE_ROWS
    name = f"tile_{height}x{vectors}"
    with module.function(name, VOID, (PTR, PTR, PTR, PTR, I64, PTR, PTR)) as fn:
        panels, a, b, c, rows, source, wanted = fn.args
        tile = _Tile(geometry, panels, a, b, rows, height, vectors)
        if vectors == geometry.panel_vectors:
            short, packing = partial(tile.multiply, SHORT_TILE_ROWS), partial(tile.multiply_while_packing, source)
            packed = partial(fn.choose, rows > SHORT_TILE_ROWS, partial(tile.multiply_unrolled, wanted), short)
            fn.choose(source == 0, packed, packing)
        else:
            tile.multiply(height)
        tile.store(c)
    return name


class _Tile:
    """Writes the code of one tile of C."""

    def __init__(self, geometry: Geometry, panels: Reg, a: Reg, b: Reg, rows: Reg, height: int, vectors: int) -> None:
        self.fn, self.geometry, self.element = panels.fn, geometry, geometry.element
        self.panels, self.rows, self.height = panels, rows, height
        self.depth, self.ahead = Panels.DEPTH.load(panels), Panels.AHEAD.load(panels)
        self.a, self.a_column = self.fn.variable(PTR, a), Panels.A_COLUMN.load(panels)
        self.b, self.b_row = self.fn.variable(PTR, b), Panels.B_ROW.load(panels)
        self.a_offsets = self._row_offsets(Panels.A_ROW.load(panels))
        self.sums = Sums(self.fn, geometry, height, vectors)
        self.width = self.sums.columns.stop

    def multiply(self, height: int, first_step: Reg | int = 0) -> None:
        with self.fn.loop(first_step, self.depth, runs=isinstance(first_step, int), opaque=True):
            self._step(height, self._take(self.b, self.b_row), self.ahead)
        self.sums.repeat_row(height - 1)

    def multiply_unrolled(self, first_wanted: Reg) -> None:
        """Takes as many steps as it can with the strides of the commonest case built in."""
        fn, element = self.fn, self.element
        steps = fn.select((self.a_column == 1) & (self.b_row == self.width), self.depth & -UNROLL, 0)
        wanted, each_turn = fn.variable(PTR, first_wanted), Panels.WANTED_TURN.load(self.panels)
        with fn.loop(0, steps, UNROLL, opaque=True):
            a, b = self._take(self.a, UNROLL), self._take(self.b, UNROLL * self.width)
            fn.prefetch(wanted.get(), locality=2)
            wanted.set(wanted.get().offset(each_turn))
            a_rows = [a.offset(offset) for offset in self.a_offsets]
            a_columns = ([row.offset(step, element) for row in a_rows] for step in range(UNROLL))
            b_rows = (self.sums.load_row(b.offset(step * self.width, element)) for step in range(UNROLL))
            self.sums.add_steps(zip(a_columns, b_rows, strict=True))
        self.multiply(self.height, first_step=steps)

    def multiply_while_packing(self, start: Reg) -> None:
        """Reads B from its source and stores it on the way, so that the copy hides behind the arithmetic."""
        source, source_row = self.fn.variable(PTR, start), Panels.SOURCE_ROW.load(self.panels)
        ahead = Panels.SOURCE_AHEAD.load(self.panels)
        with self.fn.loop(0, self.depth, runs=True, opaque=True):
            b_vectors = self._step(self.height, self._take(source, source_row), ahead, locality=3)
            row = self._take(self.b, self.width)
            for column, b_vector in zip(self.sums.columns, b_vectors, strict=True):
                self.fn.store(b_vector, row.offset(column, self.element))

    def store(self, c: Reg) -> None:
        mask = None
        if self.geometry.machine.has_cheap_masks:
            mask = self.geometry.mask(Panels.LAST_COLUMNS.load(self.panels))
        c_rows = [c.offset(offset) for offset in self._row_offsets(Panels.C_ROW.load(self.panels))]
        self.sums.store(c_rows, Panels.ACCUMULATES.load(self.panels) != 0, mask)

    def _row_offsets(self, stride: Reg) -> list[Reg]:
        """In bytes. A tile that hangs over the edge repeats the last row, and stores the same values again."""
        offsets, stride_bytes = [self.fn.const(I64, 0)], stride * self.element.bytes
        for row in range(1, self.height):
            offsets.append(offsets[-1] + self.fn.select(self.rows > row, stride_bytes, 0))
        return offsets

    def _step(self, height: int, b: Reg, ahead: Reg, locality: int = 2) -> list[Reg]:
        """Adds the products with one row of B, and gives that."""
        for line in range(0, self.width * self.element.bytes, LINE_BYTES):
            self.fn.prefetch(b.offset(ahead).offset(line), locality=locality)
        b_vectors = self.sums.load_row(b)
        self.sums.add_products(map(self._take(self.a, self.a_column).offset, self.a_offsets[:height]), b_vectors)
        return b_vectors

    def _take(self, pointer: Variable, advance: Reg | int) -> Reg:
        """Gives the pointer and moves it on. If LLVM saw that, each offset would get a register and an addition."""
        current = pointer.get().frozen()
        pointer.set(current.offset(advance, self.element))
        return current
