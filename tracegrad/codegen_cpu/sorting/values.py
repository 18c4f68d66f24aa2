"""Writes `ops.sort`. NaN is sorted as infinity and zeros as equal, and counts put both right afterwards."""

from __future__ import annotations

from functools import partial

from tracegrad.codegen_cpu import polling
from tracegrad.codegen_cpu.sorting import quicksort, rows
from tracegrad.codegen_cpu.sorting.rows import Row
from tracegrad.codegen_cpu.sorting.vectors import count_true, greatest, lane_count, positions, sweep
from tracegrad.loops.llvm import I64, PTR, Module, Reg, Ty


def define(element: Ty, module: Module, name: str) -> None:
    rows.define(module, name, element, element, 2, partial(_floats if element.kind == "float" else _integers, element))


def _integers(element: Ty, row: Row) -> Reg:
    data, spare = row.scratch
    _copy(element, data, row.source, row.length)
    status = quicksort.call(element, row.context, data, spare, row.length, row.first, row.last)
    _copy(element, row.result, data.offset(row.first, element), row.last - row.first)
    return status


def _copy(element: Ty, target: Reg, source: Reg, count: Reg) -> None:
    fn = count.fn
    with polling.blocks(fn, 0, count, polling.ELEMENTS_BETWEEN_POLLS) as (first, end):
        size = (end - first) * element.bytes
        fn.call("memcpy", PTR, target.offset(first, element), source.offset(first, element), size)


def _floats(element: Ty, row: Row) -> Reg:
    fn, (data, spare) = row.context.fn, row.scratch
    integer, width = element.of_kind("int"), lane_count(fn.module, element)
    numbers, negatives = fn.variable(I64, 0), fn.variable(I64, 0)

    def read(at: Reg, lanes: int) -> None:
        x = fn.load(element.vector(lanes), row.source.offset(at, element))
        numbers.set(numbers.get() + count_true(x == x))
        x = fn.minimum(x, greatest(element))
        negatives.set(negatives.get() + count_true(x.view(integer) < 0))
        fn.store(x, data.offset(at, element))

    def write(at: Reg, lanes: int) -> None:
        ranks = positions(row.first + at, lanes)
        size = fn.intrinsic("fabs", fn.load(element.vector(lanes), data.offset(row.first + at, element)))
        x = fn.select(ranks < negatives.get(), -size, fn.select(ranks < numbers.get(), size, float("nan")))
        fn.store(x, row.result.offset(at, element))

    sweep(row.length, width, read)
    status = quicksort.call(element, row.context, data, spare, row.length, row.first, row.last)
    sweep(row.last - row.first, width, write)
    return status
