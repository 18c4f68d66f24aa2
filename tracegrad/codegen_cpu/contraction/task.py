"""The tasks: one block of the product, and one block of the sum of its parts."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.contraction.problem import (
    BLOCK_DEPTH,
    MOST_COLUMNS,
    MOST_ROWS,
    WORDS_PER_AXIS,
    Block,
    Cuts,
    Problem,
)
from tracegrad.codegen_cpu.contraction.tables import IN_A, IN_B
from tracegrad.codegen_cpu.contraction.tiles import Panel
from tracegrad.codegen_cpu.gemm.geometry import Geometry, divide, divide_up
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Function, Module, Reg

BAND_ROWS = 96  # pass over all the panels together, and then through the epilogue, while they are in the cache


def most_columns(geometry: Geometry) -> int:
    return MOST_COLUMNS * 4 // geometry.element.bytes


def define(module: Module, geometry: Geometry) -> None:
    _define_block(module, geometry)
    _define_task(module, geometry)
    _define_add_parts(module, geometry)


def take(number: Reg, count: Reg) -> tuple[Reg, Reg]:
    rest = divide(number, count)
    return number - rest * count, rest


def run_epilogue(fn: Function, problem: Reg, *block: Reg) -> None:
    epilogue = Problem.EPILOGUE.load(problem, PTR)
    with fn.when(epilogue != 0):
        status = fn.call(epilogue, I32, fn.args[0], Problem.EPILOGUE_ARGUMENTS.load(problem, PTR), *block)
        with fn.when(status != Status.OK, unlikely=True):
            fn.ret(status)


def _define_task(module: Module, geometry: Geometry) -> None:
    with module.function("multiply_task", I32, KERNEL_PARAMETERS) as fn:
        context, cuts, task = fn.args
        problem = Cuts.PROBLEM.load(cuts, PTR)
        m, n, k, groups = (word.load(problem) for word in (Problem.M, Problem.N, Problem.K, Problem.GROUPS))
        column_block, rest = take(task, Cuts.COLUMN_BLOCKS.load(cuts))
        group, rest = take(rest, groups)
        row_block, part = take(rest, Cuts.ROW_BLOCKS.load(cuts))

        def span(block: Reg, size: Cuts, whole: Reg) -> tuple[Reg, Reg]:
            start = block * size.load(cuts)
            return start, fn.minimum(size.load(cuts), whole - start)

        (top, rows), (left, columns) = span(row_block, Cuts.ROWS, m), span(column_block, Cuts.COLUMNS, n)
        front, depth = span(part, Cuts.PART_DEPTH, k)
        sums, is_whole = Cuts.SUMS.load(cuts, PTR), (Cuts.PARTS.load(cuts) == 1).to(I64)
        sums = sums.offset(part * m * groups * n, geometry.element)
        extents = {"top": top, "rows": rows, "left": left, "columns": columns, "front": front, "depth": depth}
        block = Block.new(fn, sums=sums, group=group, finishes=is_whole, **extents)
        fn.ret(fn.call("multiply_block", I32, context, problem, block))


def _define_block(module: Module, geometry: Geometry) -> None:
    element, width = geometry.element, geometry.panel_columns
    with module.function("multiply_block", I32, (PTR, PTR, PTR), export=True) as fn:
        _, problem, block = fn.args
        top, rows, left, columns, front, depth, group = (word.load(block) for word in list(Block)[:7])
        row_offsets, a_offsets, b_offsets = (fn.stack(I64, size) for size in (MOST_ROWS, BLOCK_DEPTH, BLOCK_DEPTH))
        panels = fn.stack(element, BLOCK_DEPTH * most_columns(geometry))
        row_axes, row_rank = Problem.AXES.address(problem), Problem.ROW_RANK.load(problem)
        depth_axes, depth_rank = row_axes.offset(row_rank * WORDS_PER_AXIS, I64), Problem.DEPTH_RANK.load(problem)
        fn.call("list_offsets", VOID, row_offsets, row_axes, row_rank, fn.const(I64, IN_A), top, rows)

        n, b_column = Problem.N.load(problem), Problem.B_COLUMN.load(problem)
        c_row, c_left = Problem.GROUPS.load(problem) * n, group * n + left
        a = Problem.A.load(problem, PTR).offset(group * Problem.A_GROUP.load(problem), element)
        b = Problem.B.load(problem, PTR).offset(group * Problem.B_GROUP.load(problem) + left * b_column, element)
        c = Block.SUMS.load(block, PTR).offset(top * c_row + c_left, element)
        panel = Panel.new(fn, a=a, depth_offsets=a_offsets, b_row=width, c_row=c_row)
        layers = fn.maximum(divide_up(depth, BLOCK_DEPTH), 1)  # with no depth, the zeros must still be stored
        layer_depth = divide_up(depth, layers)
        with fn.loop(0, layers, runs=True) as layer:
            first = front + layer * layer_depth
            steps = fn.minimum(layer_depth, front + depth - first)
            for table, operand in ((a_offsets, IN_A), (b_offsets, IN_B)):
                fn.call("list_offsets", VOID, table, depth_axes, depth_rank, fn.const(I64, operand), first, steps)
            fn.call("pack", VOID, panels, b, b_offsets, steps, b_column, columns)
            Panel.DEPTH.store(panel, steps)
            Panel.ACCUMULATES.store(panel, layer)
            with fn.loop(0, rows, BAND_ROWS, runs=True) as band:
                height = fn.minimum(rows - band, BAND_ROWS)
                with fn.loop(0, columns, width, runs=True) as column:
                    Panel.B.store(panel, panels.offset(column * steps, element))
                    Panel.COLUMNS.store(panel, fn.minimum(columns - column, width))
                    corner = c.offset(band * c_row + column, element)
                    fn.call("multiply_panel", VOID, panel, row_offsets.offset(band, I64), corner, height)
                with fn.when((layer == layers - 1) & (Block.FINISHES.load(block) != 0)):
                    run_epilogue(fn, problem, top + band, top + band + height, c_left, c_left + columns)
        fn.ret(Status.OK)


def _define_add_parts(module: Module, geometry: Geometry) -> None:
    element = geometry.element
    with module.function("add_parts", I32, KERNEL_PARAMETERS, export=True) as fn:
        _, cuts, band = fn.args
        problem = Cuts.PROBLEM.load(cuts, PTR)
        m, c_row = Problem.M.load(problem), Problem.GROUPS.load(problem) * Problem.N.load(problem)
        top, sums, c = band * BAND_ROWS, Cuts.SUMS.load(cuts, PTR), Problem.C.load(problem, PTR)
        bottom = fn.minimum(top + BAND_ROWS, m)

        def add(first: Reg, lanes: int) -> None:
            total = fn.variable(element.vector(lanes), 0)
            with fn.loop(0, Cuts.PARTS.load(cuts), runs=True) as part:
                total.set(total.get() + fn.load(total.ty, sums.offset(part * m * c_row + first, element)))
            fn.store(total.get(), c.offset(first, element))

        start, stop = top * c_row, bottom * c_row
        tail = start + ((stop - start) & -geometry.line)
        with fn.loop(start, tail, geometry.line) as first:
            add(first, geometry.line)
        with fn.loop(tail, stop) as first:
            add(first, 1)
        run_epilogue(fn, problem, top, bottom, fn.const(I64, 0), c_row)
        fn.ret(Status.OK)
