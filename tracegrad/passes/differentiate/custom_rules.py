"""Makes the rules of `custom` nodes out of the graphs of users' derivative rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple, NoReturn

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Graph
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ops import Builder, CustomRule, Expr
from tracegrad.ops.nested import active_outputs, gives_ordered_results, missing_sizes, nested_graph, without_effects
from tracegrad.passes.differentiate.linearity import (
    Degree,
    apply_linear,
    degrees,
    dependences,
    is_fixed,
    why_not_linear,
)
from tracegrad.passes.differentiate.linearize import linearize
from tracegrad.passes.differentiate.mask_branches import mask_branches
from tracegrad.passes.stabilize import stabilize


def jvp_inputs(body: Graph, active: Sequence[bool]) -> tuple[Builder, list[Expr], list[Expr | None]]:
    """Starts a graph for `CustomRule.jvp`. Gives its operands, and a tangent or None for each."""
    builder = Builder()
    operands = builder.inputs_like(body.inputs)
    tangents = [builder.input(x.value.type) if on else None for x, on in zip(operands, active, strict=True)]
    return builder, operands, tangents


def or_zeros(tangents: Sequence[Expr | None], operands: Sequence[Expr]) -> list[Expr]:
    return [x.full_like(0) if t is None else t for t, x in zip(tangents, operands, strict=True)]


def pushed_forward(
    builder: Builder, graph: Graph, operands: Sequence[Expr], tangents: Sequence[Expr | None]
) -> list[Expr]:
    """The tangents of a graph's outputs. Its ordered effects are left out."""
    part = linearize(mask_branches(stabilize(without_effects(graph))), [t is not None for t in tangents])
    residuals = builder.inline(part.primal, operands)[len(graph.outputs) :]
    return builder.inline(part.linear, [*residuals, *(t for t in tangents if t is not None)])


def _separate(graph: Graph, tangents: int) -> Graph:
    """Batching may put a rule's values and tangents in one loop over the instances, which could not be transposed."""
    if not any(node.op is ops.scan for node in graph.nodes):
        return graph
    linear = [False] * (len(graph.inputs) - tangents) + [True] * tangents
    floats = sum(is_differentiable(value.dtype) for value in graph.outputs) // 2
    count = len(graph.outputs) - floats
    if why_not_linear(dependences(graph, degrees(linear))[count:]):
        return graph
    builder = Builder()
    outputs = apply_linear(builder, graph, builder.inputs_like(graph.inputs), linear)
    return builder.finish([*outputs[:count], *outputs[len(outputs) - floats :]])


def from_jvp(name: str, body: Graph, traced_rule: Callable[[], Graph], arguments: int, results: int) -> CustomRule:
    """The rule of a function from closed-over values and then `arguments`, to `results` and then the state it writes.

    `traced_rule()` also takes a tangent for each argument, and gives one for each result, between results and state.
    """
    closed = len(body.inputs) - arguments

    def jvp(active: Sequence[bool]) -> Graph:
        if any(active_outputs(body, [*active[:closed], *[False] * arguments])[:results]):
            raise UnsupportedError(
                f"{name} has a custom derivative, which says nothing of the values that it closes over, and one of "
                "them is being differentiated; pass it as an argument, or apply tg.stop_gradient to it"
            )
        builder, operands, tangents = jvp_inputs(body, active)
        if not any(active[closed:]) and len(body.outputs) == results:
            same = builder.apply(ops.custom, operands, {"graphs": (body,), "rule": rule})
            return builder.finish([*same, *(x.full_like(0) for x in same if is_differentiable(x.dtype))])
        graph = stabilize(traced_rule())
        is_tangent = [results <= position < 2 * results for position in range(len(graph.outputs))]
        values, derived = _apply_rule(name, builder, graph, operands, tangents[closed:], is_tangent)
        # The rule says nothing of state either, but there the function as written is all that it could mean.
        state = [value for value in body.outputs[results:] if is_differentiable(value.dtype)]
        if state:
            derived += pushed_forward(builder, Graph(body.inputs, body.nodes, state), operands, tangents)
        return builder.finish([*values, *derived])

    rule = CustomRule(name, jvp, _separate)
    return rule


def _apply_rule(
    name: str,
    builder: Builder,
    graph: Graph,
    operands: list[Expr],
    tangents: Sequence[Expr | None],
    is_tangent: list[bool],
) -> tuple[list[Expr], list[Expr]]:
    """The outputs of a rule that are values, and those that are tangents of floats."""
    arguments = operands[len(operands) - len(tangents) :]
    is_value = [not on for on in is_tangent]
    is_wanted = [on and is_differentiable(x.dtype) for x, on in zip(graph.outputs, is_tangent, strict=True)]
    inputs = [*operands, *or_zeros(tangents, arguments)]
    given = [*[Degree.FIXED] * len(operands), *(Degree.ZERO if t is None else Degree.LINEAR for t in tangents)]
    primal = Graph(graph.inputs, graph.nodes, compress(graph.outputs, is_value))
    needed = primal.pruned(keep_effects=False)  # an effect may read a tangent
    if not any(map(gives_ordered_results, needed.nodes)):
        needed = without_effects(needed)
    if not all(map(is_fixed, dependences(needed, given))):
        raise TypeError(f"the derivative rule of {name} computes the function's value from a tangent")

    reason = why_not_linear(compress(dependences(graph, given), is_wanted))
    if reason is None:
        reordered = Graph(graph.inputs, graph.nodes, [*primal.outputs, *compress(graph.outputs, is_wanted)])
        outputs = apply_linear(builder, reordered, inputs, [degree is Degree.LINEAR for degree in given])
        return outputs[: sum(is_value)], outputs[len(outputs) - sum(is_wanted) :]
    message = (
        f"reverse mode needs the derivative rule of {name} to be linear in its tangents, and it is not: {reason}. "
        "To change a gradient in other ways, use tg.custom_vjp"
    )
    values = builder.inline(without_effects(primal), [*operands, *(x.full_like(0) for x in arguments)])
    derived = list(compress(builder.inline(graph, inputs), is_wanted))
    return values, _forward_only(builder, derived, [t for t in tangents if t is not None], message)


