"""Keeps NaN and infinity in the unselected branch of a `where` out of derivatives.

An unselected lane gets a cotangent of zero, which an infinite or NaN slope turns into NaN. So we find the lanes of each
value that any output needs, and where such a NaN would leave them, the operand `x` is replaced by a guard,
`select(needed, x, stop_gradient(x))`. Its derivative selects the NaN away, at every order, and its value is just `x`.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Graph, Node
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ops import Linearized
from tracegrad.ops.spectral.factorisation import Factorisation
from tracegrad.passes.differentiate.linearize import linearize


def mask_branches(graph: Graph, differentiated: Sequence[bool] | None = None) -> Graph:
    """The same function, guarded. Outputs that are not `differentiated` need no lanes, and keep their derivatives."""
    if not any(map(_is_concerned, graph.all_nodes())):
        return graph
    from tracegrad.passes.couple import couple
    from tracegrad.passes.differentiate.branch_guards import with_guards
    from tracegrad.passes.differentiate.mask_overwritten import mask_overwritten

    graph = mask_overwritten(couple(graph, _by_first_input))
    if not any(node.op is ops.select or isinstance(node.op, ops.Control) for node in graph.nodes):
        return graph
    return with_guards(graph, [True] * len(graph.outputs) if differentiated is None else differentiated, mask_branches)


def _is_concerned(node: Node) -> bool:
    chooses = node.op in (ops.select, ops.update, ops.scatter) and is_differentiable(node.outputs[0].dtype)
    return chooses or isinstance(node.op, Factorisation)


def _by_first_input(graph: Graph) -> Linearized:
    return linearize(mask_branches(graph), [value is graph.inputs[0] for value in graph.inputs])
