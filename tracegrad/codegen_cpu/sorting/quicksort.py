"""Writes `i32 tg_quicksort_<type>(context, data, spare, count, first, last)`, which every sort and selection calls.

It puts the elements of ranks `first` to `last` in their places in `data`, with the lesser ones before them and the
greater ones after. There is no NaN. Partitions go back and forth between `data` and `spare`, a vector at a time, and
parts that hold none of the wanted ranks are left as they are.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from tracegrad.codegen_cpu import polling
from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status, Words
from tracegrad.codegen_cpu.sorting import network
from tracegrad.codegen_cpu.sorting.vectors import count_true, lane_count, true_lanes_first
from tracegrad.loops.llvm import BOOL, I32, I64, PTR, U64, VOID, Function, Module, Reg, Ty

REGISTERS = 8  # of the network that finishes each part
WORTH_THREADS = 1 << 15  # elements
THREADED_LEVELS = 6  # of partitions, after which each part is one task
DEEPEST = 64  # the smaller part is always taken first
_GOLDEN = 0x9E3779B9
_STOPPED = -1  # what a partition gives after Ctrl-C


class Part(Words):
    SOURCE = 0  # where its elements are
    OTHER = 1  # the same place in the other buffer
    TARGET = 2  # whichever of the two is in `data`
    COUNT = 3
    FIRST = 4  # of the wanted ranks, counted from the part's start
    LAST = 5
    SIZE = 6


def call(element: Ty, context: Reg, *arguments: Reg) -> Reg:
    return context.fn.call(f"tg_quicksort_{element.suffix}", I32, context, *arguments)


def define(element: Ty, module: Module, name: str) -> None:
    network.define(module, "network", element, REGISTERS)
    _define_partition(module, "partition_below", element, operator.lt)
    _define_partition(module, "partition_up_to", element, operator.le)
    _define_split(module, element)
    _define_tasks(module)
    with module.function(name, I32, (PTR, PTR, PTR, I64, I64, I64), export=True) as fn:
        context, data, spare, count, first, last = fn.args
        parts = fn.stack(I64, Part.SIZE << THREADED_LEVELS)
        _describe(parts, data, spare, data, count, first, last)
        with fn.when(count < WORTH_THREADS):
            fn.ret(fn.call("finish_part", I32, context, parts, fn.const(I64, 0)))
        job = fn.stack(I64, 2)
        fn.store(parts, job)
        with fn.loop(0, THREADED_LEVELS) as level:
            fn.store(1 << level, job.offset(1, I64))
            status = fn.call("tg_parallel", I32, context, fn.symbol("split_part"), job, 1 << level, count >> 1)
            with fn.when(status != Status.OK):
                fn.ret(status)
        tasks = fn.const(I64, 1 << THREADED_LEVELS)
        fn.ret(fn.call("tg_parallel", I32, context, fn.symbol("finish_part"), parts, tasks, 4 * (last - first)))


def _describe(part: Reg, *words: Reg) -> None:
    for word, value in zip(Part, words, strict=False):
        word.store(part, value)


def _part(parts: Reg, number: Reg) -> Reg:
    return parts.offset(number * Part.SIZE, I64)


def _define_partition(module: Module, name: str, element: Ty, goes_first: Callable[[Reg, Reg], Reg]) -> None:
    """`name(context, source, target, count, pivot)` fills `target` from both ends, and says how many went first.

    Each vector is stored at both. What does not belong there is overwritten later, since the gap is whole vectors.
    """
    lanes = lane_count(module, element) if "avx2" in module.features else 1
    with module.function(name, I64, (PTR, PTR, PTR, I64, element)) as fn:
        _, source, target, count, pivot = fn.args
        pivots, vector = pivot.splat(lanes), element.vector(lanes)
        front = fn.variable(I64, 0)

        def place(x: Reg, is_first: Reg, back: Reg) -> None:
            if lanes > 1:
                x = fn.call("llvm.x86.avx2.permd", I32.vector(8), x.view(I32), true_lanes_first(is_first).to(I32))
            fn.store(x, target.offset(front.get(), element))
            fn.store(x, target.offset(back, element))

        odd = count & (lanes - 1)
        if lanes > 1:
            x, integer = fn.load(vector, source), element.of_kind("int")
            is_odd = fn.constants(integer, range(lanes)) < odd.to(integer)
            place(x, goes_first(x, pivots) | ~is_odd, count - lanes)  # the other lanes land in the gap
            front.set(count_true(goes_first(x, pivots) & is_odd))
        end = count - lanes
        with polling.loop(fn, odd, count, lanes, _STOPPED) as read:
            x = fn.load(vector, source.offset(read, element))
            is_first = goes_first(x, pivots)
            place(x, is_first, end - read + front.get())
            front.set(front.get() + count_true(is_first))
        fn.ret(front.get())


def _pivot(fn: Function, element: Ty, source: Reg, count: Reg) -> Reg:
    """The median of three medians of three, from scattered places that no ordinary pattern follows."""

    def median(a: Reg, b: Reg, c: Reg) -> Reg:
        return fn.maximum(fn.minimum(a, b), fn.minimum(fn.maximum(a, b), c))

    size = count.to(U64)
    seed = size * size * _GOLDEN
    places = [(((seed + i * _GOLDEN) & 0xFFFF_FFFF) * size) >> 32 for i in range(9)]
    samples = [fn.load(element, source.offset(place, element)) for place in places]
    return median(*(median(*samples[i : i + 3]) for i in (0, 3, 6)))


def _define_split(module: Module, element: Ty) -> None:
    """`split(context, part, smaller)` cuts a smaller part off; or finishes or abandons the part, and gives false."""
    with module.function("split", BOOL, (PTR, PTR, PTR)) as fn:
        context, part, smaller = fn.args
        source, other, target = (word.load(part, PTR) for word in (Part.SOURCE, Part.OTHER, Part.TARGET))
        count, first, last = (word.load(part) for word in (Part.COUNT, Part.FIRST, Part.LAST))
        with fn.when((last <= 0) | (first >= count)):
            with fn.when(source != target):
                fn.call("memcpy", PTR, target, source, count * element.bytes)
            fn.ret(False)
        with fn.when(count <= REGISTERS * lane_count(module, element)):
            fn.call("network", VOID, source, target, count)
            fn.ret(False)
        pivot = _pivot(fn, element, source, count)
        lesser = fn.variable(I64, fn.call("partition_below", I64, context, source, other, count, pivot))
        is_least = lesser.get() == 0
        with fn.when(is_least, unlikely=True):
            lesser.set(fn.call("partition_up_to", I64, context, source, other, count, pivot))
        cut = lesser.get()
        with fn.when(cut == _STOPPED, unlikely=True):
            fn.ret(False)
        is_short = 2 * cut < count
        low, high = fn.select(is_short, smaller, part), fn.select(is_short, part, smaller)
        _describe(low, other, source, target, cut, first, fn.select(is_least, 0, last))  # equal elements are in order
        _describe(
            high, *(x.offset(cut, element) for x in (other, source, target)), count - cut, first - cut, last - cut
        )
        fn.ret(True)


def _define_tasks(module: Module) -> None:
    with module.function("split_part", I32, KERNEL_PARAMETERS) as fn:
        context, job, task = fn.args
        parts, total = fn.load(PTR, job), fn.load(I64, job.offset(1, I64))
        halves = _part(parts, task), _part(parts, task + total)
        with fn.when(~fn.call("split", BOOL, context, *halves)):
            for half in halves:
                _describe(half, *[fn.const(I64, 0)] * Part.SIZE)
        fn.ret(Status.OK)

    with module.function("finish_part", I32, KERNEL_PARAMETERS) as fn:
        context, parts, task = fn.args
        waiting, top = fn.stack(I64, Part.SIZE * DEEPEST), fn.variable(I64, 0)
        fn.store(fn.load(I64.vector(Part.SIZE.value), _part(parts, task)), waiting)
        with fn.forever() as working:
            part = _part(waiting, top.get())
            was_cut = fn.call("split", BOOL, context, part, part.offset(Part.SIZE, I64))
            top.set(top.get() + fn.select(was_cut, fn.const(I64, 1), -1))
            working.leave_if(top.get() < 0)
        polling.poll(fn)  # a part may have been abandoned
        fn.ret(Status.OK)
