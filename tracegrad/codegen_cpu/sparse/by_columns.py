"""The transposed product, in which every row of the pattern adds to rows all over the result.

It is cut in two ways. *Parts* of the pattern's rows each have a partial result; sizes alone fix how many, and together
they have fewer elements than there are entries. *Bands* of the result's rows each take the entries that fall in them,
in the order that one thread would, so their number can follow the threads and leave every bit as it is.
"""

from __future__ import annotations

from functools import partial

from tracegrad.codegen_cpu import polling, pool
from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status, Words
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.sparse.problem import Panel, Problem, multiply_add
from tracegrad.loops.bisection import bisect
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Module, Reg, Ty

MOST_PARTS = 16
ENTRIES_PER_PARTIAL_ELEMENT = 8
LEAST_NANOSECONDS_PER_TASK = 32_768
_NANOSECONDS_TO_FIND_A_BAND = 24  # in one row
_SAMPLES, _BUCKETS = 1024, 256  # of the histogram that gives bands equal numbers of entries
_SUMMED_PER_TASK = 8192
_ROWS_BETWEEN_POLLS = 256
_STEP = 4  # entries, when there is one dense column
_SHORT_ROW = 32  # entries, below which the second loop's mispredicted end costs more than the steps save


class Plan(Words):
    ARGUMENTS = 0
    PARTS = 1
    BANDS = 2
    PARTIALS = 3  # of all parts but the first, which has the result itself
    SAMPLES_BELOW = 4  # points at a count for each bucket of the result's rows


def _bucket_rows(p: Problem) -> Reg:
    return p.result_rows // _BUCKETS + 1


