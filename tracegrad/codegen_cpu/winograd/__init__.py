"""3x3 convolutions by Winograd's algorithm, on tiles of 4x4 outputs: 36 multiplications for 144.

The routines take a `contraction.problem.Problem` of one group, whose axes are not joined and whose channels are
adjacent and fill at least a vector. For the "output" its rows are (N, H, W) and its depth (C, 3, 3); for the "filters",
(3, 3, C) and (N, H, W). A transform would spread a NaN or an infinity over its tile, so a task that finds one in its
results computes them again directly.
"""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm.geometry import Geometry
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.winograd import filters, output
from tracegrad.loops.llvm import F32, F64, Module

ROUTINES = {
    f"tg_winograd_{role}_f{element.bits}": (part, element)
    for role, part in (("output", output), ("filters", filters))
    for element in (F32, F64)
}
SHARED = ("locate_tile", "space_evenly", "image_to_factors")  # the output's, without which the filters seldom come


def generate(name: str, machine: Machine) -> Module:
    """It imports `contraction.SHARED`, and that for the filters also `SHARED`."""
    (part, element), module = ROUTINES[name], machine.module()
    geometry = Geometry(element, machine)
    part.define(module, geometry, name)
    return module
