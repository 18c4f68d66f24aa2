"""The native functions through which a program calls Python. Unlike ctypes callbacks, they lose no exception."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.entry.cpython import decref, element
from tracegrad.codegen_cpu.entry.dispatch import load
from tracegrad.codegen_cpu.entry.steps import Call
from tracegrad.codegen_cpu.machine import host, lock
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Function


class NativeFunction(NamedTuple):
    """An `i32 (ptr context, ptr arguments)` that needs no Python."""

    address: int
    owner: object  # what keeps it loaded


def host_table(functions: Sequence[Callable[[int], None] | NativeFunction]) -> np.ndarray:
    """The context's table for `functions`, each of which is given the address of its arguments. Keep them alive.

    The Python functions lie before the table's start, in reverse, where the native ones find them.
    """
    with lock:
        native = _trampolines(max(8, 1 << len(functions).bit_length()))[: len(functions)]
    native = [f.address if isinstance(f, NativeFunction) else x for f, x in zip(functions, native, strict=True)]
    return np.array([*map(id, reversed(functions)), *native], np.uint64)[len(functions) :]


@cache
def _trampolines(count: int) -> list[int]:
    module, names = host().module(), [f"host{number}" for number in range(count)]
    with module.function("call_python", I32, (PTR, PTR, I64)) as fn:
        _write_call_python(fn)
    for number, name in enumerate(names):
        with module.function(name, I32, (PTR, PTR), export=True) as fn:
            fn.ret(fn.call("call_python", I32, *fn.args, fn.const(I64, number)))
    library = load(host().routine(f"{count} calls to Python", lambda: module), names)
    return [library[name] for name in names]


def _write_call_python(fn: Function) -> None:
    call, arguments, number = fn.args
    function = element(fn.load(PTR, Context.HOST_FUNCTIONS.address(call)), ~number)
    gil, result = fn.call("PyGILState_Ensure", I32), fn.variable(PTR, 0)
    address = fn.call("PyLong_FromVoidPtr", PTR, arguments)
    with fn.when(address != 0):
        result.set(fn.call("PyObject_CallOneArg", PTR, function, address))
    with fn.when(result.get() == 0):
        fn.call("PyErr_Fetch", VOID, *(Call.HOST_ERROR.address(call).offset(part, PTR) for part in range(3)))
    decref(address)
    decref(result.get())
    fn.call("PyGILState_Release", VOID, gil)
    fn.ret(fn.select(result.get() == 0, fn.const(I32, Status.HOST_ERROR), Status.OK))
