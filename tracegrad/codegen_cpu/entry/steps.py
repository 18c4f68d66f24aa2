"""The steps that tables are made of. Each is a native function of the call's state, one register and four operands.

A step returns a new reference, which goes into the next free register, or else an `Outcome`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from enum import IntEnum

from tracegrad.codegen_cpu.abi import Context, Words
from tracegrad.codegen_cpu.entry.cpython import (
    CONTIGUOUS_AND_ALIGNED,
    Array,
    Object,
    Sized,
    data,
    decref,
    element,
    incref,
)
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Function, Module, Reg

ALIGNMENT = 64
OPERANDS = 4
SMALLEST_POOLED = 32 << 10
Step = Callable[..., "Reg | Outcome"]
STEPS: list[Step] = []


class Outcome(IntEnum):
    ERROR = 0  # Python's exception is set; a null from the C API means the same
    MISS = 1  # this table is not for this call
    DONE = 2
    NEXT = 3


class Call(Words):
    """The state of one call. It starts with the program's context."""

    REGISTERS = len(Context)
    RESULT = REGISTERS + 1
    ARENA = REGISTERS + 2  # the array that holds the slots and, after them, the program's arena
    SLOTS = REGISTERS + 3
    RELEASES = REGISTERS + 4  # the `release` method of each lock
    LOCKS_HELD = REGISTERS + 5
    NANOSECONDS = REGISTERS + 6  # as forecast for this call's sizes
    HOST_ERROR = REGISTERS + 7  # type, value and traceback
    SIZE = HOST_ERROR + 3


def step(write: Step) -> Step:
    """Registers `write(fn, call, source, *operands)`. Operands come as pointers; `.to(I64)` gives a number."""
    STEPS.append(write)
    return write


def symbol(write: Step) -> str:
    return f"step_{write.__name__}"


def define(module: Module) -> None:
    for write in STEPS:
        with module.function(symbol(write), PTR, [PTR] * (2 + OPERANDS), export=True) as fn:
            _finish(fn, write(fn, *fn.args[: len(inspect.signature(write).parameters) - 1]))


def _finish(fn: Function, result: Reg | Outcome) -> None:
    fn.ret(result if isinstance(result, Reg) else fn.const(I64, result).to(PTR))


def end_if(condition: Reg, outcome: Outcome) -> None:
    with condition.fn.when(condition, unlikely=True):
        _finish(condition.fn, outcome)


def _passes_if(condition: Reg) -> Reg:
    fn = condition.fn
    return fn.select(condition, fn.const(I64, Outcome.NEXT), Outcome.MISS).to(PTR)


def _or_absent(borrowed: Reg) -> Reg:
    return incref(borrowed.fn.select(borrowed == 0, data(borrowed.fn, "absent"), borrowed))


def slot_at(call: Reg, index: Reg) -> Reg:
    return Call.SLOTS.load(call, PTR).offset(index.to(I64), PTR)


def register_at(call: Reg, index: Reg) -> Reg:
    return element(Call.REGISTERS.load(call, PTR), index.to(I64))


# Reading


@step
def constant(fn: Function, call: Reg, source: Reg, value: Reg) -> Reg:
    return incref(value)


@step
def referent(fn: Function, call: Reg, source: Reg, weak: Reg) -> Reg:
    value = fn.call("PyWeakref_GetObject", PTR, weak)
    end_if(value == data(fn, "_Py_NoneStruct"), Outcome.MISS)
    return incref(value)


@step
def read(fn: Function, call: Reg, source: Reg, function: Reg, key: Reg) -> Reg:
    """Applies a getter of the C API. What cannot be read is absent."""
    value = fn.call(function, PTR, source, key)
    with fn.when(value == 0, unlikely=True):
        ordinary = fn.call("PyErr_ExceptionMatches", I32, fn.load(PTR, data(fn, "PyExc_Exception")))
        end_if(ordinary == 0, Outcome.ERROR)
        fn.call("PyErr_Clear", VOID)
        fn.ret(incref(data(fn, "absent")))
    return value


@step
def read_entry(fn: Function, call: Reg, source: Reg, key: Reg) -> Reg:
    return _or_absent(fn.call("PyDict_GetItem", PTR, source, key))


