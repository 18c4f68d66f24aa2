"""Says whether a pattern is canonical: valid, and strictly ascending in each row. It reads the indices once.

Indices ascend in every row if the only places where they do not are the starts of rows, so both are counted.
"""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Context, Status, Words
from tracegrad.codegen_cpu.entry.cpython import Array
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.sparse.problem import lane_sum
from tracegrad.loops.llvm import BOOL, I32, I64, PTR, Module, Ty

_PER_TASK = 1 << 16  # entries and rows


class Record(Words):
    INDICES = 0
    INDPTR = 1
    ENTRIES = 2
    ROWS = 3
    COLUMNS = 4
    TASKS = 5
    INVALID = 6
    DESCENTS = 7  # within rows


def define(index: Ty, machine: Machine, module: Module, name: str) -> None:
    """`i32 name(indices, indptr, entries, rows, columns)`, of ndarrays; the pointers run from 0 to `entries` > 0."""
    vector, unsigned = index.vector(machine.vector_bytes // index.bytes), index.of_kind("uint")
    with module.function("inspect", I32, KERNEL_PARAMETERS) as fn:
        _, record, task = fn.args
        indices, indptr = Record.INDICES.load(record, PTR), Record.INDPTR.load(record, PTR)
        entries, rows, columns, tasks = (word.load(record) for word in list(Record)[2:6])

        each = entries // tasks + 1
        first, last = task * each + 1, fn.minimum((task + 1) * each + 1, entries)
        rest = first + (fn.maximum(last - first, 0) & -vector.lanes)
        greatest = fn.variable(unsigned.vector(vector.lanes), fn.load(unsigned, indices))
        descents = fn.variable(vector, 0)
        with fn.loop(first, rest, vector.lanes) as entry:
            now, before = (fn.load(vector, indices.offset(entry - back, index)) for back in (0, 1))
            greatest.set(fn.maximum(greatest.get(), now.to(unsigned)))
            descents.set(descents.get() + (now <= before).to(index))
        count = fn.variable(I64, lane_sum(descents.get()).to(I64))
        with fn.loop(rest, last) as entry:
            now, before = (fn.load(index, indices.offset(entry - back, index)) for back in (0, 1))
            greatest.set(fn.maximum(greatest.get(), now.to(unsigned)))
            count.set(count.get() + (now <= before).to(I64))
        widest = greatest.get().to(index).to(I64)
        invalid = fn.variable(BOOL, ((widest < 0) | (widest >= columns)).any())

        each = rows // tasks + 1
        with fn.loop(task * each, fn.minimum((task + 1) * each, rows)) as row:
            start, stop = (fn.load(index, indptr.offset(row + i, index)).to(I64) for i in (0, 1))
            invalid.set(invalid.get() | (stop < start))
            follows = (start > 0) & (start < stop) & (start < entries)
            now, before = (
                fn.load(index, indices.offset(fn.select(follows, start - back, 0), index)) for back in (0, 1)
            )
            count.set(count.get() - (follows & (now <= before)).to(I64))
        fn.atomic_update("or", Record.INVALID.address(record), invalid.get().to(I64))
        fn.atomic_update("add", Record.DESCENTS.address(record), count.get())
        fn.ret(Status.OK)

    with module.function(name, I32, (PTR, PTR, I64, I64, I64), export=True) as fn:
        *arrays, entries, rows, columns = fn.args
        indices, indptr = (Array.DATA.load(array, PTR) for array in arrays)
        tasks = (entries + rows) // _PER_TASK + 1
        record = Record.new(
            fn, indices=indices, indptr=indptr, entries=entries, rows=rows, columns=columns, tasks=tasks
        )
        fn.call("tg_parallel", I32, Context.new(fn), fn.symbol("inspect"), record, tasks, entries // 8 + rows)
        fn.ret(((Record.INVALID.load(record) | Record.DESCENTS.load(record)) == 0).to(I32))
