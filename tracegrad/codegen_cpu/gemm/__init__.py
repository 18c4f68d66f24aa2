"""Matrix products of any shape and strides, compiled once for each element type. `problem` has the interface.

There are two entry points. `tg_gemm_plain_f32` is the core, which by itself takes only the products that `is_plain`.
`tg_gemm_f32` takes any, since it brings the packers and the narrow tiles, which are a third of the time to compile.
"""

from __future__ import annotations

import numpy as np

from tracegrad.codegen_cpu.abi import GEMM_HELPERS, SET_UP
from tracegrad.codegen_cpu.gemm import entry, packing, plan, small, task, tiles, workspace
from tracegrad.codegen_cpu.gemm.geometry import LINE_BYTES, Geometry
from tracegrad.codegen_cpu.gemm.helpers import Helper
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.loops.llvm import F32, F64, I32, PTR, UNOPTIMIZED, Module
from tracegrad.loops.steps import Product

MOST_ROWS_WORTH_KEEPING = 512  # packing is a small part of a taller product
MOST_KEPT_BYTES = 64 << 20  # a larger B comes at the speed of memory, packed or not


def generate(name: str, machine: Machine) -> Module:
    """Writes `i32 name(ptr context, ptr problem)`. Call `abi.SET_UP` once before it."""
    module, geometry = machine.module(eager=True), Geometry({"f32": F32, "f64": F64}[name[-3:]], machine)
    (_define_core if "_plain_" in name else _define_helpers)(module, geometry, name)
    return module


def _define_core(module: Module, geometry: Geometry, name: str) -> None:
    module.zeroed_data(GEMM_HELPERS, 8 * len(Helper))
    for part in (tiles, task, plan, small):
        part.define(module, geometry)
    workspace.define(module)
    entry.define(module, geometry, name)


def _define_helpers(module: Module, geometry: Geometry, name: str) -> None:
    packing.define(module, geometry)
    names = {Helper.PACK: "pack", Helper.COPY: "copy"}
    names |= {Helper.tile(n): tiles.define_tile(module, geometry, n) for n in range(1, geometry.panel_vectors)}
    module.declare_data(GEMM_HELPERS)
    with module.function(SET_UP, I32, (), export=True) as fn:
        fn.attributes = UNOPTIMIZED
        for helper, function in names.items():
            helper.store(fn.symbol(GEMM_HELPERS), fn.symbol(function))
        fn.ret(0)
    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        fn.attributes = UNOPTIMIZED
        fn.ret(fn.call(name.replace("gemm", "gemm_plain"), I32, *fn.args))


def is_plain(product: Product, machine: Machine) -> bool:
    """Whether its operands are unscaled rows, and every block of it is whole panels."""
    geometry, columns, depth = _geometry(product.result.dtype, machine), product.shape[-1], product.depth
    if any(view.scale or view.strides[-1] != 1 for view in (product.a, product.b)):
        return False
    is_whole = isinstance(columns, int) and columns % geometry.panel_columns == 0
    return is_whole and geometry.line % geometry.panel_columns == 0 and isinstance(depth, int) and depth > 0


def _geometry(dtype: np.dtype, machine: Machine) -> Geometry:
    return Geometry({4: F32, 8: F64}[np.dtype(dtype).itemsize], machine)


def packed_bytes(machine: Machine, dtype: np.dtype, m: int, k: int, n: int) -> int:
    """The size of the memory for `Problem.PACKED`, or 0 if keeping B packed would not pay."""
    geometry = _geometry(dtype, machine)
    padding = -n % geometry.lanes
    size = k * (n + padding) * geometry.element.bytes
    is_mostly_padding = padding > n and k * padding > geometry.l2_elements
    pays = 0 < m <= MOST_ROWS_WORTH_KEEPING and 0 < size <= MOST_KEPT_BYTES and not is_mostly_padding
    return LINE_BYTES + size + -size % LINE_BYTES if pays and not plan.transposes(geometry, m, n, k, a_column=1) else 0
