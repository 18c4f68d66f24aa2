"""`mode="debug"`: on every call, holds each pass and each kernel against the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.codegen_cpu.generate import generate
from tracegrad.codegen_cpu.machine import host
from tracegrad.cuda.array import moved
from tracegrad.cuda.devices import Device
from tracegrad.errors import VerificationError
from tracegrad.ir import Graph, verify
from tracegrad.ir.dtypes import HANDLE
from tracegrad.locks import new_lock
from tracegrad.passes.addresses import has_handles
from tracegrad.passes.optional import fast_sigmoid, remove_checks
from tracegrad.passes.running import CompileOptions, Transform, holding, rule_name, supervisor
from tracegrad.passes.simplify import algebra
from tracegrad.passes.stabilize import stabilize
from tracegrad.runtime.checked.compare import Outcome, Reference, is_failed_check, outcome_of
from tracegrad.runtime.checked.kernels import Kernels
from tracegrad.runtime.checked.replay import Tape
from tracegrad.runtime.checked.trail import Applied
from tracegrad.runtime.executable import Executable, compile_graph
from tracegrad.runtime.residence import on_host

_FAST = {rule_name(rule) for rules in algebra.FAST.values() for rule in rules}


class CheckedProgram:
    """A function from arrays to new arrays, like an executable. `rewrite` applies users' rules to the traced graph."""

    def __init__(self, graph: Graph, rewrite: Transform, device: Device | None, options: CompileOptions) -> None:
        self._device, self._options = device, options._replace(poison=True)
        self._tape, self._lock = Tape(), new_lock()
        self._trail: list[Applied] = []
        verify(graph)
        with holding(supervisor, self._supervise):
            # This is what `mode="interpret"` runs. It has the effects for real, and decides the guards.
            self._real = self._supervise("stabilize", stabilize, rewrite(self._tape.attached(graph)))
            self._improving = self._trail.copy()
            # These change results on purpose. The pipeline then finds nothing left for them to do.
            for change in (remove_checks, fast_sigmoid):
                self._real = change(self._real) if change.__name__ in options.include else self._real
            self._executable = self._compiled(self._real)
        if has_handles(self._real):  # the pipeline makes addresses of lists, which the interpreter cannot follow
            self._trail, self._optimized = self._improving, None
        else:
            self._optimized = self._trail[-1].after if _can_interpret(self._trail[-1].after) else None
        self._trail = [x for x in self._trail if x.after is not x.before and _can_interpret(x.after)]
        if options.fastmath or {*options.include} & _FAST:
            self._improving = self._trail
        self._kernels = self._optimized and Kernels(self._optimized, self._options, self._compiled_as_it_is)

    def _supervise(self, name: str, transform: Transform, graph: Graph) -> Graph:
        applied = Applied(name, transform, graph)
        self._trail.append(applied)  # after the passes inside it, so that those are blamed first
        return applied.after

    def _compiled(self, graph: Graph) -> Callable[[Sequence[Any]], list[Any]]:
        if not self._device:
            return compile_graph(graph, self._options)
        from tracegrad.runtime.gpu.executable import GpuExecutable

        return GpuExecutable(graph, self._device, self._options, title=None)

    def _compiled_as_it_is(self, graph: Graph) -> Callable[[Sequence[Any]], list[Any]]:
        if not self._device:
            return Executable(generate(graph, host(), self._options), inputs=graph.inputs)
        from tracegrad.codegen_ptx.generate import generate as plan
        from tracegrad.runtime.gpu.program import Program

        return Program(plan(graph, self._options), self._device, "off", title=None)

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        arguments = [np.array(on_host(x), x.dtype.newbyteorder("=")) for x in arrays]
        with self._lock, self._tape.for_one_call():
            real = Reference(self._real, arguments, self._tape, is_real=True)
            # Of errors, only a failed check is something that every version of the graph must have.
            if isinstance(real.outcome, Exception) and not is_failed_check(real.outcome):
                raise real.outcome
            reference = cache(lambda graph: real if graph is real.graph else Reference(graph, arguments, self._tape))
            self._check_passes(reference)
            results = self._check_code(reference(self._optimized or self._real), arguments)
            if isinstance(real.outcome, Exception):
                raise real.outcome
            # If only compiled code failed, a check or a guard was within rounding of doing so.
            return self._placed(real.results) if results is None else results

    def _check_passes(self, reference: Callable[[Graph], Reference]) -> None:
        for applied in self._trail:
            before, may_improve = reference(applied.before), applied in self._improving

            def differs(graph: Graph, before: Reference = before, may_improve: bool = may_improve) -> Any:
                # A decomposition may lean on more digits than SciPy's functions have. Users' rules get no such credit.
                after = reference(graph)
                return before.difference(after.outcome, may_improve, None if may_improve else after)

            if difference := differs(applied.after):
                node = None if difference.position is None else applied.before.outputs[difference.position].node
                raise applied.fault(f"is at fault: {difference.text}", differs, [node.origin] if node else [])

    def _check_code(self, reference: Reference, arguments: list[np.ndarray]) -> list[Any] | None:
        if self._kernels:
            self._kernels.check(arguments, self._tape)
        given, results = self._placed(arguments), []

        def run() -> list[Any]:
            results.append(self._executable(given))
            return results[0]

        got: Outcome = outcome_of(run, self._tape)
        for position, (x, original) in enumerate(zip(given, arguments, strict=True)):
            if x.dtype != HANDLE and on_host(x).tobytes() != original.tobytes():
                raise VerificationError(f"the compiled code overwrites its input {position}")
        if difference := reference.difference(got, may_improve=not self._kernels and self._options.fastmath):
            name, lines = self._kernels.blame(difference.position) if self._kernels else ("the compiled code", "")
            raise VerificationError(f"{name} is at fault: {difference.text}{lines}")
        return results[0] if results else None

    def _placed(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        return [moved(x, self._device) if self._device and x.dtype != HANDLE else np.array(x) for x in arrays]


def _can_interpret(graph: Graph) -> bool:
    return not any(isinstance(node.op, ops.Delegated) for node in graph.all_nodes())
