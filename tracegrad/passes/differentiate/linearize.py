"""Forward differentiation: splits a graph into its values and a linear map from tangents to tangents."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from tracegrad.errors import locate
from tracegrad.ir import Constant, Graph, Node, Type, Value
from tracegrad.ir.dtypes import INT64, is_differentiable
from tracegrad.ops import Builder, Control, Copy, CustomRule, Expr, Linearized, ManyResults, Primitive, custom
from tracegrad.ops.custom import with_gaps
from tracegrad.ops.nested import Linearize
from tracegrad.stages import stage

_SIZE = Type(INT64)


@stage("linearize")
def linearize(graph: Graph, active: Sequence[bool], by_rules: bool = True) -> Linearized:
    """Differentiates by the inputs that are marked `active`.

    Without `by_rules`, custom functions are differentiated as written. That is for a rule which applies its own
    function to a tangent, and would otherwise ask for itself without end.
    """
    builder = Builder()
    copy = Copy(builder)
    inputs = [x.value for x in copy.inputs(graph.inputs)]
    tangents = {value: builder.input(copy.type(value)) for value, on in zip(graph.inputs, active, strict=True) if on}
    seeds = builder.inputs[len(inputs) :]
    needed = _feeding_derivatives(graph)
    for node in graph.nodes:
        given = [tangents.get(value) for value in node.inputs]
        if node in needed and given.count(None) < len(given):
            derived = zip(node.outputs, _differentiate(node, copy, given, by_rules), strict=True)
            tangents.update((value, t) for value, t in derived if t is not None)
        else:
            copy.node(node)
    derivatives = [
        (tangents[value] if value in tangents else copy.expr(value).full_like(0)).value
        for value in graph.outputs
        if is_differentiable(value.dtype)
    ]
    return _split(builder.nodes, inputs, seeds, [copy[value] for value in graph.outputs], derivatives)


def _feeding_derivatives(graph: Graph) -> set[Node]:
    """The nodes whose tangents can reach an output. The others need no derivative, and may have none."""
    reached, nodes = {value for value in graph.outputs if is_differentiable(value.dtype)}, set()
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.outputs) and isinstance(node.op, Primitive) and node.op.jvp:
            nodes.add(node)
            reached.update(value for value in node.inputs if is_differentiable(value.dtype))
    return nodes


def _differentiate(node: Node, copy: Copy, tangents: Sequence[Expr | None], by_rules: bool) -> Sequence[Expr | None]:
    op, operands, params = node.op, [copy.expr(value) for value in node.inputs], node.params_with(copy)
    assert isinstance(op, Primitive) and op.jvp
    copy.builder.origin = node.origin
    try:
        if isinstance(op, Control):
            rule = _as_written if op is custom and not by_rules and not params["rule"].linear else op.jvp
            results, derived = rule(partial(linearize, by_rules=by_rules), tangents, *operands, **params)
            copy.update(zip(node.outputs, [result.value for result in results], strict=True))
            return derived
        copy.node(node)
        results = [copy.expr(value) for value in node.outputs]
        copy.builder.origin = node.origin._replace(derivative_of=node.origin.derivative_of or op.name)
        if isinstance(op, ManyResults):
            return op.jvp(tangents, results, *operands, **params)
        return [op.jvp(tangents, results[0], *operands, **params)]
    except TypeError as error:
        locate(error, str(node.origin))
        raise


def _as_written(
    linearize: Linearize, tangents: Sequence[Expr | None], *operands: Expr, graphs: tuple[Graph], rule: CustomRule
) -> tuple[list[Expr], list[Expr | None]]:
    part, builder = linearize(graphs[0], [t is not None for t in tangents]), operands[0].builder
    values, count = builder.inline(part.primal, operands), len(part.results)
    derived = builder.inline(part.linear, [*values[count:], *(t for t in tangents if t is not None)])
    return values[:count], with_gaps(values[:count], derived)


def _split(
    nodes: Sequence[Node], inputs: list[Value], seeds: list[Value], outputs: list[Value], derivatives: list[Value]
) -> Linearized:
    """Whatever depends on a tangent is linear in it. What that part reads from the rest are the residuals."""
    linear_values, primal_nodes, linear_nodes = set(seeds), [], []
    for node in nodes:
        if linear_values.isdisjoint(node.inputs):
            primal_nodes.append(node)
        else:
            linear_nodes.append(node)
            linear_values.update(node.outputs)
    live = Graph((), linear_nodes, derivatives).pruned().nodes
    residuals: dict[Value, None] = {}
    for value in (*seeds, *(used for node in live for used in node.uses), *derivatives):
        for size in value.type.sizes:  # a size comes before the arrays that it measures
            residuals[size] = None
        if value not in linear_values and not isinstance(value, Constant):
            residuals[value] = None
    linear = _closed(Graph([*residuals, *seeds], live, derivatives), residuals)
    return Linearized(Graph(inputs, primal_nodes, [*outputs, *residuals]).pruned(), linear, len(residuals))


def _closed(graph: Graph, residuals: Collection[Value]) -> Graph:
    """With inputs of its own in place of the residuals. Its nodes are new, so unless types change they can be kept."""
    if any(value.type.sizes or value.type == _SIZE for value in graph.inputs):
        builder = Builder()
        return builder.finish(builder.inline(graph, builder.inputs_like(graph.inputs)))
    own = {value: Value(value.type) for value in residuals}
    for node in graph.nodes:
        node.inputs = tuple(map(own.get, node.inputs, node.inputs))
    return Graph(map(own.get, graph.inputs, graph.inputs), graph.nodes, map(own.get, graph.outputs, graph.outputs))
