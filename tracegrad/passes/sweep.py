"""Replaces a few nodes of a graph, at any depth of nesting. What no rule touches is shared with the old graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from tracegrad.ir import Graph, Node, Value
from tracegrad.lazy import computed_once
from tracegrad.ops import Builder, Control, Copy, Expr


class Patch(Copy):
    """A new version of `graph`, in the making. It maps only the values that change."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(Builder())
        self.graph = graph
        self.rewrites: dict[Node, Callable[[Node, Patch], Expr]] = {}  # what a rule wants in place of later nodes

    def __missing__(self, value: Value) -> Value:
        return value

    @computed_once
    def users(self) -> dict[Value, list[Node]]:
        return self.graph.users()

    def is_used(self, value: Value) -> bool:
        return value in self.users or value in self.graph.outputs

    def replace(self, old: Iterable[Value], new: Iterable[Expr]) -> None:
        self.update(zip(old, [x.value for x in new], strict=True))

    def node(self, node: Node) -> None:
        if node in self.rewrites:
            self.replace(node.outputs, [self.rewrites[node](node, self)])
        elif self.keys().isdisjoint(node.uses):
            self.builder.nodes.append(node)
        else:
            super().node(node)

    def finish(self) -> Graph:
        return Graph(self.graph.inputs, self.builder.nodes, [self[value] for value in self.graph.outputs]).pruned()


# Either adds the node's replacement to the patch, maps the results that are used and says so, or returns False.
Rule: TypeAlias = Callable[[Node, Patch], bool]


def has_control(graph: Graph) -> bool:
    return any(isinstance(op, Control) for op in graph.operations)


def sweep(graph: Graph, rule: Rule) -> Graph:
    """The same graph if the rule applies to none of its own nodes. Nested graphs are not entered."""
    if not has_control(graph):
        return graph
    patch, changed = Patch(graph), False
    for node in graph.nodes:
        patch.builder.origin = node.origin
        if isinstance(node.op, Control) and rule(node, patch):
            changed = True
        else:
            patch.node(node)
    return patch.finish() if changed else graph


def map_nested(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """With `transform` applied to each graph that its own nodes hold. The same graph if that changes none."""

    def enter(node: Node, patch: Patch) -> bool:
        graphs = [transform(nested) for nested in node.graphs]
        if graphs == node.graphs:
            return False
        patch.node_with(node, graphs=tuple(graphs))
        return True

    return sweep(graph, enter)


def outermost_first(graph: Graph, rule: Rule) -> Graph:
    return map_nested(sweep(graph, rule), lambda nested: outermost_first(nested, rule))


def innermost_first(graph: Graph, rule: Rule) -> Graph:
    return sweep(map_nested(graph, lambda nested: innermost_first(nested, rule)), rule)
