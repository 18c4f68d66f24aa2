"""Writes the routines behind `ops.sparse`, and the check of a pattern. Each is a module of its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.sparse import by_columns, by_rows, inspection
from tracegrad.loops.llvm import F32, F64, I32, I64, Module

_PRODUCTS: dict[str, Callable[..., None]] = {
    "csr_dot": by_rows.define_product,
    "sampled_dot": by_rows.define_sampled,
    "csc_dot": by_columns.define,
}
WRITERS: dict[str, Callable[[Machine, Module, str], None]] = {
    **{f"tg_inspect_{index.suffix}": partial(inspection.define, index) for index in (I32, I64)},
    **{
        f"tg_{product}_{element.suffix}_{index.suffix}": partial(define, element, index)
        for product, define in _PRODUCTS.items()
        for element in (F32, F64, I64)
        for index in (I32, I64)
    },
}


def generate(name: str, machine: Machine) -> Module:
    module = machine.module()
    WRITERS[name](machine, module, name)
    return module
