"""Writes `ops.argsort`, as a sort of plain words: each has an element's key above its position, so ties keep order.

A key is an integer that ascends as the elements do. Where the keys' range needs more bits than a word has left, only
the leading ones are packed, and each run of words that agree in them is packed and sorted again.
"""

from __future__ import annotations

from functools import partial, reduce

from tracegrad.codegen_cpu import polling
from tracegrad.codegen_cpu.abi import Status
from tracegrad.codegen_cpu.sorting import quicksort, rows
from tracegrad.codegen_cpu.sorting.rows import Row
from tracegrad.codegen_cpu.sorting.vectors import greatest, lane_count, positions, sweep
from tracegrad.loops.llvm import BOOL, F64, I32, I64, PTR, U64, Function, Module, Reg, Ty

# With the bit above these set, a word is a normal float64, which processors order faster than an integer.
WORD_BITS = 61


def define(element: Ty, module: Module, name: str) -> None:
    _define_sort_words(module)
    _define_sort_run(module)
    rows.define(module, name, element, I64, 3, partial(_write_row, element))


def _key(x: Reg) -> Reg:
    if x.ty.kind != "float":
        return x.to(I64)
    fn, integer = x.fn, x.ty.scalar.of_kind("int")
    bits = x.view(integer)
    size = bits & greatest(integer)
    return fn.select(x == x, fn.select(bits < 0, -size, size), greatest(integer)).to(I64)


def _bit_length(x: Reg) -> Reg:
    return 64 - x.fn.call("llvm.ctlz.i64", I64, x, x.fn.const(BOOL, False))


def _dropped_bits(least: Reg, most: Reg, position_bits: Reg) -> Reg:
    return least.fn.maximum(_bit_length(most - least) + position_bits - WORD_BITS, 0)


def _word(key: Reg, position: Reg, least: Reg, dropped: Reg, position_bits: Reg) -> Reg:
    return (((key - least).to(U64) >> dropped) << position_bits) | position | (1 << WORD_BITS)


def _write_row(element: Ty, row: Row) -> Reg:
    fn, (keys, words, spare) = row.context.fn, row.scratch
    width = lane_count(fn.module, I32)
    lows = {lanes: fn.variable(I64.vector(lanes), greatest(I64)) for lanes in (1, width)}
    highs = {lanes: fn.variable(I64.vector(lanes), -1 - greatest(I64)) for lanes in (1, width)}

    def read(at: Reg, lanes: int) -> None:
        key = _key(fn.load(element.vector(lanes), row.source.offset(at, element)))
        lows[lanes].set(fn.minimum(lows[lanes].get(), key))
        highs[lanes].set(fn.maximum(highs[lanes].get(), key))
        fn.store(key, keys.offset(at, I64))

    sweep(row.length, width, read)
    least = reduce(fn.minimum, map(lows[width].get().lane, range(width)), lows[1].get())
    most = reduce(fn.maximum, map(highs[width].get().lane, range(width)), highs[1].get())
    bits = _bit_length(row.length - 1)
    dropped, position_mask = _dropped_bits(least, most, bits), (1 << bits) - 1

    def pack(at: Reg, lanes: int) -> None:
        key = fn.load(I64.vector(lanes), keys.offset(at, I64))
        fn.store(_word(key, positions(at, lanes), least, dropped, bits), words.offset(at, I64))

    def write(at: Reg, lanes: int) -> None:
        word = fn.load(I64.vector(lanes), words.offset(row.first + at, I64))
        fn.store(word & position_mask, row.result.offset(at, I64))

    sweep(row.length, width, pack)
    status = fn.call("sort_words", I32, row.context, keys, bits, words, spare, row.length, row.first, row.last, dropped)
    sweep(row.last - row.first, width, write)
    return status


def _drawn_together(fn: Function, words: Reg, bits: Reg, edge: Reg, step: int, beyond: Reg) -> Reg:
    """Of the `beyond` words on one side of `edge`, brings those of its run next to it. Gives the run's end."""
    run, end = fn.load(I64, words.offset(edge, I64)) >> bits, fn.variable(I64, edge)
    with polling.loop(fn, 1, beyond + 1) as distance:
        here = words.offset(edge + step * distance, I64)
        word = fn.load(I64, here)
        with fn.when(word >> bits == run, unlikely=True):
            end.set(end.get() + step)
            there = words.offset(end.get(), I64)
            fn.store(fn.load(I64, there), here)
            fn.store(word, there)
    return end.get()


def _define_sort_words(module: Module) -> None:
    with module.function("sort_words", I32, (PTR, PTR, I64, PTR, PTR, I64, I64, I64, I64)) as fn:
        context, keys, bits, words, spare, count, first, last, dropped = fn.args
        status = quicksort.call(F64, context, words, spare, count, first, last)
        with fn.when((status != Status.OK) | (dropped == 0)):
            fn.ret(status)
        low, high = fn.maximum(first, 0), fn.minimum(last, count)
        start = fn.variable(I64, _drawn_together(fn, words, bits, low, -1, low))
        stop = _drawn_together(fn, words, bits, high - 1, 1, count - high) + 1
        run = fn.variable(I64, fn.load(I64, words.offset(start.get(), I64)) >> bits)
        with polling.loop(fn, start.get() + 1, stop + 1) as at:
            # Thanks to the padding, there is a word at `stop` to read.
            following = fn.select(at < stop, fn.load(I64, words.offset(at, I64)) >> bits, 0)
            with fn.when(following != run.get()):
                begin = start.get()
                with fn.when(at - begin > 1, unlikely=True):
                    part = (words.offset(begin, I64), spare, at - begin, first - begin, last - begin)
                    status = fn.call("sort_run", I32, context, keys, bits, *part)
                    with fn.when(status != Status.OK):
                        fn.ret(status)
                start.set(at)
                run.set(following)
        fn.ret(Status.OK)


def _define_sort_run(module: Module) -> None:
    with module.function("sort_run", I32, (PTR, PTR, I64, PTR, PTR, I64, I64, I64)) as fn:
        _, keys, bits, words, _, count, first, last = fn.args
        least, most = fn.variable(I64, greatest(I64)), fn.variable(I64, -1 - greatest(I64))
        position_mask = (1 << bits) - 1

        def unpacked(at: Reg) -> tuple[Reg, Reg]:
            position = fn.load(I64, words.offset(at, I64)) & position_mask
            return fn.load(I64, keys.offset(position, I64)), position

        with polling.loop(fn, 0, count) as at:
            key, _ = unpacked(at)
            least.set(fn.minimum(least.get(), key))
            most.set(fn.maximum(most.get(), key))
        with fn.when((least.get() == most.get()) & (first <= 0) & (last >= count)):
            fn.ret(Status.OK)  # true ties, which are in order already
        dropped = _dropped_bits(least.get(), most.get(), bits)
        with polling.loop(fn, 0, count) as at:
            fn.store(_word(*unpacked(at), least.get(), dropped, bits), words.offset(at, I64))
        fn.ret(fn.call("sort_words", I32, *fn.args, dropped))
