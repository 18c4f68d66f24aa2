"""Writes the routines behind `ops.sorting`. Each is a module of its own, for one element type."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.sorting import compress, permutation, quicksort, search, values
from tracegrad.loops.llvm import F32, F64, I32, I64, Module

_FOR_EACH_ELEMENT: dict[str, Callable[..., None]] = {
    "quicksort": quicksort.define,
    "sort": values.define,
    "argsort": permutation.define,
    "search_left": partial(search.define, search.is_below),
    "search_right": partial(search.define, search.is_not_above),
}
WRITERS: dict[str, Callable[[Module, str], None]] = {
    "tg_nonzero_bool": compress.define,
    **{
        f"tg_{routine}_{element.suffix}": partial(define, element)
        for routine, define in _FOR_EACH_ELEMENT.items()
        for element in (I32, I64, F32, F64)
    },
}


def generate(name: str, machine: Machine) -> Module:
    module = machine.module()
    WRITERS[name](module, name)
    return module
