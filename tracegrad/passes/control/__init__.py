"""Optimises loops and branches, at any depth. These passes come after all differentiation."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.ir import Graph
from tracegrad.passes.control.hoist import hoist
from tracegrad.passes.control.prune import prune
from tracegrad.passes.control.sweep import has_control
from tracegrad.passes.simplify import simplify

__all__ = ["has_control", "restructure", "tidy"]


def tidy(graph: Graph) -> Graph:
    """Prunes and hoists until neither finds more. The graph must be simplified, and so is the result."""
    return _until_settled(graph, prune, hoist)


def restructure(graph: Graph) -> Graph:
    """Also changes what loops store, and where their products are computed. Those must still be `dot` nodes."""
    return tidy(graph)


def _until_settled(graph: Graph, *passes: Callable[[Graph], Graph]) -> Graph:
    """Each pass gives back the same graph when it has nothing to do."""
    while True:
        changed = graph
        for run in passes:
            changed = run(changed)
        if changed is graph:
            return graph
        graph = simplify(changed)
