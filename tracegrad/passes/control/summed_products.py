"""A carry that adds up `dot(a, b)`, as a weight's gradient does, becomes one deep product after the loop."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Dim, Graph, Node, Value
from tracegrad.ir.dtypes import is_float
from tracegrad.ops import Expr, swap_last
from tracegrad.passes.control.memory import byte_count, element_count, is_affordable
from tracegrad.passes.control.scopes import Loop, Scan, made_by, stored_form
from tracegrad.passes.control.sums import Sums, Term, add_afterwards, keep_only
from tracegrad.passes.sweep import Patch, innermost_first

_FITS_IN_REGISTERS = 16  # elements
_DEEP_ENOUGH = 4  # operands of this many times the result's size make a good product as they are


def defer_summed_products(graph: Graph) -> Graph:
    return innermost_first(graph, _defer)


def _untransposed(value: Value) -> Value | None:
    """The value that this one is the matrix transpose of."""
    node, rank = made_by(value, ops.transpose), len(value.shape)
    return node.inputs[0] if node and node.params["order"] == (*range(rank - 2), rank - 1, rank - 2) else None


def _deferred(scan: Scan, accumulators: dict[Value, list[Term]], sums: Sums) -> dict[Term, Node]:
    products: dict[Term, Node] = {}
    stacked: list[Value] = []
    for term in (term for terms in accumulators.values() for term in terms):
        node = made_by(term.value, ops.dot)
        if not (node and sums.is_private(term.value) and is_float(term.value.dtype)):
            continue
        a, b = node.inputs
        operands = [stored_form(_untransposed(a) or a), stored_form(b)]
        pays = element_count(term.value) > _FITS_IN_REGISTERS
        pays &= byte_count(node.inputs) <= _DEEP_ENOUGH * byte_count([term.value])
        if pays and scan.can_stack(a) and scan.can_stack(b) and is_affordable(scan, [*stacked, *operands]):
            products[term] = node
            stacked += operands
    return products


def _depth_first(a: Expr) -> Expr:
    """The transpose of a left operand. Stacked, its depth lies next to the steps, and the two merge with no copy."""
    *batch, m, k = a.shape
    if source := _untransposed(a.value):
        return Expr(a.builder, source)
    return a.reshape((*batch, k, m)) if 1 in (m, k) else swap_last(a)


def _steps_into_depth(stack: Expr, depth: Dim) -> Expr:
    _, *batch, _, n = stack.shape
    moved = stack.transpose([*range(1, len(batch) + 1), 0, stack.ndim - 2, stack.ndim - 1])
    return moved.reshape((*batch, depth, n))


def _defer(node: Node, patch: Patch) -> bool:
    if node.op is not ops.scan:
        return False
    scan = Scan(node)
    sums = Sums(scan.body)
    accumulators = sums.accumulators(scan)
    if not (products := _deferred(scan, accumulators, sums)):
        return False
    loop = Loop(scan, patch)
    loop.copy(scan.body.nodes)
    changed = {carry: terms for carry, terms in accumulators.items() if not products.keys().isdisjoint(terms)}
    for carry, terms in changed.items():
        keep_only(loop, carry, [term for term in terms if term not in products])
    operands = {
        term: (_depth_first(loop.inside.expr(dot.inputs[0])).value, loop.inside[dot.inputs[1]])
        for term, dot in products.items()
    }
    loop.close(stack=[value for pair in operands.values() for value in pair])

    def whole_product(term: Term) -> Expr:
        patch.builder.origin = products[term].origin
        a, b = map(loop.stacked, operands[term])
        depth = ops.element_count(patch.builder, [loop.steps, b.shape[-2]])
        product = ops.dot(swap_last(_steps_into_depth(a, depth)), _steps_into_depth(b, depth))
        return -product if term.negated else product

    for carry, terms in changed.items():
        add_afterwards(loop, carry, [whole_product(term) for term in terms if term in products])
    return True
