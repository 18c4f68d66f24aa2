"""One block of a task: packs what must be packed, and tells the micro-kernels what to read and to prefetch."""

from __future__ import annotations

from dataclasses import dataclass

from tracegrad.codegen_cpu.gemm.geometry import LINE_BYTES, TILE_ROWS, Geometry, Matrix, divide_up
from tracegrad.codegen_cpu.gemm.packing import copy, pack
from tracegrad.codegen_cpu.gemm.plan import Plan
from tracegrad.codegen_cpu.gemm.tiles import UNROLL, Panels
from tracegrad.codegen_cpu.gemm.workspace import Workspace
from tracegrad.loops.llvm import I64, PTR, VOID, Reg

PREFETCH_ROWS = 8
PREFETCH_PANELS = 2  # of a B that few rows use up: the hardware does not follow so many of its rows in time


@dataclass(frozen=True)
class Piece:
    """A part of the product."""

    a: Matrix
    b: Matrix
    c: Matrix
    rows: Reg
    columns: Reg
    depth: Reg
    uses_kept_b: Reg
    kept_b: Reg  # its place in `Plan.KEPT_B`, where panels lie in the order of their use


def reuses_b(plan: Reg) -> Reg:
    """Whether each panel of B has a place of its own. With only one block of rows, each takes the place of the last."""
    return Plan.BLOCK_ROWS.load(plan) < Plan.ROWS.load(plan)


def multiply_block(geometry: Geometry, plan: Reg, workspace: Reg, block: Piece, is_new_b: Reg, adds: Reg) -> None:
    fn, element, width = plan.fn, geometry.element, geometry.panel_columns
    packs_a = Plan.PACKS_A.load(plan) != 0
    packed_a = Matrix.of_rows(element, Workspace.PACKED_A.address(workspace), geometry.spaced(block.depth))
    with fn.when(packs_a):
        pack(packed_a, block.a, block.rows, block.depth, Plan.A_SCALE.load(plan, PTR))
    a = block.a.unless(packs_a, packed_a)
    panels = fn.stack(I64, len(Panels), align=None)
    Panels.A_ROW.store(panels, a.row_stride)
    Panels.A_COLUMN.store(panels, a.column_stride)
    Panels.DEPTH.store(panels, block.depth)
    Panels.ACCUMULATES.store(panels, adds.to(I64))
    Panels.PREFETCHES_C.store(panels, Plan.PREFETCHES_C.load(plan))
    Panels.SOURCE_ROW.store(panels, block.b.row_stride)
    below, beside = PREFETCH_ROWS * element.bytes * block.b.row_stride, PREFETCH_PANELS * width * element.bytes
    Panels.SOURCE_AHEAD.store(panels, fn.select(Plan.STREAMS_B.load(plan) != 0, beside, below + (LINE_BYTES - 1)))
    _want_next_a(geometry, plan, panels, block)
    place = fn.select(block.uses_kept_b, block.kept_b, Workspace.PACKED_B.address(workspace))
    place_per_column = fn.select(block.uses_kept_b | reuses_b(plan), block.depth, 0)
    b_scale = Plan.B_SCALE.load(plan, PTR)
    is_plain = (block.b.column_stride == 1) & (b_scale == 0)
    may_read_in_place = is_plain & (Plan.PACKS_B.load(plan) == 0) & ~block.uses_kept_b
    rows_ahead = Plan.IS_KEPT.load(plan) * block.depth  # the next panel of a kept B may be far from the cache

    # The kernels take all the whole panels at once, unless each must be packed for them first.
    next_left = fn.variable(I64, 0)
    with fn.forever() as running:
        left = next_left.get()
        rest = block.columns - left
        panel_columns = fn.minimum(rest, width)
        padded_columns = (panel_columns + (geometry.lanes - 1)) & -geometry.lanes
        source, c = block.b.from_column(left), block.c.from_column(left)
        packed_b = Matrix.of_rows(element, place.offset(left * place_per_column, element), padded_columns)
        is_in_place = may_read_in_place & (panel_columns == padded_columns)
        is_unpacked = is_new_b & ~is_in_place
        kernel_packs = is_unpacked & is_plain & (rest >= width)
        packs_first = is_unpacked & ~kernel_packs
        with fn.when(packs_first):
            pack(packed_b, source, block.depth, panel_columns, b_scale)
        columns = fn.select(packs_first, panel_columns, fn.maximum(rest & -width, panel_columns))
        b_row = fn.select(is_in_place, source.row_stride, padded_columns)
        b = Matrix.of_rows(element, fn.select(is_in_place, source.address, packed_b.address), b_row)
        Panels.SOURCE.store(panels, fn.select(kernel_packs, source.address, 0))
        Panels.B_ROW.store(panels, b_row)
        Panels.B_PANEL.store(panels, fn.select(is_in_place, width, width * place_per_column))
        Panels.AHEAD.store(panels, fn.select(is_in_place, PREFETCH_PANELS, rows_ahead) * (width * element.bytes))
        with fn.when(kernel_packs):
            _want_next_b(geometry, panels, source, width)
        with fn.when(Plan.IS_KEPT.load(plan) != 0):
            _want_next_b(geometry, panels, b, width * block.depth)

        is_ragged = panel_columns != padded_columns
        scratch = Matrix.of_rows(element, Workspace.RAGGED_C.address(workspace), padded_columns)
        target = c
        if not geometry.machine.has_cheap_masks:
            target = c.unless(is_ragged, scratch)
            with fn.when(is_ragged & adds):
                pack(scratch, c, block.rows, columns)
        Panels.C_ROW.store(panels, target.row_stride)
        fn.call("multiply_panels", VOID, panels, a.address, b.address, target.address, block.rows, columns)
        if not geometry.machine.has_cheap_masks:
            with fn.when(is_ragged):
                copy(c, scratch, block.rows, columns)
        running.leave_if(columns == rest)
        next_left.set(left + columns)


def _want(panels: Reg, start: Reg, each_panel: Reg | int, each_tile: Reg | int, each_step: Reg | int) -> None:
    Panels.WANTED.store(panels, start)
    Panels.WANTED_PANEL.store(panels, each_panel)
    Panels.WANTED_TILE.store(panels, each_tile)
    Panels.WANTED_TURN.store(panels, UNROLL * each_step)


def _want_next_a(geometry: Geometry, plan: Reg, panels: Reg, block: Piece) -> None:
    """The next block of rows, a slice with each panel."""
    fn, size, a = plan.fn, geometry.element.bytes, block.a.from_row(block.rows)
    row, column = a.row_stride * size, a.column_stride * size

    def by_columns() -> None:
        slice_bytes = divide_up(block.rows * (size * geometry.panel_columns), block.columns)
        _want(panels, a.address.offset(LINE_BYTES - 1), slice_bytes, column, column)

    _want(panels, panels, 0, 0, 0)
    with fn.when(reuses_b(plan)):
        fn.choose(a.row_stride == 1, by_columns, lambda: _want(panels, a.address, row, TILE_ROWS * row, column))


def _want_next_b(geometry: Geometry, panels: Reg, b: Matrix, each_panel: Reg | int) -> None:
    """The ends of the next panel's rows. A tile takes one row in each turn, and the next tile the rows after those."""
    size = geometry.element.bytes
    end = b.address.offset((each_panel + geometry.panel_columns - 1) * size)
    _want(panels, end, each_panel * size, b.row_stride * size, b.row_stride * size)
