"""What the primitives that hold graphs have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tracegrad.errors import UnsupportedError
from tracegrad.ir import Constant, Dim, Effect, Graph, Node, Type, Value
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ir.graph import Params, replace_sizes
from tracegrad.ops.builder import Builder, Copy
from tracegrad.ops.effects import ManyResults
from tracegrad.ops.expr import Expr
from tracegrad.ops.primitive import Primitive


class Linearized(NamedTuple):
    """A graph and its derivative.

    primal: inputs -> outputs, then residuals
    linear: residuals, then the active inputs' tangents -> a tangent for each output that can have one
    """

    primal: Graph
    linear: Graph
    residuals: int

    @property
    def saved(self) -> tuple[Value, ...]:
        """The residuals, as values of the primal graph."""
        return self.primal.outputs[len(self.primal.outputs) - self.residuals :]

    @property
    def results(self) -> tuple[Value, ...]:
        return self.primal.outputs[: len(self.primal.outputs) - self.residuals]

    def keeping(self, wanted: Sequence[bool]) -> Linearized:
        """With tangents for the `wanted` outputs only."""
        flags = [on for value, on in zip(self.results, wanted, strict=True) if is_differentiable(value.dtype)]
        return self._replace(linear=with_outputs(self.linear, flags))

    def recomputing(self, is_recomputed: Callable[[Node], bool]) -> Linearized:
        """With the chosen primal nodes run again by the linear graph, and what they read saved in their place."""
        used = {*self.linear.outputs, *(value for node in self.linear.nodes for value in node.uses)}
        used |= {size for value in self.linear.inputs for size in value.type.sizes}
        bound = {old: value for old, value in zip(self.linear.inputs, self.saved, strict=False) if old in used}
        needed, again = dict.fromkeys(bound.values()), []
        for node in reversed(self.primal.nodes):
            if any(value in needed for value in node.outputs) and is_recomputed(node):
                again.append(node)
                needed.update(dict.fromkeys(x for value in node.uses for x in (value, *value.type.sizes)))
        made = {value for node in again for value in node.outputs}
        saved = [value for value in needed if value not in made and not isinstance(value, Constant)]
        builder = Builder()
        primal = Copy(builder)
        primal.inputs(saved)
        for node in reversed(again):
            _replay(node, primal)
        linear = Copy(builder, [(old, primal[value]) for old, value in bound.items()])
        linear.inputs(self.linear.inputs[self.residuals :])
        for node in self.linear.nodes:
            linear.node(node)
        forward = Graph(self.primal.inputs, self.primal.nodes, [*self.results, *saved]).pruned()
        return Linearized(forward, builder.finish(map(linear.expr, self.linear.outputs)), len(saved))


def _replay(node: Node, copy: Copy) -> None:
    """Copies `node` for a second run, which must leave its ordered effects out."""
    if node.effect is not Effect.ORDERED:
        copy.node(node)
    elif isinstance(node.op, Control):
        copy.node_with(node, graphs=tuple(map(without_effects, node.graphs)))
    else:
        raise UnsupportedError(
            f"the derivative would have to run {node.params.get('name', node.op.name)} at {node.origin} again, and its "
            "effect happens only once; call it outside, and pass its result in"
        )


def without_effects(graph: Graph) -> Graph:
    """For a second run of `graph`: less the effects that no output needs. Raises if one needs an ordered effect."""
    builder = Builder()
    copy = Copy(builder)
    copy.inputs(graph.inputs)
    for node in graph.pruned(keep_effects=False).nodes:
        _replay(node, copy)
    return builder.finish(map(copy.expr, graph.outputs))


Linearize = Callable[[Graph, Sequence[bool]], Linearized]
Transpose = Callable[[Graph, Sequence[bool]], Graph]


class Batched(NamedTuple):
    """A graph for many instances at once, and which of its outputs have a first axis that runs over them."""

    graph: Graph
    batched: list[bool]


class Batch(Protocol):
    """The pass `passes.batch.batch`."""

    def __call__(self, graph: Graph, batched: Sequence[bool], size: Dim, forced: Sequence[bool] = ()) -> Batched: ...


def size_operands(builder: Builder, size: Dim) -> list[Expr]:
    """What a batched graph takes after the original's inputs: the number of instances, if it is a run-time size."""
    return [builder.size(size)] if isinstance(size, Value) else []


class Control(ManyResults):
    """A primitive that holds `graphs`. Its rules make the primal results too, and take a pass as their first argument.

    jvp(linearize, tangents, *operands) -> results, their tangents
    transpose(transpose, cotangents, *operands) -> cotangents. A cotangent of None is zero.
    batch(batch, instances, *operands) -> results, and which of them are batched; or None, to be run once an instance
    """

    def effect(self, params: Params) -> Effect:
        return max(graph.effect for graph in params["graphs"])


def leaves(node: Node) -> list[Node]:
    """The node itself, or else those inside it that hold no graphs."""
    if not node.graphs:
        return [node]
    return [inner for graph in node.graphs for inner in graph.all_nodes() if not inner.graphs]


def gives_ordered_results(node: Node) -> bool:
    """Whether its results may be unknown until an ordered effect has happened. Those of a loop that prints are not."""
    return node.effect is Effect.ORDERED and any(x.outputs and x.effect is Effect.ORDERED for x in leaves(node))


def with_outputs(graph: Graph, kept: Sequence[bool]) -> Graph:
    """With only the `kept` outputs, and what those and its effects need."""
    return Graph(graph.inputs, graph.nodes, [x for x, on in zip(graph.outputs, kept, strict=True) if on]).pruned()


def active_outputs(graph: Graph, active: Sequence[bool]) -> list[bool]:
    """Which outputs can have a tangent when the `active` inputs do."""
    moving = {value for value, on in zip(graph.inputs, active, strict=True) if on}
    for node in graph.nodes:
        if isinstance(node.op, Primitive) and node.op.jvp and not moving.isdisjoint(node.inputs):
            moving.update(value for value in node.outputs if is_differentiable(value.dtype))
    return [value in moving for value in graph.outputs]


def is_ragged(node: Node) -> bool:
    """Whether a result's size is computed inside the node's own graph, and so cannot leave it."""
    return any(size.node is not None for value in node.outputs for size in value.type.sizes)


def outer_types(graph: Graph, values: Sequence[Value], operands: Sequence[Value]) -> list[Type]:
    """The types of a nested graph's values, with run-time sizes as they are known outside it."""
    outer = dict(zip(graph.inputs, operands, strict=True))
    if any(size not in outer for value in values for size in value.type.sizes):
        raise UnsupportedError("an array whose size is computed inside a branch or a step cannot leave it")
    return [Type(value.dtype, replace_sizes(value.shape, outer)) for value in values]


def missing_sizes(operands: Sequence[Expr], others: Sequence[Expr] = ()) -> list[Expr]:
    """The run-time sizes of `operands` and `others` that are not among `operands`. A nested graph needs them too."""
    present = {operand.value for operand in operands}
    sizes = {size: x.builder for x in (*operands, *others) for size in x.value.type.sizes if size not in present}
    return [Expr(builder, size) for size, builder in sizes.items()]


def nested_graph(outer: Builder, operands: Sequence[Expr], body: Callable[..., Sequence[Expr]], *context: Any) -> Graph:
    """The graph of `body(builder, inputs, *context)`, with inputs like `operands`, which include their own sizes."""
    builder = Builder(outer.origin)
    return builder.finish(body(builder, Copy(builder).operands(operands), *context))
