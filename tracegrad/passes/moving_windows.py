"""Rewrites a window whose start is a run-time value as a gather or a scatter, for which a start is plain data."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Value
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.ops.updates import window_indices

WINDOWS = (ops.slice, ops.pad, ops.update)


def by_indices(node: Node) -> tuple[Graph, list[Value]]:
    """A graph that does what the node does, and the values that it takes."""
    sizes = (size for value in (*node.inputs, *node.outputs) for size in value.type.sizes)
    operands = [value for value in dict.fromkeys([*sizes, *node.uses]) if not isinstance(value, Constant)]
    builder = Builder(node.origin)
    copy = Copy(builder)
    copy.inputs(operands)
    params, whole = node.params_with(copy), copy.type(node.outputs[0] if node.op is ops.pad else node.inputs[0]).shape
    window = copy.type(node.outputs[0] if node.op is ops.slice else node.inputs[-1]).shape
    indices = window_indices(builder, whole, window, params["starts"], params["steps"])
    arrays: list[Expr] = [copy.expr(value) for value in node.inputs]
    if node.op is ops.slice:
        result = ops.gather(*arrays, *indices)
    else:
        base = arrays[0] if node.op is ops.update else builder.full(whole, 0, arrays[0].dtype)
        result = ops.scatter(base, arrays[-1], *indices, unique=True)
    return builder.finish([result]), operands