def _histogram(p: Problem, below: Reg) -> None:
    fn = p.fn
    fn.call("memset", PTR, below, fn.const(I32, 0), fn.const(I64, (_BUCKETS + 1) * I64.bytes))
    with fn.loop(0, _SAMPLES) as sample:
        # Jittered, so that a stride does not meet the same place in every row.
        entry = (sample * _SAMPLES + (sample * 619) % _SAMPLES) * p.entries // _SAMPLES**2
        count = below.offset(p.column(entry) // _bucket_rows(p) + 1, I64)
        fn.store(fn.load(I64, count) + 1, count)
    with fn.loop(0, _BUCKETS) as bucket:
        count = below.offset(bucket + 1, I64)
        fn.store(fn.load(I64, count) + fn.load(I64, below.offset(bucket, I64)), count)


def _band_start(p: Problem, plan: Reg, band: Reg) -> Reg:
    fn, bands, below = p.fn, Plan.BANDS.load(plan), Plan.SAMPLES_BELOW.load(plan, PTR)
    start = fn.variable(I64, fn.select(band == 0, 0, p.result_rows))
    with fn.when((band > 0) & (band < bands)):
        bucket = bisect(fn, 0, _BUCKETS, lambda i: fn.load(I64, below.offset(i, I64)) * bands < band * _SAMPLES)
        start.set(fn.minimum(bucket * _bucket_rows(p), p.result_rows))
    return start.get()


def _spread(p: Problem, rows: tuple[Reg, Reg], band: tuple[Reg, Reg], target: Reg, panel: Panel) -> None:
    fn, (low, high) = p.fn, band
    with polling.blocks(fn, *rows, _ROWS_BETWEEN_POLLS) as block, fn.loop(*block) as row:
        start, stop = fn.variable(I64, p.pointer(row)), fn.variable(I64, p.pointer(row + 1))
        with fn.when(low > 0):
            start.set(bisect(fn, start.get(), stop.get(), lambda entry: p.column(entry) < low))
        with fn.when(high < p.result_rows):
            stop.set(bisect(fn, start.get(), stop.get(), lambda entry: p.column(entry) < high))
        ys = panel.load(p.row(p.b, row))

        def add(entry: Reg, place: Reg) -> None:
            value = p.value(entry)
            panel.store([multiply_add(y, value, x) for y, x in zip(ys, panel.load(place), strict=True)], place)

        if panel.vector.lanes > 1:
            with fn.loop(start.get(), stop.get()) as entry:
                add(entry, p.row(target, p.column(entry)))
            return
        length = stop.get() - start.get()
        rest = start.get() + fn.select(length < _SHORT_ROW, 0, length & -_STEP)
        with fn.loop(start.get(), rest, _STEP) as entry:
            for i, column in enumerate(p.columns(entry, _STEP)):
                add(entry + i, target.offset(column, p.element))
        with fn.loop(rest, stop.get()) as entry:
            add(entry, target.offset(p.column(entry), p.element))


def define(element: Ty, index: Ty, machine: Machine, module: Module, name: str) -> None:
    with module.function("spread", I32, KERNEL_PARAMETERS) as fn:
        _, plan, task = fn.args
        p = Problem(Plan.ARGUMENTS.load(plan, PTR), element, index, machine)
        part, band = task // Plan.BANDS.load(plan), task % Plan.BANDS.load(plan)
        target = fn.select(part == 0, p.result, p.row(Plan.PARTIALS.load(plan, PTR), (part - 1) * p.result_rows))
        low, high = _band_start(p, plan, band), _band_start(p, plan, band + 1)
        with polling.blocks(fn, low * p.width, high * p.width, polling.ELEMENTS_BETWEEN_POLLS) as (first, end):
            fn.call("memset", PTR, target.offset(first, element), fn.const(I32, 0), (end - first) * element.bytes)
        spread = partial(_spread, p, p.share(part, Plan.PARTS.load(plan)), (low, high), target)
        fn.choose(p.width == 1, partial(spread, Panel(0, element, 1)), partial(p.for_panels, spread))
        fn.ret(Status.OK)

    with module.function("add_partials", I32, KERNEL_PARAMETERS) as fn:
        _, plan, task = fn.args
        p = Problem(Plan.ARGUMENTS.load(plan, PTR), element, index, machine)
        size, first = p.result_rows * p.width, task * _SUMMED_PER_TASK
        with fn.loop(first, fn.minimum(first + _SUMMED_PER_TASK, size), p.vector.lanes) as start:
            panel = Panel(start, p.vector, 1, p.first_lanes(size - start))
            total = fn.variable(p.vector, panel.load(p.result)[0])
            with fn.loop(0, Plan.PARTS.load(plan) - 1) as part:
                total.set(total.get() + panel.load(Plan.PARTIALS.load(plan, PTR).offset(part * size, element))[0])
            panel.store([total.get()], p.result)
        fn.ret(Status.OK)

    module.declare_data(pool.STATE)
    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        context, arguments = fn.args
        p = Problem(arguments, element, index, machine)
        size, time = p.result_rows * p.width, p.nanoseconds()
        with fn.when(size == 0):
            fn.ret(Status.OK)
        most_tasks = time // LEAST_NANOSECONDS_PER_TASK
        parts = fn.minimum(p.entries // (size * ENTRIES_PER_PARTIAL_ELEMENT), fn.minimum(most_tasks, MOST_PARTS))
        parts = fn.maximum(parts, 1)
        threads = pool.Pool.THREADS.load(fn.symbol(pool.STATE))
        worthwhile = fn.minimum(most_tasks // parts, time // (p.rows * _NANOSECONDS_TO_FIND_A_BAND + 1))
        bands = fn.select(p.entries == 0, 1, fn.maximum(fn.minimum(threads // parts, worthwhile), 1))
        below = fn.stack(I64, _BUCKETS + 1)
        with fn.when(bands > 1):
            _histogram(p, below)
        plan = Plan.new(fn, arguments=arguments, parts=parts, bands=bands, samples_below=below)
        with fn.when(parts > 1):
            partials = fn.call("tg_allocate", PTR, context, (parts - 1) * size * element.bytes)
            with fn.when(partials == 0):
                fn.ret(Status.OUT_OF_MEMORY)
            Plan.PARTIALS.store(plan, partials)
        status = fn.call("tg_parallel", I32, context, fn.symbol("spread"), plan, parts * bands, time)
        with fn.when((status != Status.OK) | (parts == 1)):
            fn.ret(status)
        tasks = (size - 1) // _SUMMED_PER_TASK + 1
        status = fn.call("tg_parallel", I32, context, fn.symbol("add_partials"), plan, tasks, parts * size // 4)
        fn.call("tg_free", VOID, context, Plan.PARTIALS.load(plan, PTR))
        fn.ret(status)
