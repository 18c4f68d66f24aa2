"""Decides how a product is cut into blocks and tasks, and which operands are packed.

Only the cuts along K change the order of summation. They follow from sizes and strides, never from threads or caches.
"""

from __future__ import annotations

from tracegrad.codegen_cpu import pool
from tracegrad.codegen_cpu.gemm.geometry import TILE_ROWS, Geometry, divide, divide_up, round_up
from tracegrad.codegen_cpu.gemm.problem import Problem
from tracegrad.codegen_cpu.pool import Pool, Words
from tracegrad.loops.llvm import I32, I64, PTR, Function, Module, Reg

FMAS_PER_NANOSECOND = 4  # of whole vectors
SMALLEST_TASK = 2_000  # nanoseconds
TASKS_PER_THREAD = 4
L1_BYTES = 32 << 10

BLOCK_ROWS = 8 * TILE_ROWS
MOST_BLOCK_ROWS = 128
MOST_BLOCK_COLUMNS = 1024
BLOCK_DEPTH = 512
STREAMS = 32  # about how many rows of a matrix the hardware prefetches at once
STREAMED_BYTES = 2 << 20


class Plan(Words):
    """The arguments of a product's tasks, which are numbered by part of K, batch, block of columns and band of rows."""

    PROBLEM = 0
    RESULT = 1  # C, or one C for each part of K
    EPILOGUE = 2
    PART_DEPTH = 3
    NUMBER = 4  # tells this product from all others; zero for a small one, which keeps nothing packed
    IS_TRANSPOSED = 5  # the tasks compute B.T @ A.T, and all that follows speaks of that product
    ROWS = 6
    COLUMNS = 7
    A_ROW = 8
    A_COLUMN = 9
    B_ROW = 10
    B_COLUMN = 11
    BLOCK_ROWS = 12
    BLOCK_COLUMNS = 13
    BLOCK_DEPTH = 14
    COLUMN_BLOCKS = 15
    BANDS = 16
    PACKS_A = 17
    PACKS_B = 18  # even where the micro-kernels could read it in place
    PREFETCHES_C = 19


def define(module: Module, geometry: Geometry) -> None:
    """Defines `i32 multiply(ptr context, ptr problem, ptr result, ptr epilogue, i64 part_depth, i64 matrices)`.

    It plans a product that is not empty and runs its tasks. `matrices` counts each batch once for each part of K.
    """
    module.declare_data(pool.STATE)
    module.zeroed_data("products", 8)
    with module.function("multiply", I32, (PTR, PTR, PTR, PTR, I64, I64)) as fn:
        context, problem, result, epilogue, depth, matrices = fn.args
        plan = fn.stack(I64, len(Plan), align=None)
        Plan.PROBLEM.store(plan, problem)
        Plan.RESULT.store(plan, result)
        Plan.EPILOGUE.store(plan, epilogue)
        Plan.PART_DEPTH.store(plan, depth)
        _orient(geometry, plan)
        rows, columns = Plan.ROWS.load(plan), Plan.COLUMNS.load(plan)
        steps = (rows + 2) * divide_up(columns, geometry.lanes) * (depth + 8)  # the extras are B's and C's traffic
        nanoseconds = matrices * divide(steps, FMAS_PER_NANOSECOND)

        Plan.BLOCK_ROWS.store(plan, rows)
        Plan.BLOCK_COLUMNS.store(plan, columns)
        Plan.BLOCK_DEPTH.store(plan, depth)
        for word in (Plan.COLUMN_BLOCKS, Plan.BANDS):
            word.store(plan, 1)
        for word in (Plan.NUMBER, Plan.PACKS_A, Plan.PACKS_B, Plan.PREFETCHES_C):
            word.store(plan, 0)
        # A small product is one block, and planning would take as long as multiplying.
        with fn.when((nanoseconds > SMALLEST_TASK) | (depth > BLOCK_DEPTH)):
            Plan.NUMBER.store(plan, fn.atomic_update("add", fn.symbol("products"), fn.const(I64, 1), "monotonic") + 1)
            _choose_blocks(fn, geometry, plan, matrices)
            _choose_tasks(fn, geometry, plan, matrices, divide(nanoseconds, SMALLEST_TASK) + 1)
        tasks = matrices * Plan.COLUMN_BLOCKS.load(plan) * Plan.BANDS.load(plan)
        fn.ret(fn.call("tg_parallel", I32, context, fn.symbol("task"), plan, tasks, nanoseconds))