def _forward_only(builder: Builder, derived: list[Expr], tangents: list[Expr], message: str) -> list[Expr]:
    """`derived`, as results of a node that reads `tangents`, and that refuses to be transposed."""

    def refuse() -> NoReturn:
        raise UnsupportedError(message)

    def jvp(active: Sequence[bool]) -> Graph:
        inner, inputs, directions = jvp_inputs(body, active)
        return inner.finish([*inner.inline(body, inputs), *pushed_forward(inner, body, inputs, directions)])

    moving = [*derived, *tangents]
    operands = [*missing_sizes(moving), *moving]
    body = nested_graph(builder, operands, lambda _, inputs: inputs[-len(moving) :][: len(derived)])
    rule = CustomRule("not linear", jvp, _separate, len(moving), refuse)
    return builder.apply(ops.custom, operands, {"graphs": (body,), "rule": rule})


def linear_map(name: str, body: Graph, linear: int, transpose: Callable[[], Graph]) -> dict[str, object]:
    """The parameters of a `custom` node that is linear in its last operands, and has a transpose of its own."""

    def jvp(active: Sequence[bool]) -> Graph:
        builder, operands, tangents = jvp_inputs(body, active)
        fixed = len(operands) - linear
        results = builder.apply(ops.custom, operands, params)
        derived = builder.apply(ops.custom, [*operands[:fixed], *or_zeros(tangents[fixed:], operands[fixed:])], params)
        if any(active[:fixed]):
            shares = pushed_forward(builder, body, operands, [*tangents[:fixed], *[None] * linear])
            derived = list(map(ops.add, derived, shares))
        return builder.finish([*results, *derived])

    params = {"graphs": (body,), "rule": CustomRule(name, jvp, _separate, linear, transpose)}
    return params


class System(NamedTuple):
    """What makes the graphs of a linear operator and of its solver, both from closed-over values and then a vector."""

    operator: Callable[[], Graph]
    solver: Callable[[], Graph]


def linear_solve(system: System, transposed: System, unknowns: int) -> dict[str, object]:
    """The parameters of a node that solves `A x = b`. Its derivative solves `A dx = db - dA x`."""
    body = system.solver()
    closed = len(body.inputs) - unknowns

    def jvp(active: Sequence[bool]) -> Graph:
        builder, operands, tangents = jvp_inputs(body, active)
        solution = builder.apply(ops.custom, operands, params)
        sides = or_zeros(tangents[closed:], operands[closed:])
        if any(active[:closed]):
            point, directions = [*operands[:closed], *solution], [*tangents[:closed], *[None] * unknowns]
            changes = pushed_forward(builder, system.operator(), point, directions)
            sides = [-dax if db is None else db - dax for db, dax in zip(tangents[closed:], changes, strict=True)]
        return builder.finish([*solution, *builder.apply(ops.custom, [*operands[:closed], *sides], params)])

    def transpose() -> Graph:
        builder = Builder()
        operands = builder.inputs_like(body.inputs)
        return builder.finish(builder.apply(ops.custom, operands, linear_solve(transposed, system, unknowns)))

    params = {"graphs": (body,), "rule": CustomRule("linear solve", jvp, _separate, unknowns, transpose)}
    return params


def root(solver: Graph, closed: int, equation: Callable[[], Graph], inverse: Callable[[], Graph]) -> dict[str, object]:
    """The parameters of a node that solves `f(x) = 0`. Its derivative solves `(df/dx) dx = -df`.

    All graphs first take `closed` values. Then `solver` takes a guess, `equation` takes `x`, and `inverse` takes `x`
    and a right-hand side.
    """

    def jvp(active: Sequence[bool]) -> Graph:
        builder, operands, tangents = jvp_inputs(solver, active)
        solution = builder.apply(ops.custom, operands, params)
        if not any(active[:closed]):
            return builder.finish([*solution, *(x.full_like(0) for x in solution)])
        point = [*operands[:closed], *solution]
        changes = pushed_forward(builder, equation(), point, [*tangents[:closed], *[None] * len(solution)])
        return builder.finish([*solution, *builder.inline(inverse(), [*point, *(-change for change in changes)])])

    params = {"graphs": (solver,), "rule": CustomRule("root", jvp, _separate)}
    return params
