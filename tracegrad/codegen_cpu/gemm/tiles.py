"""The micro-kernels: a few rows of A, broadcast element by element, times a panel of B a few vectors wide."""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm.geometry import SHORT_TILE_ROWS, TILE_ROWS, Geometry, divide_up
from tracegrad.codegen_cpu.pool import Words
from tracegrad.loops.llvm import I64, PTR, VOID, Function, Module, Reg


class Panel(Words):
    """A product whose B and C are at most one panel wide, and have adjacent columns.

    Where masks are not cheap, B's rows must be readable to the end of their last vector.
    """

    A = 0
    A_ROW = 1
    A_COLUMN = 2
    B = 3
    B_ROW = 4
    C = 5
    C_ROW = 6
    COLUMNS = 7
    DEPTH = 8
    ACCUMULATES = 9  # adds to C if not zero, and overwrites it otherwise


def define(module: Module, geometry: Geometry) -> None:
    """Defines `void multiply_panel(ptr panel, i64 rows)`."""
    widest = geometry.panel_vectors
    kernels = [_define_kernel(module, geometry, TILE_ROWS, vectors) for vectors in range(1, widest + 1)]
    short_kernel = _define_kernel(module, geometry, SHORT_TILE_ROWS, widest)

    with module.function("multiply_panel", VOID, (PTR, I64)) as fn:
        panel, rows = fn.args
        vectors = divide_up(Panel.COLUMNS.load(panel), geometry.lanes)
        kernel = fn.symbol(kernels[0])
        for count, wider in enumerate(kernels[1:], 2):
            kernel = fn.select(vectors == count, fn.symbol(wider), kernel)
        # One or two short tiles finish the rows with at most one to spare.
        extra = rows % TILE_ROWS
        short_rows = fn.minimum(fn.select(extra + TILE_ROWS <= 2 * SHORT_TILE_ROWS, extra + TILE_ROWS, extra), rows)
        uses_short = (vectors == widest) & (extra != 0) & (extra <= SHORT_TILE_ROWS)
        tall_rows = fn.select(uses_short, rows - short_rows, rows)
        fn.call(kernel, VOID, panel, fn.const(I64, 0), tall_rows)
        with fn.when(uses_short):
            fn.call(short_kernel, VOID, panel, tall_rows, rows)


def _define_kernel(module: Module, geometry: Geometry, height: int, vectors: int) -> str:
    name, element, lanes = f"tiles_{height}x{vectors}", geometry.element, geometry.lanes
    with module.function(name, VOID, (PTR, I64, I64)) as fn:
        panel, start, stop = fn.args
        last_lanes = Panel.COLUMNS.load(panel) - (vectors - 1) * lanes
        last_mask = geometry.mask(last_lanes) if geometry.machine.has_cheap_masks else None
        masks = [None] * (vectors - 1) + [last_mask]

        def load_row(address: Reg) -> list[Reg]:
            return [fn.load(geometry.vector, address.offset(v * lanes, element), mask) for v, mask in enumerate(masks)]

        with fn.loop(start, stop, height) as top:
            # A tile that hangs over the edge repeats the last row, and stores the same values again.
            rows = [top] + [fn.intrinsic("smin", top + i, stop - 1) for i in range(1, height)]
            a, a_row, a_column = Panel.A.load(panel, PTR), Panel.A_ROW.load(panel), Panel.A_COLUMN.load(panel)
            b, b_row = Panel.B.load(panel, PTR), Panel.B_ROW.load(panel)
            c, c_row = Panel.C.load(panel, PTR), Panel.C_ROW.load(panel)
            a_rows = [a.offset(row * a_row, element) for row in rows]
            c_rows = [c.offset(row * c_row, element) for row in rows]
            for address in c_rows:
                for column in range(0, vectors * lanes, geometry.line):
                    fn.prefetch(address.offset(column, element), write=True)
            sums = [[fn.variable(geometry.vector, 0) for _ in masks] for _ in rows]
            with fn.loop(0, Panel.DEPTH.load(panel)) as k:
                bk = b.offset(k * b_row, element)
                b_vectors = load_row(bk)
                along = k * a_column
                for address, row_sums in zip(a_rows, sums, strict=True):
                    factor = fn.load(element, address.offset(along, element)).splat(lanes)
                    for total, b_vector in zip(row_sums, b_vectors, strict=True):
                        total.set(fn.intrinsic("fmuladd", factor, b_vector, total.get()))
            with fn.when(Panel.ACCUMULATES.load(panel) != 0):
                for address, row_sums in zip(c_rows, sums, strict=True):
                    for total, earlier in zip(row_sums, load_row(address), strict=True):
                        total.set(total.get() + earlier)
            for address, row_sums in zip(c_rows, sums, strict=True):
                for v, (total, mask) in enumerate(zip(row_sums, masks, strict=True)):
                    fn.store(total.get(), address.offset(v * lanes, element), mask)
    return name
