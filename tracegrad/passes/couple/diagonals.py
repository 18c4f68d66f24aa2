"""Arithmetic on `np.diag(f(w))`, as arithmetic on `f(w)`."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Node
from tracegrad.ir.dtypes import is_inexact
from tracegrad.ops import Builder, Expr
from tracegrad.ops.linalg.factored import inverse
from tracegrad.ops.linalg.matrices import diagonal, over_matrices
from tracegrad.passes.couple.axes import is_uniform
from tracegrad.passes.couple.terms import Role, Track


def combined(builder: Builder, node: Node, tracks: Sequence[Track | None]) -> Track | None:
    """The track of a result that is a diagonal matrix again."""
    op, out, first = node.op, node.outputs[0], next(filter(None, tracks))
    if not is_inexact(out.dtype):
        return None
    if not all(track.role is Role.DIAGONAL and track.pairs_with(first) for track in filter(None, tracks)):
        return None

    sides = len(out.shape) - 2, len(out.shape) - 1

    def part(position: int) -> Expr:
        if track := tracks[position]:
            return Expr(builder, track.parts[0]).astype(out.dtype)
        return Expr(builder, node.inputs[position])

    def is_scalar(position: int) -> bool:
        return not tracks[position] and all(is_uniform(node.inputs[position], axis) for axis in sides)

    def shift(position: int) -> Expr:
        """Only a multiple of the identity can be added without telling equal values apart."""
        x = part(position)
        if tracks[position]:
            return x
        trace = over_matrices(diagonal(x).sum(sides[:1]), out.shape)
        return trace / builder.size(out.shape[-1]).astype(x.dtype).broadcast_to(out.shape)

    is_transpose = op is ops.transpose and node.params["order"] == (*range(sides[0]), *sides[::-1])
    if is_transpose or op in (ops.convert, ops.copy):
        return first
    if op in (ops.add, ops.subtract):
        values = op(shift(0), shift(1))
    elif op in (ops.negative, ops.absolute, ops.sqrt) or (op is ops.integer_power and node.params["exponent"] > 0):
        values = op(Expr(builder, first.parts[0]).astype(node.inputs[0].dtype), **node.params)
    elif op is inverse and tracks[0]:
        values = 1 / part(0)
    elif (op is ops.dot and all(tracks)) or (op is ops.multiply and all(tracks[i] or is_scalar(i) for i in (0, 1))):
        values = part(0) * part(1)
    elif op in (ops.divide, ops.power) and is_scalar(1):
        values = op(part(0), part(1))
    else:
        return None
    return first._replace(parts=(values.value,))
