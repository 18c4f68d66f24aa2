"""Runs the passes over loops and branches until none finds more to do."""

from __future__ import annotations

from tracegrad.ir import Graph
from tracegrad.passes.control.accumulators import accumulate_before_views
from tracegrad.passes.control.ends import keep_only_ends
from tracegrad.passes.control.hoist import hoist
from tracegrad.passes.control.prune import prune
from tracegrad.passes.control.scatters import scatter_in_place
from tracegrad.passes.control.step_products import move_step_products
from tracegrad.passes.control.summed_products import defer_summed_products
from tracegrad.passes.running import run_pass
from tracegrad.passes.simplify import simplify

PASSES = {
    "prune_loops": (prune, "drops unused carries and results, and inlines known branches"),
    "hoist": (hoist, "computes before a loop what no step changes"),
    "keep_only_ends": (keep_only_ends, "stores only the steps of a loop that are read"),
    "move_step_products": (move_step_products, "makes one matrix product of those of all steps"),
    "accumulate_before_views": (accumulate_before_views, "transposes and reshapes a sum once, after its loop"),
    "defer_summed_products": (defer_summed_products, "makes one matrix product of a sum of them over steps"),
    "scatter_in_place": (scatter_in_place, "adds the few elements that a step changes straight onto a total"),
}


def _run(graph: Graph, *names: str) -> Graph:
    for name in names:
        graph = run_pass(name, PASSES[name][0], graph)
    return graph


def tidy(graph: Graph) -> Graph:
    """Prunes and hoists until neither finds more. The graph must be simplified, and so is the result."""
    while (changed := _run(graph, "prune_loops", "hoist")) is not graph:
        graph = simplify(changed)
    return graph


def restructure(graph: Graph) -> Graph:
    """Also changes what loops store, and where their products are computed. Those must still be `dot` nodes."""
    graph = tidy(_run(graph, "keep_only_ends"))  # first, since pruning may put a view between ys and their readers
    moves = ("keep_only_ends", "move_step_products", "accumulate_before_views", "defer_summed_products")
    while (changed := _run(graph, *moves)) is not graph:
        graph = tidy(simplify(changed))
    return graph if (changed := _run(graph, "scatter_in_place")) is graph else simplify(changed)
