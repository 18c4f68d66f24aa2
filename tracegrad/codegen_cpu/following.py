"""Runs the tasks of a kernel that follows a product, each as soon as its rows are made and still in the cache.

A product's blocks depend on the threads, but the kernel's tasks and partial results do not. So it is only the time and
the thread of a task that vary, and never its result.

    i32 tg_follow_block(ptr context, ptr following, i64 row_start, i64 row_stop, i64 column_start, i64 column_stop)
        The product's epilogue. It runs the inner one, and then the tasks that waited only for this block.
    i32 tg_follow_rest(ptr context, ptr following)
        For after the product. It runs the tasks that are left.
"""

from __future__ import annotations

from tracegrad.codegen_cpu import pool
from tracegrad.codegen_cpu.abi import EPILOGUE_PARAMETERS, FOLLOWING, KERNEL_PARAMETERS, Status, Words
from tracegrad.codegen_cpu.gemm.geometry import divide, divide_up
from tracegrad.codegen_cpu.kernels.cuts import MOST_TASKS, rows_of_task
from tracegrad.loops.llvm import BOOL, I32, I64, PTR, U8, VOID, Function, Module, Reg

BLOCK, REST = FOLLOWING
_DONE = -1


class Following(Words):
    EPILOGUE = 0  # or null
    EPILOGUE_ARGUMENTS = 1
    PRODUCT_ROWS = 2
    PRODUCT_COLUMNS = 3
    PARTS = 4  # as in `Follower`
    KERNEL = 5
    ARGUMENTS = 6
    NANOSECONDS = 7
    ROWS = 8
    GRAIN = 9
    TASKS = 10
    READY_ROWS = 11  # from here on, for each task: how many of the product's rows that it reads are made, or `_DONE`


def new_record(fn: Function, **words: Reg | int) -> Reg:
    record = fn.stack(I64, Following.READY_ROWS + MOST_TASKS)
    for name, value in words.items():
        Following[name].store(record, value)
    counts, size = Following.READY_ROWS.address(record), fn.coerce(words["TASKS"] * I64.bytes, I64)
    fn.call("llvm.memset.p0.i64", VOID, counts, fn.const(U8, 0), size, fn.const(BOOL, False))
    return record


def define(module: Module) -> None:
    module.declare_data(pool.STATE)
    _define_block(module)
    _define_rest(module)


def _ready_rows(record: Reg, task: Reg) -> Reg:
    return Following.READY_ROWS.address(record).offset(task, I64)


def _run(context: Reg, record: Reg, task: Reg) -> Reg:
    return task.fn.call(Following.KERNEL.load(record, PTR), I32, context, Following.ARGUMENTS.load(record, PTR), task)


def _rows_read(record: Reg, task: Reg) -> tuple[Reg, Reg]:
    """The range of the product's rows."""
    rows, parts = Following.ROWS.load(record), Following.PARTS.load(record)
    start, stop = rows_of_task(rows, Following.GRAIN.load(record), Following.TASKS.load(record), task)
    own, theirs = divide(rows, parts), divide(Following.PRODUCT_ROWS.load(record), parts)
    return divide(start, own) * theirs, divide_up(stop, own) * theirs


def _define_block(module: Module) -> None:
    with module.function(BLOCK, I32, EPILOGUE_PARAMETERS, export=True) as fn:
        context, record, top, bottom, left, right = fn.args
        epilogue, tasks = Following.EPILOGUE.load(record, PTR), Following.TASKS.load(record)
        with fn.when(epilogue != 0):
            status = fn.call(epilogue, I32, context, Following.EPILOGUE_ARGUMENTS.load(record, PTR), *fn.args[2:])
            with fn.when(status != Status.OK, unlikely=True):
                fn.ret(status)
        # Rows that are made in pieces are not in one cache, and the last thread to finish would get all their work.
        # So it would with too few parts, or with one block for everything.
        threads, rows = pool.Pool.THREADS.load(fn.symbol(pool.STATE)), Following.PRODUCT_ROWS.load(record)
        is_uneven = (Following.PARTS.load(record) < fn.minimum(threads, tasks)) | (bottom - top == rows)
        with fn.when((right - left < Following.PRODUCT_COLUMNS.load(record)) | is_uneven):
            fn.ret(Status.OK)

        first = fn.variable(I64, divide(top * tasks, rows))
        with fn.forever() as search:
            search.leave_if(first.get() == 0)
            search.leave_if(_rows_read(record, first.get() - 1)[1] <= top)
            first.set(first.get() - 1)
        with fn.loop(first.get(), tasks) as task:
            start, stop = _rows_read(record, task)
            with fn.when(start >= bottom):
                fn.ret(Status.OK)
            made = fn.minimum(stop, bottom) - fn.maximum(start, top)
            with fn.when(made > 0):
                with fn.when(fn.atomic_update("add", _ready_rows(record, task), made) + made == stop - start):
                    fn.store(fn.const(I64, _DONE), _ready_rows(record, task))
                    status = _run(context, record, task)
                    with fn.when(status != Status.OK, unlikely=True):
                        fn.ret(status)
        fn.ret(Status.OK)


def _define_rest(module: Module) -> None:
    with module.function("run_unless_done", I32, KERNEL_PARAMETERS) as fn:
        context, record, task = fn.args
        with fn.when(fn.load(I64, _ready_rows(record, task)) == _DONE):
            fn.ret(Status.OK)
        fn.ret(_run(context, record, task))

    with module.function(REST, I32, (PTR, PTR), export=True) as fn:
        context, record = fn.args
        tasks, left = Following.TASKS.load(record), fn.variable(I64, 0)
        with fn.loop(0, tasks) as task:
            left.set(left.get() + (fn.load(I64, _ready_rows(record, task)) != _DONE).to(I64))
        with fn.when(left.get() == 0):
            fn.ret(Status.OK)
        time = divide(Following.NANOSECONDS.load(record), tasks) * left.get()
        fn.ret(fn.call("tg_parallel", I32, context, fn.symbol("run_unless_done"), record, tasks, time))
