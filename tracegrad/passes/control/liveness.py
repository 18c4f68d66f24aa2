"""Finds the values that some results depend on, looking into loops and branches."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress

from tracegrad import ops
from tracegrad.ir import Graph, Node, Value
from tracegrad.passes.control.scopes import Scan

# The operands that a node with graphs needs, by which of its results are live. Each loop is gone through more than
# once, so without this the time would double with every level of nesting.
Known = dict[tuple[Node, tuple[bool, ...]], Iterable[Value]]


def live_values(graph: Graph, wanted: Iterable[Value], known: Known | None = None) -> set[Value]:
    """What the `wanted` values and the graph's effects need."""
    live, known = set(wanted), {} if known is None else known
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs) or node.effect:
            live.update(_live_operands(node, live, known), node.sizes)
    return live


def live_in_loop(scan: Scan, results: set[Value], known: Known | None = None) -> set[Value]:
    """The values of the body that these results need. A carry that only feeds itself is not among them."""
    known = {} if known is None else known
    carries = {value for value, final in scan.final.items() if final in results}
    wanted = [*(y for result, y in scan.ys.items() if result in results), *scan.stop]
    while True:
        live = live_values(scan.body, [*wanted, *(scan.next[value] for value in carries)], known) | carries
        if (more := live.intersection(scan.carries)) == carries:
            return live
        carries = more


def _live_operands(node: Node, results: set[Value], known: Known) -> Iterable[Value]:
    if node.op is not ops.scan and node.op is not ops.cond:
        return node.inputs
    if (key := (node, tuple(x in results for x in node.outputs))) in known:
        return known[key]
    if node.op is ops.scan:
        scan = Scan(node)
        live = live_in_loop(scan, results, known)
        operands = [operand for value, operand in scan.operand.items() if value in live]
    else:
        operands = [node.inputs[0]]
        for graph in node.graphs:
            live = live_values(graph, compress(graph.outputs, key[1]), known)
            operands += [operand for x, operand in zip(graph.inputs, node.inputs[1:], strict=True) if x in live]
    return known.setdefault(key, [x for operand in operands for x in (operand, *operand.type.sizes)])
