"""What `jitted.lower(...)` returns: one call at each stage of its compilation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from tracegrad.configuration import config
from tracegrad.ir import Graph
from tracegrad.passes.running import CompileOptions
from tracegrad.passes.stabilize import stabilize as stabilized

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.machine import Machine
    from tracegrad.loops.llvm import Module


class Lowered:
    """The stages between one call and its machine code. `graph` is the function as it was traced."""

    def __init__(self, traced: Callable[[bool], Graph], options: CompileOptions) -> None:
        self._traced, self._options = functools.cache(traced), options
        self.graph = traced(False)

    @functools.cached_property
    def optimized(self) -> Graph:
        from tracegrad.runtime.pipeline import optimize

        return optimize(stabilized(self.graph), self._options)

    def llvm_ir(self, machine: Machine | None = None) -> str:
        """For this processor, or for one of those in `tracegrad.codegen_cpu.machine`."""
        return str(self._generate(machine)[1])

    def assembly(self, machine: Machine | None = None) -> str:
        machine, module = self._generate(machine)
        return machine.assembly(module)

    def ptx(self, arch: str = "sm_90") -> str:
        """The kernels for a GPU of this architecture. None needs to be present."""
        from tracegrad.codegen_ptx.target import to_ptx
        from tracegrad.runtime.gpu.executable import plan_for

        plan = plan_for(stabilized(self._traced(True)), self._options, config.deterministic, config.cudnn)
        return to_ptx(plan.module, arch)

    def _generate(self, machine: Machine | None) -> tuple[Machine, Module]:
        from tracegrad.codegen_cpu.generate import generate
        from tracegrad.codegen_cpu.machine import host

        machine = machine or host()
        return machine, generate(self.optimized, machine, self._options).module