def _orient(geometry: Geometry, plan: Reg) -> None:
    """Vectors run along the rows of C, unless those are so short that running down its columns repays a copy of C."""
    fn, problem = plan.fn, Plan.PROBLEM.load(plan, PTR)
    rows, columns, depth = Problem.M.load(problem), Problem.N.load(problem), Plan.PART_DEPTH.load(plan)
    is_thin = columns <= max(geometry.lanes, 3 * geometry.panel_columns // 8)
    is_transposed = is_thin & (rows > fn.maximum(3 * columns, 2 * TILE_ROWS)) & (2 * depth > columns)
    Plan.IS_TRANSPOSED.store(plan, is_transposed.to(I64))
    for word, plain, transposed in (
        (Plan.ROWS, Problem.M, Problem.N),
        (Plan.COLUMNS, Problem.N, Problem.M),
        (Plan.A_ROW, Problem.A_ROW, Problem.B_COLUMN),
        (Plan.A_COLUMN, Problem.A_COLUMN, Problem.B_ROW),
        (Plan.B_ROW, Problem.B_ROW, Problem.A_COLUMN),
        (Plan.B_COLUMN, Problem.B_COLUMN, Problem.A_ROW),
    ):
        word.store(plan, fn.select(is_transposed, transposed.load(problem), plain.load(problem)))


def _choose_blocks(fn: Function, geometry: Geometry, plan: Reg, matrices: Reg) -> None:
    rows, columns, depth = (word.load(plan) for word in (Plan.ROWS, Plan.COLUMNS, Plan.PART_DEPTH))
    a_step, b_step = (
        fn.maximum(stride, -stride) * geometry.element.bytes
        for stride in (Plan.A_COLUMN.load(plan), Plan.B_ROW.load(plan))
    )

    # A is read in place unless each step along K takes it to another cache line, and those overflow L1.
    packs_a = (
        (Plan.A_ROW.load(plan) == 1)
        & (a_step >= 128)
        & (a_step * depth > L1_BYTES)
        & ((columns > geometry.panel_columns) | (a_step * depth > 512 << 10))
    )
    # With so few rows that B comes from memory no faster than it is used, read it as streams along its rows.
    streams_b = (rows <= 4 * TILE_ROWS) & (b_step > 1024) & (b_step * depth > STREAMED_BYTES)
    deepest = fn.select(streams_b, STREAMS, fn.select(packs_a, fn.const(I64, BLOCK_DEPTH // 2), BLOCK_DEPTH))
    block_depth = fn.minimum(round_up(divide_up(depth, divide_up(depth, deepest)), geometry.line), depth)

    # If one block takes all the rows, B passes through one panel's worth of cache.
    is_one_block = rows <= fn.minimum(fn.maximum(depth, BLOCK_ROWS), MOST_BLOCK_ROWS)
    Plan.BLOCK_ROWS.store(plan, fn.select(is_one_block, rows, BLOCK_ROWS))
    Plan.BLOCK_DEPTH.store(plan, block_depth)
    Plan.PACKS_A.store(plan, packs_a.to(I64))
    Plan.PACKS_B.store(plan, ((rows > TILE_ROWS) & (b_step * block_depth > 0)).to(I64))
    Plan.PREFETCHES_C.store(plan, (matrices * rows * columns > geometry.l2_elements).to(I64))


def _choose_tasks(fn: Function, geometry: Geometry, plan: Reg, matrices: Reg, most_tasks: Reg) -> None:
    rows, columns, depth = (word.load(plan) for word in (Plan.ROWS, Plan.COLUMNS, Plan.PART_DEPTH))
    block_rows, block_depth = Plan.BLOCK_ROWS.load(plan), Plan.BLOCK_DEPTH.load(plan)
    threads = fn.minimum(Pool.THREADS.load(fn.symbol(pool.STATE)), most_tasks)
    panel = geometry.panel_columns

    # Blocks are as wide as fits the cache, unless narrower ones give each thread a squarer piece of C and less to read.
    panels_that_fit = divide(fn.const(I64, geometry.l2_elements // panel), block_depth)
    widest = fn.minimum(panels_that_fit, MOST_BLOCK_COLUMNS // panel) * panel
    blocks = fn.variable(I64, divide_up(columns, widest))
    repacks_nothing = (block_rows == rows) & (Plan.PACKS_A.load(plan) == 0) & (block_depth > STREAMS) & (threads > 1)
    wanted = fn.select(repacks_nothing, fn.minimum(TASKS_PER_THREAD * threads, most_tasks), threads)
    with fn.forever() as halving:
        pieces = matrices * blocks.get()
        is_tall = columns * threads <= rows * pieces * blocks.get()
        halving.leave_if((pieces >= wanted) | (is_tall & ~repacks_nothing) | (columns <= blocks.get() * panel))
        blocks.set(2 * blocks.get())
    width = round_up(divide_up(columns, blocks.get()), geometry.line)
    width = fn.select(2 * width > 3 * panel, round_up(width, panel), fn.maximum(width, panel))
    column_blocks = divide_up(columns, width)

    # A thread keeps its block of B from one task to the next if that block spans K. Then bands of rows are cheap, and
    # many of them balance the load. Otherwise each band packs B again.
    pieces = matrices * column_blocks
    cheap_bands = divide_up(rows, fn.select(block_depth == depth, block_rows, 16 * block_rows))
    bands = fn.variable(I64, fn.maximum(fn.minimum(cheap_bands, most_tasks), divide(threads, pieces)))
    tiles = divide_up(rows, TILE_ROWS)
    with fn.forever() as balancing:
        tasks = pieces * bands.get()
        balancing.leave_if((bands.get() >= tiles) | (8 * tasks >= 7 * round_up(tasks, threads)))
        bands.set(bands.get() + 1)
    Plan.BLOCK_COLUMNS.store(plan, width)
    Plan.COLUMN_BLOCKS.store(plan, column_blocks)
    Plan.BANDS.store(plan, fn.select(Plan.IS_TRANSPOSED.load(plan) != 0, 1, fn.minimum(bands.get(), tiles)))
