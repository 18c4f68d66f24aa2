"""Lets rules see a formula whose first half lies outside a loop or a branch.

The nested graph is rewritten while open, reading the outer values themselves in place of its inputs. Then it is closed
over whichever outer values it has come to use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Value
from tracegrad.ir.graph import Params
from tracegrad.ops import Builder
from tracegrad.ops.loop import Layout

# rewrite(graph, outer) gives an open graph, in which the values `outer` have taken the place of the last inputs.
RewriteOpen: TypeAlias = Callable[[Graph, Sequence[Value]], Graph]
Rewritten: TypeAlias = tuple[list[Value], Params]  # a node's new operands and parameters
RewriteNode: TypeAlias = Callable[[Builder, RewriteOpen, Sequence[Value], Params], Rewritten]


def rewrite_scan(outer: Builder, rewrite: RewriteOpen, operands: Sequence[Value], params: Params) -> Rewritten:
    """Carries and xs stay opaque."""
    loop = Layout(**params)
    carries, xs, consts = loop.inputs(operands)
    free, graphs = _closed([_with_rows_normalised_once(outer, rewrite(loop.body, consts))])
    return [*carries, *xs, *free], {**params, "graphs": graphs}


def rewrite_cond(outer: Builder, rewrite: RewriteOpen, operands: Sequence[Value], params: Params) -> Rewritten:
    free, graphs = _closed([rewrite(graph, operands[1:]) for graph in params["graphs"]])
    return [operands[0], *free], {**params, "graphs": graphs}


def _with_rows_normalised_once(outer: Builder, body: Graph) -> Graph:
    """`log(p[i])` has become `log_softmax(x)[i]`, whose derivative must not go over all of `x` at every step."""
    free = set(_free_values(body))
    moved = dict.fromkeys(
        node for node in body.nodes if node.op in (ops.log_softmax, ops.logsumexp) and node.inputs[0] in free
    )
    outer.nodes.extend(moved)
    return Graph(body.inputs, [node for node in body.nodes if node not in moved], body.outputs)


def _closed(graphs: Sequence[Graph]) -> tuple[list[Value], tuple[Graph, ...]]:
    """The outer values that any of the graphs uses, and the graphs with further inputs for all of them."""
    free = list(dict.fromkeys(value for graph in graphs for value in _free_values(graph)))

    def close(graph: Graph) -> Graph:
        builder, whole = Builder(), Graph([*graph.inputs, *free], graph.nodes, graph.outputs)
        return builder.finish(builder.inline(whole, builder.inputs_like(whole.inputs)))

    return free, tuple(map(close, graphs))


def _free_values(graph: Graph) -> Iterable[Value]:
    own = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
    used = [*graph.inputs, *(value for node in graph.nodes for value in node.uses), *graph.outputs]
    return (x for value in used for x in (*value.type.sizes, value) if x not in own and not isinstance(x, Constant))
