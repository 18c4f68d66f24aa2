"""The steps of calls that change something: they lock cells, reuse an input's memory, and store."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.entry import steps
from tracegrad.codegen_cpu.entry.cpython import (
    CONTIGUOUS_AND_ALIGNED,
    OWNS_DATA,
    WRITABLE,
    Array,
    Object,
    decref,
    element,
    incref,
)
from tracegrad.codegen_cpu.entry.steps import Call, Outcome, end_if, register_at, slot_at, step
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Function, Reg

# Its cell, the register that it was read into, and the one that its binding made.
_REFERENCES_TO_UNSHARED_STATE = 3


class Reuse(Words):
    """Says which input an output may replace."""

    SLOT = 0
    IS_STATE = 1
    ALLOCATOR = 2  # of the new array, if one is needed
    INPUTS = 3
    INPUT_BYTES = 4  # one word for each input


@step
def lock(fn: Function, call: Reg, source: Reg, count: Reg, acquires: Reg, releases: Reg) -> Outcome:
    Call.RELEASES.store(call, releases)
    with fn.loop(0, count.to(I64)) as index:
        acquired = fn.call("PyObject_CallNoArgs", PTR, element(acquires, index))
        end_if(acquired == 0, Outcome.ERROR)
        decref(acquired)
        Call.LOCKS_HELD.store(call, index + 1)
    return Outcome.NEXT


@step
def unlock(fn: Function, call: Reg) -> Outcome:
    """Also runs when a call ends early, so it keeps an exception that is set."""
    error = fn.stack(PTR, 3, align=None)
    fn.call("PyErr_Fetch", VOID, *(error.offset(part, PTR) for part in range(3)))
    with fn.loop(0, Call.LOCKS_HELD.load(call)) as index:
        decref(fn.call("PyObject_CallNoArgs", PTR, element(Call.RELEASES.load(call, PTR), index)))
    Call.LOCKS_HELD.store(call, 0)
    fn.call("PyErr_Restore", VOID, *(element(error, part) for part in range(3)))
    return Outcome.NEXT


@step
def reuse_array(fn: Function, call: Reg, array: Reg, dtype: Reg, ndim: Reg, shape: Reg, reuse: Reg) -> Reg:
    """Gives `array`, which is a bound input, if it can be overwritten; or else a new one."""
    is_free = fn.variable(I64, 1)
    fn.choose(
        Reuse.IS_STATE.load(reuse) != 0,
        lambda: is_free.set(_is_unshared(array).to(I64)),
        lambda: is_free.set(_overlaps_no_other_input(call, reuse).to(I64)),
    )
    with fn.when(_has_flags(array, CONTIGUOUS_AND_ALIGNED | WRITABLE) & (is_free.get() != 0)):
        fn.ret(incref(array))
    return fn.call(
        steps.symbol(steps.new_array), PTR, call, array, dtype, ndim, shape, Reuse.ALLOCATOR.load(reuse, PTR)
    )


def _has_flags(array: Reg, flags: int) -> Reg:
    return Array.FLAGS.load(array, I32) & flags == flags


def _is_unshared(array: Reg) -> Reg:
    return _has_flags(array, OWNS_DATA) & (Object.REFERENCES.load(array) == _REFERENCES_TO_UNSHARED_STATE)


def _overlaps_no_other_input(call: Reg, reuse: Reg) -> Reg:
    fn, own = call.fn, Reuse.SLOT.load(reuse)

    def extent(slot: Reg) -> tuple[Reg, Reg]:
        start = fn.load(I64, slot_at(call, slot))
        return start, start + fn.load(I64, Reuse.INPUT_BYTES.address(reuse).offset(slot, I64))

    (start, end), overlaps = extent(own), fn.variable(I64, 0)
    with fn.loop(0, Reuse.INPUTS.load(reuse)) as other:
        other_start, other_end = extent(other)
        with fn.when((other != own) & (other_start < end) & (start < other_end)):
            overlaps.set(1)
    return overlaps.get() == 0


@step
def assign(fn: Function, call: Reg, target: Reg, function: Reg, key: Reg, register: Reg) -> Outcome:
    """Applies a setter of the C API. No Python runs, so Ctrl-C cannot come between two stores."""
    end_if(fn.call(function, I32, target, key, register_at(call, register)) != 0, Outcome.ERROR)
    return Outcome.NEXT
