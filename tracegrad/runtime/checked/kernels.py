"""Checks the kernels of an optimised graph one by one, each on the values that compiled code gave it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.errors import GuardFailed, VerificationError
from tracegrad.ir import UNKNOWN, Constant, Effect, Graph, Node, Value, interpret
from tracegrad.ir.graph import Params
from tracegrad.loops.lower import lower
from tracegrad.loops.materialize import materialized
from tracegrad.loops.steps import Branch, Contraction, HostCall, Product, Repeat, Step, nodes_of
from tracegrad.loops.successors import successors
from tracegrad.loops.verifier import verify_program
from tracegrad.ops.effects import host_call
from tracegrad.passes.running import CompileOptions, compiling_with
from tracegrad.runtime.checked.compare import Reference, is_failed_check, outcome_of
from tracegrad.runtime.checked.replay import Diverged, Tape
from tracegrad.runtime.checked.rounding import Arrays, instrumented
from tracegrad.runtime.checked.trail import quoted

Compile = Callable[[Graph], Callable[[Sequence[Any]], list[Any]]]

_KINDS = {Product: "matrix product", Contraction: "convolution", Repeat: "loop", Branch: "branch", HostCall: "call"}
_STEPS_LOOKED_INTO = 8


class Kernels:
    """The graph is compiled once more, with all that passes between kernels as its results."""

    def __init__(self, graph: Graph, options: CompileOptions, compile: Compile) -> None:
        self._graph, self._options, self._compile = graph, options, compile
        program = lower(graph, options._replace(poison=False))
        try:
            verify_program(program)
        except VerificationError as error:
            raise VerificationError(f"lowering or fusion leaves malformed loops: {error}") from None
        self._steps = program.steps
        self._results = _results_by_step(graph, program.steps, options)
        self._shown = [value for values in self._results.values() for value in values]
        self._run = compile(Graph(graph.inputs, graph.nodes, self._shown))

    def check(self, arrays: Arrays, tape: Tape, within: str = "") -> None:
        got = outcome_of(lambda: self._run([*map(np.array, arrays)]), tape)
        if isinstance(got, Exception):
            if isinstance(got, GuardFailed | Diverged) or is_failed_check(got):
                return  # the check of the whole function judges that
            raise got
        known = dict(zip((*self._graph.inputs, *self._shown), (*arrays, *got[: len(self._shown)]), strict=True))
        for step, values in self._results.items():
            part = _part(self._graph, values, known)
            operands = [known[value] for value in part.inputs]
            reference = Reference(part, operands, tape)
            if isinstance(reference.outcome, Exception):
                continue
            results = [*(known[value] for value in values), *reference.outcome[len(values) :]]
            if difference := reference.difference(results):
                name = self._name(step) + within
                for body, samples in _nested_runs(part, operands, tape).items():
                    order = sorted(range(len(body.inputs)), key=lambda i: bool(body.inputs[i].shape))  # sizes first
                    inner = Graph([body.inputs[i] for i in order], body.nodes, body.outputs)
                    kernels = Kernels(inner, self._options, self._compile)
                    for sample in samples:
                        kernels.check([sample[i] for i in order], tape, f" in {name}")
                raise VerificationError(f"{name} is at fault: its {difference.text}{_lines(part.all_nodes())}")

    def blame(self, position: int | None) -> tuple[str, str]:
        """The name and the lines of the kernel that gives a result of the graph."""
        for step, values in self._results.items():
            if position is not None and self._graph.outputs[position] in values:
                return f"{self._name(step)}, or one before it,", _lines(nodes_of(step))
        return "the compiled code", ""

    def _name(self, step: Step) -> str:
        names = ", ".join(dict.fromkeys(node.op.name for node in nodes_of(step)))
        return f"{_KINDS.get(type(step), 'kernel')} {self._steps.index(step) + 1} of {len(self._steps)} ({names})"


def _lines(nodes: Any) -> str:
    return quoted(node.origin for node in nodes)


def _results_by_step(graph: Graph, steps: Sequence[Step], options: CompileOptions) -> dict[Step, list[Value]]:
    """The values that each step leaves in memory for another, or for the caller."""
    with compiling_with(options):
        stored, users = materialized(graph, successors(graph)), graph.users()
    homes: dict[Node, list[Step]] = {}
    for step in steps:
        for node in nodes_of(step):
            homes.setdefault(node, []).append(step)
    results: dict[Step, list[Value]] = {step: [] for step in steps}
    for node in filter(homes.__contains__, graph.nodes):
        home = homes[node][-1]
        for value in filter(stored.__contains__, node.outputs):
            if value in graph.outputs or any(homes.get(user) != [home] for user in users.get(value, ())):
                results[home].append(value)
    return {step: values for step, values in results.items() if values}


def _part(graph: Graph, outputs: list[Value], known: dict[Value, Any]) -> Graph:
    """What computes the outputs from the other `known` values."""
    given = known.keys() - {*outputs}
    needed, nodes = {*outputs}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(value for value in node.uses if value not in given)
    used = dict.fromkeys(x for node in nodes for x in node.uses if x in given and not isinstance(x, Constant))
    return Graph(used, reversed(nodes), outputs)


def _nested_runs(graph: Graph, arrays: Arrays, tape: Tape) -> dict[Graph, list[Arrays]]:
    """The first few arguments that each loop's body and each branch gets."""
    runs: dict[Graph, list[Arrays]] = {}
    for node in graph.nodes:
        for body in node.graphs:
            if body.effect is not Effect.ORDERED:
                runs[body] = []

    def run(node: Node, operands: Arrays, params: Params) -> Arrays:
        if node in graph.nodes and node.graphs:
            params = {**params, "graphs": tuple(_noting(body, runs.get(body, [])) for body in node.graphs)}
        return node.op.run(operands, params)

    outcome_of(lambda: interpret(instrumented(graph, run), arrays), tape)
    return {body: samples for body, samples in runs.items() if samples}


def _noting(graph: Graph, samples: list[Arrays]) -> Graph:
    def note(*arrays: Any) -> None:
        if len(samples) < _STEPS_LOOKED_INTO:
            samples.append(arrays)

    spy = Node(host_call, graph.inputs, {"function": note, "results": ()}, UNKNOWN)
    return Graph(graph.inputs, [spy, *graph.nodes], graph.outputs)