@step
def read_global(fn: Function, call: Reg, function: Reg, name: Reg) -> Reg:
    return _or_absent(fn.call("PyDict_GetItem", PTR, fn.call("PyFunction_GetGlobals", PTR, function), name))


@step
def read_cell(fn: Function, call: Reg, function: Reg, index: Reg) -> Reg:
    cells = Sized.TUPLE_ITEMS.address(fn.call("PyFunction_GetClosure", PTR, function))
    return _or_absent(Object.PAYLOAD.load(element(cells, index.to(I64)), PTR))


@step
def apply(fn: Function, call: Reg, source: Reg, function: Reg) -> Reg:
    return fn.call("PyObject_CallOneArg", PTR, function, source)


# Testing


@step
def is_unset(fn: Function, call: Reg, source: Reg, variable: Reg) -> Reg:
    """Passes while a context variable has not been set, not even to None."""
    value = fn.variable(PTR)
    end_if(fn.call("PyContextVar_Get", I32, variable, variable, value.address) != 0, Outcome.ERROR)
    decref(value.get())
    return _passes_if(value.get() == variable)


@step
def is_referent(fn: Function, call: Reg, source: Reg, weak: Reg) -> Reg:
    return _passes_if((source == fn.call("PyWeakref_GetObject", PTR, weak)) & (source != data(fn, "_Py_NoneStruct")))


@step
def is_value(fn: Function, call: Reg, source: Reg, expected: Reg, is_equal: Reg) -> Reg:
    """Passes the object itself and, given the Python function `is_equal`, others that it accepts."""
    end_if(source == expected, Outcome.NEXT)
    end_if(is_equal == 0, Outcome.MISS)
    verdict = fn.call("PyObject_CallOneArg", PTR, is_equal, source)
    end_if(verdict == 0, Outcome.ERROR)
    decref(verdict)
    return _passes_if(verdict == data(fn, "_Py_TrueStruct"))


@step
def is_register(fn: Function, call: Reg, source: Reg, register: Reg) -> Reg:
    return _passes_if(source == register_at(call, register))


@step
def has_type(fn: Function, call: Reg, source: Reg, kind: Reg) -> Reg:
    return _passes_if(Object.TYPE.load(source, PTR) == kind)


@step
def has_length(fn: Function, call: Reg, source: Reg, length: Reg) -> Reg:
    actual = fn.call("PyObject_Size", I64, source)
    end_if(actual < 0, Outcome.ERROR)
    return _passes_if(actual == length.to(I64))


@step
def has_layout(fn: Function, call: Reg, array: Reg, dtype: Reg, ndim: Reg, shape: Reg) -> Reg:
    end_if(Array.NDIM.load(array, I32) != ndim.to(I32), Outcome.MISS)
    with fn.loop(0, ndim.to(I64)) as axis:
        wanted = element(shape, axis).to(I64)
        end_if((element(Array.SHAPE.load(array, PTR), axis).to(I64) != wanted) & (wanted >= 0), Outcome.MISS)
    actual = Array.DTYPE.load(array, PTR)
    end_if(actual == dtype, Outcome.NEXT)
    return _passes_if(fn.call("PyArray_EquivTypes", I32, actual, dtype) & 0xFF != 0)


# Binding


def _new_array(fn: Function, dtype: Reg, ndim: Reg, shape: Reg) -> Reg:
    null, kind = fn.const(PTR, 0), data(fn, "PyArray_Type")
    return fn.call("PyArray_NewFromDescr", PTR, kind, incref(dtype), ndim, shape, null, null, fn.const(I32, 0), null)


