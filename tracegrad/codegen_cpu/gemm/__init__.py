"""Matrix products of any shape and strides, compiled once for each element type. `problem` has the interface."""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm import entry, packing, plan, task, tiles, workspace
from tracegrad.codegen_cpu.gemm.geometry import Geometry
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.loops.llvm import Module, Ty


def generate(name: str, element: Ty, machine: Machine) -> Module:
    """Writes `i32 name(ptr context, ptr problem)`. Call `workspace.SET_UP` once before it."""
    module, geometry = machine.module(), Geometry(element, machine)
    for part in (tiles, packing, task, plan):
        part.define(module, geometry)
    workspace.define(module)
    entry.define(module, geometry, name)
    return module
