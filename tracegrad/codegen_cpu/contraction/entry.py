"""The entry point, which cuts a product into tasks. The cuts depend on its sizes alone, and so do the bits of C."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Status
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


def _even(count: Reg) -> Reg:
    return count.fn.select(count > 1, (count + 1) & -2, 1)


def define(module: Module, geometry: Geometry, name: str) -> None:
    itemsize = geometry.element.bytes
    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        fn.attributes = UNOPTIMIZED
        context, problem = fn.args
        m, n, k, groups = (word.load(problem) for word in (Problem.M, Problem.N, Problem.K, Problem.GROUPS))
        size = m * n * groups
        with fn.when(size == 0):
            fn.ret(Status.OK)
        time = fn.minimum(size.to(F64) * (k + 8).to(F64) * (itemsize / _BYTES_PER_NANOSECOND), 2.0**60).to(I64)
        tasks = _even(fn.minimum(divide(time, _NANOSECONDS_PER_TASK), _TASKS))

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
        part_depth = fn.maximum(divide_up(k, _even(wanted)), 1)
        parts = fn.maximum(divide_up(k, part_depth), 1)
        wanted = fn.minimum(divide_up(divide_up(tasks, 2), across * parts), divide(m, BAND_ROWS))
        wanted = fn.maximum(wanted, row_blocks)
        rows = round_up(divide_up(m, fn.select((across * parts & 1) == 0, wanted, _even(wanted))), TILE_ROWS)

        cuts = fn.stack(I64, len(Cuts))
        words = (problem, rows, divide_up(m, rows), columns, divide_up(n, columns), part_depth, parts)
        for word, value in zip(Cuts, (*words, Problem.C.load(problem)), strict=True):
            word.store(cuts, value)

        def run(kernel: str, count: Reg, nanoseconds: Reg) -> Reg:
            return fn.call("tg_parallel", I32, context, fn.symbol(kernel), cuts, count, nanoseconds)

        blocks = divide_up(m, rows) * across * parts
        with fn.when(parts == 1):
            fn.ret(run("multiply_block", blocks, time))
        sums = fn.call("tg_allocate", PTR, context, parts * size * itemsize)
        with fn.when(sums == 0):
            fn.ret(Status.OUT_OF_MEMORY)
        Cuts.SUMS.store(cuts, sums)
        status = fn.variable(I32, run("multiply_block", blocks, time))
        with fn.when(status.get() == Status.OK):
            status.set(run("add_parts", divide_up(m, BAND_ROWS), divide(parts * size, 4)))
        fn.call("tg_free", VOID, context, sums)
        fn.ret(status.get())
