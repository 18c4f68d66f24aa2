"""The product that convolutions come down to, compiled once for each element type. `problem` has the interface.

Its left operand is read in place through two tables of offsets, one for the rows and one for the depth. So one routine
serves every rank, stride, dilation and layout, and windows are never copied out.
"""

from __future__ import annotations

from tracegrad.codegen_cpu.contraction import entry, packing, problem, tables, task, tiles
from tracegrad.codegen_cpu.gemm.geometry import Geometry
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.loops.llvm import F32, F64, Module

__all__ = ["ELEMENTS", "SHARED", "generate", "generate_edge", "problem"]
ELEMENTS = {"tg_contract_f32": F32, "tg_contract_f64": F64}
SHARED = ("list_offsets", "pack", "multiply_panels", "multiply_block", "add_parts")  # with `winograd`


def generate(name: str, machine: Machine) -> Module:
    module, geometry = machine.module(), Geometry(ELEMENTS[name], machine)
    for part in (tables, tiles, packing, task):
        part.define(module, geometry)
    entry.define(module, geometry, name)
    return module


def generate_edge(name: str, machine: Machine) -> Module:
    """For a name from `abi.edge_routine`."""
    *_, vectors, end, dtype = name.split("_")
    module, geometry = machine.module(), Geometry(ELEMENTS[f"tg_contract_{dtype}"], machine)
    tiles.define_edge(module, geometry, name, int(vectors), is_ragged=end == "ragged")
    return module
