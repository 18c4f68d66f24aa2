"""The tasks: one block of the product, and one block of the sum of its parts."""

from __future__ import annotations

from tracegrad.codegen_cpu import polling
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
from tracegrad.codegen_cpu.contraction.tiles import Panels
from tracegrad.codegen_cpu.gemm.geometry import Geometry, divide_up, divide_with_rest
from tracegrad.loops.llvm import I32, I64, PTR, UNOPTIMIZED, VOID, Function, Module, Reg

BAND_ROWS = 96  # pass over all the panels together, and then through the epilogue, while they are in the cache


def most_columns(geometry: Geometry) -> int:
    return MOST_COLUMNS * 4 // geometry.element.bytes


def define(module: Module, geometry: Geometry) -> None:
    _define_block(module, geometry)
    _define_task(module, geometry)
    _define_add_parts(module, geometry)


def run_epilogue(fn: Function, problem: Reg, *block: Reg) -> None:
    epilogue = Problem.EPILOGUE.load(problem, PTR)
    with fn.when(epilogue != 0):
        status = fn.call(epilogue, I32, fn.args[0], Problem.EPILOGUE_ARGUMENTS.load(problem, PTR), *block)
        with fn.when(status != Status.OK, unlikely=True):
            fn.ret(status)


def _define_task(module: Module, geometry: Geometry) -> None:
    with module.function("multiply_task", I32, KERNEL_PARAMETERS) as fn:
        fn.attributes = UNOPTIMIZED
        context, cuts, task = fn.args
        problem = Cuts.PROBLEM.load(cuts, PTR)
        m, n, k, groups = (word.load(problem) for word in (Problem.M, Problem.N, Problem.K, Problem.GROUPS))
        rest, column_block = divide_with_rest(task, Cuts.COLUMN_BLOCKS.load(cuts))
        rest, group = divide_with_rest(rest, groups)
        part, row_block = divide_with_rest(rest, Cuts.ROW_BLOCKS.load(cuts))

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
        fn.attributes = UNOPTIMIZED
        _, problem, block = fn.args
        top, rows, left, columns, front, depth, group = (word.load(block) for word in list(Block)[:7])
        row_offsets, a_offsets, b_offsets = (fn.stack(I64, size) for size in (MOST_ROWS, BLOCK_DEPTH, BLOCK_DEPTH))
        packed = fn.stack(element, BLOCK_DEPTH * most_columns(geometry))
        row_axes, row_rank = Problem.AXES.address(problem), Problem.ROW_RANK.load(problem)
        depth_axes, depth_rank = row_axes.offset(row_rank * WORDS_PER_AXIS, I64), Problem.DEPTH_RANK.load(problem)
        fn.call("list_offsets", VOID, row_offsets, row_axes, row_rank, fn.const(I64, IN_A), top, rows)

        n, b_column = Problem.N.load(problem), Problem.B_COLUMN.load(problem)
        c_row, c_left = Problem.GROUPS.load(problem) * n, group * n + left
        a = Problem.A.load(problem, PTR).offset(group * Problem.A_GROUP.load(problem), element)
        b = Problem.B.load(problem, PTR).offset(group * Problem.B_GROUP.load(problem) + left * b_column, element)
        c = Block.SUMS.load(block, PTR).offset(top * c_row + c_left, element)
        edge = Problem.EDGE.load(problem)
        panels = Panels.new(fn, a=a, depth_offsets=a_offsets, b_row=width, columns=columns, c_row=c_row, edge=edge)
        # Where each term of a row has a cache line of its own, fewer of them fit beside a panel.
        is_scattered = fn.load(I64, depth_axes.offset(IN_A, I64)) >= geometry.line
        deepest = fn.select(is_scattered, fn.const(I64, BLOCK_DEPTH // 2), BLOCK_DEPTH)
        layers = fn.maximum(divide_up(depth, deepest), 1)  # with no depth, the zeros must still be stored
        layer_depth = divide_up(depth, layers)
        with fn.loop(0, layers, runs=True) as layer:
            polling.poll(fn)
            first = front + layer * layer_depth
            steps = fn.minimum(layer_depth, front + depth - first)
            for table, operand in ((a_offsets, IN_A), (b_offsets, IN_B)):
                fn.call("list_offsets", VOID, table, depth_axes, depth_rank, fn.const(I64, operand), first, steps)
            fn.call("pack", VOID, packed, b, b_offsets, steps, b_column, columns)
            Panels.DEPTH.store(panels, steps)
            Panels.B_PANEL.store(panels, steps * width)
            Panels.ACCUMULATES.store(panels, layer)
            with fn.loop(0, rows, BAND_ROWS, runs=True) as band:
                height, corner = fn.minimum(rows - band, BAND_ROWS), c.offset(band * c_row, element)
                fn.call("multiply_panels", VOID, panels, packed, row_offsets.offset(band, I64), corner, height)
                with fn.when((layer == layers - 1) & (Block.FINISHES.load(block) != 0)):
                    run_epilogue(fn, problem, top + band, top + band + height, c_left, c_left + columns)
        fn.ret(Status.OK)


def _define_add_parts(module: Module, geometry: Geometry) -> None:
    line = geometry.line
    with module.function("add_parts", I32, KERNEL_PARAMETERS, export=True) as fn:
        fn.attributes = UNOPTIMIZED
        _, cuts, band = fn.args
        problem = Cuts.PROBLEM.load(cuts, PTR)
        m, c_row = Problem.M.load(problem), Problem.GROUPS.load(problem) * Problem.N.load(problem)
        top, sums, c = band * BAND_ROWS, Cuts.SUMS.load(cuts, PTR), Problem.C.load(problem, PTR)
        bottom, parts, part_size = fn.minimum(top + BAND_ROWS, m), Cuts.PARTS.load(cuts), m * c_row
        start, stop = top * c_row, bottom * c_row
        tail = start + ((stop - start) & -line)
        fn.call("add_lines", VOID, c, sums, start, tail, parts, part_size)
        _add(geometry, 1, c, sums, tail, stop, parts, part_size)
        run_epilogue(fn, problem, top, bottom, fn.const(I64, 0), c_row)
        fn.ret(Status.OK)
    with module.function("add_lines", VOID, (PTR, PTR, I64, I64, I64, I64)) as fn:
        _add(geometry, line, *fn.args)


def _add(geometry: Geometry, lanes: int, c: Reg, sums: Reg, start: Reg, stop: Reg, parts: Reg, part_size: Reg) -> None:
    fn, element = c.fn, geometry.element
    with fn.loop(start, stop, lanes, opaque=True) as first:
        total = fn.variable(element.vector(lanes), 0)
        with fn.loop(0, parts, runs=True) as part:
            total.set(total.get() + fn.load(total.ty, sums.offset(part * part_size + first, element)))
        fn.store(total.get(), c.offset(first, element))
