"""Eigenvalues, singular values and QR. Matrices are transposed for LAPACK, since NumPy's signs depend on that."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tracegrad.codegen_cpu.lapack.driver import driver
from tracegrad.codegen_cpu.lapack.job import Argument, Array, Job, element_type
from tracegrad.loops.llvm import Reg

_INT32 = np.dtype(np.int32)


def _end_if_failed(job: Job, info: Reg, results: Sequence[Array]) -> None:
    *factors, status = results
    status.store(info)
    with job.fn.when(info != 0):
        for factor in factors:
            job.fill(factor, math.nan)
        job.finish()


def _end_unless_finite(job: Job, a: Array, results: Sequence[Array]) -> None:
    _end_if_failed(job, (~job.is_finite(a)).to(element_type(_INT32)), results)


def _end_if_empty(job: Job, a: Array, bases: Sequence[Array], status: Array) -> None:
    with job.fn.when(a.size == 0):
        for basis in bases:
            with job.places(basis) as (row, column):
                one = job.fn.constants(element_type(job.real_dtype), [1, 0][: 1 + job.is_complex])
                basis.store(job.fn.select(row == column, one, 0), row, column)
        status.store(0)
        job.finish()


@driver("eigh")
def eigh(job: Job, a: Array, *results: Array, lower: bool, vectors: bool) -> None:
    if vectors:
        job.require_countable((2 * a.rows + 6) * a.rows + 3)
    n, columns = a.rows, job.transpose(a)
    spaces = [job.work(), *[job.work(job.real_dtype)] * job.is_complex, job.work(_INT32)]
    info = job.lapack("syevd heevd", "NV"[vectors], "UL"[lower], n, columns, n, results[0], *spaces)
    _end_if_failed(job, info, results)
    if vectors:
        job.transpose(columns, results[1])


@driver("eig")
def eig(job: Job, a: Array, *results: Array, vectors: bool) -> None:
    _end_unless_finite(job, a, results)
    fn, n, w = job.fn, a.rows, results[0]
    found = job.scratch(n, n if vectors else 1)
    parts = [w] if job.is_complex else [job.scratch(1, n), job.scratch(1, n)]
    spaces: list[Argument] = [job.work(), *([job.scratch(2 * n, dtype=job.real_dtype)] if job.is_complex else [])]
    info = job.lapack("geev", "N", "NV"[vectors], n, job.transpose(a), n, *parts, found, 1, found, n, *spaces)
    _end_if_failed(job, info, results)
    if job.is_complex:
        if vectors:
            job.transpose(found, results[1])
        return

    def pair(real: Reg, imag: Reg) -> Reg:
        return real.splat(2).with_lane(1, imag)

    with fn.loop(0, n) as j:
        imag = parts[1].load(0, j)
        w.store(pair(parts[0].load(0, j), imag), 0, j)
        if vectors:  # a conjugate pair shares two columns, which are the parts of the first one's vector
            first, second = fn.select(imag < 0, j - 1, j), fn.select(imag > 0, j + 1, j)
            with fn.loop(0, n) as i:
                other = found.load(second, i)
                signed = fn.select(imag == 0, 0, fn.select(imag < 0, -other, other))
                results[1].store(pair(found.load(first, i), signed), i, j)


@driver("svd", takes_empty=True)
def svd(job: Job, a: Array, *results: Array, full: bool, vectors: bool) -> None:
    s, *bases, status = results
    _end_if_empty(job, a, bases, status)
    m, n, k = a.rows, a.columns, s.columns
    if vectors:
        job.require_countable(k * (5 * k + 7 if job.is_complex else 4 * k + 7) + job.fn.maximum(m, n))
    _end_unless_finite(job, a, results)
    u, vh = [job.scratch(x.columns, x.rows) for x in bases] or [job.scratch(1)] * 2
    spaces: list[Argument] = [job.work(), job.scratch(8 * k, dtype=_INT32)]
    if job.is_complex:
        length = k * (job.fn.maximum(5 * k + 7, 2 * (m + n) + 1) if vectors else 7)
        spaces.insert(1, job.scratch(length, dtype=job.real_dtype))
    which = "SA"[full] if vectors else "N"
    info = job.lapack("gesdd", which, m, n, job.transpose(a), m, s, u, u.columns, vh, vh.columns, *spaces)
    _end_if_failed(job, info, results)
    for found, basis in zip((u, vh), bases, strict=False):
        job.transpose(found, basis)


@driver("reflectors")
def reflectors(job: Job, a: Array, packed: Array, scales: Array, status: Array) -> None:
    job.transpose(a, packed)
    status.store(job.lapack("geqrf", a.rows, a.columns, packed, a.rows, scales, job.work()))


@driver("qr", takes_empty=True)
def qr(job: Job, a: Array, r: Array, *results: Array, full: bool, vectors: bool) -> None:
    *bases, status = results
    _end_if_empty(job, a, bases, status)
    fn, m, n = job.fn, a.rows, a.columns
    scales = job.scratch(k := fn.minimum(m, n))
    packed = job.scratch(fn.maximum(n, r.rows), m)  # with room for a full q
    reflectors(job, a, packed._replace(rows=n), scales, status)
    job.transpose(packed, r)
    with fn.loop(1, r.rows) as row:
        job.clear(r.at(row), fn.minimum(row, n), r.dtype)
    for q in bases:
        job.lapack("orgqr ungqr", m, q.columns, k, packed, m, scales, job.work())
        job.transpose(packed, q)
