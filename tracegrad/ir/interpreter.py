"""Runs a graph with NumPy: the oracle for the compiler, and the engine of transforms outside `jit`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad.errors import locate
from tracegrad.ir.graph import Constant, Effect, Graph, Node, Value


class Arrays(dict[Value, np.ndarray]):
    """The arrays that values stand for. Constants bring their own."""

    def __missing__(self, value: Value) -> np.ndarray:
        if isinstance(value, Constant):
            return value.array
        raise KeyError(value)

    def run(self, node: Node) -> None:
        try:
            results = node.op.run([self[value] for value in node.inputs], node.params_with(self))
        except Exception as error:
            if node.effect is Effect.MAY_FAIL or node.op.runs_user_code:
                locate(error, str(node.origin))
            raise
        self.update(zip(node.outputs, map(np.asarray, results), strict=True))


def run_on_host(node: Node, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """For compiled code that leaves a node to Python."""
    try:
        return node.op.run(operands, node.params)
    except Exception as error:
        if node.op.runs_user_code:
            locate(error, str(node.origin))
        raise


def interpret(graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The graph's outputs. They may be views of the arguments, of constants or of each other."""
    arrays = Arrays(zip(graph.inputs, arguments, strict=True))
    last_user = {value: node for node in graph.nodes for value in node.uses}
    outputs = set(graph.outputs)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            arrays.run(node)
            for value in node.uses:
                if last_user[value] is node and value not in outputs:
                    arrays.pop(value, None)
    return [arrays[value] for value in graph.outputs]
