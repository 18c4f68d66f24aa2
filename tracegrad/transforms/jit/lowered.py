"""What `jitted.lower(...)` returns: one call at each stage of its compilation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from tracegrad.configuration import config
from tracegrad.ir import Graph
from tracegrad.places import printable
from tracegrad.transforms.jit.settings import Passes

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.machine import Machine
    from tracegrad.display.listing import Listing
    from tracegrad.loops.llvm import Module


class Lowered:
    """The stages between one call and its machine code. `graph` is the function as it was traced."""

    def __init__(self, name: str, traced: Callable[[bool], Graph], passes: Passes) -> None:
        self._name, self._traced, self._options = name, functools.cache(traced), passes.options
        self._prepare = passes.prepare
        self.graph = traced(False)

    def __repr__(self) -> str:
        from tracegrad.transforms.jit.views import lowered_summary

        stages = ".graph, .optimized, .loops(), .llvm_ir(), .assembly(), .ptx()"
        return f"<lowered {printable(self._name)}: {lowered_summary(self)}; see {stages}>"

    def _repr_html_(self) -> str:
        from tracegrad.transforms.jit.views import lowered_card

        return lowered_card(self._name, self)

    @functools.cached_property
    def optimized(self) -> Graph:
        from tracegrad.runtime.pipeline import optimize

        graph = optimize(self._prepare(self.graph), self._options)
        return Graph(graph.inputs, graph.nodes, graph.outputs, self.graph.names)

    def loops(self) -> Listing:
        """The kernels that the graph's operations are fused into, as loops that read like Python."""
        from tracegrad.loops.lower import lower
        from tracegrad.loops.printer import format_program

        return _listing(format_program(lower(self.optimized, self._options)), "loops")

    def llvm_ir(self, machine: Machine | None = None) -> Listing:
        """For this processor, or for one of those in `tracegrad.codegen_cpu.machine`."""
        return _listing(str(self._generate(machine)[1]), "LLVM IR")

    def assembly(self, machine: Machine | None = None) -> Listing:
        machine, module = self._generate(machine)
        return _listing(machine.assembly(module), "assembly")

    def ptx(self, arch: str = "sm_90") -> Listing:
        """The kernels for a GPU of this architecture. None needs to be present."""
        from tracegrad.codegen_ptx.target import to_ptx
        from tracegrad.runtime.gpu.executable import plan_for

        plan = plan_for(self._prepare(self._traced(True)), self._options, config.deterministic, config.cudnn)
        return _listing(to_ptx(plan.module, arch), "PTX")

    def _generate(self, machine: Machine | None) -> tuple[Machine, Module]:
        from tracegrad.codegen_cpu.generate import generate
        from tracegrad.codegen_cpu.machine import host

        machine = machine or host()
        return machine, generate(self.optimized, machine, self._options).module


def _listing(text: str, language: str) -> Listing:
    from tracegrad.display.listing import Listing

    return Listing.of(text, language)
