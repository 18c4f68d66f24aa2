"""Constant folding, common subexpressions, dead code and a table of rules, in one sweep."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.ir import Graph, Op, Value
from tracegrad.ir.graph import Params
from tracegrad.passes.rewrite import Rewriter, Rules
from tracegrad.passes.simplify import algebra, layout, positions
from tracegrad.passes.simplify.fold import fold

RULES = algebra.EXACT + layout.RULES + positions.RULES


class _Simplifier(Rewriter):
    def rewrite(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value] | None:
        return fold(op, inputs, params) or super().rewrite(op, inputs, params)


def simplify(graph: Graph, rules: Rules = RULES) -> Graph:
    return _Simplifier(rules).rebuild(graph)
