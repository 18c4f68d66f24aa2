"""The micro-kernels: a few rows of A, each from its own address, times a packed panel of B.

Most layers have whole panels only. So the kernel for a narrower last one is a routine of its own, which a program
hands over if it needs it.
"""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.gemm.geometry import TILE_ROWS, Geometry, divide
from tracegrad.codegen_cpu.gemm.sums import Sums
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg

KERNEL_SIGNATURE = (PTR, PTR, PTR, PTR, I64)  # the product, B, the rows' offsets, C, and how many rows
_SHORT_TILE_ROWS = 4
_NARROW_TILE_ROWS = 8  # of one vector each, enough to hide the latency of their sums


class Panels(Words):
    A = 0
    DEPTH_OFFSETS = 1
    DEPTH = 2
    B_ROW = 3
    B_PANEL = 4
    COLUMNS = 5  # B is readable to the end of their last vector
    C_ROW = 6
    ACCUMULATES = 7  # adds to C if not zero, and overwrites it otherwise
    EDGE = 8  # the kernel for the columns after the whole panels


def define(module: Module, geometry: Geometry) -> None:
    """Defines `multiply_panels`, which is called as a kernel is."""
    element, width = geometry.element, geometry.panel_columns
    _define_kernel(module, geometry, "tall_tiles", TILE_ROWS, geometry.panel_vectors, is_exact=True)
    _define_kernel(module, geometry, "short_tiles", _SHORT_TILE_ROWS, geometry.panel_vectors)
    with module.function("multiply_panels", VOID, KERNEL_SIGNATURE, export=True) as fn:
        panels, first_panel, offsets, c, rows = fn.args
        # Up to three short tiles finish the rows with at most one to spare.
        left_over = rows - divide(rows, TILE_ROWS) * TILE_ROWS
        short = fn.select((-left_over & (_SHORT_TILE_ROWS - 1)) > 1, left_over + TILE_ROWS, left_over)
        tall, columns, b = fn.maximum(rows - short, 0), Panels.COLUMNS.load(panels), fn.variable(PTR, first_panel)
        whole = columns & -width
        with fn.loop(0, whole, width, opaque=True) as column:
            corner = c.offset(column, element)
            fn.call("tall_tiles", VOID, panels, b.get(), offsets, corner, tall)
            below = corner.offset(tall * Panels.C_ROW.load(panels), element)
            fn.call("short_tiles", VOID, panels, b.get(), offsets.offset(tall, I64), below, rows - tall)
            b.set(b.get().offset(Panels.B_PANEL.load(panels), element))
        with fn.when(whole < columns):
            fn.call(Panels.EDGE.load(panels, PTR), VOID, panels, b.get(), offsets, c.offset(whole, element), rows)


def define_edge(module: Module, geometry: Geometry, name: str, vectors: int, is_ragged: bool) -> None:
    _define_kernel(
        module, geometry, name, TILE_ROWS if vectors > 1 else _NARROW_TILE_ROWS, vectors, is_ragged=is_ragged
    )


def _define_kernel(
    module: Module,
    geometry: Geometry,
    name: str,
    height: int,
    vectors: int,
    *,
    is_exact: bool = False,
    is_ragged: bool = False,
) -> None:
    """If it `is_exact`, the rows make whole tiles. If it `is_ragged`, the columns end inside its last vector."""
    element = geometry.element
    with module.function(name, VOID, KERNEL_SIGNATURE, export=True) as fn:
        panels, panel, row_offsets, c, count = fn.args
        with fn.loop(0, count, height, opaque=True) as top:
            # A tile that hangs over the edge repeats the last row, and stores the same values again.
            def rows() -> list[Reg]:
                return [top, *(top + row if is_exact else fn.minimum(top + row, count - 1) for row in range(1, height))]

            a = Panels.A.load(panels, PTR)
            a_rows = [a.offset(fn.load(I64, row_offsets.offset(row, I64))).frozen() for row in rows()]
            sums, b = Sums(fn, geometry, height, vectors), fn.variable(PTR, panel)
            depth_offsets, b_row = Panels.DEPTH_OFFSETS.load(panels, PTR), Panels.B_ROW.load(panels) * element.bytes
            with fn.loop(0, Panels.DEPTH.load(panels)) as step:
                offset = fn.load(I64, depth_offsets.offset(step, I64))
                sums.add_products([row.offset(offset) for row in a_rows], sums.load_row(b.get()))
                b.set(b.get().offset(b_row))
            c_row = Panels.C_ROW.load(panels)
            mask = geometry.mask(Panels.COLUMNS.load(panels) & (geometry.lanes - 1)) if is_ragged else None
            sums.store([c.offset(row * c_row, element) for row in rows()], Panels.ACCUMULATES.load(panels) != 0, mask)
