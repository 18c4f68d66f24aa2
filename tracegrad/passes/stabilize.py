"""Rewrites formulas that overflow or cancel into stable primitives, before they are differentiated."""

from __future__ import annotations

from tracegrad.ir import Graph
from tracegrad.passes.rewrite import Rewriter, Rules

RULES = Rules()


def stabilize(graph: Graph) -> Graph:
    return Rewriter(RULES).rebuild(graph)
