"""The builtin function that tries tables in turn, and hands to Python a call that none of them fits."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tracegrad.codegen_cpu import support
from tracegrad.codegen_cpu.abi import Context, Words
from tracegrad.codegen_cpu.entry import cpython, launch, size_steps, state_steps, steps  # noqa: F401 (adds steps)
from tracegrad.codegen_cpu.entry.cpython import Sized, data, decref, element, immortal, incref
from tracegrad.codegen_cpu.entry.steps import Call, Outcome
from tracegrad.codegen_cpu.machine import Library, ObjectCode, host, lock
from tracegrad.loops.llvm import I32, I64, PTR, U64, VOID, Function, Module

_FASTCALL_WITH_KEYWORDS = 0x82
_EQUAL = 2

# What reading something that is not there gives.
ABSENT = NotImplemented
# Arenas that no call is using. Only a thread that holds the GIL touches the list.
spare_arenas: list[np.ndarray] = immortal([])


class Header(Words):
    """A table starts with these words. Its steps follow."""

    POSITIONAL = 0
    KEYWORDS = 1  # a tuple of names, or null
    ARGUMENTS = 2  # of both kinds
    REGISTERS = 3
    SIZE = 4


class Row(Words):
    STEP = 0
    SOURCE = 1
    OPERANDS = 2
    SIZE = OPERANDS + steps.OPERANDS


def make_entry(tables: list[Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """A builtin that runs the first of `tables` to fit its arguments, or else `otherwise`. The list may change."""
    with lock:
        new_function, definition = _builtin()
    return new_function(definition, (tables, otherwise), None)


def library() -> Library:
    with lock:
        return _library()


def load(code: ObjectCode, exports: list[str], imports: dict[str, int] | None = None) -> Library:
    """Loads, for good, code that uses the C APIs of CPython and NumPy."""
    linked = {name: cpython.address(name) for name in code.imports if name.startswith(("Py", "_Py"))}
    return immortal(Library(code.pieces, exports, linked | (imports or {})))


@cache
def _library() -> Library:
    cpython.check_layouts()
    code = host().routine("call entry", _write)
    imports = {"absent": id(ABSENT), "spare_arenas": id(spare_arenas), **support.imports(code, host())}
    return load(code, ["entry", *map(steps.symbol, steps.STEPS)], imports)


def _write() -> Module:
    module = host().module()
    launch.define_handler(module)
    steps.define(module)
    with module.function("try_table", PTR, (PTR, PTR)) as fn:
        _write_try_table(fn)
    with module.function("entry", PTR, (PTR, PTR, I64, PTR), export=True) as fn:
        _write_entry(fn)
    return module


@cache
def _builtin() -> tuple[Any, Any]:
    name = immortal(ctypes.create_string_buffer(b"jitted"))
    definition = (ctypes.c_int64 * 4)(ctypes.addressof(name), library()["entry"], _FASTCALL_WITH_KEYWORDS, 0)
    parameters = (ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return cpython.python_function("PyCFunction_NewEx", ctypes.py_object, *parameters), immortal(definition)


def _write_entry(fn: Function) -> None:
    state, arguments, count, keywords = fn.args
    tables, otherwise = (element(Sized.TUPLE_ITEMS.address(state), index) for index in range(2))
    position = fn.variable(I64, 0)
    with fn.forever() as trying:
        # A step may run Python code, which may change the list.
        trying.leave_if(position.get() >= Sized.LENGTH.load(tables))
        table = element(Sized.LIST_ITEMS.load(tables, PTR), position.get())
        position.set(position.get() + 1)
        words = fn.call("PyBytes_AsString", PTR, element(Sized.TUPLE_ITEMS.address(table), 0))
        trying.repeat_if(Header.POSITIONAL.load(words) != count)
        names = Header.KEYWORDS.load(words, PTR)
        with fn.when(names != keywords):
            trying.repeat_if((names == 0) | (keywords == 0))
            trying.repeat_if(fn.call("PyObject_RichCompareBool", I32, names, keywords, fn.const(I32, _EQUAL)) != 1)
        incref(table)
        result = fn.call("try_table", PTR, words, arguments)
        decref(table)
        with fn.when(result.to(I64) != Outcome.MISS):
            fn.ret(result)
    fn.ret(fn.call("PyObject_Vectorcall", PTR, otherwise, arguments, count, keywords))


def _write_try_table(fn: Function) -> None:
    """Gives the result, or the outcome ERROR or MISS. The arguments are borrowed; later registers own their objects."""
    words, arguments = fn.args
    count = Header.ARGUMENTS.load(words)
    registers = fn.call("PyMem_Malloc", PTR, Header.REGISTERS.load(words) * 8)
    with fn.when(registers == 0, unlikely=True):
        fn.ret(fn.call("PyErr_NoMemory", PTR))
    with fn.loop(0, count) as index:
        fn.store(element(arguments, index), registers.offset(index, PTR))
    call = fn.stack(I64, Call.SIZE, align=None)
    fn.store(fn.const(I64.vector(Call.SIZE), 0), call)
    Call.REGISTERS.store(call, registers)

    row, used, outcome = fn.variable(PTR, Header.SIZE.address(words)), fn.variable(I64, count), fn.variable(U64)
    with fn.forever() as stepping:
        operands = (element(row.get(), Row.OPERANDS + index) for index in range(steps.OPERANDS))
        source = element(registers, Row.SOURCE.load(row.get()))
        outcome.set(fn.call(Row.STEP.load(row.get(), PTR), PTR, call, source, *operands).to(U64))
        row.set(Row.SIZE.address(row.get()))
        stepping.repeat_if(outcome.get() == Outcome.NEXT)
        stepping.leave_if(outcome.get() < Outcome.NEXT)
        fn.store(outcome.get(), registers.offset(used.get(), PTR))
        used.set(used.get() + 1)

    with fn.when(Call.LOCKS_HELD.load(call) != 0, unlikely=True):
        fn.call(steps.symbol(state_steps.unlock), PTR, call, *[fn.const(PTR, 0)] * (1 + steps.OPERANDS))
    with fn.when(fn.load(PTR, Context.ALLOCATIONS.address(call)) != 0, unlikely=True):
        fn.call("tg_release", VOID, call)
    arena = Call.ARENA.load(call, PTR)
    with fn.when(arena != 0):
        with fn.when(fn.call("PyList_Append", I32, data(fn, "spare_arenas"), arena) != 0, unlikely=True):
            with fn.when(outcome.get() != Outcome.ERROR):  # the call may have stored state, and needs no spare arena
                fn.call("PyErr_Clear", VOID)
        decref(arena)
    with fn.loop(count, used.get()) as index:
        decref(element(registers, index))
    fn.call("PyMem_Free", VOID, registers)
    fn.ret(fn.select(outcome.get() == Outcome.DONE, Call.RESULT.load(call, PTR), outcome.get().to(PTR)))
