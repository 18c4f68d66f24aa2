"""Makes every rank differentiate every message, whatever it does with it.

A rank whose operand is a constant, or whose result is unused, would see a symbolic zero and leave out the message of
tangents or cotangents, for which the others wait. So a token is threaded through all the messages, and differentiated
along with the graph's own inputs and outputs. Then it is made a constant.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Graph, Node
from tracegrad.ops import Builder, Copy, Linearized
from tracegrad.ops.communication import TOKEN, Communication, messages_in, zero
from tracegrad.passes.differentiate.linearize import linearize
from tracegrad.passes.differentiate.transpose import adjoint


def linearize_in_step(graph: Graph, active: Sequence[bool]) -> Linearized:
    """`linearize`, with a message of tangents for each differentiable message."""
    if not any(map(_needs_token, graph.nodes)):
        return linearize(graph, active)
    primal, linear, residuals = linearize(_threaded(graph), [True, *active])
    return Linearized(_unthreaded(primal, 0), _unthreaded(linear, residuals), residuals)


def adjoint_in_step(graph: Graph, linear: Sequence[bool]) -> Graph:
    """`adjoint`, with a message of cotangents for each differentiable message."""
    if not any(map(_needs_token, graph.nodes)):
        return adjoint(graph, linear)
    return _unthreaded(adjoint(_threaded(graph), [True, *linear]), list(linear).count(False))


def _needs_token(node: Node) -> bool:
    return isinstance(node.op, ops.ManyResults) and any(message.is_differentiable for message in messages_in(node))


def _threaded(graph: Graph) -> Graph:
    """With the token as its first input and output. In a scan's body that makes it the first carry."""
    builder = Builder()
    copy, token = Copy(builder), builder.input(TOKEN).value
    copy.inputs(graph.inputs)
    for node in graph.nodes:
        if not _needs_token(node):
            copy.node(node)
            continue
        builder.origin, params = node.origin, dict(node.params_with(copy))
        inputs = [copy[value] for value in node.inputs]
        if isinstance(node.op, Communication):
            token, *results = builder.emit(node.op, [token, *inputs[1:]], params)
            results.insert(0, zero(builder).value)
        else:
            params["graphs"] = tuple(map(_threaded, node.graphs))
            if node.op is ops.scan:
                params["carries"] += 1
            inputs.insert(node.op is ops.cond, token)
            results = list(builder.emit(node.op, inputs, params))
            token = results.pop(params.get("stops", 0))
        copy.update(zip(node.outputs, results, strict=True))
    return Graph(builder.inputs, builder.nodes, [token, *(copy[value] for value in graph.outputs)])


def _unthreaded(graph: Graph, position: int) -> Graph:
    """Without the first output, and with zero for the input at `position`."""
    builder = Builder()
    inputs = builder.inputs_like([*graph.inputs[:position], *graph.inputs[position + 1 :]])
    inputs.insert(position, zero(builder))
    return builder.finish(builder.inline(graph, inputs)[1:])
