"""One task of a product: the loops around the micro-kernels, for one band of rows and one block of columns.

A block of B stays packed in L2 while blocks of A pass by it. Tasks share nothing that they write, so threads never wait
for each other.
"""

from __future__ import annotations

from dataclasses import dataclass

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.gemm.geometry import BLOCK_ROWS, TILE_ROWS, Geometry, Matrix, divide_up
from tracegrad.codegen_cpu.gemm.plan import Plan
from tracegrad.codegen_cpu.gemm.problem import WORDS_PER_BATCH_AXIS, Problem
from tracegrad.codegen_cpu.gemm.tiles import Panel
from tracegrad.codegen_cpu.gemm.workspace import Workspace
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Function, Module, Reg


@dataclass(frozen=True)
class Piece:
    """The product that one task computes. Its C starts at row `top` and column `left` of the whole."""

    a: Matrix
    b: Matrix
    c: Matrix
    rows: Reg
    columns: Reg
    depth: Reg
    top: Reg
    left: Reg


def define(module: Module, geometry: Geometry) -> None:
    with module.function("task", I32, KERNEL_PARAMETERS) as fn:
        context, plan, task = fn.args
        problem = Plan.PROBLEM.load(plan, PTR)
        piece = _locate(fn, geometry, plan, task)
        workspace = fn.call("borrow_workspace", PTR)
        with fn.when(workspace == 0):
            fn.ret(Status.OUT_OF_MEMORY)
        block_depth = Plan.BLOCK_DEPTH.load(plan)
        holds_b = _claim_b(workspace, plan, piece) & (piece.depth <= block_depth)

        with fn.loop(0, fn.maximum(piece.depth, 1), block_depth, runs=True) as front:
            depth = fn.minimum(piece.depth - front, block_depth)
            with fn.loop(0, piece.rows, BLOCK_ROWS, runs=True) as top:
                rows = fn.minimum(piece.rows - top, BLOCK_ROWS)
                a, b, c = piece.a.from_row(top).from_column(front), piece.b.from_row(front), piece.c.from_row(top)
                block = Piece(a, b, c, rows, piece.columns, depth, piece.top + top, piece.left)
                _multiply_block(fn, geometry, plan, workspace, block, (top == 0) & ~holds_b, front > 0)

                epilogue = Plan.EPILOGUE.load(plan, PTR)
                with fn.when((epilogue != 0) & (front + depth == piece.depth)):
                    bounds = block.top, block.top + rows, block.left, block.left + block.columns
                    status = fn.call(epilogue, I32, context, Problem.EPILOGUE_ARGUMENTS.load(problem, PTR), *bounds)
                    with fn.when(status != Status.OK, unlikely=True):
                        fn.call("return_workspace", VOID, workspace)
                        fn.ret(status)
        fn.call("return_workspace", VOID, workspace)
        fn.ret(Status.OK)


