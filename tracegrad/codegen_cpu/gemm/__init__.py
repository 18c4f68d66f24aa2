"""Matrix products of any shape and strides, compiled once for each element type. `problem` has the interface."""

from __future__ import annotations

import numpy as np

from tracegrad.codegen_cpu.gemm import entry, packing, plan, small, task, tiles, workspace
from tracegrad.codegen_cpu.gemm.geometry import LINE_BYTES, Geometry
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.loops.llvm import F32, F64, Module, Ty

MOST_ROWS_WORTH_KEEPING = 512  # packing is a small part of a taller product
MOST_KEPT_BYTES = 64 << 20  # a larger B comes at the speed of memory, packed or not


def generate(name: str, element: Ty, machine: Machine) -> Module:
    """Writes `i32 name(ptr context, ptr problem)`. Call `abi.SET_UP_WORKSPACES` once before it."""
    module, geometry = machine.module(), Geometry(element, machine)
    for part in (tiles, packing, task, plan, small):
        part.define(module, geometry)
    workspace.define(module)
    entry.define(module, geometry, name)
    return module


def packed_bytes(machine: Machine, dtype: np.dtype, m: int, k: int, n: int) -> int:
    """The size of the memory for `Problem.PACKED`, or 0 if keeping B packed would not pay."""
    geometry = Geometry({4: F32, 8: F64}[np.dtype(dtype).itemsize], machine)
    padding = -n % geometry.lanes
    size = k * (n + padding) * geometry.element.bytes
    is_mostly_padding = padding > n and k * padding > geometry.l2_elements
    pays = 0 < m <= MOST_ROWS_WORTH_KEEPING and 0 < size <= MOST_KEPT_BYTES and not is_mostly_padding
    return LINE_BYTES + size + -size % LINE_BYTES if pays and not plan.transposes(geometry, m, n, k, a_column=1) else 0
