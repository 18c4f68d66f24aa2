"""The Cholesky factorisation and its pullback. A large matrix goes by panels, whose blocks the pool shares.

To LAPACK, which reads rows as columns, our lower triangle is the upper one.
"""

from __future__ import annotations

import math

from tracegrad.codegen_cpu.lapack.driver import PRODUCTS_PER_NANOSECOND, driver, panel_width
from tracegrad.codegen_cpu.lapack.job import Array, Job, element_type
from tracegrad.loops.llvm import I32, PTR, Reg


@driver("cholesky")
def cholesky(job: Job, a: Array, factor: Array, status: Array) -> None:
    fn, n, width = job.fn, a.rows, panel_width(a.rows)
    _copy_lower(job, a, factor)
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


def _copy_lower(job: Job, source: Array, target: Array) -> None:
    with job.fn.loop(0, source.rows) as row:
        job.fn.call("memcpy", PTR, target.at(row), source.at(row), (row + 1) * job.dtype.itemsize)
        job.clear(target.at(row, row + 1), source.rows - row - 1, job.dtype)


@driver("cholesky_pullback")
def pullback(job: Job, factor: Array, cotangent: Array, result: Array) -> None:
    """Goes through the panels backwards. A step of the factorisation made a corner D and the columns C below it:

    D = cholesky(corner - R R*) and C = (columns - B R*) inv(D*), where R lies left of D and B left of C.
    """
    fn, n = job.fn, factor.rows
    width = fn.minimum(panel_width(n), fn.maximum(n // 128 * 16, 32))
    panels = (n - 1) // width + 1
    _copy_lower(job, cotangent, result)
    with fn.loop(0, panels) as done:
        before = panels - 1 - done
        start = before * width
        end = fn.minimum(start + width, n)
        time, shared = (n - end) * width * end // PRODUCTS_PER_NANOSECOND, (factor, result, start, end, width)
        job.in_parallel(_pull_rows_below, done, time, *shared)
        job.in_parallel(_pull_from_below, before + 1, time, *shared)
        _pull_corner(job, factor, result, start, end)
        job.in_parallel(_pull_from_corner, before, start * width * width // PRODUCTS_PER_NANOSECOND, *shared)
        with fn.loop(start, end) as i:
            result.store(result.load(i, i) * _weights(job, 0.5, 0), i, i)
            job.clear(result.at(i, i + 1), end - i - 1, job.dtype)


def _weights(job: Job, real: float, imaginary: float) -> Reg:
    return job.fn.constants(element_type(job.real_dtype), [real, imaginary][: 1 + job.is_complex])


def _subtract(job: Job, n: Reg, target: Reg, left: Reg, right: Reg, *sides: Reg, adjoint: bool = False) -> None:
    """`target -= left @ right`, for blocks of matrices of side `n`. `sides` are its rows, its columns and the depth."""
    rows, columns, depth = sides
    job.blas("gemm", "N", "C" if adjoint else "N", columns, rows, depth, -1.0, right, n, left, n, 1.0, target, n)


def _pull_rows_below(job: Job, task: Reg, factor: Array, result: Array, start: Reg, end: Reg, width: Reg) -> None:
    n, first = factor.rows, end + task * width
    rows, block = job.fn.minimum(width, n - first), result.at(first, start)
    job.blas("trsm", "L", "U", "N", "N", width, rows, 1.0, factor.at(start, start), n, block, n)
    _subtract(job, n, result.at(first), block, factor.at(start), rows, start, width)


def _pull_from_below(job: Job, task: Reg, factor: Array, result: Array, start: Reg, end: Reg, width: Reg) -> None:
    n, first = factor.rows, task * width
    blocks = result.at(start, first), result.at(end, start), factor.at(end, first)
    _subtract(job, n, *blocks, end - start, job.fn.minimum(width, end - first), n - end, adjoint=True)


def _pull_corner(job: Job, factor: Array, result: Array, start: Reg, end: Reg) -> None:
    """Leaves inv(D*) M inv(D), where M is the Hermitian matrix with the lower triangle of D* times the cotangent."""
    fn, n, side = job.fn, factor.rows, end - start
    operands = (side, side, 1.0, factor.at(start, start), n, result.at(start, start), n)
    job.blas("trmm", "R", "U", "C", "N", *operands)
    with fn.loop(start, end) as i:
        result.store(result.load(i, i) * _weights(job, 1, 0), i, i)
        with fn.loop(start, i) as j:
            result.store(result.load(i, j) * _weights(job, 1, -1), j, i)
    job.blas("trsm", "R", "U", "C", "N", *operands)
    job.blas("trsm", "L", "U", "N", "N", *operands)


def _pull_from_corner(job: Job, task: Reg, factor: Array, result: Array, start: Reg, end: Reg, width: Reg) -> None:
    blocks = result.at(start, task * width), result.at(start, start), factor.at(start, task * width)
    _subtract(job, factor.rows, *blocks, end - start, width, end - start)
