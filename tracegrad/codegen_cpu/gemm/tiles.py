"""The micro-kernels: a few rows of A, broadcast element by element, times a panel of B a few vectors wide."""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm.geometry import TILE_ROWS, Geometry
from tracegrad.codegen_cpu.pool import Words
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg

SHORT_TILE_ROWS = 4
NARROW_TILE_ROWS = 8  # a tile one vector wide needs more rows to hide the latency of its sums
PREFETCH_ROWS = 8


class Panel(Words):
    """A product, not empty, whose B and C are at most one panel wide and have adjacent columns.

    B's rows are distinct, and readable to the end of their last vector. Without cheap masks, C's are whole vectors.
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
            # One or two short tiles finish the rows with at most one to spare.
            is_short = is_widest & ((rest <= SHORT_TILE_ROWS) | ((rest > TILE_ROWS) & (rest <= 2 * SHORT_TILE_ROWS)))
            fn.call(fn.select(is_short, fn.symbol(short_kernel), kernel), VOID, panel, tile_a, tile_c, rest)
            top.set(top.get() + fn.select(is_short, fn.const(I64, SHORT_TILE_ROWS), height))


def _define_tile(module: Module, geometry: Geometry, height: int, vectors: int, packs: bool = False) -> str:
    """A kernel that `packs` reads the panel from its source and stores it on the way, hidden behind the arithmetic."""
    name = f"{'packing_tile' if packs else 'tile'}_{height}x{vectors}"
    element, lanes = geometry.element, geometry.lanes
    columns = range(0, vectors * lanes, lanes)
    with module.function(name, VOID, (PTR, PTR, PTR, I64)) as fn:
        panel, a, c, rows = fn.args

        def row_addresses(first: Reg, stride: Reg) -> list[Reg]:
            """A tile that hangs over the edge repeats the last row, and stores the same values again."""
            addresses = [first]
            for row in range(1, height):
                addresses.append(addresses[-1].offset(fn.select(rows > row, stride, 0), element))
            return addresses

        a_rows, a_column = row_addresses(a, Panel.A_ROW.load(panel)), Panel.A_COLUMN.load(panel)
        b, b_row = fn.variable(PTR, Panel.B.load(panel, PTR)), Panel.B_ROW.load(panel)
        b_end = b.get().offset(Panel.DEPTH.load(panel) * b_row, element)
        source, source_row = fn.variable(PTR, Panel.SOURCE.load(panel, PTR)), Panel.SOURCE_ROW.load(panel)
        along = fn.variable(I64, 0)
        sums = [[fn.variable(geometry.vector, 0) for _ in columns] for _ in a_rows]
        with fn.forever() as steps:
            row = (source if packs else b).get()
            b_vectors = [fn.load(geometry.vector, row.offset(column, element)) for column in columns]
            if packs:
                for column, b_vector in zip(columns, b_vectors, strict=True):
                    fn.store(b_vector, b.get().offset(column, element))
                ahead = row.offset(PREFETCH_ROWS * source_row, element)
                for column in range(0, vectors * lanes, geometry.line):
                    fn.prefetch(ahead.offset(column + geometry.line - 1, element))
                source.set(row.offset(source_row, element))
            for address, row_sums in zip(a_rows, sums, strict=True):
                factor = fn.load(element, address.offset(along.get(), element)).splat(lanes)
                for total, b_vector in zip(row_sums, b_vectors, strict=True):
                    total.set(fn.intrinsic("fmuladd", factor, b_vector, total.get()))
            along.set(along.get() + a_column)
            b.set(b.get().offset(b_row, element))
            steps.leave_if(b.get() == b_end)

        masks: list[Reg | None] = [None] * vectors
        if geometry.machine.has_cheap_masks and not packs:
            masks[-1] = geometry.mask(Panel.COLUMNS.load(panel) - columns[-1])
        c_vectors = [
            (total, address.offset(column, element), mask)
            for address, row_sums in zip(row_addresses(c, Panel.C_ROW.load(panel)), sums, strict=True)
            for total, column, mask in zip(row_sums, columns, masks, strict=True)
        ]
        with fn.when(Panel.ACCUMULATES.load(panel) != 0):
            for total, address, mask in c_vectors:
                total.set(total.get() + fn.load(geometry.vector, address, mask))
        for total, address, mask in c_vectors:
            fn.store(total.get(), address, mask)
    return name
