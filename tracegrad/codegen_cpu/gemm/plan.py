"""Decides how a product is cut into blocks and tasks, and which operands are packed.

Only the cuts along K change the order of summation. They follow from sizes and strides, never from threads or caches.
"""

from __future__ import annotations

from typing import Any

from tracegrad.codegen_cpu import pool
from tracegrad.codegen_cpu.abi import Status, Words
from tracegrad.codegen_cpu.gemm.geometry import LINE_BYTES, TILE_ROWS, Geometry, divide, divide_up, round_up
from tracegrad.codegen_cpu.gemm.problem import Problem
from tracegrad.codegen_cpu.pool import Pool
from tracegrad.loops.llvm import I32, I64, PTR, UNOPTIMIZED, VOID, Function, Module, Reg

FMAS_PER_NANOSECOND = 4  # of whole vectors
SMALLEST_TASK = 2_000  # nanoseconds
TASKS_PER_THREAD = 4
COST_OF_MOVING_B = 4  # in smallest tasks
L1_BYTES = 32 << 10

BLOCK_ROWS = 8 * TILE_ROWS
TALL_BLOCK_ROWS = 20 * TILE_ROWS
MOST_BLOCK_ROWS = 128
MOST_BLOCK_COLUMNS = 1024  # so that a block of C is still in the cache for its epilogue
BLOCKS_PER_PACKED_BAND = 16  # enough rows to repay packing B
BLOCK_DEPTH = 512
SMALL_B = 4096  # elements
STREAMS = 64  # about how many rows of a matrix can be on their way from memory at once
STREAMED_BYTES = 2 << 20  # a smaller B is likely to be in the cache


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
    KEPT_B = 20  # null, or where all of B is packed for later calls
    IS_KEPT = 21  # an earlier call has filled KEPT_B
    A_SCALE = 22  # an operand that has one is always packed, and scaled on the way
    B_SCALE = 23
    STREAMS_B = 24


def define(module: Module, geometry: Geometry) -> None:
    """Defines `i32 multiply(ptr context, ptr problem, ptr result, ptr epilogue, i64 part_depth, i64 matrices)`.

    It plans a product that is not empty and runs its tasks. `matrices` counts each batch once for each part of K.
    """
    _define_cut(module, geometry)
    with module.function("multiply", I32, (PTR, PTR, PTR, PTR, I64, I64)) as fn:
        fn.attributes = UNOPTIMIZED
        context, problem, result, epilogue, depth, matrices = fn.args
        plan = fn.stack(I64, len(Plan), align=None)
        Plan.PROBLEM.store(plan, problem)
        Plan.RESULT.store(plan, result)
        Plan.EPILOGUE.store(plan, epilogue)
        Plan.PART_DEPTH.store(plan, depth)
        _orient(geometry, plan)
        packed = Problem.PACKED.load(problem, PTR)
        keeps_b = (packed != 0) & (Plan.IS_TRANSPOSED.load(plan) == 0)
        Plan.KEPT_B.store(plan, fn.select(keeps_b, packed.offset(LINE_BYTES), 0))
        rows, columns = Plan.ROWS.load(plan), Plan.COLUMNS.load(plan)
        nanoseconds = matrices * estimate(geometry, rows, columns, depth)

        Plan.BLOCK_ROWS.store(plan, rows)
        Plan.BLOCK_COLUMNS.store(plan, columns)
        Plan.BLOCK_DEPTH.store(plan, depth)
        for word in (Plan.COLUMN_BLOCKS, Plan.BANDS):
            word.store(plan, 1)
        for word in (Plan.NUMBER, Plan.PACKS_B, Plan.PREFETCHES_C, Plan.IS_KEPT, Plan.STREAMS_B):
            word.store(plan, 0)
        Plan.PACKS_A.store(plan, Plan.A_SCALE.load(plan))
        # A small product is one block, and planning would take as long as multiplying.
        with fn.when((nanoseconds > SMALLEST_TASK) | (depth > BLOCK_DEPTH)):
            fn.call("cut", VOID, plan, matrices, nanoseconds)
        tasks = matrices * Plan.COLUMN_BLOCKS.load(plan) * Plan.BANDS.load(plan)

        def run_tasks() -> Reg:
            return fn.call("tg_parallel", I32, context, fn.symbol("task"), plan, tasks, nanoseconds)

        with fn.when(~keeps_b):
            fn.ret(run_tasks())
        layout = kept_layout(Plan.BLOCK_COLUMNS.load(plan), Plan.BLOCK_DEPTH.load(plan))
        Plan.IS_KEPT.store(plan, (fn.load(I64, packed) == layout).to(I64))
        status = run_tasks()
        fn.store(fn.select(status == Status.OK, layout, 0), packed)
        fn.ret(status)


