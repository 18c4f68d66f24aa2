"""The passes between a differentiated graph and a target."""

from __future__ import annotations

from tracegrad.ir import Graph
from tracegrad.passes import algebra, decompose
from tracegrad.passes.simplify import RULES, simplify

_EXACT = RULES + decompose.RULES
_FAST = _EXACT + algebra.FAST


def optimize(graph: Graph, fastmath: bool) -> Graph:
    if fastmath:
        return simplify(simplify(graph, _FAST), algebra.CONTRACTION)
    return simplify(graph, _EXACT)
