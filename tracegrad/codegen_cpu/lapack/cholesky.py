"""The Cholesky factorisation. A large matrix goes by panels, and the pool finishes the rows below each corner.

To LAPACK, which reads rows as columns, our lower triangle is the upper one.
"""

from __future__ import annotations

import math

from tracegrad.codegen_cpu.lapack.driver import PRODUCTS_PER_NANOSECOND, driver, panel_width
from tracegrad.codegen_cpu.lapack.job import Array, Job
from tracegrad.loops.llvm import I32, Reg


@driver("cholesky")
def cholesky(job: Job, a: Array, factor: Array, status: Array) -> None:
    fn, n, width = job.fn, a.rows, panel_width(a.rows)
    with fn.loop(0, n) as row:
        fn.call("memcpy", factor.address.ty, factor.at(row), a.at(row), (row + 1) * a.dtype.itemsize)
        job.clear(factor.at(row, row + 1), n - row - 1, a.dtype)
    with fn.loop(0, n, width) as start:
        end = fn.minimum(start + width, n)
        info = job.lapack("potrf", "U", end - start, factor.at(start, start), n)
        with fn.when(info != 0):
            status.store(info + start.to(I32))
            job.fill(factor, math.nan)
            job.finish()
        time = (n - end) * width * end // PRODUCTS_PER_NANOSECOND
        job.in_parallel(_below_corner, (n - end + width - 1) // width, time, factor, start, width)
    status.store(0)


def _below_corner(job: Job, task: Reg, factor: Array, start: Reg, width: Reg) -> None:
    """Finishes one block of the panel, and takes its share off the corner of the same rows."""
    n, first = factor.rows, start + (task + 1) * width
    rows, block = job.fn.minimum(width, n - first), factor.at(first, start)
    job.blas("gemm", "C", "N", width, rows, start, -1.0, factor.at(start), n, factor.at(first), n, 1.0, block, n)
    job.blas("trsm", "L", "U", "C", "N", width, rows, 1.0, factor.at(start, start), n, block, n)
    job.blas("syrk herk", "U", "C", rows, width, -1.0, block, n, 1.0, factor.at(first, first), n)