def estimate(geometry: Geometry, rows: Reg, columns: Reg, depth: Reg) -> Reg:
    """One thread's nanoseconds. The extra rows and depth stand for the traffic of B and C."""
    return divide((rows + 2) * divide_up(columns, geometry.lanes) * (depth + 8), FMAS_PER_NANOSECOND)


def kept_layout(block_columns: Reg, block_depth: Reg) -> Reg:
    """The first word of `Problem.PACKED` says in which blocks B lies. They change with the threads and A's strides."""
    return (block_columns << 16) + block_depth


def transposes(geometry: Geometry, rows: Any, columns: Any, depth: Any, a_column: Any) -> Any:
    """Vectors run along the rows of C, unless those are so short that running down its columns repays a copy of C.

    The sizes are all integers or all registers.
    """
    is_thin = (columns <= 3 * geometry.lanes // 2) & ((columns != geometry.lanes) | (a_column != 1))
    return is_thin & (rows > 3 * columns) & (rows > 2 * TILE_ROWS) & (2 * depth > columns)


def _orient(geometry: Geometry, plan: Reg) -> None:
    fn, problem = plan.fn, Plan.PROBLEM.load(plan, PTR)
    rows, columns, depth = Problem.M.load(problem), Problem.N.load(problem), Plan.PART_DEPTH.load(plan)
    is_transposed = transposes(geometry, rows, columns, depth, Problem.A_COLUMN.load(problem))
    Plan.IS_TRANSPOSED.store(plan, is_transposed.to(I64))
    for word, plain, transposed in (
        (Plan.ROWS, Problem.M, Problem.N),
        (Plan.COLUMNS, Problem.N, Problem.M),
        (Plan.A_ROW, Problem.A_ROW, Problem.B_COLUMN),
        (Plan.A_COLUMN, Problem.A_COLUMN, Problem.B_ROW),
        (Plan.B_ROW, Problem.B_ROW, Problem.A_COLUMN),
        (Plan.B_COLUMN, Problem.B_COLUMN, Problem.A_ROW),
        (Plan.A_SCALE, Problem.A_SCALE, Problem.B_SCALE),
        (Plan.B_SCALE, Problem.B_SCALE, Problem.A_SCALE),
    ):
        word.store(plan, fn.select(is_transposed, transposed.load(problem), plain.load(problem)))


def _define_cut(module: Module, geometry: Geometry) -> None:
    module.declare_data(pool.STATE)
    module.zeroed_data("products", 8)
    with module.function("cut", VOID, (PTR, I64, I64)) as fn:
        fn.attributes = UNOPTIMIZED  # it runs once for microseconds of arithmetic
        plan, matrices, nanoseconds = fn.args
        Plan.NUMBER.store(plan, fn.atomic_update("add", fn.symbol("products"), fn.const(I64, 1), "monotonic") + 1)
        _choose_blocks(fn, geometry, plan, matrices)
        most_tasks = divide(nanoseconds, SMALLEST_TASK) + 1
        threads = fn.minimum(Pool.THREADS.load(fn.symbol(pool.STATE)), most_tasks)
        _choose_columns(fn, geometry, plan, matrices, threads, most_tasks)
        _choose_bands(fn, plan, matrices, threads, most_tasks)


def _choose_blocks(fn: Function, geometry: Geometry, plan: Reg, matrices: Reg) -> None:
    rows, columns, depth = (word.load(plan) for word in (Plan.ROWS, Plan.COLUMNS, Plan.PART_DEPTH))
    a_step, b_step = (
        fn.maximum(stride, -stride) * geometry.element.bytes
        for stride in (Plan.A_COLUMN.load(plan), Plan.B_ROW.load(plan))
    )

    # A is read in place unless each step along K skips cache lines, and those are wanted again or are far too many.
    a_limit = fn.select(columns > geometry.panel_columns, fn.const(I64, L1_BYTES), 16 * L1_BYTES)
    packs_a = (Plan.A_ROW.load(plan) == 1) & (a_step >= 2 * LINE_BYTES) & (a_step * depth > a_limit)
    packs_a = packs_a | (Plan.A_SCALE.load(plan) != 0)
    # Few rows use B up faster than memory delivers it, unless the hardware can follow it as streams along its rows.
    streams_b = (rows <= 4 * TILE_ROWS) & (b_step > 16 * LINE_BYTES) & (b_step * depth > STREAMED_BYTES)
    # Shallower blocks are wider, so that A is packed fewer times.
    deepest = fn.select(streams_b, STREAMS, fn.select(packs_a, fn.const(I64, BLOCK_DEPTH // 2), BLOCK_DEPTH))
    block_depth = fn.minimum(round_up(divide_up(depth, divide_up(depth, deepest)), geometry.line), depth)

    # If one block takes all the rows, B passes through one panel's worth of cache.
    is_one_block = rows <= fn.minimum(fn.maximum(depth, BLOCK_ROWS), MOST_BLOCK_ROWS)
    # With a small B, a taller block repays the cost of starting one.
    usual = fn.select(columns * depth <= SMALL_B, fn.const(I64, TALL_BLOCK_ROWS), BLOCK_ROWS)
    Plan.BLOCK_ROWS.store(plan, fn.select(is_one_block, rows, fn.minimum(usual, rows)))
    Plan.BLOCK_DEPTH.store(plan, block_depth)
    Plan.PACKS_A.store(plan, packs_a.to(I64))
    Plan.STREAMS_B.store(plan, streams_b.to(I64))
    Plan.PACKS_B.store(plan, (rows > TILE_ROWS).to(I64))
    Plan.PREFETCHES_C.store(plan, (matrices * rows * columns > geometry.l2_elements).to(I64))


def _choose_columns(fn: Function, geometry: Geometry, plan: Reg, matrices: Reg, threads: Reg, most_tasks: Reg) -> None:
    """Blocks are as wide as fits the cache, unless narrower ones give each thread a squarer piece and less to read."""
    rows, columns, block_depth = (word.load(plan) for word in (Plan.ROWS, Plan.COLUMNS, Plan.BLOCK_DEPTH))
    panel = geometry.panel_columns
    panels_that_fit = divide(fn.const(I64, geometry.l2_elements // panel), block_depth)
    blocks = fn.variable(I64, divide_up(columns, fn.minimum(panels_that_fit * panel, MOST_BLOCK_COLUMNS)))

    # Where narrow blocks cost nothing, more of them balance the load. But a thread that takes over a block of a kept B
    # must fetch it from the cache of its usual thread, and only a longer task repays that.
    keeps_b = Plan.KEPT_B.load(plan) != 0
    most_tasks = fn.select(keeps_b, fn.maximum(divide(most_tasks, COST_OF_MOVING_B), threads), most_tasks)
    narrow_is_free = (Plan.BLOCK_ROWS.load(plan) == rows) & (Plan.PACKS_A.load(plan) == 0) & (block_depth > STREAMS)
    wanted = fn.select(narrow_is_free & (threads > 1), fn.minimum(TASKS_PER_THREAD * threads, most_tasks), threads)
    with fn.forever() as halving:
        pieces = matrices * blocks.get()
        is_tall = columns * threads <= rows * pieces * blocks.get()
        halving.leave_if((pieces >= wanted) | (is_tall & ~narrow_is_free) | (columns <= blocks.get() * panel))
        blocks.set(2 * blocks.get())
    with fn.when((Plan.BLOCK_ROWS.load(plan) == rows) & (matrices == 1) & (blocks.get() > threads)):
        blocks.set(round_up(blocks.get(), threads))  # bands would even the load too, but each reads B again

    # Whole panels are faster, above all to pack, and whole cache lines share a narrow C out more evenly.
    width = round_up(divide_up(columns, blocks.get()), geometry.line)
    narrowest = fn.select(keeps_b & (blocks.get() <= threads), width, panel)
    width = fn.select(2 * width > 3 * panel, round_up(width, panel), fn.maximum(width, narrowest))
    Plan.BLOCK_COLUMNS.store(plan, width)
    Plan.COLUMN_BLOCKS.store(plan, divide_up(columns, width))


def _choose_bands(fn: Function, plan: Reg, matrices: Reg, threads: Reg, most_tasks: Reg) -> None:
    rows, block_rows = Plan.ROWS.load(plan), Plan.BLOCK_ROWS.load(plan)
    pieces = matrices * Plan.COLUMN_BLOCKS.load(plan)
    # A thread keeps its block of B from one task to the next if that block spans K. Then bands of rows are cheap, and
    # many of them balance the load. Otherwise each band packs B again.
    spans_k = Plan.BLOCK_DEPTH.load(plan) == Plan.PART_DEPTH.load(plan)
    cheap_bands = divide_up(rows, fn.select(spans_k, block_rows, BLOCKS_PER_PACKED_BAND * block_rows))
    bands = fn.variable(I64, fn.maximum(fn.minimum(cheap_bands, most_tasks), divide(threads, pieces)))
    tiles = divide_up(rows, TILE_ROWS)
    with fn.forever() as balancing:
        tasks = pieces * bands.get()
        is_balanced = 8 * tasks >= 7 * round_up(tasks, threads)  # the threads idle an eighth of the time at most
        balancing.leave_if(is_balanced | (bands.get() >= tiles))
        bands.set(bands.get() + 1)
    Plan.BANDS.store(plan, fn.select(Plan.IS_TRANSPOSED.load(plan) != 0, 1, fn.minimum(bands.get(), tiles)))
