"""Turns handles into the addresses of native maps, so that all later stages see plain integers."""

from __future__ import annotations

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Constant, Graph, Node, Type, Value
from tracegrad.ir.dtypes import HANDLE, INT64
from tracegrad.ops import Builder, Copy, Expr, lists
from tracegrad.ops.elementwise import unchanged
from tracegrad.ops.index_maps import without
from tracegrad.ops.loop import run_scan

_ADDRESS = np.dtype(np.uint64)
_MOVING = (ops.broadcast, ops.transpose, ops.reshape, ops.slice, ops.pad, ops.concatenate, ops.gather, ops.select)


def has_handles(graph: Graph) -> bool:
    return HANDLE in graph.dtypes


def _added(a: Expr, b: Expr) -> Expr:
    flat = (ops.element_count(a.builder, a.shape),)
    return lists.merge(a.reshape(flat), b.reshape(flat), dtype=_ADDRESS, shape=flat).reshape(a.shape)


def _summed(x: Expr, axes: tuple[int, ...]) -> Expr:
    for axis in reversed(axes):
        rows = x.transpose([axis, *without(range(x.ndim), [axis])])
        empty = x.builder.full(rows.shape[1:], 0, _ADDRESS)
        loop = run_scan(x.builder, lambda _, total, row, __: [_added(*total, *row)], [empty], [rows], [], rows.shape[0])
        (x,) = loop.carries
    return x


class _Retyping(Copy):
    def __missing__(self, value: Value) -> Value:
        """A handle that is a constant is that of the empty map."""
        return Constant.full(self.type(value), 0) if value.dtype == HANDLE else super().__missing__(value)

    def type(self, value: Value) -> Type:
        dtype, shape = super().type(value)
        return Type(_ADDRESS if dtype == HANDLE else dtype, shape)

    def node(self, node: Node) -> None:
        self.builder.origin = node.origin
        op, operands, params = node.op, list(map(self.expr, node.inputs)), dict(node.params_with(self))
        if isinstance(op, ops.Control):
            results = self.builder.apply(op, operands, {**params, "graphs": tuple(map(addresses, params["graphs"]))})
        elif op in _MOVING or all(value.dtype != HANDLE for value in (*node.inputs, *node.outputs)):
            results = self.builder.apply(op, operands, params)
        elif isinstance(op, ops.External):
            results = self.builder.apply(op, operands, {**params, "dtype": self.type(node.outputs[0]).dtype})
        elif op is ops.add:
            results = [_added(*operands)]
        elif op is ops.reduce_sum:
            results = [_summed(operands[0], params["axes"])]
        elif isinstance(op, ops.Primitive) and op.decompose is unchanged:
            results = operands[:1]
        else:
            raise UnsupportedError(f"{op.name} of lists, at {node.origin}, cannot be compiled")
        self.update(zip(node.outputs, [result.value for result in results], strict=True))


def addresses(graph: Graph) -> Graph:
    """The same graph on uint64 addresses. Adding two of them becomes a call that merges their maps."""
    builder = Builder()
    copy = _Retyping(builder)
    copy.inputs(graph.inputs)
    for node in graph.nodes:
        copy.node(node)
    return builder.finish(map(copy.expr, graph.outputs))


def with_packed_lists(graph: Graph) -> Graph:
    """Each list comes in as a number of words and those words, and goes out as words; see `ArrayMap.packed`."""
    if any(value.dtype == HANDLE and value.shape for value in (*graph.inputs, *graph.outputs)):
        raise UnsupportedError("lists that are stacked, as by scan or vmap, cannot enter or leave a compiled function")
    builder = Builder()
    copy = Copy(builder)
    for value in graph.inputs:
        if value.dtype == HANDLE:
            words = builder.input(Type(INT64, (builder.input(Type(INT64)).value,)))
            copy[value] = lists.unpack(words, dtype=HANDLE).value
        else:
            copy.inputs([value])
    results = builder.inline(graph, list(map(copy.expr, graph.inputs)))
    return builder.finish([lists.pack(x) if x.dtype == HANDLE else x for x in results])
