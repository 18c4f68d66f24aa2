"""Adds a few elements to a carry in place, so that the gradient of reading `x[i]` does not cost all of `x` a step.

`total + scatter_add(...)` becomes `scatter_onto(total, ...)`. Where the scatter lies in a branch or an inner loop, the
total is handed in, and the same is done there.
"""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Graph, Node, Value
from tracegrad.ops import Expr
from tracegrad.ops.updates import window_indices
from tracegrad.passes.control.scopes import Scan
from tracegrad.passes.control.sums import Sums, Term, add_up
from tracegrad.passes.differentiate.totals import is_zero
from tracegrad.passes.sweep import Patch, map_nested


def scatter_in_place(graph: Graph) -> Graph:
    return map_nested(graph, lambda nested: scatter_in_place(_thread_totals(nested)))


def is_sparse(term: Term, sums: Sums) -> bool:
    """Whether the term, or a part of it, can be added without touching every element."""
    value, node = term.value, term.value.node
    if node is None or not sums.is_private(value):
        return False
    if node.op is ops.cond:
        return any(_has_sparse_term(graph.outputs[node.outputs.index(value)], Sums(graph)) for graph in node.graphs)
    if node.op is ops.scan and not term.negated:
        scan = Scan(node)
        inner = Sums(scan.body)
        carries = (carry for carry in inner.accumulators(scan) if scan.final[carry] is value)
        return any(is_zero(scan.operand[carry]) and _has_sparse_term(scan.next[carry], inner) for carry in carries)
    return node.op is ops.scatter_add or (node.op is ops.pad and bool(_moving_axes(node)))


def _has_sparse_term(total: Value, sums: Sums) -> bool:
    return any(is_sparse(term, sums) for term in sums.terms(total))


def _moving_axes(pad: Node) -> list[int]:
    return [axis for axis, start in enumerate(pad.params["starts"]) if isinstance(start, Value)]


def _thread_totals(graph: Graph) -> Graph:
    """Where an output is an input plus some terms, passes that input through the nodes that make the sparse ones."""
    sums, patch = Sums(graph), Patch(graph)
    totals: dict[Value, Expr] = {}  # by output
    dense: dict[Value, list[Term]] = {}
    sparse: dict[Node, list[tuple[Value, Term]]] = {}
    for output in graph.outputs:
        terms = sums.terms(output)
        base = next((term for term in terms if term.value in graph.inputs and not term.negated), None)
        if base and (found := [term for term in terms if is_sparse(term, sums)]):
            terms.remove(base)
            totals[output], dense[output] = patch.expr(base.value), [term for term in terms if term not in found]
            for term in found:
                assert term.value.node
                sparse.setdefault(term.value.node, []).append((output, term))
    if not totals:
        return graph
    for node in graph.nodes:
        patch.builder.origin = node.origin
        if node not in sparse:
            patch.node(node)
            continue
        # A node takes each total once, so any further result of it for the same one is added in the ordinary way.
        chosen = dict(sparse[node])
        for output, term in sparse[node]:
            dense[output] += [term] if term != chosen[output] else []
        results = _add_onto(node, {term: totals[output] for output, term in chosen.items()}, patch)
        patch.replace(node.outputs, results)
        totals.update((output, patch.expr(term.value)) for output, term in chosen.items())
    patch.replace(totals, [add_up(total, dense[output], patch) for output, total in totals.items()])
    return patch.finish()


def _add_onto(node: Node, totals: dict[Term, Expr], patch: Patch) -> list[Expr]:
    """The node's results, with each of these terms added to its total."""
    operands, params = [patch.expr(value) for value in node.inputs], node.params_with(patch)
    if node.op is ops.cond:
        positions = {node.outputs.index(term.value): term.negated for term in totals}
        graphs = tuple(_adding_to_inputs(graph, positions) for graph in node.graphs)
        return patch.builder.apply(ops.cond, [*operands, *totals.values()], {"graphs": graphs})
    if node.op is ops.scan:
        finals = list(Scan(node).final.values())
        for term, total in totals.items():
            operands[finals.index(term.value)] = total
        return patch.builder.apply(ops.scan, operands, params)
    ((term, total),), (updates, *indices) = totals.items(), operands
    if node.op is ops.pad:
        indices = window_indices(patch.builder, params["shape"], updates.shape, params["starts"], params["steps"])
    return [ops.scatter_onto(total, -updates if term.negated else updates, *indices)]


def _adding_to_inputs(graph: Graph, negated: dict[int, bool]) -> Graph:
    """With one more input for each of these outputs, to which that output is added."""
    patch, outputs = Patch(graph), list(graph.outputs)
    builder = patch.builder
    for position, is_negated in negated.items():
        total = builder.input(outputs[position].type)
        outputs[position] = add_up(total, [Term(outputs[position], is_negated)], patch).value
    return Graph([*graph.inputs, *builder.inputs], [*graph.nodes, *builder.nodes], outputs)
