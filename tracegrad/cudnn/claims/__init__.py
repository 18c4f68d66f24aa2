"""Rewrites the operations that cuDNN takes into calls of it. This comes before anything is decomposed."""

from __future__ import annotations

from functools import partial

from tracegrad import ops
from tracegrad.cudnn.claims import convolution, labelled, softmax
from tracegrad.cudnn.claims.policy import Policy
from tracegrad.ir import Graph
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.simplify import simplify

__all__ = ["Policy", "claimed"]


def claimed(graph: Graph, policy: Policy) -> Graph:
    rules = Rules({op: [partial(convolution.claim, policy, op)] for op in ops.CONVOLUTIONS})
    rules[ops.library] = [partial(labelled.claim, policy)]
    if policy.is_required:  # one fused kernel does a softmax, and what is around it too
        rules.update({op: [partial(softmax.claim, policy, op)] for op in (ops.softmax, ops.log_softmax)})
    if policy.mode == "off" or not _has_any(graph, rules):
        return graph
    if policy.is_required:  # first, while a softmax can still be seen in its gradient
        graph = simplify(graph, Rules({ops.add: [partial(softmax.claim_gradient, policy)]}))
    return simplify(graph, rules)


def _has_any(graph: Graph, rules: Rules) -> bool:
    return any(node.op in rules or any(_has_any(inner, rules) for inner in node.graphs) for node in graph.nodes)
