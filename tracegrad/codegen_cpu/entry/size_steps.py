"""The steps of programs with run-time sizes. The words of such an output hold its address, and then its shape."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.entry import steps
from tracegrad.codegen_cpu.entry.cpython import Array, data, element, incref
from tracegrad.codegen_cpu.entry.steps import SMALLEST_POOLED, Call, Outcome, end_if, slot_at, step
from tracegrad.loops.llvm import I64, PTR, VOID, Function, Reg


class Result(Words):
    """What is fixed about an output of run-time size."""

    DTYPE = 0
    NDIM = 1
    ITEMSIZE = 2
    ALLOCATOR = 3  # if it turns out large


@step
def forecast(fn: Function, call: Reg, source: Reg, function: Reg) -> Outcome:
    Call.NANOSECONDS.store(call, fn.call(function, I64, Call.SLOTS.load(call, PTR)))
    return Outcome.NEXT


@step
def new_foreseen_array(fn: Function, call: Reg, source: Reg, first: Reg, result: Reg) -> Reg:
    """If there can be none, the program finds a null address. It says so only when it has passed the checks before."""
    words = slot_at(call, first)
    array, _ = _new_array(fn, call, words, result)
    with fn.when(array == 0, unlikely=True):
        fn.call("PyErr_Clear", VOID)
        fn.store(array, words)
        fn.ret(incref(data(fn, "absent")))
    fn.store(Array.DATA.load(array), words)
    return array


@step
def copy_out(fn: Function, call: Reg, source: Reg, first: Reg, result: Reg) -> Reg:
    """For an output whose size depends on the data, so that the program had to allocate it."""
    words = slot_at(call, first)
    array, size = _new_array(fn, call, words, result)
    end_if(array == 0, Outcome.ERROR)
    fn.call("memcpy", PTR, Array.DATA.load(array, PTR), element(words, 0), size)
    return array


def _new_array(fn: Function, call: Reg, words: Reg, result: Reg) -> tuple[Reg, Reg]:
    shape, size = words.offset(1, I64), fn.variable(I64, Result.ITEMSIZE.load(result))
    with fn.loop(0, Result.NDIM.load(result), runs=True) as axis:
        size.set(size.get() * element(shape, axis).to(I64))
    allocator = fn.select(size.get() >= SMALLEST_POOLED, Result.ALLOCATOR.load(result), 0).to(PTR)
    layout = (Result.DTYPE.load(result, PTR), Result.NDIM.load(result, PTR), shape)
    return fn.call(steps.symbol(steps.new_array), PTR, call, call, *layout, allocator), size.get()
