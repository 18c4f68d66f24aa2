"""What `jitted.lower(...)` returns: one call at each stage of its compilation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from tracegrad.configuration import config
from tracegrad.ir import Graph
from tracegrad.lazy import computed_once
from tracegrad.places import printable
from tracegrad.surface import offers
from tracegrad.transforms.jit.settings import Passes

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.machine import Machine
    from tracegrad.display.listing import Listing
    from tracegrad.loops.llvm import Module


class Lowered:
    """The stages between one call and its machine code. `graph` is the function as it was traced."""

    __dir__ = offers("assembly graph llvm_ir loops optimized ptx")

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

    @computed_once
    def optimized(self) -> Graph:
        """The graph after it has been stabilised and simplified."""
        from tracegrad.runtime.pipeline import optimize

        graph = optimize(self._prepare(self.graph), self._options)
        return Graph(graph.inputs, graph.nodes, graph.outputs, self.graph.names)

    def loops(self) -> Listing:
        """The kernels that the graph's operations are fused into, as loops that read like Python."""
        from tracegrad.loops.lower import lower
        from tracegrad.loops.printer import format_program

        return _listing(format_program(lower(self.optimized, self._options)), "loops")

    def llvm_ir(self, arch: str | None = None) -> Listing:
        """The LLVM text for this processor, or for "sse4", "avx2", "avx512" or "neon"."""
        return _listing(str(self._generate(arch)[1]), "LLVM IR")

    def assembly(self, arch: str | None = None) -> Listing:
        """The machine code, as assembly. `arch` is as for `llvm_ir`."""
        machine, module = self._generate(arch)
        return _listing(machine.assembly(module), "assembly")

    def ptx(self, arch: str = "sm_90") -> Listing:
        """The kernels for a GPU of this architecture. None needs to be present."""
        from tracegrad.codegen_ptx.target import to_ptx
        from tracegrad.runtime.gpu.executable import plan_for

        plan = plan_for(self._prepare(self._traced(True)), self._options, config.deterministic, config.cudnn)
        return _listing(to_ptx(plan.module, arch), "PTX")

    def _generate(self, arch: str | None) -> tuple[Machine, Module]:
        from tracegrad.codegen_cpu.generate import generate
        from tracegrad.codegen_cpu.machine import AVX2, AVX512, NEON, SSE4, host

        others = {"sse4": SSE4, "avx2": AVX2, "avx512": AVX512, "neon": NEON}
        if arch is not None and arch not in others:
            raise ValueError(f"arch must be None or one of {', '.join(map(repr, others))}, not {arch!r}")
        machine = host() if arch is None else others[arch]
        return machine, generate(self.optimized, machine, self._options).module


def _listing(text: str, language: str) -> Listing:
    from tracegrad.display.listing import Listing

    return Listing.of(text, language)