def _locate(fn: Function, geometry: Geometry, plan: Reg, task: Reg) -> Piece:
    element, problem = geometry.element, Plan.PROBLEM.load(plan, PTR)
    rows, columns = Problem.M.load(problem), Problem.N.load(problem)
    bands = Plan.BANDS.load(plan)
    rest, band = _divmod(task, bands)
    matrix, column_block = _divmod(rest, Plan.COLUMN_BLOCKS.load(plan))

    a_start, b_start = fn.variable(PTR, Problem.A.load(problem, PTR)), fn.variable(PTR, Problem.B.load(problem, PTR))
    outer, rank = fn.variable(I64, matrix), Problem.BATCH_RANK.load(problem)
    with fn.loop(0, rank) as inner_axes:
        axis = Problem.BATCHES.address(problem).offset((rank - 1 - inner_axes) * WORDS_PER_BATCH_AXIS, I64)
        extent, a_stride, b_stride = (fn.load(I64, axis.offset(i, I64)) for i in range(WORDS_PER_BATCH_AXIS))
        rest, index = _divmod(outer.get(), extent)
        outer.set(rest)
        a_start.set(a_start.get().offset(index * a_stride, element))
        b_start.set(b_start.get().offset(index * b_stride, element))
    part = outer.get()

    tiles = divide_up(rows, TILE_ROWS)
    top, bottom = (fn.minimum(tiles * edge // bands * TILE_ROWS, rows) for edge in (band, band + 1))
    block_columns, part_depth = Plan.BLOCK_COLUMNS.load(plan), Plan.PART_DEPTH.load(plan)
    left, front = column_block * block_columns, part * part_depth
    a = Matrix(element, a_start.get(), Problem.A_ROW.load(problem), Problem.A_COLUMN.load(problem))
    b = Matrix(element, b_start.get(), Problem.B_ROW.load(problem), Problem.B_COLUMN.load(problem))
    c = Matrix(element, Plan.RESULT.load(plan, PTR), columns, fn.const(I64, 1))
    return Piece(
        a.from_row(top).from_column(front),
        b.from_row(front).from_column(left),
        c.from_row(matrix * rows + top).from_column(left),
        rows=bottom - top,
        columns=fn.minimum(columns - left, block_columns),
        depth=fn.minimum(Problem.K.load(problem) - front, part_depth),
        top=matrix * rows + top,
        left=left,
    )


def _divmod(dividend: Reg, divisor: Reg) -> tuple[Reg, Reg]:
    quotient = dividend // divisor
    return quotient, dividend - quotient * divisor


def _claim_b(workspace: Reg, plan: Reg, piece: Piece) -> Reg:
    """Labels the workspace with this task's block of B, and says whether it had that label already."""
    label = {
        Workspace.PRODUCT: Plan.NUMBER.load(plan),
        Workspace.B_SOURCE: piece.b.address.to(I64),
        Workspace.FIRST_COLUMN: piece.left,
    }
    product, source, left = (word.load(workspace) == value for word, value in label.items())
    for word, value in label.items():
        word.store(workspace, value)
    return product & source & left


def _multiply_block(
    fn: Function, geometry: Geometry, plan: Reg, workspace: Reg, block: Piece, is_new_b: Reg, accumulates: Reg
) -> None:
    element, one = geometry.element, fn.const(I64, 1)
    has_depth = block.depth > 0
    packs_a, packs_b = ((word.load(plan) != 0) & has_depth for word in (Plan.PACKS_A, Plan.PACKS_B))

    packed_a = Matrix(element, Workspace.PACKED_A.address(workspace), one, fn.const(I64, BLOCK_ROWS))
    with fn.when(packs_a):
        _pack(packed_a.transposed, block.a.transposed, block.depth, block.rows)
    panel = fn.stack(I64, len(Panel), align=None)
    for word, value in zip(
        (Panel.A, Panel.A_ROW, Panel.A_COLUMN), block.a.unless(packs_a, packed_a).arguments, strict=True
    ):
        word.store(panel, value)
    Panel.DEPTH.store(panel, block.depth)

    with fn.loop(0, block.columns, geometry.panel_columns, runs=True) as left:
        columns = fn.minimum(block.columns - left, geometry.panel_columns)
        padded_columns = (columns + (geometry.lanes - 1)) & -geometry.lanes
        b, c = block.b.from_column(left), block.c.from_column(left)
        place = Workspace.PACKED_B.address(workspace).offset(left * block.depth, element)
        packed_b = Matrix(element, place, padded_columns, one)
        with fn.when(packs_b & is_new_b):
            _pack(packed_b, b, block.depth, columns)
        b = b.unless(packs_b, packed_b)
        Panel.B.store(panel, b.address)
        Panel.B_ROW.store(panel, b.row_stride)
        Panel.COLUMNS.store(panel, columns)

        def multiply_into(target: Matrix, adds: Reg) -> None:
            Panel.C.store(panel, target.address)
            Panel.C_ROW.store(panel, target.row_stride)
            Panel.ACCUMULATES.store(panel, adds.to(I64))
            fn.call("multiply_panel", VOID, panel, block.rows)

        def multiply_through_scratch() -> None:
            scratch = Matrix(element, Workspace.RAGGED_C.address(workspace), padded_columns, one)
            with fn.when(accumulates):
                _pack(scratch, c, block.rows, columns)
            multiply_into(scratch, accumulates)
            with fn.loop(0, block.rows, runs=True) as row:
                with fn.loop(0, columns, runs=True) as column:
                    value = fn.load(element, scratch.from_row(row).from_column(column).address)
                    fn.store(value, c.from_row(row).from_column(column).address)

        if geometry.machine.has_cheap_masks:
            multiply_into(c, accumulates)
        else:
            fn.choose(columns == padded_columns, lambda: multiply_into(c, accumulates), multiply_through_scratch)


def _pack(target: Matrix, source: Matrix, rows: Reg, columns: Reg) -> None:
    rows.fn.call("pack", VOID, target.address, target.row_stride, *source.arguments, rows, columns)
