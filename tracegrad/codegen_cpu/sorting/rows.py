"""Deals the rows of a sort out to the thread pool, and gives each task its scratch memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status, Words
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Module, Reg, Ty

ELEMENTS_PER_TASK = 4096
NANOSECONDS_PER_ELEMENT = 4
_PADDING = 256  # bytes after each buffer, so that no masked access reaches for a page that is not there


class Arguments(Words):
    SOURCE = 0
    ROWS = 1
    LENGTH = 2
    START = 3  # these two point at their numbers
    COUNT = 4
    RESULT = 5


class Row(NamedTuple):
    """One row's job: `result` gets ranks `first` to `last` of the `length` elements at `source`."""

    context: Reg
    source: Reg
    length: Reg
    first: Reg
    last: Reg
    result: Reg
    scratch: list[Reg]


def define(module: Module, name: str, element: Ty, result: Ty, buffers: int, write_row: Callable[[Row], Reg]) -> None:
    """`write_row` gives a status. It has `buffers` of scratch, each with room for a row of `result` elements."""
    with module.function("rows", I32, KERNEL_PARAMETERS) as fn:
        context, arguments, task = fn.args
        length = Arguments.LENGTH.load(arguments)
        start, count = (fn.load(I64, word.load(arguments, PTR)) for word in (Arguments.START, Arguments.COUNT))
        first = fn.minimum(fn.maximum(start, 0), length - 1)
        last = fn.minimum(first + count, length)
        room = (length * result.bytes + _PADDING) & -64
        memory = fn.call("tg_allocate", PTR, context, room * buffers)
        with fn.when(memory == 0):
            fn.ret(Status.OUT_OF_MEMORY)
        scratch, share = [memory.offset(room * i) for i in range(buffers)], _rows_per_task(length)
        with fn.loop(task * share, fn.minimum((task + 1) * share, Arguments.ROWS.load(arguments))) as row:
            source = Arguments.SOURCE.load(arguments, PTR).offset(row * length, element)
            target = Arguments.RESULT.load(arguments, PTR).offset(row * count, result)
            status = write_row(Row(context, source, length, first, last, target, scratch))
            with fn.when(status != Status.OK):
                fn.ret(status)
        fn.call("tg_free", VOID, context, memory)
        fn.ret(Status.OK)

    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        context, arguments = fn.args
        rows, length = Arguments.ROWS.load(arguments), Arguments.LENGTH.load(arguments)
        with fn.when((rows == 0) | (length == 0) | (fn.load(I64, Arguments.COUNT.load(arguments, PTR)) <= 0)):
            fn.ret(Status.OK)
        tasks, time = (rows - 1) // _rows_per_task(length) + 1, rows * length * NANOSECONDS_PER_ELEMENT
        fn.ret(fn.call("tg_parallel", I32, context, fn.symbol("rows"), arguments, tasks, time))


def _rows_per_task(length: Reg) -> Reg:
    return ELEMENTS_PER_TASK // length + 1
