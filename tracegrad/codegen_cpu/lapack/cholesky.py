"""The Cholesky factorisation. To LAPACK, which reads rows as columns, our lower triangle is the upper one."""

from __future__ import annotations

import math

from tracegrad.codegen_cpu.lapack.driver import driver
from tracegrad.codegen_cpu.lapack.job import Array, Job


@driver("cholesky")
def cholesky(job: Job, a: Array, factor: Array, status: Array) -> None:
    fn, n = job.fn, a.rows
    job.copy(a, factor)
    status.store(job.lapack("potrf", "U", n, factor, n))
    with fn.loop(0, n) as row:
        job.clear(factor.at(row, row + 1), n - row - 1, a.dtype)
    with fn.when(status.load() != 0):
        job.fill(factor, math.nan)
