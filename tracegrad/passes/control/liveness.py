"""Finds the values that some results depend on, looking into loops and branches."""

from __future__ import annotations

from collections.abc import Iterable

from tracegrad import ops
from tracegrad.ir import Graph, Node, Value
from tracegrad.passes.control.scopes import Scan


def live_values(graph: Graph, wanted: Iterable[Value]) -> set[Value]:
    """What the `wanted` values and the graph's effects need."""
    live = set(wanted)
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs) or node.effect:
            live.update(_live_operands(node, live), node.sizes)
    return live


def live_in_loop(scan: Scan, results: set[Value]) -> set[Value]:
    """The values of the body that these results need. A carry that only feeds itself is not among them."""
    carries = {value for value, final in scan.final.items() if final in results}
    wanted = [*(y for result, y in scan.ys.items() if result in results), *scan.stop]
    while True:
        live = live_values(scan.body, [*wanted, *(scan.next[value] for value in carries)]) | carries
        if (more := live.intersection(scan.carries)) == carries:
            return live
        carries = more


def _live_operands(node: Node, results: set[Value]) -> Iterable[Value]:
    if node.op is ops.scan:
        scan = Scan(node)
        live = live_in_loop(scan, results)
        operands = [operand for value, operand in scan.operand.items() if value in live]
    elif node.op is ops.cond:
        operands = [node.inputs[0]]
        for graph in node.graphs:
            live = live_values(graph, (x for x, out in zip(graph.outputs, node.outputs, strict=True) if out in results))
            operands += [operand for x, operand in zip(graph.inputs, node.inputs[1:], strict=True) if x in live]
    else:
        return node.inputs
    return [x for operand in operands for x in (operand, *operand.type.sizes)]
