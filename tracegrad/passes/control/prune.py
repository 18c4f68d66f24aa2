"""Narrows loops and branches to the operands and results that they need, and inlines those that decide nothing."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Value
from tracegrad.ops import Expr
from tracegrad.passes.control.liveness import live_in_loop
from tracegrad.passes.control.scopes import (
    Loop,
    Scan,
    close_branches,
    has_free_rows,
    is_free_inside,
    is_worth_stacking,
    open_branch,
    used_values,
)
from tracegrad.passes.sweep import Patch, outermost_first


def prune(graph: Graph) -> Graph:
    """One round. What it does may give the next one more to do."""
    return outermost_first(graph, _prune)


def _prune(node: Node, patch: Patch) -> bool:
    if node.op is ops.scan:
        scan = Scan(node)
        return _inline_short_loop(scan, patch) or _narrow_loop(scan, patch)
    return node.op is ops.cond and (_inline_known_branch(node, patch) or _narrow_branches(node, patch))


def _inline_short_loop(scan: Scan, patch: Patch) -> bool:
    (length,), builder = scan.node.params_with(patch)["shape"], patch.builder
    if length not in (0, 1):
        return False
    patch.replace(scan.count, [builder.size(length)] * len(scan.count))
    shapes = [patch.type(result).shape for result in scan.ys]
    carries, xs, consts = scan.layout.inputs([patch.expr(operand) for operand in scan.node.inputs])
    if length == 0:
        ys = [builder.full(shape, 0, result.dtype) for shape, result in zip(shapes, scan.ys, strict=True)]
    else:
        rows = [x.reshape(x.shape[1:]) for x in xs]
        carries, ys, _ = scan.layout.outputs(builder.inline(scan.body, [*carries, *rows, *consts]))
    patch.replace(scan.final.values(), carries)
    patch.replace(scan.ys, map(Expr.reshape, ys, shapes))
    return True


def _inline_known_branch(node: Node, patch: Patch) -> bool:
    index, *operands = map(patch.expr, node.inputs)
    if index.uniform is None:
        return False
    chosen = node.graphs[min(max(int(index.uniform), 0), len(node.graphs) - 1)]
    patch.replace(node.outputs, patch.builder.inline(chosen, operands))
    return True


def _repeats(items: Sequence[object]) -> bool:
    return len(set(items)) < len(items)


def _has_unused(inputs: Sequence[Value], *graphs: Graph) -> bool:
    """Whether some of the first graph's `inputs` are used by none of the graphs, which have inputs alike."""
    used = set()
    for graph in graphs:
        values = used_values(graph).union(*(value.type.sizes for value in graph.inputs))
        used |= {first for first, own in zip(graphs[0].inputs, graph.inputs, strict=True) if own in values}
    return not used.issuperset(inputs)


def _never_changes(carry: Value, scan: Scan) -> bool:
    following = scan.next[carry]
    outside = scan.operand[following] if following in scan.consts else following
    return following is carry or outside is scan.operand[carry]


def _narrow_loop(scan: Scan, patch: Patch) -> bool:
    used = set(filter(patch.is_used, scan.node.outputs))
    live = live_in_loop(scan, used)
    frozen = [carry for carry in scan.carries if carry not in live or _never_changes(carry, scan)]
    _, xs, consts = scan.layout.inputs(scan.node.inputs)
    if not (
        frozen
        or any(result not in used or not is_worth_stacking(y, scan) for result, y in scan.ys.items())
        or any(map(_repeats, (xs, consts, list(scan.ys.values()))))
        or any(map(has_free_rows, xs))
        or any(map(is_free_inside, consts))
        or _has_unused([*scan.xs, *scan.consts], scan.body)
    ):
        return False
    loop = Loop(scan, patch, frozen)
    loop.copy(scan.body.nodes)
    loop.close()
    return True


def _narrow_branches(node: Node, patch: Patch) -> bool:
    (index, *operands), graphs = node.inputs, node.graphs
    outside = {x: operand for graph in graphs for x, operand in zip(graph.inputs, operands, strict=True)}
    # What each branch gives for a result, named as it is outside wherever it has such a name.
    choices = {
        result: tuple(outside.get(graph.outputs[i], graph.outputs[i]) for graph in graphs)
        for i, result in enumerate(node.outputs)
        if patch.is_used(result)
    }
    is_barrier = len(graphs) == 1
    known = {
        result: first
        for result, (first, *others) in choices.items()
        if not is_barrier and all(x is first for x in others) and (first in operands or isinstance(first, Constant))
    }
    computed = {choice: node.outputs.index(result) for result, choice in choices.items() if result not in known}
    if not (
        len(computed) < len(node.outputs)
        or _repeats(operands)
        or any(map(is_free_inside, operands))
        or _has_unused(graphs[0].inputs, *graphs)
    ):
        return False
    scopes = [open_branch(patch.builder, graph, [patch[x] for x in operands]) for graph in graphs]
    outputs = [[s.inside[graph.outputs[i]] for i in computed.values()] for s, graph in zip(scopes, graphs, strict=True)]
    results = dict(zip(computed, close_branches(patch.expr(index), scopes, outputs), strict=True))
    patch.replace(choices, [patch.expr(known[x]) if x in known else results[choice] for x, choice in choices.items()])
    return True
