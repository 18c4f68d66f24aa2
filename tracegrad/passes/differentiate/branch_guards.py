"""Finds where `mask_branches` needs guards, and rebuilds the graph with them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Value
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.passes.differentiate.lanes import ALL, LaneAlgebra, Lanes, Masks, can_trace_back
from tracegrad.passes.running import Transform

# For each node, the lanes to guard its operands by, by their position.
Guards = dict[Node, dict[int, Lanes]]

_FINITE_SLOPES = frozenset(
    {ops.add, ops.subtract, ops.negative, ops.maximum, ops.minimum, ops.select, ops.convert, ops.copy, ops.perturb}
    | {ops.broadcast, ops.reshape, ops.transpose, ops.slice, ops.pad, ops.concatenate, ops.reduce_sum}
    | {ops.real, ops.imag, ops.conjugate, ops.make_complex}
)


def with_guards(graph: Graph, differentiated: Sequence[bool], mask_nested: Transform) -> Graph:
    needs = _Needs(graph, [value for value, on in zip(graph.outputs, differentiated, strict=True) if on])
    guards = needs.guards()
    if not guards and not any(isinstance(node.op, ops.Control) for node in graph.nodes):
        return graph
    return _Guarded(graph, needs, guards, mask_nested).finish(differentiated)


class _Needs:
    """The lanes of each value whose derivative can reach `outputs`. A value that has none is missing from `lanes`."""

    def __init__(self, graph: Graph, outputs: Sequence[Value]) -> None:
        self._nodes = graph.nodes
        self._algebra = LaneAlgebra({node: position for position, node in enumerate(graph.nodes)})
        self.lanes = {value: ALL for value in outputs if is_differentiable(value.dtype)}
        for node in reversed(graph.nodes):
            for _, operand, lanes in self._edges(node):
                # The first value that cannot pass its lanes on is guarded in its users, whatever they need.
                narrowed = operand.node is not None and can_trace_back(operand.node)
                self.lanes[operand] = self._algebra.either(self.lanes.get(operand, lanes), lanes) if narrowed else ALL

    def of(self, node: Node) -> Lanes | None:
        return next((self.lanes[value] for value in node.outputs if value in self.lanes), None)

    def _edges(self, node: Node) -> Iterator[tuple[int, Value, Lanes]]:
        """Each operand that a derivative flows through, with its position and the lanes that this node needs of it."""
        lanes = self.of(node)
        if lanes is not None and isinstance(node.op, ops.Primitive) and node.op.jvp:
            for position, operand in enumerate(node.inputs):
                if is_differentiable(operand.dtype) and not _is_fixed(operand):
                    yield position, operand, self._algebra.feeding(lanes, node, position)

    def guards(self) -> Guards:
        guards: Guards = {}
        tainted: set[Value] = set()  # their cotangents may be NaN outside their lanes
        for node in reversed(self._nodes):
            if self.of(node) is ALL:
                continue
            for position, operand, lanes in self._edges(node):
                if (node.outputs[0] not in tainted and _has_finite_slope(node, position)) or _is_guard(operand, lanes):
                    continue
                if operand.node and isinstance(operand.node.op, ops.Elementwise) and self.lanes[operand] is lanes:
                    tainted.add(operand)
                else:
                    guards.setdefault(node, {})[position] = lanes
        return guards


def _before_broadcast(value: Value) -> Value:
    return value.node.inputs[0] if value.node and value.node.op is ops.broadcast else value


def _is_fixed(value: Value) -> bool:
    """Whether a value plainly has no derivative."""
    value = _before_broadcast(value)
    return isinstance(value, Constant) or (value.node is not None and value.node.op is ops.stop_gradient)


def _is_guard(value: Value, lanes: Lanes) -> bool:
    node, branch = value.node, lanes.branch
    if node is None or node.op is not ops.select or branch is None:
        return False
    return node.inputs[0] is branch.condition and _is_fixed(node.inputs[2 if branch.taken else 1])


def _has_finite_slope(node: Node, position: int) -> bool:
    if node.op is ops.multiply or (node.op is ops.divide and position == 0):
        other = _before_broadcast(node.inputs[1 - position])
        if not isinstance(other, Constant):
            return False
        return bool(np.isfinite(other.data).all() and (node.op is ops.multiply or other.data.all()))
    return node.op in _FINITE_SLOPES


class _Guarded:
    """Rebuilds a graph with its guards.

    A guard's condition may come after the node that it guards, and may even be computed from it. So such a node is
    built twice: `plain` in its own place, for conditions, and `guarded` once they are known. Most plain copies are
    dead, and the compiler merges the others when it removes the guards.
    """

    def __init__(self, graph: Graph, needs: _Needs, guards: Guards, mask_nested: Transform) -> None:
        self._graph, self._needs, self._guards, self._mask_nested = graph, needs, guards, mask_nested
        self._builder = Builder()
        self._plain = Copy(self._builder)
        self._guarded: dict[Value, Value] = {}
        self._masks = Masks(self._plain)
        self._built_guards: dict[tuple[Value, Lanes], Value] = {}

    def finish(self, differentiated: Sequence[bool]) -> Graph:
        self._plain.inputs(self._graph.inputs)
        due: dict[Value, int] = {}  # the position after which a value's guarded copy is built
        waiting: dict[int, list[Node]] = defaultdict(list)
        for position, node in enumerate(self._graph.nodes):
            lanes = self._needs.of(node)
            waits = [due[value] for value in node.inputs if value in due]
            waits += [guard.ready for guard in self._guards.get(node, {}).values()]
            if lanes is None or not waits:
                self._plain.update(self._emit(node, [self._plain[value] for value in node.inputs]))
            elif lanes is ALL and (max(waits) < position or not _can_repeat(node)):
                self._emit_guarded(node)
            else:
                self._plain.update(self._emit(node, [self._plain[value] for value in node.inputs]))
                due.update(dict.fromkeys(node.outputs, max(position, *waits)))
                waiting[max(position, *waits)].append(node)
            for ready in waiting.pop(position, ()):
                self._emit_guarded(ready)
        outputs = zip(self._graph.outputs, differentiated, strict=True)
        return self._builder.finish(Expr(self._builder, self._best(x) if on else self._plain[x]) for x, on in outputs)

    def _best(self, value: Value) -> Value:
        return self._guarded.get(value) or self._plain[value]

    def _emit(self, node: Node, operands: Sequence[Value]) -> dict[Value, Value]:
        params = node.params_with(self._plain)
        if isinstance(node.op, ops.Control):
            params = {**params, "graphs": tuple(map(self._mask_nested, params["graphs"]))}
        self._builder.origin = node.origin
        return dict(zip(node.outputs, self._builder.emit(node.op, operands, params), strict=True))

    def _emit_guarded(self, node: Node) -> None:
        self._builder.origin = node.origin
        guards = self._guards.get(node, {})
        operands = [self._guard(x, guards[i]) if i in guards else self._best(x) for i, x in enumerate(node.inputs)]
        # A value that is needed in every lane keeps its whole derivative, and so can stand in for the plain one.
        (self._plain if self._needs.of(node) is ALL else self._guarded).update(self._emit(node, operands))

    def _guard(self, value: Value, lanes: Lanes) -> Value:
        if (value, lanes) not in self._built_guards:
            x, branch = Expr(self._builder, self._best(value)), lanes.branch
            if branch and not branch.taken:
                guard = ops.select(self._plain.expr(branch.condition), ops.stop_gradient(x), x)
            else:
                guard = ops.select(self._masks[lanes], x, ops.stop_gradient(x))
            self._built_guards[value, lanes] = guard.value
        return self._built_guards[value, lanes]


def _can_repeat(node: Node) -> bool:
    return not node.effect and all(is_differentiable(value.dtype) for value in node.outputs)
