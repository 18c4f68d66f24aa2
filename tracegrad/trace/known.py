"""The real values of tracers, for Python's `if`, `while` and `range`. The graph so far is run on demand."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Value
from tracegrad.ir.dtypes import is_integer
from tracegrad.ir.interpreter import Arrays
from tracegrad.passes.effects import silenced
from tracegrad.passes.stabilize import is_subject
from tracegrad.trace.outline import stabilized

# How far back into values that are known already a query looks, so that an unstable formula is seen whole.
_LOOKBACK = 4
_MOST_BYTES = 256 << 20


class KnownValues:
    def __init__(self, known_input: Callable[[Value], np.ndarray]) -> None:
        self._known_input = known_input
        self._arrays, self._bytes = Arrays(), 0
        # Until an operation of an unstable formula is met, there is nothing to look back for.
        self._has_subjects = False

    def evaluate(self, wanted: Value) -> np.ndarray:
        if not wanted.node or wanted in self._arrays:
            return self._array(wanted)
        if not self._has_subjects:
            graph = self._unknown_part(wanted, 0)
            self._has_subjects = any(is_subject(node.op) for node in graph.nodes)
        if self._has_subjects:
            graph = self._unknown_part(wanted, _LOOKBACK)
        outline = stabilized(silenced(graph))
        results = outline.plan()([*map(self._array, graph.inputs), *(x.data for x in outline.constants)])
        self._arrays.update(zip(graph.outputs, results, strict=True))
        self._bytes += sum(result.nbytes for result in results)
        answer = self._arrays[wanted]
        self._forget_oldest(keep=len(results))
        return answer

    def release(self) -> None:
        self._arrays.clear()

    def _forget_oldest(self, keep: int) -> None:
        """A long `while` would otherwise hold every step. What is needed after all is computed again."""
        if self._bytes > _MOST_BYTES:
            for value in list(self._arrays)[: min(len(self._arrays) // 2, len(self._arrays) - keep)]:
                self._bytes -= self._arrays.pop(value).nbytes

    def _array(self, value: Value) -> np.ndarray:
        return self._arrays[value] if value.node or isinstance(value, Constant) else self._known_input(value)

    def _unknown_part(self, wanted: Value, lookback: int) -> Graph:
        """The ancestors of `wanted`, back to a little beyond the values that are known."""
        nodes: dict[Node, None] = {}
        inputs: dict[Value, None] = {}
        pending = [(wanted, lookback, False)]
        while pending:
            value, lookback, operands_done = pending.pop()
            node = value.node
            if isinstance(value, Constant) or value in inputs or node in nodes:
                continue
            known = value in self._arrays
            if node is None or (known and not operands_done and (lookback == 0 or not _is_cheap(node))):
                inputs[value] = None
                pending.extend((size, 0, False) for size in value.type.sizes)
            elif operands_done:
                nodes[node] = None
            else:
                pending.append((value, lookback, True))
                pending.extend((used, lookback - known, False) for used in node.uses)
        return Graph(inputs, nodes, [value for node in nodes for value in node.outputs if value not in self._arrays])


def _is_cheap(node: Node) -> bool:
    if is_integer(node.outputs[0].dtype) or node.effect:
        return False  # no unstable formula has one, and a run-time size of an input must be an input too
    return isinstance(node.op, ops.Elementwise) or node.op in (ops.broadcast, ops.reshape, ops.reduce_sum)
