"""Rewrites every complex value as two real ones, so that no later pass and no target computes with complex numbers.

A complex dtype is left only as storage: on the graph's inputs and outputs, and on the operands and results of calls.
`ops.as_pairs` and `ops.from_pairs` join those to real arrays.
"""

from __future__ import annotations

from tracegrad.ir import Graph
from tracegrad.ir.dtypes import is_complex


def has_complex(graph: Graph) -> bool:
    return any(map(is_complex, graph.dtypes))


def split_complex(graph: Graph) -> Graph:
    if not has_complex(graph):
        return graph
    from tracegrad.passes.complex.splitter import split

    return split(graph)
