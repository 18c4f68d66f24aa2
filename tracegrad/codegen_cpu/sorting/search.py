"""Writes the binary searches. They have no branch to mispredict, and several run side by side to hide their loads."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status, Words
from tracegrad.loops.llvm import I32, I64, PTR, Function, Module, Reg, Ty

SIDE_BY_SIDE = 8
SEARCHES_PER_TASK = 1024
NANOSECONDS_PER_SEARCH = 8


class Arguments(Words):
    TABLE = 0
    ROWS = 1
    LENGTH = 2
    WANTED = 3
    COUNT = 5  # in each row
    RESULT = 6


def is_below(entry: Reg, wanted: Reg) -> Reg:
    return ~(entry >= wanted) & (entry == entry) if entry.ty.kind == "float" else entry < wanted


def is_not_above(entry: Reg, wanted: Reg) -> Reg:
    return (entry <= wanted) | (wanted != wanted) if entry.ty.kind == "float" else entry <= wanted


def define(precedes: Callable[[Reg, Reg], Reg], element: Ty, module: Module, name: str) -> None:
    with module.function("searches", I32, KERNEL_PARAMETERS) as fn:
        _, arguments, task = fn.args
        rows, length, count = (word.load(arguments) for word in (Arguments.ROWS, Arguments.LENGTH, Arguments.COUNT))
        tables, wanted, result = (x.load(arguments, PTR) for x in (Arguments.TABLE, Arguments.WANTED, Arguments.RESULT))
        begin = task * SEARCHES_PER_TASK
        end = fn.minimum(begin + SEARCHES_PER_TASK, rows * count)
        with fn.loop(begin // count, (end - 1) // count + 1) as row:
            table = tables.offset(row * length, element)
            start, stop = fn.maximum(begin, row * count), fn.minimum(end, (row + 1) * count)
            with fn.loop(start, stop, SIDE_BY_SIDE) as first:
                places = [fn.minimum(first + i, stop - 1) for i in range(SIDE_BY_SIDE)]
                values = [fn.load(element, wanted.offset(place, element)) for place in places]
                for place, found in zip(places, _bisect(fn, precedes, table, length, values), strict=True):
                    fn.store(found, result.offset(place, I64))
        fn.ret(Status.OK)

    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        context, arguments = fn.args
        total = Arguments.ROWS.load(arguments) * Arguments.COUNT.load(arguments)
        with fn.when((total == 0) | (Arguments.LENGTH.load(arguments) == 0)):
            fn.call("memset", PTR, Arguments.RESULT.load(arguments, PTR), fn.const(I32, 0), total * I64.bytes)
            fn.ret(Status.OK)
        tasks, time = (total - 1) // SEARCHES_PER_TASK + 1, total * NANOSECONDS_PER_SEARCH
        fn.ret(fn.call("tg_parallel", I32, context, fn.symbol("searches"), arguments, tasks, time))


def _bisect(fn: Function, precedes: Callable[[Reg, Reg], Reg], table: Reg, length: Reg, values: list[Reg]) -> list[Reg]:
    """The steps depend on `length` alone, so no order of the table can lead a search out of it."""
    element = values[0].ty
    bases, left = [fn.variable(I64, 0) for _ in values], fn.variable(I64, length)

    def passes(entries: Reg, base: Reg, value: Reg) -> Reg:
        return precedes(fn.load(element, entries.offset(base, element)), value).to(I64)

    with fn.forever() as halving:
        half = left.get() >> 1
        halving.leave_if(half == 0)
        middles = table.offset(half, element)
        for base, value in zip(bases, values, strict=True):
            # LLVM would make a branch of a select, or of anything that it can tell is one.
            base.set(base.get() + (half & -passes(middles, base.get(), value).frozen()))
        left.set(left.get() - half)
    return [base.get() + passes(table, base.get(), value) for base, value in zip(bases, values, strict=True)]
