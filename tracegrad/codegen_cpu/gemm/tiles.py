"""The micro-kernels: a few rows of A, broadcast element by element, times a panel of B a few vectors wide."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.gemm.geometry import TILE_ROWS, Geometry, divide
from tracegrad.codegen_cpu.gemm.sums import Sums
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg

SHORT_TILE_ROWS = 4
NARROW_TILE_ROWS = 8  # a tile one vector wide needs more rows to hide the latency of its sums
PREFETCH_ROWS = 8
PREFETCH_PANELS = 2
UNROLL = 2


class Panel(Words):
    """A product, not empty, whose B and C are at most one panel wide and have adjacent columns.

    B's row stride is positive, and its rows are readable to the end of their last vector. Without cheap masks, the
    rows of C are whole vectors too.
    """

    A_ROW = 0
    A_COLUMN = 1
    B = 2
    B_ROW = 3
    C_ROW = 4
    COLUMNS = 5
    DEPTH = 6
    ACCUMULATES = 7  # adds to C if not zero, and overwrites it otherwise
    PREFETCHES_C = 8
    SOURCE = 9  # if not null, B is yet to be filled from here, and is a full panel
    SOURCE_ROW = 10
    PREFETCHES_B = 11  # the next panel is packed right after this one, and may be far from the cache
    AHEAD = 12  # starts as zero: how many elements past its place in B a tile prefetches


def define(module: Module, geometry: Geometry) -> None:
    """Defines `void multiply_panel(ptr panel, ptr a, ptr c, i64 rows)`."""
    widest, element = geometry.panel_vectors, geometry.element
    narrow_kernel = _define_tile(module, geometry, NARROW_TILE_ROWS, 1)
    wider_kernels = [_define_tile(module, geometry, TILE_ROWS, vectors) for vectors in range(2, widest + 1)]
    short_kernel = _define_tile(module, geometry, SHORT_TILE_ROWS, widest)
    packing_kernel = _define_tile(module, geometry, TILE_ROWS, widest, packs=True)

    with module.function("multiply_panel", VOID, (PTR, PTR, PTR, I64)) as fn:
        panel, a, c, rows = fn.args
        columns = Panel.COLUMNS.load(panel)
        kernel = fn.symbol(narrow_kernel)
        for vectors, wider in enumerate(wider_kernels, 1):
            kernel = fn.select(columns > vectors * geometry.lanes, fn.symbol(wider), kernel)
        height = fn.select(columns > geometry.lanes, fn.const(I64, TILE_ROWS), NARROW_TILE_ROWS)
        is_widest = columns > (widest - 1) * geometry.lanes

        packs = Panel.SOURCE.load(panel) != 0
        with fn.when(packs):
            fn.call(packing_kernel, VOID, panel, a, c, rows)
        top = fn.variable(I64, packs.to(I64) * TILE_ROWS)
        with fn.forever() as tiling:
            rest, c_row = rows - top.get(), Panel.C_ROW.load(panel)
            tiling.leave_if(rest <= 0)
            tile_a, tile_c = (
                a.offset(top.get() * Panel.A_ROW.load(panel), element),
                c.offset(top.get() * c_row, element),
            )
            with fn.when(Panel.PREFETCHES_C.load(panel) != 0):
                with fn.loop(0, height, runs=True) as row:
                    for column in range(0, geometry.panel_columns, geometry.line):
                        fn.prefetch(tile_c.offset(row * c_row + (column + geometry.line - 1), element), write=True)
            with fn.when(Panel.PREFETCHES_B.load(panel) != 0):
                # Each of the first tiles fetches one line of the next panel in every unrolled step.
                line, width = divide(top.get(), TILE_ROWS) * geometry.line, geometry.panel_columns
                Panel.AHEAD.store(panel, fn.select(line < UNROLL * width, Panel.DEPTH.load(panel) * width + line, 0))
            # One or two short tiles finish the rows with at most one to spare.
            is_short = is_widest & ((rest <= SHORT_TILE_ROWS) | ((rest > TILE_ROWS) & (rest <= 2 * SHORT_TILE_ROWS)))
            fn.call(fn.select(is_short, fn.symbol(short_kernel), kernel), VOID, panel, tile_a, tile_c, rest)
            top.set(top.get() + fn.select(is_short, fn.const(I64, SHORT_TILE_ROWS), height))


def _define_tile(module: Module, geometry: Geometry, height: int, vectors: int, packs: bool = False) -> str:
    name = f"{'packing_tile' if packs else 'tile'}_{height}x{vectors}"
    with module.function(name, VOID, (PTR, PTR, PTR, I64)) as fn:
        panel, a, c, rows = fn.args
        tile = _Tile(geometry, panel, a, rows, height, vectors)
        if packs:
            tile.multiply_while_packing()
        elif (height, vectors) == (TILE_ROWS, geometry.panel_vectors):
            tile.multiply(first_step=tile.multiply_unrolled())
        else:
            tile.multiply(first_step=0)
        tile.store(c)
    return name


class _Tile:
    """Writes the code of one tile of C."""

    def __init__(self, geometry: Geometry, panel: Reg, a: Reg, rows: Reg, height: int, vectors: int) -> None:
        self.fn, self.geometry, self.element = panel.fn, geometry, geometry.element
        self.panel, self.rows, self.height = panel, rows, height
        self.depth = Panel.DEPTH.load(panel)
        self.a, self.a_column = self.fn.variable(PTR, a), Panel.A_COLUMN.load(panel)
        self.a_offsets = self._row_offsets(Panel.A_ROW.load(panel))
        self.b, self.b_row = Panel.B.load(panel, PTR), Panel.B_ROW.load(panel)
        self.sums = Sums(self.fn, geometry, height, vectors)
        self.columns = self.sums.columns

    def multiply(self, first_step: Reg | int) -> None:
        start, stop = first_step * self.b_row, self.depth * self.b_row
        width = self.geometry.panel_columns
        with self.fn.loop(start, stop, self.b_row, runs=isinstance(first_step, int)) as offset:
            row = self.b.offset(offset, self.element)
            if self.columns.stop == width:
                # Few rows of A read B where it lies, and the hardware does not follow so many of its rows in time.
                for column in range(0, width, self.geometry.line):
                    self.fn.prefetch(row.offset(PREFETCH_PANELS * width + column, self.element), locality=2)
            self._add_products(self._take_a(self.a_column), self.sums.load_row(row))

    def multiply_unrolled(self) -> Reg:
        """Takes as many steps as it can with the strides of the commonest case built in, and says how many."""
        width = self.geometry.panel_columns
        steps = self.fn.select((self.a_column == 1) & (self.b_row == width), self.depth & -UNROLL, 0)
        b_ahead = self.b.offset(Panel.AHEAD.load(self.panel), self.element)
        with self.fn.loop(0, steps * width, UNROLL * width) as offset:
            a, b = self._take_a(UNROLL), self.b.offset(offset, self.element)
            self.fn.prefetch(b_ahead.offset(offset, self.element), locality=2)
            for step in range(UNROLL):
                self._add_products(
                    a.offset(step, self.element), self.sums.load_row(b.offset(step * width, self.element))
                )
        return steps

    def multiply_while_packing(self) -> None:
        """Reads B from its source and stores it on the way, so that the copy hides behind the arithmetic."""
        fn, element, line = self.fn, self.element, self.geometry.line
        source, source_row = Panel.SOURCE.load(self.panel, PTR), Panel.SOURCE_ROW.load(self.panel)
        with fn.loop(0, self.depth, runs=True) as step:
            old, new = source.offset(step * source_row, element), self.b.offset(step * self.columns.stop, element)
            b_vectors = self.sums.load_row(old)
            for column, b_vector in zip(self.columns, b_vectors, strict=True):
                fn.store(b_vector, new.offset(column, element))
            ahead = _opaque(old).offset(PREFETCH_ROWS * source_row, element)
            for column in range(line - 1, self.columns.stop + line - 1, line):
                fn.prefetch(ahead.offset(column, element))
            self._add_products(self._take_a(self.a_column), b_vectors)

    def store(self, c: Reg) -> None:
        mask = None
        if self.geometry.machine.has_cheap_masks:
            mask = self.geometry.mask(Panel.COLUMNS.load(self.panel) - self.columns[-1])
        c_rows = [c.offset(offset) for offset in self._row_offsets(Panel.C_ROW.load(self.panel))]
        self.sums.store(c_rows, Panel.ACCUMULATES.load(self.panel) != 0, mask)

    def _row_offsets(self, stride: Reg) -> list[Reg]:
        """In bytes. A tile that hangs over the edge repeats the last row, and stores the same values again."""
        offsets, stride_bytes = [self.fn.const(I64, 0)], stride * self.element.bytes
        for row in range(1, self.height):
            offsets.append(offsets[-1] + self.fn.select(self.rows > row, stride_bytes, 0))
        return offsets

    def _take_a(self, advance: Reg | int) -> Reg:
        """Gives the address of A's next column, and moves on."""
        column = _opaque(self.a.get())
        self.a.set(column.offset(advance, self.element))
        return column

    def _add_products(self, a_column: Reg, b_vectors: list[Reg]) -> None:
        self.sums.add_products(map(a_column.offset, self.a_offsets), b_vectors)


def _opaque(pointer: Reg) -> Reg:
    """Hides that a pointer advances steadily. LLVM would give each offset from it a register and an addition a step."""
    return pointer.frozen()
