"""The passes between a differentiated graph and a target."""

from __future__ import annotations

from tracegrad.ir import Graph
from tracegrad.passes import algebra, decompose
from tracegrad.passes.orient_products import orient_products
from tracegrad.passes.simplify import RULES, simplify

_EXACT = RULES + decompose.RULES
_FAST = _EXACT + algebra.FAST


def optimize(graph: Graph, fastmath: bool) -> Graph:
    graph = simplify(graph, _FAST if fastmath else _EXACT)
    if (oriented := orient_products(graph)) is not graph:
        graph = simplify(oriented)
    return simplify(graph, algebra.CONTRACTION) if fastmath else graph
