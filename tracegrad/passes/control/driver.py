"""Runs the passes over loops and branches until none finds more to do."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Graph, Node, Value
from tracegrad.passes.running import Transform, run_pass
from tracegrad.passes.simplify import simplify


class Pass(NamedTuple):
    """It is imported and run only for a graph that holds a node which it `concerns`."""

    run: Transform
    summary: str
    concerns: Callable[[Node], bool] = lambda node: True


def _imported_late(path: str) -> Transform:
    module, function = path.split(".")
    return lambda graph: getattr(importlib.import_module(f"{__package__}.{module}"), function)(graph)


def _reads_rows_of_loop(node: Node) -> bool:
    source = node.inputs[0].node if node.op in (ops.slice, ops.gather) else None
    return source is not None and source.op is ops.scan


def _loops_over(wanted: Callable[[Node], bool]) -> Callable[[Node], bool]:
    return lambda node: node.op is ops.scan and any(map(wanted, node.graphs[0].nodes))


def _is_scatter(node: Node) -> bool:
    is_moving_pad = node.op is ops.pad and any(isinstance(start, Value) for start in node.params["starts"])
    return is_moving_pad or node.op is ops.scatter_add


_has_product = _loops_over(lambda node: node.op is ops.dot)
_has_view = _loops_over(lambda node: node.op in (ops.pad, ops.broadcast, ops.transpose, ops.reshape))

PASSES = {
    "prune_loops": Pass(_imported_late("prune.prune"), "drops unused carries and results, and inlines known branches"),
    "hoist": Pass(_imported_late("hoist.hoist"), "computes before a loop what no step changes"),
    "keep_only_ends": Pass(
        _imported_late("ends.keep_only_ends"), "stores only the steps of a loop that are read", _reads_rows_of_loop
    ),
    "move_step_products": Pass(
        _imported_late("step_products.move_step_products"),
        "makes one matrix product of those of all steps",
        _has_product,
    ),
    "accumulate_before_views": Pass(
        _imported_late("accumulators.accumulate_before_views"),
        "transposes and reshapes a sum once, after its loop",
        _has_view,
    ),
    "defer_summed_products": Pass(
        _imported_late("summed_products.defer_summed_products"),
        "makes one matrix product of a sum of them over steps",
        _has_product,
    ),
    "scatter_in_place": Pass(
        _imported_late("scatters.scatter_in_place"),
        "adds the few elements that a step changes straight onto a total",
        _is_scatter,
    ),
}


def _run(graph: Graph, *names: str) -> Graph:
    for name in names:
        if any(map(PASSES[name].concerns, graph.all_nodes())):
            graph = run_pass(name, PASSES[name].run, graph)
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
