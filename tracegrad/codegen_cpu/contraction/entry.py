"""The entry point, which cuts a product into tasks. The cuts depend on its sizes alone, and so do the bits of C."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.contraction.problem import BLOCK_DEPTH, MOST_ROWS, Cuts, Problem
from tracegrad.codegen_cpu.contraction.task import BAND_ROWS, most_columns
from tracegrad.codegen_cpu.gemm.geometry import TILE_ROWS, Geometry, divide, divide_up, round_up
from tracegrad.loops.llvm import F64, I32, I64, PTR, UNOPTIMIZED, VOID, Module, Reg

_TASKS = 16  # to aim for; large products have more
_BYTES_PER_NANOSECOND = 160  # of products, on one thread
_NANOSECONDS_PER_TASK = 10_000
_NARROWEST_BLOCK = 32
_SHALLOWEST_PART = 3 * BLOCK_DEPTH
_PARTIAL_SUM_BYTES = 4 << 20


def even(count: Reg) -> Reg:
    """Rounds a number of tasks up so that two threads get equal shares. It is 1 at least, and 1 stays."""
    return count.fn.select(count > 1, (count + 1) & -2, 1)


def define(module: Module, geometry: Geometry, name: str) -> None:
    itemsize = geometry.element.bytes
    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        fn.attributes = UNOPTIMIZED
        problem = fn.args[1]
        m, n, k, groups = (word.load(problem) for word in (Problem.M, Problem.N, Problem.K, Problem.GROUPS))
        size = m * n * groups
        with fn.when(size == 0):
            fn.ret(Status.OK)
        time = nanoseconds(geometry, problem)
        tasks = even(fn.minimum(divide(time, _NANOSECONDS_PER_TASK), _TASKS))

        # Cutting the columns is free, cutting the depth costs a sum, and cutting the rows packs B again.
        row_blocks = divide_up(m, MOST_ROWS)
        narrowest = max(_NARROWEST_BLOCK * 4 // itemsize, geometry.panel_columns)
        wanted = fn.minimum(divide_up(tasks, groups * row_blocks), divide_up(n, narrowest))
        columns = round_up(
            divide_up(n, fn.maximum(wanted, divide_up(n, most_columns(geometry)))), geometry.panel_columns
        )
        across = groups * divide_up(n, columns)
        wanted = fn.minimum(divide_up(tasks, across * row_blocks), divide(k, _SHALLOWEST_PART))
        wanted = fn.minimum(wanted, divide(fn.const(I64, _PARTIAL_SUM_BYTES // itemsize), size))
        part_depth = fn.maximum(divide_up(k, even(wanted)), 1)
        parts = fn.maximum(divide_up(k, part_depth), 1)
        wanted = fn.minimum(divide_up(divide_up(tasks, 2), across * parts), divide(m, BAND_ROWS))
        wanted = fn.maximum(wanted, row_blocks)
        rows = round_up(divide_up(m, fn.select((across * parts & 1) == 0, wanted, even(wanted))), TILE_ROWS)

        blocks = {"row_blocks": divide_up(m, rows), "column_blocks": divide_up(n, columns), "parts": parts}
        cuts = Cuts.new(fn, problem=problem, rows=rows, columns=columns, part_depth=part_depth, **blocks)
        run_in_parts(geometry, cuts, "multiply_task", blocks["row_blocks"] * across * parts, time)


def run_in_parts(geometry: Geometry, cuts: Reg, kernel: str, tasks: Reg, time: Reg) -> None:
    """Runs the tasks, adds up the parts of the depth if there are several, and returns."""
    fn, context, problem, parts = cuts.fn, cuts.fn.args[0], Cuts.PROBLEM.load(cuts, PTR), Cuts.PARTS.load(cuts)
    m, n, groups = (word.load(problem) for word in (Problem.M, Problem.N, Problem.GROUPS))

    def run(kernel: str, count: Reg, nanoseconds: Reg) -> Reg:
        fn.module.declare(kernel, I32, KERNEL_PARAMETERS)
        return fn.call("tg_parallel", I32, context, fn.symbol(kernel), cuts, count, nanoseconds)

    with fn.when(parts == 1):
        Cuts.SUMS.store(cuts, Problem.C.load(problem))
        fn.ret(run(kernel, tasks, time))
    size = parts * m * n * groups
    sums = allocate(context, size * geometry.element.bytes)
    Cuts.SUMS.store(cuts, sums)
    status = fn.variable(I32, run(kernel, tasks, time))
    with fn.when(status.get() == Status.OK):
        status.set(run("add_parts", divide_up(m, BAND_ROWS), divide(size, 4)))
    fn.call("tg_free", VOID, context, sums)
    fn.ret(status.get())


def allocate(context: Reg, size: Reg) -> Reg:
    """Returns from the function if there is no memory."""
    memory = context.fn.call("tg_allocate", PTR, context, size)
    with context.fn.when(memory == 0, unlikely=True):
        context.fn.ret(Status.OUT_OF_MEMORY)
    return memory


def nanoseconds(geometry: Geometry, problem: Reg) -> Reg:
    """On one thread."""
    m, n, k, groups = (word.load(problem) for word in (Problem.M, Problem.N, Problem.K, Problem.GROUPS))
    time = (m * n * groups).to(F64) * (k + 8).to(F64) * (geometry.element.bytes / _BYTES_PER_NANOSECOND)
    return problem.fn.minimum(time, 2.0**60).to(I64)
