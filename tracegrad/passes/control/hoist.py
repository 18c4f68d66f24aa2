"""Computes once, before a loop, what is the same at every step. Nothing is taken out of a branch, which stays lazy."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Constant, Effect, Graph, Node, Value
from tracegrad.ops.loop import ENDLESS
from tracegrad.passes.control.scopes import Loop, Scan
from tracegrad.passes.effects import is_guard
from tracegrad.passes.sweep import Patch, innermost_first


def hoist(graph: Graph) -> Graph:
    return innermost_first(graph, _hoist)


def may_not_end(node: Node) -> bool:
    """Whether it is or holds a loop with no fixed bound, or a user's code, which may also raise."""
    if not isinstance(node.op, ops.Control):
        return node.op.runs_user_code
    if node.op is ops.scan and node.params["stops"] and (node.sizes or node.params["shape"] == (ENDLESS,)):
        return True
    return any(may_not_end(inner) for graph in node.graphs for inner in graph.nodes)


def _invariant_nodes(scan: Scan) -> list[Node]:
    """Those that can run before the loop. One that may fail or not end must be certain to be reached."""
    invariant, nodes, is_reached = set(scan.consts), [], scan.surely_runs
    is_guarded = False  # by a guard that stays, and that run-time sizes after it may rely on
    for node in scan.body.nodes:
        is_risky = bool(node.effect) or may_not_end(node)
        can_move = not is_risky or (is_reached and node.effect is not Effect.ORDERED)
        can_move &= not (is_guarded and any(value.type.sizes for value in (*node.inputs, *node.outputs)))
        if can_move and all(value in invariant or isinstance(value, Constant) for value in node.uses):
            invariant.update(node.outputs)
            nodes.append(node)
        elif is_risky:
            is_reached, is_guarded = False, is_guarded or is_guard(node)
    return nodes


def _hoist(node: Node, patch: Patch) -> bool:
    if node.op is not ops.scan:
        return False
    scan = Scan(node)
    invariant = _invariant_nodes(scan)
    # Views cost nothing where they are read, and a copy outside. A size, though, must have one name on both sides.
    sizes: set[Value] = {size for inner in scan.body.nodes for x in inner.outputs for size in x.type.sizes}
    moved = {inner for inner in invariant if inner.op not in (*ops.VIEWS, ops.iota) or inner.outputs[0] in sizes}
    if not moved:
        return False
    loop, outside = Loop(scan, patch), scan.outside(patch)
    for inner in invariant:
        outside.node(inner)
    patch.builder.origin = node.origin
    for inner in scan.body.nodes:
        if inner in moved:
            loop.inside.update((value, loop.fixed(outside[value]).value) for value in inner.outputs)
        else:
            loop.inside.node(inner)
    loop.close()
    return True
