"""Hands `ops.communication.start` and `wait` to NCCL, before they are decomposed into the CPU's calls."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from tracegrad import ops
from tracegrad.ir import Effect, Graph, Node, Shape, Type, Value
from tracegrad.ir.dtypes import INT64, DType
from tracegrad.ops import Expr, communication
from tracegrad.ops.communication import TICKET, Message, zero
from tracegrad.passes.sweep import Patch, map_nested


def _evaluate(*arrays: Any, **params: Any) -> Any:
    raise NotImplementedError("only a GPU runs a call of NCCL")


def _results(*operands: Value, message: Message, dtype: DType, shape: Shape) -> list[Type]:
    return [Type(dtype, shape), Type(INT64)]


# A stamp of 0 is left out.
# (x, [stamp]) -> ticket
start = ops.Delegated("nccl_start", lambda *_, **__: [TICKET], _evaluate, declared_effect=Effect.ORDERED)
# (ticket) -> y, serial number
wait = ops.Delegated("nccl_wait", _results, _evaluate, declared_effect=Effect.ORDERED)
# (x, [stamp]) -> y, serial number: both at once
exchange = ops.Delegated("nccl_exchange", _results, _evaluate, declared_effect=Effect.ORDERED)


def claimed(graph: Graph) -> Graph:
    graph = map_nested(graph, claimed)
    if not any(isinstance(node.op, communication.Communication) for node in graph.nodes):
        return graph
    patch = Patch(graph)
    at_once = {after: node for node, after in _neighbours(graph) if _awaits_alone(patch, after, node)}
    fused = set(at_once.values())
    for node in graph.nodes:
        builder = patch.builder
        builder.origin = node.origin
        if not isinstance(node.op, communication.Communication):
            patch.node(node)
        elif node in fused:
            patch.replace(node.outputs[:1], [zero(builder)])
        elif node.op is communication.start:
            params = {"message": node.params["message"], "dtype": node.inputs[1].dtype}
            patch.replace(node.outputs, [zero(builder), *builder.apply(start, _operands(patch, node), params)])
        else:
            params = dict(node.params_with(patch))
            if node in at_once:
                y, serial = builder.apply(exchange, _operands(patch, at_once[node]), params)
            else:
                y, serial = builder.apply(wait, [patch.expr(node.inputs[1])], params)
            patch.replace(node.outputs, [zero(builder), y, serial])
    return patch.finish()


def _neighbours(graph: Graph) -> list[tuple[Node, Node]]:
    """Pairs of nodes with no work between them."""
    working = [node for node in graph.nodes if node.inputs]
    return list(pairwise(working))


def _awaits_alone(patch: Patch, node: Node, started: Node) -> bool:
    if started.op is not communication.start or node.op is not communication.wait:
        return False
    ticket = started.outputs[1]
    return node.inputs[1] is ticket and patch.users[ticket] == [node] and ticket not in patch.graph.outputs


def _operands(patch: Patch, started: Node) -> list[Expr]:
    _, x, stamp = map(patch.expr, started.inputs)
    return [x] if stamp.uniform == 0 else [x, stamp]
