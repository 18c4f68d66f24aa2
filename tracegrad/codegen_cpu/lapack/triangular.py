"""Triangular solves. To BLAS, which reads rows as columns, `a @ x = b` is `x.T @ a.T = b.T`."""

from __future__ import annotations

from tracegrad.codegen_cpu.lapack.driver import PRODUCTS_PER_NANOSECOND, driver
from tracegrad.codegen_cpu.lapack.job import Array, Job
from tracegrad.loops.llvm import Reg

_COLUMNS_PER_TASK = 128


@driver("triangular_solve")
def triangular_solve(job: Job, a: Array, b: Array, x: Array, lower: bool, transposed: bool, unit: bool) -> None:
    side, diagonal = "U" if lower else "L", "U" if unit else "N"

    def some_columns(job: Job, task: Reg, a: Array, x: Array) -> None:
        n, first = a.rows, task * _COLUMNS_PER_TASK
        count = job.fn.minimum(x.columns - first, _COLUMNS_PER_TASK)
        job.blas("trsm", "R", side, "NT"[transposed], diagonal, count, n, 1.0, a, n, x.at(0, first), x.columns)

    job.copy(b, x)
    with job.fn.when(b.columns == 1):
        job.blas("trsv", side, "TN"[transposed], diagonal, a.rows, a, a.rows, x, 1)
        job.finish()
    tasks = (b.columns - 1) // _COLUMNS_PER_TASK + 1
    job.in_parallel(some_columns, tasks, b.size * a.rows // (2 * PRODUCTS_PER_NANOSECOND), a, x)
