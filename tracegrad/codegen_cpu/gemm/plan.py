"""The entry point: cuts a product into tasks, and decides which operands are packed.

Only the cuts along K change the order of summation, and they follow from the shape alone.
"""

from __future__ import annotations

from tracegrad.codegen_cpu import pool
from tracegrad.codegen_cpu.abi import Status
from tracegrad.codegen_cpu.gemm.geometry import BLOCK_DEPTH, BLOCK_ROWS, TILE_ROWS, Geometry, divide_up, round_up
from tracegrad.codegen_cpu.gemm.problem import WORDS_PER_BATCH_AXIS, Problem
from tracegrad.codegen_cpu.gemm.workspace import Workspace
from tracegrad.codegen_cpu.pool import Pool, Words
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Function, Module, Reg

FMAS_PER_NANOSECOND = 4  # of whole vectors
SMALLEST_TASK = 2_000  # nanoseconds
SMALLEST_PART_DEPTH = 4 * BLOCK_DEPTH
MOST_PARTS = 64
PARTIAL_SUM_BYTES = 1 << 20
L1_BYTES = 32 << 10


class Plan(Words):
    """The arguments of a product's tasks, which are numbered by part of K, batch, block of columns and band of rows."""

    PROBLEM = 0
    NUMBER = 1  # distinguishes this product from all others, and is never zero
    RESULT = 2  # C, or one C for each part
    EPILOGUE = 3
    BATCHES = 4
    COLUMN_BLOCKS = 5
    BANDS = 6
    PART_DEPTH = 7
    BLOCK_DEPTH = 8
    BLOCK_COLUMNS = 9
    PACKS_A = 10
    PACKS_B = 11


