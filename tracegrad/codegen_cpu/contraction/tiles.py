"""The micro-kernels: a few rows of A, each from its own address, times a packed panel of B."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.gemm.geometry import TILE_ROWS, Geometry
from tracegrad.codegen_cpu.gemm.sums import Sums
from tracegrad.codegen_cpu.gemm.tiles import NARROW_TILE_ROWS, SHORT_TILE_ROWS
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg


class Panel(Words):
    A = 0
    DEPTH_OFFSETS = 1
    DEPTH = 2
    B = 3
    B_ROW = 4
    COLUMNS = 5  # at most a panel's; B is readable to the end of their last vector
    C_ROW = 6
    ACCUMULATES = 7  # adds to C if not zero, and overwrites it otherwise


def define(module: Module, geometry: Geometry) -> None:
    """Defines `void multiply_panel(ptr panel, ptr row_offsets, ptr c, i64 rows)`."""
    widest, lanes = geometry.panel_vectors, geometry.lanes
    heights = {vectors: TILE_ROWS if vectors > 1 else NARROW_TILE_ROWS for vectors in range(1, widest + 1)}
    kernels = {vectors: _define_tiles(module, geometry, height, vectors) for vectors, height in heights.items()}
    short_kernel = _define_tiles(module, geometry, SHORT_TILE_ROWS, widest)
    with module.function("multiply_panel", VOID, (PTR, PTR, PTR, I64), export=True) as fn:
        panel, offsets, c, rows = fn.args
        columns = Panel.COLUMNS.load(panel)
        for vectors in range(1, widest):
            with fn.when(columns <= vectors * lanes):
                fn.call(kernels[vectors], VOID, panel, offsets, c, rows)
                fn.ret()
        # One or two short tiles finish the rows with at most one to spare.
        left_over = rows % TILE_ROWS
        short = fn.select(left_over > SHORT_TILE_ROWS, 0, left_over)
        short = fn.select((short > 0) & (short <= 2 * SHORT_TILE_ROWS - TILE_ROWS), short + TILE_ROWS, short)
        tall = fn.maximum(rows - short, 0)
        fn.call(kernels[widest], VOID, panel, offsets, c, tall)
        below = c.offset(tall * Panel.C_ROW.load(panel), geometry.element)
        fn.call(short_kernel, VOID, panel, offsets.offset(tall, I64), below, rows - tall)


def _define_tiles(module: Module, geometry: Geometry, height: int, vectors: int) -> str:
    name, element = f"tiles_{height}x{vectors}", geometry.element
    with module.function(name, VOID, (PTR, PTR, PTR, I64)) as fn:
        panel, row_offsets, c, count = fn.args
        with fn.loop(0, count, height) as top:
            # A tile that hangs over the edge repeats the last row, and stores the same values again.
            def rows() -> list[Reg]:
                return [top, *(fn.minimum(top + row, count - 1) for row in range(1, height))]

            a = Panel.A.load(panel, PTR)
            a_rows = [a.offset(fn.load(I64, row_offsets.offset(row, I64))).frozen() for row in rows()]
            sums, b = Sums(fn, geometry, height, vectors), fn.variable(PTR, Panel.B.load(panel, PTR))
            depth_offsets, b_row = Panel.DEPTH_OFFSETS.load(panel, PTR), Panel.B_ROW.load(panel) * element.bytes
            with fn.loop(0, Panel.DEPTH.load(panel)) as step:
                offset = fn.load(I64, depth_offsets.offset(step, I64))
                sums.add_products([row.offset(offset) for row in a_rows], sums.load_row(b.get()))
                b.set(b.get().offset(b_row))
            c_rows = [c.offset(row * Panel.C_ROW.load(panel), element) for row in rows()]
            accumulates, in_last = Panel.ACCUMULATES.load(panel) != 0, Panel.COLUMNS.load(panel) - sums.columns[-1]
            if geometry.machine.has_cheap_masks:
                sums.store(c_rows, accumulates, geometry.mask(in_last))
            else:
                fn.choose(
                    in_last == geometry.lanes,
                    lambda: sums.store(c_rows, accumulates),
                    lambda: sums.store(c_rows, accumulates, geometry.mask(in_last)),
                )
    return name
