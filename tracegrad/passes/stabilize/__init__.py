"""Rewrites formulas that overflow or cancel into stable primitives, before they are differentiated."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Graph, Op, Value
from tracegrad.ir.dtypes import is_float
from tracegrad.ir.graph import Params
from tracegrad.ops import Copy, Expr
from tracegrad.passes.rewrite import Rewriter, Rules
from tracegrad.passes.stabilize import differences, logarithms, quotients
from tracegrad.passes.stabilize.exponentials import as_written
from tracegrad.passes.stabilize.logarithms import LOGARITHMS
from tracegrad.passes.stabilize.reading import see

RULES = logarithms.RULES + quotients.RULES + differences.RULES

_DROP_COPIES = Rules({ops.copy: [lambda x: x]})

# Every rule needs one of these.
_SUBJECTS = frozenset(
    {*LOGARITHMS, ops.log1p, ops.exp, ops.power, ops.sigmoid, ops.softplus}
    | {ops.logaddexp, ops.logsumexp, ops.softmax, ops.log_softmax}
)


def stabilize(graph: Graph) -> Graph:
    # Equal nodes merge first, so that a formula has the same uses whether its parts were written once or twice.
    merged = Rewriter(_DROP_COPIES).rebuild(graph)
    return Stabilizer(RULES).rebuild(merged)


class Stabilizer(Rewriter):
    def rebuild(self, graph: Graph) -> Graph:
        if not any(node.op in _SUBJECTS or isinstance(node.op, ops.Control) for node in graph.nodes):
            return graph
        compensated = self._compensated(graph)
        copy = Copy(self)
        copy.inputs(graph.inputs)
        for node in graph.nodes:
            copy.node(node)
            for value in compensated.intersection(node.outputs):
                if see(copy.expr(value)).op in (ops.add, ops.subtract, ops.exp):
                    as_written(copy.expr(value))
        return self.finish(map(copy.expr, graph.outputs))

    def rewrite(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value] | None:
        if op in self.rules and self.origin.stabilize and is_float(inputs[0].dtype):
            return super().rewrite(op, inputs, params)
        return None

    def _compensated(self, graph: Graph) -> set[Value]:
        """Each `u` that feeds both `log(u)` and `u - 1`. Its rounding error is in both on purpose, and cancels."""
        logged = {see(Expr(self, node.inputs[0])).core.value for node in graph.nodes if node.op in LOGARITHMS}
        if not logged:
            return set()
        # In `log(u)` and `log(1 - u)`, a cross-entropy, nothing cancels.
        used = {value for node in graph.nodes if node.op not in LOGARITHMS for value in node.inputs}
        found: set[Value] = set()
        for node in graph.nodes:
            if node.op in (ops.add, ops.subtract) and node.outputs[0] in used:
                parts = differences.two_terms(node.op, *(Expr(self, value) for value in node.inputs))
                if any(part.seen.number == 1 for part in parts) and parts[0].inverse != parts[1].inverse:
                    found.update(part.seen.core.value for part in parts)
        return found & logged