def define(module: Module, geometry: Geometry, name: str) -> None:
    _define_run_tasks(module, geometry)
    _define_split_product(module, geometry)
    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        context, problem = fn.args
        batches = fn.variable(I64, 1)
        with fn.loop(0, Problem.BATCH_RANK.load(problem)) as axis:
            extent = fn.load(I64, Problem.BATCHES.address(problem).offset(axis * WORDS_PER_BATCH_AXIS, I64))
            batches.set(batches.get() * extent)
        size = batches.get() * Problem.M.load(problem) * Problem.N.load(problem)
        with fn.when(size == 0):
            fn.ret(Status.OK)

        plan = _new_plan(fn, problem, batches.get())
        depth = Problem.K.load(problem)
        with fn.when(depth >= 2 * SMALLEST_PART_DEPTH):
            room = PARTIAL_SUM_BYTES // geometry.element.bytes // size
            parts = fn.minimum(fn.minimum(depth // SMALLEST_PART_DEPTH, room), MOST_PARTS)
            with fn.when(parts > 1):
                fn.ret(fn.call("split_product", I32, context, plan, parts))
        fn.ret(fn.call("run_tasks", I32, context, plan, fn.const(I64, 1)))


def _new_plan(fn: Function, problem: Reg, batches: Reg | int) -> Reg:
    plan = fn.stack(I64, len(Plan), align=None)
    Plan.PROBLEM.store(plan, problem)
    Plan.BATCHES.store(plan, batches)
    Plan.RESULT.store(plan, Problem.C.load(problem))
    Plan.EPILOGUE.store(plan, Problem.EPILOGUE.load(problem))
    return plan


def _define_split_product(module: Module, geometry: Geometry) -> None:
    """A small C with a long K offers threads little else, so parts of K are multiplied apart and then summed."""
    with module.function("split_product", I32, (PTR, PTR, I64)) as fn:
        context, plan, parts = fn.args
        problem = Plan.PROBLEM.load(plan, PTR)
        rows, columns = Plan.BATCHES.load(plan) * Problem.M.load(problem), Problem.N.load(problem)
        workspace = fn.call("borrow_workspace", PTR)
        with fn.when(workspace == 0):
            fn.ret(Status.OUT_OF_MEMORY)
        partial_sums = Workspace.PACKED_B.address(workspace)
        Plan.RESULT.store(plan, partial_sums)
        Plan.EPILOGUE.store(plan, 0)
        status = fn.variable(I32, fn.call("run_tasks", I32, context, plan, parts))

        with fn.when(status.get() == Status.OK):
            # The sum is a product too, with a row of ones.
            one = fn.variable(geometry.element, 1)
            words: dict[Problem, Reg | int] = {
                Problem.M: 1,
                Problem.N: rows * columns,
                Problem.K: parts,
                Problem.A: one.address,
                Problem.B: partial_sums,
                Problem.B_ROW: rows * columns,
                Problem.B_COLUMN: 1,
                Problem.C: Problem.C.load(problem),
            }
            summation = fn.stack(I64, len(Problem), align=None)
            for word in Problem:
                word.store(summation, words.get(word, 0))
            status.set(fn.call("run_tasks", I32, context, _new_plan(fn, summation, 1), fn.const(I64, 1)))
        fn.call("return_workspace", VOID, workspace)

        epilogue, zero = Problem.EPILOGUE.load(problem, PTR), fn.const(I64, 0)
        with fn.when((status.get() == Status.OK) & (epilogue != 0)):
            arguments = Problem.EPILOGUE_ARGUMENTS.load(problem, PTR)
            status.set(fn.call(epilogue, I32, context, arguments, zero, rows, zero, columns))
        fn.ret(status.get())


def _define_run_tasks(module: Module, geometry: Geometry) -> None:
    module.declare_data(pool.STATE)
    module.zeroed_data("products", 8)
    with module.function("run_tasks", I32, (PTR, PTR, I64)) as fn:
        context, plan, parts = fn.args
        problem = Plan.PROBLEM.load(plan, PTR)
        rows, columns = Problem.M.load(problem), Problem.N.load(problem)
        depth = fn.maximum(divide_up(Problem.K.load(problem), parts), 1)
        depth_blocks = divide_up(depth, BLOCK_DEPTH)
        block_depth = fn.minimum(round_up(divide_up(depth, depth_blocks), geometry.line), depth)

        matrices = parts * Plan.BATCHES.load(plan)
        nanoseconds = rows * divide_up(columns, geometry.lanes) * (depth + 8) // FMAS_PER_NANOSECOND
        most_tasks = nanoseconds // SMALLEST_TASK + 1
        threads = fn.minimum(divide_up(Pool.THREADS.load(fn.symbol(pool.STATE)), matrices), most_tasks)
        block_columns = _block_columns(fn, geometry, rows, columns, block_depth, threads)
        column_blocks = divide_up(columns, block_columns)

        # A thread keeps its block of B from one task to the next if that block spans K. Then bands are cheap, and many
        # of them balance the load. Otherwise each band packs B again.
        bands_to_share = divide_up(threads, column_blocks)
        cheap_bands = fn.select(depth_blocks == 1, divide_up(rows, BLOCK_ROWS), rows // (12 * BLOCK_ROWS))
        bands = round_up(fn.maximum(fn.minimum(cheap_bands, most_tasks), 1), bands_to_share)
        bands = fn.minimum(bands, divide_up(rows, TILE_ROWS))

        Plan.NUMBER.store(plan, fn.atomic_update("add", fn.symbol("products"), fn.const(I64, 1), "monotonic") + 1)
        Plan.COLUMN_BLOCKS.store(plan, column_blocks)
        Plan.BANDS.store(plan, bands)
        Plan.PART_DEPTH.store(plan, depth)
        Plan.BLOCK_DEPTH.store(plan, block_depth)
        Plan.BLOCK_COLUMNS.store(plan, block_columns)
        Plan.PACKS_A.store(plan, _packs_a(geometry, problem, block_depth, block_columns).to(I64))
        Plan.PACKS_B.store(plan, _packs_b(geometry, problem, block_depth).to(I64))
        tasks = matrices * column_blocks * bands
        fn.ret(fn.call("tg_parallel", I32, context, fn.symbol("task"), plan, tasks, matrices * nanoseconds))


def _block_columns(fn: Function, geometry: Geometry, rows: Reg, columns: Reg, depth: Reg, threads: Reg) -> Reg:
    """As wide as fits the cache, unless narrower blocks give each thread a squarer piece of C, and so less to read."""
    panels_that_fit = geometry.packed_b_elements // geometry.panel_columns // depth
    blocks = fn.variable(I64, divide_up(divide_up(columns, geometry.panel_columns), panels_that_fit))
    with fn.forever() as halving:
        width, height = columns // blocks.get(), rows * blocks.get() // threads
        halving.leave_if((blocks.get() >= threads) | (width <= height) | (width <= geometry.panel_columns))
        blocks.set(2 * blocks.get())
    width = round_up(divide_up(columns, blocks.get()), geometry.line)
    return fn.select(width > 2 * geometry.panel_columns, round_up(width, geometry.panel_columns), width)


def _span(geometry: Geometry, stride: Reg, count: Reg) -> Reg:
    return stride.fn.maximum(stride, -stride) * count * geometry.element.bytes


def _packs_a(geometry: Geometry, problem: Reg, depth: Reg, columns: Reg) -> Reg:
    """A is read in place unless its elements along K lie far apart and serve several panels."""
    column_stride = Problem.A_COLUMN.load(problem)
    is_spread = _span(geometry, column_stride, depth) > L1_BYTES
    return is_spread & (Problem.A_ROW.load(problem) == 1) & (columns > geometry.panel_columns)


def _packs_b(geometry: Geometry, problem: Reg, depth: Reg) -> Reg:
    """B is read in place if its rows are vectors, and a panel either stays in L1 as it is or is hardly reused."""
    is_ragged = Problem.N.load(problem) % geometry.lanes != 0
    is_unreadable = (Problem.B_COLUMN.load(problem) != 1) | (is_ragged & (not geometry.machine.has_cheap_masks))
    is_spread = _span(geometry, Problem.B_ROW.load(problem), depth) > L1_BYTES
    return is_unreadable | (is_spread & (Problem.M.load(problem) > 2 * TILE_ROWS))
