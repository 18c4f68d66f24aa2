"""The convolution itself. The filters are transformed first; then each task takes some strips from image to output."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status, Words
from tracegrad.codegen_cpu.contraction.entry import allocate, even, nanoseconds
from tracegrad.codegen_cpu.contraction.problem import BLOCK_DEPTH, WORDS_PER_AXIS, Problem
from tracegrad.codegen_cpu.contraction.tables import IN_B
from tracegrad.codegen_cpu.contraction.task import run_epilogue
from tracegrad.codegen_cpu.contraction.tiles import Panels
from tracegrad.codegen_cpu.gemm.geometry import Geometry, divide, divide_up, divide_with_rest, round_up
from tracegrad.codegen_cpu.winograd import tiling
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
    FACTORS_TO_OUTPUT,
    FILTER_TO_FACTORS,
    IMAGE_TO_FACTORS,
    SIDE,
    TAPS,
    TILE,
)
from tracegrad.loops.llvm import BOOL, I32, I64, PTR, UNOPTIMIZED, VOID, Module

_CHANNELS_AT_ONCE = BLOCK_DEPTH // TAPS
_GRID_AXES, _CHANNEL_AXIS = (0, 3), 5
_FEW_TILES, _MANY_TILES = 24, 48  # in a task. Each task reads all the filters, so many of those need more.
_MANY_FILTERS = 128 * 128
_TASKS = 8
_NARROWEST_BLOCK = 64  # each block of columns transforms the image again


class _Work(Words):
    PROBLEM = 0
    FILTERS = 1  # by factor, panel, channel and column
    FACTOR_STEP = 2
    PARTS = 3  # of the strips
    COLUMN_BLOCKS = 4


def define(module: Module, geometry: Geometry, name: str) -> None:
    tiling.define(module, geometry)
    for transform in (FILTER_TO_FACTORS, IMAGE_TO_FACTORS, FACTORS_TO_OUTPUT):
        transform.define(module, geometry)
    _define_filter_task(module, geometry)
    _define_strip_task(module, geometry)
    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        fn.attributes = UNOPTIMIZED
        context, problem = fn.args
        with fn.when(Problem.M.load(problem) == 0):
            fn.ret(Status.OK)
        grid, n, channels = Grid(problem, *_GRID_AXES), Problem.N.load(problem), axis(problem, _CHANNEL_AXIS)[0]
        panels = divide_up(n, geometry.panel_columns)
        step = geometry.spaced(panels * channels * geometry.panel_columns)
        filters = allocate(context, step * (FACTORS * geometry.element.bytes))
        tiles = fn.select(n * channels < _MANY_FILTERS, fn.const(I64, _FEW_TILES), _MANY_TILES)
        parts = fn.minimum(even(divide_up(grid.strips, divide_up(tiles, grid.across))), grid.strips)
        blocks = fn.maximum(fn.minimum(divide_up(fn.const(I64, _TASKS), parts), divide(n, _NARROWEST_BLOCK)), 1)
        work = _Work.new(fn, problem=problem, filters=filters, factor_step=step, parts=parts, column_blocks=blocks)
        status = fn.variable(I32)
        status.set(fn.call("tg_parallel", I32, context, fn.symbol("filter_task"), work, panels, 4 * n * channels))
        with fn.when(status.get() == Status.OK):
            time = divide(nanoseconds(geometry, problem), 3)
            status.set(fn.call("tg_parallel", I32, context, fn.symbol("strip_task"), work, parts * blocks, time))
        fn.call("tg_free", VOID, context, filters)
        fn.ret(status.get())


def _define_filter_task(module: Module, geometry: Geometry) -> None:
    element, width = geometry.element, geometry.panel_columns
    with module.function("filter_task", I32, KERNEL_PARAMETERS) as fn:
        fn.attributes = UNOPTIMIZED
        _, work, panel = fn.args
        problem, left = _Work.PROBLEM.load(work, PTR), panel * width
        (channels, _, channel_step), b_column = axis(problem, _CHANNEL_AXIS), Problem.B_COLUMN.load(problem)
        columns = fn.minimum(Problem.N.load(problem) - left, width)
        packed, offsets = fn.stack(element, BLOCK_DEPTH * width), fn.stack(I64, BLOCK_DEPTH)
        depth_axes = Problem.AXES.address(problem).offset(3 * WORDS_PER_AXIS, I64)
        most = fn.minimum(channels, _CHANNELS_AT_ONCE) * TAPS
        fn.call("list_offsets", VOID, offsets, depth_axes, *(fn.const(I64, x) for x in (3, IN_B, 0)), most)
        taps = table(packed, width, TAPS, fn.stack(PTR, TAPS))
        first_factor = _Work.FILTERS.load(work, PTR).offset(left * channels, element)
        factors = table(first_factor, _Work.FACTOR_STEP.load(work), FACTORS, fn.stack(PTR, FACTORS))
        with fn.loop(0, channels, _CHANNELS_AT_ONCE, runs=True) as first:
            count = fn.minimum(channels - first, _CHANNELS_AT_ONCE)
            b = Problem.B.load(problem, PTR).offset(left * b_column + first * channel_step, element)
            fn.call("pack", VOID, packed, b, offsets, count * TAPS, b_column, columns)
            with fn.loop(0, count, runs=True) as i:
                FILTER_TO_FACTORS(
                    taps, i * (TAPS * width), factors, (first + i) * width, round_up(columns, geometry.lanes)
                )
        fn.ret(Status.OK)


def _define_strip_task(module: Module, geometry: Geometry) -> None:
    element, width = geometry.element, geometry.panel_columns
    with module.function("strip_task", I32, KERNEL_PARAMETERS) as fn:
        fn.attributes = UNOPTIMIZED
        context, work, task = fn.args
        problem, blocks = _Work.PROBLEM.load(work, PTR), _Work.COLUMN_BLOCKS.load(work)
        grid, n, channels = Grid(problem, *_GRID_AXES), Problem.N.load(problem), axis(problem, _CHANNEL_AXIS)[0]
        part, block = divide_with_rest(task, blocks)
        start, stop = grid.share(part, _Work.PARTS.load(work))
        # Only the last block has a ragged panel, and it has a whole one too.
        left, right = (divide(divide(n, width) * edge, blocks) * width for edge in (block, block + 1))
        right = fn.select(block + 1 == blocks, n, right)
        columns, tiles, spoilt = right - left, grid.batch_size(start, stop), fn.variable(BOOL, False)
        in_row, out_row = geometry.spaced(channels), round_up(columns, geometry.line)
        in_step, out_step = (geometry.spaced(tiles * row) for row in (in_row, out_row))
        sizes = (channels, columns, 2 * channels, FACTORS * in_step, FACTORS * out_step)
        with scratch(geometry, context, *sizes) as (zeros, discarded, depth_offsets, inputs, outputs):
            c = Problem.C.load(problem, PTR)
            image = grid.image(Problem.A.load(problem, PTR), grid.a_steps, SIDE, zeros)
            output = grid.image(
                c.offset(left, element), (grid.height * grid.width * n, grid.width * n, n), TILE, discarded
            )
            in_factors = table(inputs, in_step, FACTORS, fn.stack(PTR, FACTORS))
            out_factors = table(outputs, out_step, FACTORS, fn.stack(PTR, FACTORS))
            row_offsets = table(0, in_row, tiles, fn.stack(I64, MOST_TILES))
            table(0, 1, channels, depth_offsets)
            sides = {"depth": channels, "columns": columns, "edge": Problem.EDGE.load(problem)}
            strides = {"b_panel": channels * width, "c_row": out_row}
            panels = Panels.new(fn, depth_offsets=depth_offsets, b_row=width, **sides, **strides)
            first_filter = _Work.FILTERS.load(work, PTR).offset(left * channels, element)
            filters = table(first_filter, _Work.FACTOR_STEP.load(work), FACTORS, fn.stack(PTR, FACTORS))
            with grid.batches(start, stop) as (first, count):
                with fn.loop(0, count, runs=True) as i:
                    IMAGE_TO_FACTORS(grid.tile(image, first + i), 0, in_factors, i * in_row, channels)
                multiply_factors(panels, [in_factors, filters, out_factors], row_offsets, count)
                with fn.loop(0, count, runs=True) as i:
                    found = FACTORS_TO_OUTPUT(out_factors, i * out_row, grid.tile(output, first + i), 0, columns)
                    spoilt.set(spoilt.get() | found)
        rows = grid.first_pixel(start), grid.first_pixel(stop)
        with fn.when(spoilt.get(), unlikely=True):
            multiply_directly(geometry, problem, c, rows, (left, right), (fn.const(I64, 0), Problem.K.load(problem)))
        run_epilogue(fn, problem, *rows, left, right)
        fn.ret(Status.OK)
