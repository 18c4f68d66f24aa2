"""A carry that adds up `view(v)` adds up `v` instead, and the view is taken once, after the loop.

That is less work where the view pads or broadcasts, and it uncovers the products and scatters behind a transpose.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import cast

from tracegrad import ops
from tracegrad.ir import Graph, Node, Value
from tracegrad.passes.control.scatters import is_sparse
from tracegrad.passes.control.scopes import Loop, Scan, made_by
from tracegrad.passes.control.sums import Sums, Term, add_afterwards, keep_only
from tracegrad.passes.differentiate.totals import is_zero
from tracegrad.passes.sweep import Patch, innermost_first

_LINEAR_VIEWS = (ops.pad, ops.broadcast, ops.transpose, ops.reshape)


def accumulate_before_views(graph: Graph) -> Graph:
    return innermost_first(graph, _split)


def _fixed_view(value: Value, scan: Scan, sums: Sums) -> Node | None:
    node = made_by(value, *_LINEAR_VIEWS)
    is_fixed = node and all(size in scan.consts for size in (*node.sizes, *node.inputs[0].type.sizes))
    return node if is_fixed and sums.is_private(value) else None


def _has_free_order(term: Term, scan: Scan, sums: Sums) -> bool:
    """Whether a product or a scatter lies behind the term. These are sums whose order was never promised."""
    if view := _fixed_view(term.value, scan, sums):
        return any(_has_free_order(inner, scan, sums) for inner in sums.terms(view.inputs[0]))
    return is_sparse(term, sums) or (sums.is_private(term.value) and bool(made_by(term.value, ops.dot)))


def _are_apart(first: Node, second: Node) -> bool:
    if not all(node.op is ops.pad and not node.sizes and not node.inputs[0].type.sizes for node in (first, second)):
        return False

    def extents(pad: Node) -> list[list[int]]:
        counts = cast(tuple[int, ...], pad.inputs[0].shape)
        windows = zip(pad.params["starts"], pad.params["steps"], counts, strict=True)
        return [sorted([start, start + step * (count - 1)]) for start, step, count in windows]

    return any(a[1] < b[0] or b[1] < a[0] for a, b in zip(extents(first), extents(second), strict=True))


def _views_to_split(carry: Value, terms: Sequence[Term], scan: Scan, sums: Sums) -> dict[Term, Node]:
    views = {term: view for term in terms if (view := _fixed_view(term.value, scan, sums))}
    if views and any(_has_free_order(term, scan, sums) for term in terms):
        return views
    # Otherwise no bit may change: each element must get the same terms as before, in the same order, from zero.
    is_exact = len(views) == len(terms) and all(_are_apart(*pair) for pair in combinations(views.values(), 2))
    pays = any(view.op is not ops.reshape or made_by(view.inputs[0], *_LINEAR_VIEWS) for view in views.values())
    return views if is_exact and pays and is_zero(scan.operand[carry]) else {}


def _split(node: Node, patch: Patch) -> bool:
    if node.op is not ops.scan:
        return False
    scan = Scan(node)
    sums = Sums(scan.body)
    accumulators = sums.accumulators(scan)
    split = {x: views for x, terms in accumulators.items() if (views := _views_to_split(x, terms, scan, sums))}
    if not split:
        return False
    loop, outside = Loop(scan, patch), scan.outside(patch)
    loop.copy(scan.body.nodes)
    smaller = {}
    for carry, views in split.items():
        keep_only(loop, carry, [term for term in accumulators[carry] if term not in views])
        for term, view in views.items():
            (source,) = view.inputs
            smaller[view] = loop.carry(patch.builder.full(outside.type(source).shape, 0, source.dtype).value)
            loop.next[smaller[view].value] = Term(source, term.negated).onto(smaller[view], loop.inside).value
    loop.close()
    for carry, views in split.items():
        parts = [patch.builder.apply(v.op, [loop.after(smaller[v])], v.params_with(outside))[0] for v in views.values()]
        add_afterwards(loop, carry, parts)
    return True
