"""The passes between a differentiated graph and a target, in order. A pass is imported when a graph first needs it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Graph, Op
from tracegrad.loops.materialize import SHORT_AXIS
from tracegrad.passes.addresses import addresses, has_handles
from tracegrad.passes.complex import has_complex, split_complex
from tracegrad.passes.pairs import has_tables, turn_tables
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.running import DEFAULTS, CompileOptions, Transform, compiling_with, rule_name, run_pass
from tracegrad.passes.simplify import RULES, algebra, decompose, positions, simplify
from tracegrad.passes.sweep import has_control

ON, OFF, REQUIRED = "on", "off", "required"
CPU, GPU = "cpu", "gpu"

_EXACT = RULES + decompose.RULES + positions.AFTER_LOOPS


class Job(NamedTuple):
    """What the passes need to know of one compilation."""

    options: CompileOptions
    target: str
    rules: Rules
    deterministic: bool = False
    claim: Transform = lambda graph: graph
    has_nccl: Callable[[], bool] = lambda: True


class Pass(NamedTuple):
    name: str
    status: str  # unless the options say otherwise
    summary: str
    run: Callable[[Job, Graph], Graph]
    is_needed: Callable[[Graph], bool]
    target: str | None


PASSES: list[Pass] = []


def _pass(
    status: str, summary: str, when: Callable[[Graph], bool] = lambda _: True, only: str | None = None
) -> Callable[[Callable[[Job, Graph], Graph]], None]:
    return lambda run: PASSES.append(Pass(run.__name__.lstrip("_"), status, summary, run, when, only))


def _has(*wanted: Op) -> Callable[[Graph], bool]:
    return lambda graph: not graph.operations.isdisjoint(wanted)


def _has_sizes(graph: Graph) -> bool:
    return any(value.type.sizes for value in graph.inputs)


@_pass(OFF, "drops every tg.debug.check; indices are still checked", when=_has(ops.assertion))
def _remove_checks(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes.optional import remove_checks

    return remove_checks(graph)


@_pass(OFF, "replaces sigmoids by a fraction that is within 0.001 of them", when=_has(ops.sigmoid))
def _fast_sigmoid(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes.optional import fast_sigmoid

    return fast_sigmoid(graph)


@_pass(ON, "starts messages between ranks as soon as their arrays can be ready", when=_has(ops.communication.start))
def _start_early(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes.start_early import start_early

    return start_early(graph)


@_pass(ON, "hands messages between ranks to NCCL", when=_has(ops.communication.start, ops.communication.wait), only=GPU)
def _nccl(job: Job, graph: Graph) -> Graph:
    from tracegrad.nccl.claims import claimed

    return claimed(graph) if job.has_nccl() else graph


@_pass(ON, "gives one name to run-time sizes that must be equal", when=_has_sizes)
def _unify_sizes(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes.unify_sizes import unify_sizes

    return unify_sizes(graph)


@_pass(ON, "compiles apart for a last axis that is short at run time", when=_has_sizes, only=CPU)
def _short_axes(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes.short_axes import split_on_short_axis

    return split_on_short_axis(graph, range(2, SHORT_AXIS + 1))


@_pass(REQUIRED, "writes each complex value as two real ones", when=has_complex)
def _split_complex(job: Job, graph: Graph) -> Graph:
    return split_complex(graph)


@_pass(REQUIRED, "turns lists into addresses", when=has_handles, only=CPU)
def _addresses(job: Job, graph: Graph) -> Graph:
    return addresses(graph)


@_pass(ON, "hands convolutions and layers to cuDNN", only=GPU)
def _cudnn(job: Job, graph: Graph) -> Graph:
    return job.claim(graph)


@_pass(ON, "moves work out of loops, and shrinks what they store", when=has_control)
def _restructure_loops(job: Job, graph: Graph) -> Graph:
    # A product that is too thin for GEMM at each step may be wide enough over all of them, so it stays whole.
    graph = simplify(graph, Rules({**job.rules, ops.dot: [], ops.scatter_add: decompose.RULES[ops.scatter_add]}))
    if not has_control(graph):  # it had only layers or custom rules, which are inlined by now
        return graph
    from tracegrad.passes.control.driver import restructure

    return restructure(graph)


@_pass(REQUIRED, "merges equal nodes, drops dead ones, and decomposes into primitives")
def _simplify(job: Job, graph: Graph) -> Graph:
    return simplify(graph, job.rules)


@_pass(REQUIRED, "chooses an algorithm and a layout for each convolution", when=_has(*ops.CONVOLUTIONS, ops.fold))
def _lower_convolutions(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes import convolution

    rules = convolution.cpu_rules() if job.target == CPU else convolution.RULES
    return simplify(convolution.lower_convolutions(graph, rules), job.rules)


@_pass(ON, "prunes and hoists what decomposing has left in loops", when=has_control)
def _tidy_loops(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes.control.driver import tidy

    return tidy(graph)


@_pass(ON, "sorts only the ranks that are read", when=_has(ops.sort, ops.argsort))
def _narrow_sorts(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes.narrow_sorts import narrow_sorts

    return narrow_sorts(graph)


@_pass(ON, "computes a matrix product transposed if it is only used so", when=_has(ops.dot))
def _orient_products(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes.orient_products import orient_products

    return graph if (oriented := orient_products(graph)) is graph else simplify(oriented)


@_pass(ON, "reduces a table of pairs along its long axis, not its few features", when=has_tables, only=CPU)
def _turn_tables(job: Job, graph: Graph) -> Graph:
    return simplify(turn_tables(graph))


@_pass(OFF, "rounds x * y + z once")
def _multiply_add(job: Job, graph: Graph) -> Graph:
    return simplify(graph, algebra.CONTRACTION)


@_pass(REQUIRED, "rewrites scans and scatters that rely on an order of execution", only=GPU)
def _for_gpu(job: Job, graph: Graph) -> Graph:
    from tracegrad.passes.for_gpu import for_gpu

    return for_gpu(graph, job.deterministic)


def optimize(graph: Graph, options: CompileOptions = DEFAULTS) -> Graph:
    return _run(Job(options, CPU, _rules(options)), graph)


def optimize_for_gpu(
    graph: Graph,
    options: CompileOptions = DEFAULTS,
    deterministic: bool = False,
    claim: Transform = lambda graph: graph,
    has_nccl: Callable[[], bool] = lambda: True,
) -> Graph:
    """`claim` hands operations to a library, while they are still whole."""
    from tracegrad.passes.parallel_swaps import swaps_in_parallel

    rules = Rules({**_rules(options), ops.dot: [decompose.dot_as_loops_or_blas]})
    rules[ops.swap_each] = [swaps_in_parallel, *rules[ops.swap_each]]
    return _run(Job(options, GPU, rules, deterministic, claim, has_nccl), graph)


def _rules(options: CompileOptions) -> Rules:
    if options.fastmath:
        return _EXACT + algebra.FAST
    if not options.include:
        return _EXACT
    chosen = {op: [r for r in rules if rule_name(r) in options.include] for op, rules in algebra.FAST.items()}
    return _EXACT + Rules(chosen)


def _run(job: Job, graph: Graph) -> Graph:
    included = (*job.options.include, "multiply_add") if job.options.fastmath else job.options.include
    with compiling_with(job.options):
        for name, status, _, run, is_needed, target in PASSES:
            if target in (None, job.target) and (status != OFF or name in included) and is_needed(graph):
                graph = run_pass(name, partial(run, job), graph)
    return graph
