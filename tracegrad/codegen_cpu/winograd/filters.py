"""The gradient by the filters. A task sums the factors' products over some strips, for a block of the filters."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.contraction.entry import even, nanoseconds, run_in_parts
from tracegrad.codegen_cpu.contraction.problem import Cuts, Problem
from tracegrad.codegen_cpu.contraction.task import run_epilogue
from tracegrad.codegen_cpu.contraction.tiles import Panels
from tracegrad.codegen_cpu.gemm.geometry import Geometry, divide, divide_up, divide_with_rest, round_up
from tracegrad.codegen_cpu.winograd.tiling import (
    MOST_TILES,
    Grid,
    axis,
    multiply_directly,
    multiply_factors,
    scratch,
    table,
)
from tracegrad.codegen_cpu.winograd.transforms import (
    FACTORS,
    FACTORS_TO_FILTER,
    IMAGE_TO_FACTORS,
    OUTPUT_TO_FACTORS,
    SIDE,
    TAPS,
    TILE,
)
from tracegrad.loops.llvm import BOOL, I32, I64, PTR, UNOPTIMIZED, Module, Reg

_GRID_AXES = (3, 1)
_BLOCK = 128  # channels of either kind, at most and roughly
_TASKS = 8


def define(module: Module, geometry: Geometry, name: str) -> None:
    for transform in (OUTPUT_TO_FACTORS, FACTORS_TO_FILTER):
        transform.define(module, geometry)
    _define_task(module, geometry)
    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        fn.attributes = UNOPTIMIZED
        problem = fn.args[1]
        grid = Grid(problem, *_GRID_AXES)
        with fn.when(Problem.K.load(problem) == 0):
            m, n, nothing = Problem.M.load(problem), Problem.N.load(problem), fn.const(I64, 0)
            multiply_directly(
                geometry, problem, Problem.C.load(problem, PTR), (nothing, m), (nothing, n), (nothing,) * 2
            )
            run_epilogue(fn, problem, nothing, m, nothing, n)
            fn.ret(Status.OK)
        rows, columns = (divide_up(count, _BLOCK) for count in (axis(problem, 0)[0], Problem.N.load(problem)))
        wanted = fn.minimum(
            divide_up(fn.const(I64, _TASKS), rows * columns), divide(grid.strips * grid.across, MOST_TILES)
        )
        parts = fn.minimum(even(wanted), grid.strips)
        cuts = Cuts.new(fn, problem=problem, row_blocks=rows, column_blocks=columns, parts=parts)
        run_in_parts(geometry, cuts, "filters_task", parts * rows * columns, divide(nanoseconds(geometry, problem), 3))


def _edges(unit: int, count: Reg, block: Reg, blocks: Reg) -> tuple[Reg, Reg]:
    """At multiples of `unit`, but for the very end."""
    start, stop = (divide(divide(count, unit) * edge, blocks) * unit for edge in (block, block + 1))
    return start, count.fn.select(block + 1 == blocks, count, stop)


def _define_task(module: Module, geometry: Geometry) -> None:
    element, width = geometry.element, geometry.panel_columns
    with module.function("filters_task", I32, KERNEL_PARAMETERS) as fn:
        fn.attributes = UNOPTIMIZED
        context, cuts, task = fn.args
        problem, parts = Cuts.PROBLEM.load(cuts, PTR), Cuts.PARTS.load(cuts)
        grid, n, channels = Grid(problem, *_GRID_AXES), Problem.N.load(problem), axis(problem, 0)[0]
        rest, column_block = divide_with_rest(task, Cuts.COLUMN_BLOCKS.load(cuts))
        part, row_block = divide_with_rest(rest, Cuts.ROW_BLOCKS.load(cuts))
        top, bottom = _edges(geometry.line, channels, row_block, Cuts.ROW_BLOCKS.load(cuts))
        left, right = _edges(max(geometry.line, width), n, column_block, Cuts.COLUMN_BLOCKS.load(cuts))
        (start, stop), rows, columns = grid.share(part, parts), bottom - top, right - left
        c = Cuts.SUMS.load(cuts, PTR).offset(part * TAPS * channels * n, element)
        tiles, spoilt = grid.batch_size(start, stop), fn.variable(BOOL, False)
        in_row, out_row, sum_row = geometry.spaced(rows), geometry.spaced(columns), round_up(columns, geometry.line)
        steps = [geometry.spaced(size) for size in (tiles * in_row, tiles * out_row, rows * sum_row)]
        sizes = (fn.maximum(rows, columns), *(FACTORS * step for step in steps))
        with scratch(geometry, context, *sizes) as (zeros, *regions):
            tables = [table(x, step, FACTORS, fn.stack(PTR, FACTORS)) for x, step in zip(regions, steps, strict=True)]
            image = grid.image(Problem.A.load(problem, PTR).offset(top, element), grid.a_steps, SIDE, zeros)
            output = grid.image(Problem.B.load(problem, PTR).offset(left, element), grid.b_steps, TILE, zeros)
            row_offsets = table(0, 1, rows, fn.stack(I64, 2 * _BLOCK))
            depth_offsets = table(0, in_row, tiles, fn.stack(I64, MOST_TILES))
            sides = {"columns": columns, "edge": Problem.EDGE.load(problem)}
            panels = Panels.new(fn, depth_offsets=depth_offsets, b_row=out_row, b_panel=width, c_row=sum_row, **sides)
            with grid.batches(start, stop) as (first, count):
                with fn.loop(0, count, runs=True) as i:
                    IMAGE_TO_FACTORS(grid.tile(image, first + i), 0, tables[0], i * in_row, rows)
                    OUTPUT_TO_FACTORS(grid.tile(output, first + i), 0, tables[1], i * out_row, columns)
                Panels.DEPTH.store(panels, count)
                multiply_factors(panels, tables, row_offsets, rows)
                Panels.ACCUMULATES.store(panels, 1)
            taps = table(c.offset(top * n + left, element), channels * n, TAPS, fn.stack(PTR, TAPS))
            with fn.loop(0, rows, runs=True) as i:
                spoilt.set(spoilt.get() | FACTORS_TO_FILTER(tables[2], i * sum_row, taps, i * n, columns))
        with fn.loop(0, TAPS * channels, channels, runs=True) as tap:
            with fn.when(spoilt.get(), unlikely=True):
                pixels = grid.first_pixel(start), grid.first_pixel(stop)
                multiply_directly(geometry, problem, c, (tap + top, tap + bottom), (left, right), pixels)
            with fn.when(parts == 1):
                run_epilogue(fn, problem, tap + top, tap + bottom, left, right)
        fn.ret(Status.OK)