@step
def take_arena(fn: Function, call: Reg, source: Reg, size: Reg, byte: Reg) -> Outcome:
    """Takes the spare arena that was used last, or a new one if that is too small. `size` points at the size."""
    spares, arena = data(fn, "spare_arenas"), fn.variable(PTR, 0)
    last = Sized.LENGTH.load(spares) - 1
    with fn.when(last >= 0):
        arena.set(element(Sized.LIST_ITEMS.load(spares, PTR), last))
        Sized.LENGTH.store(spares, last)
        with fn.when(fn.load(I64, Array.SHAPE.load(arena.get(), PTR)) < fn.load(I64, size), unlikely=True):
            decref(arena.get())
            arena.set(0)
    with fn.when(arena.get() == 0, unlikely=True):
        arena.set(_new_array(fn, byte, fn.const(I32, 1), size))
        end_if(arena.get() == 0, Outcome.ERROR)
    Call.ARENA.store(call, arena.get())
    Call.SLOTS.store(call, (Array.DATA.load(arena.get()) + (ALIGNMENT - 1)) & -ALIGNMENT)
    return Outcome.NEXT


@step
def bind_array(fn: Function, call: Reg, array: Reg, slot: Reg) -> Reg:
    """Gives the array that it binds: a copy, if this one is not C-contiguous and aligned."""
    bound = fn.variable(PTR, array)
    is_dense = Array.FLAGS.load(array, I32) & CONTIGUOUS_AND_ALIGNED == CONTIGUOUS_AND_ALIGNED
    fn.choose(
        is_dense, lambda: incref(array), lambda: bound.set(fn.call("PyArray_NewCopy", PTR, array, fn.const(I32, 0)))
    )
    end_if(bound.get() == 0, Outcome.ERROR)
    fn.store(Array.DATA.load(bound.get()), slot_at(call, slot))
    return bound.get()


@step
def bind_scalar(fn: Function, call: Reg, scalar: Reg, slot: Reg) -> Outcome:
    fn.store(Object.PAYLOAD.address(scalar), slot_at(call, slot))
    return Outcome.NEXT


@step
def bind_address(fn: Function, call: Reg, source: Reg, slot: Reg, address: Reg) -> Outcome:
    fn.store(address, slot_at(call, slot))
    return Outcome.NEXT


@step
def bind_words(fn: Function, call: Reg, source: Reg, slot: Reg, first: Reg) -> Outcome:
    """Points a slot at spare words after the slots."""
    fn.store(slot_at(call, first), slot_at(call, slot))
    return Outcome.NEXT


@step
def unbox_integer(fn: Function, call: Reg, integer: Reg, word: Reg) -> Reg:
    overflow = fn.variable(I32)
    fn.store(fn.call("PyLong_AsLongLongAndOverflow", I64, integer, overflow.address), slot_at(call, word))
    return _passes_if(overflow.get() == 0)


@step
def read_dimension(fn: Function, call: Reg, array: Reg, word: Reg, axis: Reg) -> Outcome:
    fn.store(element(Array.SHAPE.load(array, PTR), axis.to(I64)), slot_at(call, word))
    return Outcome.NEXT


@step
def new_array(fn: Function, call: Reg, source: Reg, dtype: Reg, ndim: Reg, shape: Reg, allocator: Reg) -> Reg:
    """With no `allocator`, NumPy's is used."""
    with fn.when(allocator == 0):
        fn.ret(_new_array(fn, dtype, ndim.to(I32), shape))
    usual = fn.call("PyDataMem_SetHandler", PTR, allocator)
    end_if(usual == 0, Outcome.ERROR)
    array = _new_array(fn, dtype, ndim.to(I32), shape)
    decref(fn.call("PyDataMem_SetHandler", PTR, usual))
    decref(usual)
    return array


# Building the result


@step
def box_scalar(fn: Function, call: Reg, source: Reg, word: Reg, dtype: Reg) -> Reg:
    return fn.call("PyArray_Scalar", PTR, slot_at(call, word), dtype, fn.const(PTR, 0))


@step
def pack_sequence(fn: Function, call: Reg, source: Reg, count: Reg, registers: Reg, new: Reg, set_item: Reg) -> Reg:
    sequence = fn.call(new, PTR, count)
    end_if(sequence == 0, Outcome.ERROR)
    with fn.loop(0, count.to(I64)) as position:
        fn.call(set_item, I32, sequence, position, incref(register_at(call, element(registers, position))))
    return sequence


@step
def give(fn: Function, call: Reg, result: Reg) -> Outcome:
    Call.RESULT.store(call, incref(result))
    return Outcome.DONE
