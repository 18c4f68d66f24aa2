"""The passes between a differentiated graph and a target."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad import ops
from tracegrad.ir import Graph
from tracegrad.loops.materialize import SHORT_AXIS
from tracegrad.passes import algebra, control, convolution, decompose
from tracegrad.passes.addresses import addresses, has_handles
from tracegrad.passes.complex import split_complex
from tracegrad.passes.narrow_sorts import narrow_sorts
from tracegrad.passes.orient_products import orient_products
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.short_axes import split_on_short_axis
from tracegrad.passes.simplify import RULES, simplify
from tracegrad.passes.unify_sizes import unify_sizes

_EXACT = RULES + decompose.RULES
_FAST = _EXACT + algebra.FAST


def optimize(graph: Graph, fastmath: bool) -> Graph:
    if any(value.type.sizes for value in graph.inputs):
        graph = split_on_short_axis(unify_sizes(graph), range(2, SHORT_AXIS + 1))
    graph = split_complex(graph)
    graph = addresses(graph) if has_handles(graph) else graph
    return _optimize(graph, _FAST if fastmath else _EXACT, convolution.CPU_RULES, fastmath)


def optimize_for_gpu(
    graph: Graph, fastmath: bool, deterministic: bool, claim: Callable[[Graph], Graph] = lambda graph: graph
) -> Graph:
    """`claim` hands operations to a library, while they are still whole."""
    from tracegrad.passes.for_gpu import for_gpu
    from tracegrad.passes.parallel_swaps import swaps_in_parallel

    if any(value.type.sizes for value in graph.inputs):
        graph = unify_sizes(graph)
    rules = Rules({**(_FAST if fastmath else _EXACT), ops.dot: [decompose.dot_as_loops_or_blas]})
    rules[ops.swap_each] = [swaps_in_parallel, *rules[ops.swap_each]]
    return for_gpu(_optimize(claim(split_complex(graph)), rules, convolution.RULES, fastmath), deterministic)


def _optimize(graph: Graph, rules: Rules, convolutions: Rules, fastmath: bool) -> Graph:
    if control.has_control(graph):
        # A product that is too thin for GEMM at each step may be wide enough over all of them, so it stays whole.
        graph = control.restructure(simplify(graph, Rules({**rules, ops.dot: []})))
    graph = simplify(graph, rules)
    if (lowered := convolution.lower_convolutions(graph, convolutions)) is not graph:
        graph = simplify(lowered, rules)
    graph = narrow_sorts(control.tidy(graph))
    if (oriented := orient_products(graph)) is not graph:
        graph = simplify(oriented)
    return simplify(graph, algebra.CONTRACTION) if fastmath else graph
