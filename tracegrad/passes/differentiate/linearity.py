"""Reads a graph that a user wrote as a linear map: proves that it is one, and brings it to the form that transposes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import TypeAlias

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Op, Value
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ops import Builder, Expr
from tracegrad.ops.loop import Layout
from tracegrad.ops.spectral.complement import any_complement
from tracegrad.ops.spectral.functions import lyapunov
from tracegrad.ops.vanishing import vanishing_dot
from tracegrad.passes.differentiate.linearize import linearize
from tracegrad.passes.differentiate.mask_branches import mask_branches
from tracegrad.passes.differentiate.transpose import transpose


class Degree(Enum):
    """How a value depends on the chosen inputs."""

    ZERO = "is zero"
    FIXED = "does not depend on them"
    LINEAR = "is linear in them"


# A value that is none of these is described by the node where linearity was lost.
Dependence: TypeAlias = Degree | Node

# Operations that are linear in any one of these operands while the rest are fixed. Others are so in all at once.
_FACTORS: dict[Op, tuple[int, ...]] = {
    ops.multiply: (0, 1),
    ops.dot: (0, 1),
    vanishing_dot: (0, 1),
    lyapunov: (0,),
    any_complement: (0,),
    ops.correlate: (0, 1),
    **dict.fromkeys(ops.CONVOLUTIONS, (0, 1)),
    **dict.fromkeys((ops.csr_dot, ops.csc_dot, ops.sampled_dot), (2, 3)),
    ops.divide: (0,),
    ops.recurrence: (1,),
    ops.linalg.cholesky_derivatives.pushforward: (1,),
    ops.linalg.cholesky_derivatives.pullback: (1,),
    ops.linalg.factored.solve: (1,),
    ops.linalg.triangular.triangular_solve: (1,),
    ops.copy: (0,),
    ops.grad_clip: (0,),
    ops.clip_cotangent: (0,),
}


def dependences(graph: Graph, inputs: Sequence[Dependence]) -> list[Dependence]:
    """How each output depends on the inputs that are `LINEAR`."""
    known = dict(zip(graph.inputs, inputs, strict=True))

    def of(value: Value) -> Dependence:
        if isinstance(value, Constant):
            return Degree.FIXED if value.data.any() else Degree.ZERO
        return known[value]

    for node in graph.nodes:
        operands = [of(value) for value in node.inputs]
        results = _results(node, operands)
        is_ordered_op = node.op is ops.foreign and node.params["ordered"]
        if (is_ordered_op or node.op in (ops.host_call, ops.print_line, ops.assertion)) and Degree.LINEAR in operands:
            return [node] * len(graph.outputs)  # it has to see the real values
        known.update(zip(node.outputs, results, strict=True))
    return [of(value) for value in graph.outputs]


def _sum(terms: Iterable[Dependence], node: Node) -> Dependence:
    nonzero = list(dict.fromkeys(term for term in terms if term is not Degree.ZERO))
    if len(nonzero) > 1:
        return next((term for term in nonzero if isinstance(term, Node)), node)
    return nonzero[0] if nonzero else Degree.ZERO


def _results(node: Node, operands: list[Dependence]) -> list[Dependence]:
    if node.op is ops.scan:
        return _scan_results(node, operands)
    if node.op is ops.cond and not isinstance(operands[0], Node):
        branches = [dependences(graph, operands[1:]) for graph in node.graphs]
        return [_sum(options, node) for options in zip(*branches, strict=True)]
    if node.op is ops.custom and node.params["rule"].linear:
        fixed = operands[: -node.params["rule"].linear]
        result = _sum(operands[len(fixed) :], node) if all(map(is_fixed, fixed)) else node
        return [result] * len(node.outputs)
    if node.op is ops.communication.wait:
        return [Degree.ZERO, operands[1], Degree.FIXED]
    if isinstance(node.op, ops.Control) and node.op is not ops.cond:
        return dependences(node.graphs[0], operands)
    return [_result(node, operands)] * len(node.outputs)


def _result(node: Node, operands: list[Dependence]) -> Dependence:
    if lost := [operand for operand in operands if isinstance(operand, Node)]:
        return lost[0]
    moving = [position for position, operand in enumerate(operands) if operand is Degree.LINEAR]
    assert isinstance(node.op, ops.Primitive)
    if node.op in _FACTORS:
        if not moving:
            return Degree.ZERO if any(operands[i] is Degree.ZERO for i in _FACTORS[node.op]) else Degree.FIXED
        return Degree.LINEAR if len(moving) == 1 and moving[0] in _FACTORS[node.op] else node
    terms = [operand for operand, x in zip(operands, node.inputs, strict=True) if is_differentiable(x.dtype)]
    if node.op.transpose and all(is_differentiable(value.dtype) for value in node.outputs):
        return _sum(terms or operands, node)
    return node if moving else Degree.FIXED


def _scan_results(node: Node, operands: list[Dependence]) -> list[Dependence]:
    loop = Layout(**node.params)
    state = operands[: loop.carries]
    while True:
        carries, ys, stop = loop.outputs(dependences(loop.body, [*state, *operands[loop.carries :]]))
        merged = [_sum(pair, node) for pair in zip(state, carries, strict=True)]
        if merged == state:
            break
        state = merged
    if lost := [flag for flag in stop if isinstance(flag, Node)]:
        return [lost[0]] * len(node.outputs)
    return [*[Degree.FIXED] * loop.stops, *state, *ys]


def is_fixed(dependence: Dependence) -> bool:
    return dependence in (Degree.ZERO, Degree.FIXED)


def why_not_linear(found: Iterable[Dependence]) -> str | None:
    """The reason, in words, why values with these dependences are not all linear; or None if they are."""
    for dependence in found:
        if isinstance(dependence, Node):
            return f"see {dependence.op.name} at {dependence.origin}"
        if dependence is Degree.FIXED:
            return "a result does not depend on them, and is not zero"
    return None


def degrees(linear: Iterable[bool]) -> list[Degree]:
    return [Degree.LINEAR if on else Degree.FIXED for on in linear]


def apply_linear(builder: Builder, graph: Graph, inputs: Sequence[Expr], linear: Sequence[bool]) -> list[Expr]:
    """Inlines a graph whose outputs are each fixed or linear in the marked inputs, as its own derivative at zero.

    That parts loops which mix the two kinds, and leaves zeros out. Gives the outputs at zero, then their linear parts.
    """
    part = linearize(mask_branches(graph), linear, by_rules=False)
    values = builder.inline(part.primal, [x.full_like(0) if on else x for x, on in zip(inputs, linear, strict=True)])
    count, directions = len(graph.outputs), [x for x, on in zip(inputs, linear, strict=True) if on]
    return [*values[:count], *builder.inline(part.linear, [*values[count:], *directions])]


def transposed(graph: Graph, count: int) -> Graph | None:
    """The transpose of a graph in its last `count` inputs; or None if it cannot be shown to be linear in them."""
    linear = [False] * (len(graph.inputs) - count) + [True] * count
    if why_not_linear(dependences(graph, degrees(linear))):
        return None
    builder = Builder()
    outputs = apply_linear(builder, graph, builder.inputs_like(graph.inputs), linear)
    return transpose(builder.finish(outputs[len(graph.outputs) :]), linear)
