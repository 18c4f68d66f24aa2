"""Optimises loops and branches, at any depth. These passes come after all differentiation."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.ir import Graph
from tracegrad.passes.control.accumulators import accumulate_before_views
from tracegrad.passes.control.ends import keep_only_ends
from tracegrad.passes.control.hoist import hoist
from tracegrad.passes.control.prune import prune
from tracegrad.passes.control.scatters import scatter_in_place
from tracegrad.passes.control.step_products import move_step_products
from tracegrad.passes.control.summed_products import defer_summed_products
from tracegrad.passes.control.sweep import has_control
from tracegrad.passes.simplify import simplify

__all__ = ["has_control", "restructure", "tidy"]


def tidy(graph: Graph) -> Graph:
    """Prunes and hoists until neither finds more. The graph must be simplified, and so is the result."""
    return _until_settled(graph, prune, hoist)


def restructure(graph: Graph) -> Graph:
    """Also changes what loops store, and where their products are computed. Those must still be `dot` nodes."""
    passes = (keep_only_ends, move_step_products, accumulate_before_views, defer_summed_products)
    graph = tidy(graph)
    # Each of these reads a tidy graph, and may give the others more to do.
    while (changed := _first_change(graph, *passes)) is not graph:
        graph = tidy(simplify(changed))
    return graph if (changed := scatter_in_place(graph)) is graph else simplify(changed)


def _first_change(graph: Graph, *passes: Callable[[Graph], Graph]) -> Graph:
    return next((changed for run in passes if (changed := run(graph)) is not graph), graph)


def _until_settled(graph: Graph, *passes: Callable[[Graph], Graph]) -> Graph:
    """Each pass gives back the same graph when it has nothing to do."""
    while True:
        changed = graph
        for run in passes:
            changed = run(changed)
        if changed is graph:
            return graph
        graph = simplify(changed)
