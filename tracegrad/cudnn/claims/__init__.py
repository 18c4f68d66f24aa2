"""Rewrites the operations that cuDNN takes into calls of it. This comes before anything is decomposed."""

from __future__ import annotations

from functools import partial

from tracegrad import ops
from tracegrad.cudnn.claims import convolution, labelled, softmax
from tracegrad.cudnn.claims.policy import Policy
from tracegrad.ir import Graph
from tracegrad.ops.library import Stage
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.simplify import simplify

__all__ = ["Policy", "claimed"]


def claimed(graph: Graph, policy: Policy) -> Graph:
    if policy.mode == "off":
        return graph
    nodes = list(graph.all_nodes())
    # A forward derivative needs our own kernels' residuals, so those kernels run in any case.
    labels = (node.params["label"] for node in nodes if node.op is ops.library and not policy.is_required)
    needed_anyway = {label.function for label in labels if label.stage is Stage.LINEAR}
    rules = Rules({op: [partial(convolution.claim, policy, op)] for op in ops.CONVOLUTIONS})
    rules[ops.library] = [partial(labelled.claim, policy, needed_anyway)]
    if policy.is_required:  # otherwise one fused kernel does a softmax, and what is around it too
        rules.update({op: [partial(softmax.claim, policy, op)] for op in (ops.softmax, ops.log_softmax)})
    if not any(node.op in rules for node in nodes):
        return graph
    if policy.is_required:  # first, while a softmax can still be seen in its gradient
        graph = simplify(graph, Rules({ops.add: [partial(softmax.claim_gradient, policy)]}))
    return simplify(graph, rules)
