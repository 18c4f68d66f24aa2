"""Lets a message travel while the rest of a graph runs, by putting off whatever its start does not need.

Nodes with effects keep their order, so every rank still sends and receives in the order that it was written in.
"""

from __future__ import annotations

from itertools import pairwise

from tracegrad.ir import Graph, Node, Value
from tracegrad.ops import CONVOLUTIONS, Builder, Copy, dot
from tracegrad.ops.communication import start, wait


def start_early(graph: Graph) -> Graph:
    builder = Builder()
    copy = Copy(builder)
    copy.inputs(graph.inputs)
    for node in _reordered(graph):
        if node.graphs and node.effect:
            copy.node_with(node, graphs=tuple(map(start_early, node.graphs)))
        else:
            copy.node(node)
    return builder.finish(map(copy.expr, graph.outputs))


def _reordered(graph: Graph) -> list[Node]:
    # Moving work to between a start and a wait that follows at once would only keep it from being fused.
    early = {node for node, after in pairwise(graph.nodes) if node.op is start and not _awaits(after, node)}
    done: list[Node] = []
    put_off: list[Node] = []
    for node in graph.nodes:
        put_off.append(node)
        if node in early or node.op is wait:
            needed = _needed(put_off) if node in early else set(put_off)
            done += [x for x in put_off if x in needed]
            put_off = [x for x in put_off if x not in needed]
    return done + put_off


def _awaits(node: Node, started: Node) -> bool:
    return node.op is wait and node.inputs[1] is started.outputs[1]


def _needed(nodes: list[Node]) -> set[Node]:
    """Those with effects, and what they read; and all up to the last costly one of those.

    What is written before that, such as the residuals of a forward pass, would be parted from its kernel.
    """
    read: set[Value] = set()
    needed: set[Node] = set()
    for position, node in reversed(list(enumerate(nodes))):
        if node.effect or not read.isdisjoint(node.outputs):
            if node.graphs or node.op in (dot, *CONVOLUTIONS):
                return needed.union(nodes[: position + 1])
            needed.add(node)
            read.update(node.uses, *(value.type.sizes for value in node.uses))
    return needed
