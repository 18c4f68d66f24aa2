"""One task of a product: the loops around the micro-kernels, for one band of rows and one block of columns.

A block of B stays packed in L2 while blocks of A pass by it. It is packed into the thread's workspace, or into the
caller's memory if later calls will want it. Tasks share nothing that they write, so threads never wait for each other.
"""

from __future__ import annotations

from dataclasses import replace

from tracegrad.codegen_cpu import polling
from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.gemm.block import Piece, multiply_block, reuses_b
from tracegrad.codegen_cpu.gemm.geometry import (
    TILE_ROWS,
    Geometry,
    Matrix,
    divide,
    divide_up,
    divide_with_rest,
    round_up,
)
from tracegrad.codegen_cpu.gemm.packing import copy, pack
from tracegrad.codegen_cpu.gemm.plan import Plan
from tracegrad.codegen_cpu.gemm.problem import Problem, operands_of_batch
from tracegrad.codegen_cpu.gemm.workspace import Workspace
from tracegrad.loops.llvm import I32, I64, PTR, UNOPTIMIZED, VOID, Function, Module, Reg


def define(module: Module, geometry: Geometry) -> None:
    with module.function("task", I32, KERNEL_PARAMETERS) as fn:
        fn.attributes = UNOPTIMIZED
        context, plan, task = fn.args
        workspace = fn.call("borrow_workspace", PTR)
        with fn.when(workspace == 0):
            fn.ret(Status.OUT_OF_MEMORY)
        piece, first_row, first_column = _locate(fn, geometry, plan, task, workspace)
        block_rows, block_depth = Plan.BLOCK_ROWS.load(plan), Plan.BLOCK_DEPTH.load(plan)
        holds_b = _claim_b(workspace, plan, piece) & (piece.depth <= block_depth) | (Plan.IS_KEPT.load(plan) != 0)

        def end(status: Reg | Status) -> None:
            fn.call("return_workspace", VOID, workspace)
            fn.ret(status)

        with fn.loop(0, piece.depth, block_depth, runs=True) as front:
            depth = fn.minimum(piece.depth - front, block_depth)
            kept_b = piece.kept_b.offset(front * round_up(piece.columns, geometry.lanes), geometry.element)
            with fn.loop(0, piece.rows, block_rows, runs=True) as top:
                a, b, c = piece.a.from_row(top).from_column(front), piece.b.from_row(front), piece.c.from_row(top)
                rows = fn.minimum(piece.rows - top, block_rows)
                block = replace(piece, a=a, b=b, c=c, rows=rows, depth=depth, kept_b=kept_b)
                multiply_block(geometry, plan, workspace, block, (top == 0) & ~holds_b, front > 0)
                with fn.when(front + depth == piece.depth):
                    status = _finish_block(geometry, context, plan, block, first_row + top, first_column)
                    with fn.when(status != Status.OK, unlikely=True):
                        end(status)
            with fn.when(front + depth < piece.depth), fn.when(polling.is_interrupted(context), unlikely=True):
                end(Status.INTERRUPTED)
        end(Status.OK)


def _locate(fn: Function, geometry: Geometry, plan: Reg, task: Reg, workspace: Reg) -> tuple[Piece, Reg, Reg]:
    """Gives the task's piece, and the row and column of C at which it starts."""
    element, problem = geometry.element, Plan.PROBLEM.load(plan, PTR)
    bands = Plan.BANDS.load(plan)
    piece, band = divide_with_rest(task, bands)
    matrix, column_block = divide_with_rest(piece, Plan.COLUMN_BLOCKS.load(plan))
    *starts, part = operands_of_batch(problem, matrix, element)

    rows, block_columns, part_depth = (word.load(plan) for word in (Plan.ROWS, Plan.BLOCK_COLUMNS, Plan.PART_DEPTH))
    tiles = divide_up(rows, TILE_ROWS)
    top, bottom = (fn.minimum(divide(tiles * edge, bands) * TILE_ROWS, rows) for edge in (band, band + 1))
    left, front = column_block * block_columns, part * part_depth
    columns = fn.minimum(Plan.COLUMNS.load(plan) - left, block_columns)
    depth = fn.minimum(Problem.K.load(problem) - front, part_depth)

    # A transposed product has one band, which is made in the workspace.
    is_transposed = Plan.IS_TRANSPOSED.load(plan) != 0
    a = Matrix(element, fn.select(is_transposed, *starts[::-1]), Plan.A_ROW.load(plan), Plan.A_COLUMN.load(plan))
    b = Matrix(element, fn.select(is_transposed, *starts), Plan.B_ROW.load(plan), Plan.B_COLUMN.load(plan))
    first_row = matrix * Problem.M.load(problem) + fn.select(is_transposed, left, top)
    first_column = fn.select(is_transposed, 0, left)
    scratch = Matrix.of_rows(element, Workspace.TRANSPOSED_C.address(workspace), geometry.spaced(columns))
    c = _result(geometry, plan).from_row(first_row).from_column(first_column).unless(is_transposed, scratch)
    a, b = a.from_row(top).from_column(front), b.from_row(front).from_column(left)
    # The first band fills the kept B, and meanwhile the others pack for themselves.
    uses_kept_b = (Plan.KEPT_B.load(plan) != 0) & ((band == 0) | (Plan.IS_KEPT.load(plan) != 0))
    kept_before = left * Problem.K.load(problem) + front * round_up(columns, geometry.lanes)
    kept_b = Plan.KEPT_B.load(plan, PTR).offset(kept_before, element)
    return Piece(a, b, c, bottom - top, columns, depth, uses_kept_b, kept_b), first_row, first_column


def _result(geometry: Geometry, plan: Reg) -> Matrix:
    return Matrix.of_rows(geometry.element, Plan.RESULT.load(plan, PTR), Problem.N.load(Plan.PROBLEM.load(plan, PTR)))


def _claim_b(workspace: Reg, plan: Reg, piece: Piece) -> Reg:
    """Labels the workspace with this task's block of B, and says whether it is packed there already."""
    label = {
        Workspace.PRODUCT: plan.fn.select(piece.uses_kept_b, 0, Plan.NUMBER.load(plan)),
        Workspace.B_SOURCE: piece.b.address.to(I64),
        Workspace.B_COLUMNS: piece.columns,
    }
    product, source, columns = (word.load(workspace) == value for word, value in label.items())
    for word, value in label.items():
        word.store(workspace, value)
    return product & source & columns & reuses_b(plan) & ~piece.uses_kept_b


def _finish_block(geometry: Geometry, context: Reg, plan: Reg, block: Piece, top: Reg, left: Reg) -> Reg:
    fn, is_transposed = plan.fn, Plan.IS_TRANSPOSED.load(plan) != 0
    with fn.when(is_transposed):
        store = pack if geometry.machine.has_cheap_masks else copy  # the rows of C have no padding
        store(_result(geometry, plan).from_row(top), block.c.transposed, block.columns, block.rows)
    status, epilogue = fn.variable(I32, Status.OK), Plan.EPILOGUE.load(plan, PTR)
    with fn.when(epilogue != 0):
        arguments = Problem.EPILOGUE_ARGUMENTS.load(Plan.PROBLEM.load(plan, PTR), PTR)
        bottom = top + fn.select(is_transposed, block.columns, block.rows)
        right = left + fn.select(is_transposed, block.rows, block.columns)
        status.set(fn.call(epilogue, I32, context, arguments, top, bottom, left, right))
    return status.get()
