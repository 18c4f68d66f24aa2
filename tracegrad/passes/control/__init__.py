"""Optimises loops and branches, at any depth. These passes come after all differentiation.

Each gives back the very same graph when it has nothing to do.
"""

from __future__ import annotations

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
    while (changed := hoist(prune(graph))) is not graph:
        graph = simplify(changed)
    return graph


def restructure(graph: Graph) -> Graph:
    """Also changes what loops store, and where their products are computed. Those must still be `dot` nodes."""
    graph = tidy(keep_only_ends(graph))  # first, since pruning may put a view between ys and their readers
    while (changed := _move_work(graph)) is not graph:
        graph = tidy(simplify(changed))
    return graph if (changed := scatter_in_place(graph)) is graph else simplify(changed)


def _move_work(graph: Graph) -> Graph:
    for run in (keep_only_ends, move_step_products, accumulate_before_views, defer_summed_products):
        graph = run(graph)
    return graph
