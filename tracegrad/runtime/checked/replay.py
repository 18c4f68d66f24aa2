"""Lets a graph run many times while its ordered effects happen once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracegrad.ir import Effect, Graph, Op
from tracegrad.ir.graph import Params
from tracegrad.ops import InPython
from tracegrad.passes.sweep import Patch, map_nested


class Diverged(RuntimeError):
    """A run has more effects than the real one had."""


class Tape:
    """What the effects gave in the one real run. For one call at a time."""

    def __init__(self) -> None:
        self._returned: dict[_Call, list[Any]] = {}
        self._is_real, self._count = False, 0
        self._turns: Counter[_Call] = Counter()
        self._calls: list[tuple[int, tuple[np.ndarray, ...]]] = []

    def attached(self, graph: Graph) -> Graph:
        if graph.effect is not Effect.ORDERED:
            return graph
        graph = map_nested(graph, self.attached)
        patch = Patch(graph)
        for node in graph.nodes:
            patch.builder.origin = node.origin
            if node.effect is Effect.ORDERED and not node.graphs:
                self._count += 1
                params = {"call": _Call(self, self._count, node.op, node.params)}
                patch.replace(node.outputs, patch.builder.apply(taped, [*map(patch.expr, node.inputs)], params))
            else:
                patch.node(node)
        return patch.finish()

    @contextmanager
    def for_one_call(self) -> Iterator[None]:
        """An effect may call the function again."""
        before = self._returned, self._is_real, self._turns, self._calls
        self._returned = {}
        try:
            yield
        finally:
            self._returned, self._is_real, self._turns, self._calls = before

    def run(self, program: Callable[[], list[Any]], is_real: bool = False) -> list[Any]:
        """The program's results; then, if it has effects, their order and all their operands."""
        self._is_real, self._turns, self._calls = is_real, Counter(), []
        results = program()
        order = [np.array([number for number, _ in self._calls], np.int64)] if self._count else []
        return [*results, *order, *(array for _, arrays in self._calls for array in arrays)]

    def call(self, call: _Call, arrays: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        self._calls.append((call.number, tuple(map(np.array, arrays))))
        returned = self._returned.setdefault(call, [])
        if self._is_real:
            returned.append([*map(np.array, call.op.run(arrays, call.params))])
        self._turns[call] += 1
        if self._turns[call] > len(returned):
            raise Diverged(f"{call.op.name} runs more than {len(returned)} times")
        return returned[self._turns[call] - 1]


@dataclass(eq=False)
class _Call:
    tape: Tape
    number: int
    op: Op
    params: Params


class _Unlisted(InPython):
    def __post_init__(self) -> None:
        """It is not among the primitives that a trace or a file can hold."""


taped = _Unlisted(
    "taped",
    lambda *operands, call: call.op.result_types(operands, call.params),
    lambda *arrays, call: call.tape.call(call, arrays),
    declared_effect=Effect.ORDERED,
)
