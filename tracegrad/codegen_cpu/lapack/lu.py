"""The LU factorisation. A large matrix goes by panels, and the pool updates the columns beside each."""

from __future__ import annotations

from tracegrad.codegen_cpu.lapack.driver import PRODUCTS_PER_NANOSECOND, driver, panel_width
from tracegrad.codegen_cpu.lapack.job import Array, Job
from tracegrad.loops.llvm import I32, I64, Reg


@driver("lu")
def lu(job: Job, a: Array, factors: Array, pivots: Array, order: Array) -> None:
    fn, m, n, steps = job.fn, a.rows, a.columns, pivots.columns
    columns, width = job.transpose(a), panel_width(n)
    with fn.loop(0, steps, width) as start:
        panel = fn.minimum(width, n - start)
        end = fn.minimum(start + panel, m)
        job.lapack("getrf", m - start, panel, columns.at(start, start), m, pivots.at(0, start))
        with fn.loop(start, end) as i:  # with NaN about, no pivot is trusted to be in range
            pivots.store(fn.minimum(fn.maximum(pivots.load(0, i).to(I64) + start, i + 1), m).to(I32), 0, i)
        time = (m - start) * (n - start) * panel // PRODUCTS_PER_NANOSECOND
        job.in_parallel(_follow_panel, (n - 1) // width + 1, time, columns, pivots, start, end, width)
    job.transpose(columns, factors)
    with fn.loop(0, m) as i:
        order.store(i, 0, i)
    with fn.loop(0, steps) as i:
        pivots.store(pivots.load(0, i) - 1, 0, i)
        j = pivots.load(0, i).to(I64)
        here, there = order.load(0, i), order.load(0, j)
        order.store(there, 0, i)
        order.store(here, 0, j)


def _follow_panel(job: Job, task: Reg, columns: Array, pivots: Array, start: Reg, end: Reg, width: Reg) -> None:
    fn, m, first, depth = job.fn, columns.columns, task * width, end - start
    count = fn.minimum(width, columns.rows - first)
    with fn.when(first != start):
        job.blas("laswp", count, columns.at(first), m, start + 1, end, pivots, 1)
    with fn.when(first > start):
        top, below = columns.at(first, start), columns.at(first, end)
        job.blas("trsm", "L", "L", "N", "U", depth, count, 1.0, columns.at(start, start), m, top, m)
        job.blas("gemm", "N", "N", m - end, count, depth, -1.0, columns.at(start, end), m, top, m, 1.0, below, m)
