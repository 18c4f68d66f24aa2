"""Rewrites formulas that overflow or cancel into stable primitives, before they are differentiated."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Op, Value
from tracegrad.ir.dtypes import is_complex, is_float
from tracegrad.ir.graph import Params
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.passes.effects import without_messages
from tracegrad.passes.rewrite import Rewriter, Rules
from tracegrad.passes.stabilize import captures, differences, lengths, logarithms, matrices, quotients, special
from tracegrad.passes.stabilize.alignment import counts
from tracegrad.passes.stabilize.exponentials import as_written
from tracegrad.passes.stabilize.logarithms import LOGARITHMS
from tracegrad.passes.stabilize.reading import see
from tracegrad.stages import stage

RULES = logarithms.RULES + quotients.RULES + differences.RULES + matrices.RULES + lengths.RULES

_DROP_COPIES = Rules({ops.copy: [lambda x: x]})

_THROUGH_CAPTURES: dict[Op, captures.RewriteNode] = {ops.scan: captures.rewrite_scan, ops.cond: captures.rewrite_cond}

_ARITHMETIC = frozenset({ops.add, ops.subtract, ops.multiply, ops.divide})
# A rule for arithmetic needs one of these behind an operand, or two equal operands.
_SUBJECTS_OF_ARITHMETIC = special.SUBJECTS.union(
    {ops.exp, ops.power, ops.sigmoid, ops.softplus, ops.logaddexp, ops.logsumexp, ops.softmax, ops.log_softmax}
)
# Every rule needs one of these.
_SUBJECTS = _SUBJECTS_OF_ARITHMETIC | {*LOGARITHMS, ops.log1p, *lengths.SUBJECTS, ops.linalg.factored.inverse}


def stabilize(graph: Graph) -> Graph:
    with stage("stabilize"):
        # Equal nodes merge first, so that a formula has the same uses whether its parts were written once or twice.
        merged = Rewriter(_DROP_COPIES).rebuild(graph)
        return Stabilizer(RULES).rebuild(merged)


def is_subject(op: Op) -> bool:
    """In a graph with no such operation, `stabilize` only merges equal nodes."""
    return op in _SUBJECTS or isinstance(op, ops.Control)


def can_steer(constant: Constant) -> bool:
    """Whether a rule may treat it otherwise than an input: it is a number, positive weights, or a count."""
    data = constant.data
    if is_complex(data.dtype):
        return False
    if is_float(data.dtype):
        return not data.ndim or bool(data.min() > 0)
    return not data.ndim or any(data.item(-1) == n - 1 and counts(data, axis) for axis, n in enumerate(data.shape))


def _after_subjects(graph: Graph, outer: Sequence[Value]) -> set[Node]:
    """The nodes whose arithmetic may be rewritten, if the `outer` inputs are. No rule reads through a `dot`."""
    values, nodes = set(outer), set()
    for node in graph.nodes:
        if node.op in _SUBJECTS_OF_ARITHMETIC or (node.op is not ops.dot and not values.isdisjoint(node.inputs)):
            values.update(node.outputs)
            nodes.add(node)
    return nodes


class Stabilizer(Rewriter):
    _is_after_subject = True  # the node that is being copied

    def rebuild(self, graph: Graph) -> Graph:
        if _SUBJECTS.isdisjoint(graph.operations):
            return graph
        return self._rewritten(graph, ())

    def _rewritten(self, graph: Graph, outer: Sequence[Value]) -> Graph:
        """With the values `outer`, of an enclosing graph, in place of the last inputs."""
        count, compensated = len(graph.inputs) - len(outer), self._compensated(graph)
        copy = Copy(self, zip(graph.inputs[count:], outer, strict=True))
        copy.inputs(graph.inputs[:count])

        def keep_compensated(values: Sequence[Value]) -> None:
            for value in compensated.intersection(values):
                if see(copy.expr(value)).op in (ops.add, ops.subtract, ops.exp):
                    as_written(copy.expr(value))

        keep_compensated(graph.inputs)
        after_subjects = _after_subjects(graph, [x for x in graph.inputs[count:] if copy[x].node])
        for node in graph.nodes:
            self._is_after_subject = node in after_subjects
            copy.node(node)
            if compensated:
                keep_compensated(node.outputs)
        return self.finish(map(copy.expr, graph.outputs))

    def _open(self, graph: Graph, outer: Sequence[Value]) -> Graph:
        return type(self)(self.rules)._rewritten(graph, outer)

    def rewrite(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value] | None:
        if op in _THROUGH_CAPTURES:
            operands, params = _THROUGH_CAPTURES[op](self, self._open, inputs, params)
            return Builder.emit(self, op, operands, params)
        if op in _ARITHMETIC and not self._is_after_subject and inputs[0] is not inputs[1]:
            return None
        if op in self.rules and self.origin.stabilize and (is_float(inputs[0].dtype) or op is ops.dot):
            return super().rewrite(op, inputs, params)
        return None

    def _compensated(self, graph: Graph) -> set[Value]:
        """Each `u` that feeds both `log(u)` and `u - 1`. Its rounding error is in both on purpose, and cancels."""
        logged = {see(Expr(self, node.inputs[0])).core.value for node in graph.nodes if node.op in LOGARITHMS}
        if not logged:
            return set()
        if graph.effect and len((quiet := without_messages(graph)).nodes) < len(graph.nodes):
            return self._compensated(quiet)
        # In `log(u)` and `log(1 - u)`, a cross-entropy, nothing cancels.
        used = {value for node in graph.nodes if node.op not in LOGARITHMS for value in node.inputs}
        found: set[Value] = set()
        for node in graph.nodes:
            if node.op in (ops.add, ops.subtract) and node.outputs[0] in used and is_float(node.outputs[0].dtype):
                parts = differences.two_terms(node.op, *(Expr(self, value) for value in node.inputs))
                if any(part.seen.number == 1 for part in parts) and parts[0].inverse != parts[1].inverse:
                    found.update(part.seen.core.value for part in parts)
        return found & logged
