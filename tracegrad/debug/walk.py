"""An interpreter that goes into loops and branches itself, and knows where it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Origin, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ir.graph import replace_sizes
from tracegrad.ir.interpreter import Arrays
from tracegrad.ops.custom import evaluate_call
from tracegrad.ops.loop import Layout

UNMARKED = np.iinfo(np.int64).max


class Held(NamedTuple):
    """An array, and perhaps an int64 for each element, which follows that element into and out of nested graphs."""

    array: np.ndarray
    marks: np.ndarray | None = None

    def row(self, i: int) -> Held:
        return Held(self.array[i, ...], None if self.marks is None else self.marks[i, ...])


class Step(NamedTuple):
    """Of a loop. In a backward pass it has the number of the forward step."""

    number: int
    loop: Origin


class Walk:
    """A subclass overrides `operation`, which is given every node that holds no graph."""

    def __init__(self) -> None:
        self.steps: list[Step] = []  # the outermost loop's first

    def graph(self, graph: Graph, inputs: Sequence[Held]) -> list[Held]:
        held = dict(zip(graph.inputs, inputs, strict=True))
        last_user = {value: node for node in graph.nodes for value in node.uses}
        outputs = set(graph.outputs)

        def read(value: Value) -> Held:
            return Held(value.array) if isinstance(value, Constant) else held[value]

        for node in graph.nodes:
            sizes = Arrays({size: read(size).array for size in node.sizes})
            held.update(zip(node.outputs, self._node(node, [*map(read, node.inputs)], sizes), strict=True))
            for value in node.uses:
                if last_user[value] is node and value not in outputs:
                    held.pop(value, None)
        return [*map(read, graph.outputs)]

    def operation(self, node: Node, operands: list[Held], sizes: Arrays) -> list[Held]:
        return [*map(Held, evaluate(node, [x.array for x in operands], sizes))]

    def _node(self, node: Node, operands: list[Held], sizes: Arrays) -> list[Held]:
        if node.op is ops.scan:
            return self._loop(node, Layout(**node.params_with(sizes)), operands)
        if node.op is ops.cond:
            return self.graph(node.graphs[min(max(int(operands[0].array), 0), len(node.graphs) - 1)], operands[1:])
        if isinstance(node.op, ops.Control) and node.op.evaluate is evaluate_call:
            return self.graph(node.graphs[0], operands)
        return self.operation(node, operands, sizes)

    def _loop(self, node: Node, loop: Layout, operands: list[Held]) -> list[Held]:
        assert isinstance(loop.length, int)
        carries, xs, consts = loop.inputs(operands)
        rows = []
        for i in reversed(range(loop.length)) if loop.reverse else range(loop.length):
            self.steps.append(Step(i, node.origin))
            carries, ys, stop = loop.outputs(self.graph(loop.body, [*carries, *(x.row(i) for x in xs), *consts]))
            self.steps.pop()
            rows.append(ys)
            if stop and stop[0].array:
                break
        rows = rows[::-1] if loop.reverse else rows
        sizes = {value: x.array for value, x in zip(loop.body.inputs, operands, strict=True)}
        stacks = [
            _stacked([row[i] for row in rows], np.empty((len(rows), *replace_sizes(y.shape, sizes)), y.dtype))
            for i, y in enumerate(loop.outputs(loop.body.outputs)[1])
        ]
        return [*[Held(np.array(len(rows), INT64))] * loop.stops, *carries, *stacks]


def _stacked(rows: Sequence[Held], array: np.ndarray) -> Held:
    marks = np.full(array.shape, UNMARKED) if any(row.marks is not None for row in rows) else None
    for i, row in enumerate(rows):
        array[i, ...] = row.array
        if marks is not None and row.marks is not None:
            marks[i, ...] = row.marks
    return Held(array, marks)


def evaluate(node: Node, operands: Sequence[np.ndarray], sizes: Arrays) -> list[np.ndarray]:
    arrays = Arrays({**sizes, **dict(zip(node.inputs, operands, strict=True))})
    with np.errstate(all="ignore"):
        arrays.run(node)
    return [arrays[value] for value in node.outputs]
