"""Runs the guards on sizes first, and then gives sizes that they prove equal one name, so that loops over them fuse."""

from __future__ import annotations

from collections.abc import Iterator

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Type, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ops import Copy
from tracegrad.passes.effects import is_guard
from tracegrad.passes.rewrite import Rewriter, Rules


def unify_sizes(graph: Graph) -> Graph:
    """The inputs' types change too: where they differ from what is passed, a guard fails before any array is read."""
    early = dict.fromkeys(early_nodes(graph))
    builder = Rewriter(Rules())
    prologue = Copy(builder, ((x, Value(x.type)) for x in graph.inputs if not x.shape))
    for node in early:
        prologue.node(node)
    leaders = _leaders([*prologue.values()], builder.nodes)

    copy = Copy(builder)
    renamed: dict[Value, Value] = {}

    def rename(old: Value, new: Value) -> None:
        leader = leaders.get(prologue[old], prologue[old])
        copy[old] = leader if isinstance(leader, Constant) else renamed.setdefault(leader, new)

    for value in graph.inputs:
        if not value.shape:
            rename(value, prologue[value])
    copy.update({x: Value(copy.type(x)) for x in graph.inputs if x.shape})
    builder.inputs = [copy[x] if x.shape else prologue[x] for x in graph.inputs]
    for node in early:
        (value,) = node.outputs
        if not node.effect:
            copy.node(node)  # again, from the leaders, so that equal formulas merge
        rename(value, copy.get(value, prologue[value]))
    for node in graph.nodes:
        if node not in early:
            copy.node(node)
    return builder.finish(map(copy.expr, graph.outputs))


def early_nodes(graph: Graph) -> Iterator[Node]:
    """Arithmetic on the integer inputs. A guard may run early, but an error only where the call is sure to reach it."""
    known, is_reached = {x for x in graph.inputs if x.type == Type(INT64)}, True
    for node in graph.nodes:
        is_arithmetic = isinstance(node.op, ops.Elementwise) and not node.outputs[0].shape
        can_move = is_arithmetic and (is_reached or not node.effect or is_guard(node))
        if can_move and all(x in known or isinstance(x, Constant) for x in node.inputs):
            known.update(node.outputs)
            yield node
        elif node.effect and (node.op is not ops.check or is_guard(node)):
            is_reached = False


def _leaders(values: list[Value], nodes: list[Node]) -> dict[Value, Value]:
    """For each value that guards tie to others: the constant among them, or else the first of `values`."""
    groups: dict[Value, list[Value]] = {}
    for pair in (pair for node in nodes if is_guard(node) for pair in _equalities(node.inputs[1])):
        group = list(dict.fromkeys(member for value in pair for member in groups.get(value, [value])))
        groups.update(dict.fromkeys(group, group))
    rank = {value: position for position, value in reversed(list(enumerate(values)))}
    return {value: min(group, key=lambda x: rank.get(x, -1)) for value, group in groups.items()}


def _equalities(truth: Value) -> Iterator[tuple[Value, ...]]:
    """The pairs of integers that are equal if `truth` holds. A guard compares a bool as the integer 1."""
    node = truth.node
    if node and node.op is ops.equal and node.inputs[0].dtype == INT64:
        left, right = node.inputs
        if not (left.node and left.node.op is ops.convert):
            yield left, right
        elif isinstance(right, Constant) and right.data == 1:
            yield from _equalities(left.node.inputs[0])
