"""Turns the short last axis of a table of pairs outwards, as in `((x[:, None] - y) ** 2).sum(-1)` with a few features.

Such a table is a formula of small arrays, and is only ever reduced. So it has no layout of its own to keep, and vectors
can run along its long axis: they are then full, and a sum over the features needs no shuffles.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Op, Shape, Value
from tracegrad.ir.graph import Params, estimated_count
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rewriter, Rules

_FEATURES = range(2, 33)  # their sum is plain, so that of more would be less accurate than NumPy's
_LONG = 16
_REPEATS = 8  # of an operand, so that turning it costs little


def _is_table(shape: Shape) -> bool:
    if len(shape) < 3 or not isinstance(shape[-1], int) or shape[-1] not in _FEATURES:
        return False
    return estimated_count(shape[-2:-1]) >= _LONG and estimated_count(shape[:-2]) >= _REPEATS


def has_tables(graph: Graph) -> bool:
    return any(node.op is ops.broadcast and _is_table(node.params["shape"]) for node in graph.all_nodes())


def _swapped(x: Expr) -> Expr:
    return x.move_axis(x.ndim - 1, x.ndim - 2)


class _Turner(Rewriter):
    """Builds each such formula both ways. What no reader wants is dropped at the end."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._turned: dict[Value, Expr] = {}

    def _turned_form(self, value: Value) -> Expr | None:
        x = Expr(self, value)
        if isinstance(value, Constant) and x.uniform is not None:
            return self.full((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.uniform, x.dtype)
        if x.made_by(ops.broadcast):
            axes = x.params["axes"]
            return (
                _swapped(x) if x.ndim - 1 in axes or estimated_count([x.shape[i] for i in axes]) >= _REPEATS else None
            )
        return self._turned.get(value)

    def emit(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        is_plain = isinstance(op, ops.Elementwise | ops.Reduction) and not op.effect(params)
        turned = [*map(self._turned_form, inputs)] if is_plain and _is_table(inputs[0].shape) else [None]
        operands = [x for x in turned if x is not None]
        if len(operands) < len(turned):
            return super().emit(op, inputs, params)
        if isinstance(op, ops.Reduction):
            return [self._reduced(op, operands[0], params["axes"]).value]
        (result,), (other,) = (super(_Turner, self).emit(op, x, params) for x in (inputs, [x.value for x in operands]))
        self._turned[result] = Expr(self, other)
        return [result]

    def _reduced(self, op: Op, turned: Expr, axes: Sequence[int]) -> Expr:
        last = turned.ndim - 1
        moved = sorted({last: last - 1, last - 1: last}.get(axis, axis) for axis in axes)
        result = Expr(self, *super().emit(op, [turned.value], {"axes": tuple(moved)}))
        return _swapped(result) if max(axes) < last - 1 else result


def turn_tables(graph: Graph) -> Graph:
    return _Turner(Rules()).rebuild(graph)
