"""`checkpoint`: a graph whose derivative saves its operands alone, and computes the rest again."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.ir import Effect, Graph, Node
from tracegrad.ops.custom import evaluate_call, infer_call
from tracegrad.ops.expr import Expr
from tracegrad.ops.nested import (
    Batch,
    Control,
    Linearize,
    Transpose,
    active_outputs,
    gives_ordered_results,
    is_ragged,
    size_operands,
    with_outputs,
)
from tracegrad.ops.primitive import Instances, Linear


def _can_run_again(node: Node) -> bool:
    """Nested graphs are replayed without their effects, so they can unless an effect gives a result."""
    return node.effect is not Effect.ORDERED or (isinstance(node.op, Control) and not gives_ordered_results(node))


def _jvp(
    linearize: Linearize, tangents: Sequence[Expr | None], *operands: Expr, graphs: tuple[Graph], apart: bool
) -> tuple[list[Expr], list[Expr | None]]:
    builder, active = operands[0].builder, [t is not None for t in tangents]
    moving = active_outputs(graphs[0], active)
    part = linearize(graphs[0], active).keeping(moving)
    given = [t for t in tangents if t is not None]
    if any(is_ragged(node) and not _can_run_again(node) for node in part.primal.nodes):
        # What that node saves can neither be made again nor leave a nested graph, so everything is saved.
        values = builder.inline(part.primal, operands)
        derived = iter(builder.inline(part.linear, [*values[len(moving) :], *given]))
        return values[: len(moving)], [next(derived) if on else None for on in moving]
    part = part.recomputing(_can_run_again)
    known = dict(zip(part.primal.inputs, operands, strict=True))
    computed = [value for value in part.saved if value not in known]
    primal = Graph(part.primal.inputs, part.primal.nodes, [*part.results, *computed])
    results = builder.apply(checkpoint, operands, {"graphs": (primal,), "apart": apart})
    known.update(zip(computed, results[len(moving) :], strict=True))
    inputs = [*(known[value] for value in part.saved), *given]
    derived = iter(builder.apply(checkpoint, inputs, {"graphs": (part.linear,), "apart": False}))
    return results[: len(moving)], [next(derived) if on else None for on in moving]


def _transpose(
    transpose: Transpose, cotangents: Sequence[Expr | None], *operands: Expr | Linear, graphs: tuple[Graph], apart: bool
) -> list[Expr | None]:
    linear = [isinstance(operand, Linear) for operand in operands]
    known = [x for x in (*operands, *cotangents) if isinstance(x, Expr)]
    backward = transpose(with_outputs(graphs[0], [ct is not None for ct in cotangents]), linear)
    results = iter(known[0].builder.apply(checkpoint, known, {"graphs": (backward,), "apart": True}))
    return [next(results) if is_linear else None for is_linear in linear]


def _batch(
    batch: Batch, instances: Instances, *operands: Expr, graphs: tuple[Graph], apart: bool
) -> tuple[list[Expr], list[bool]]:
    builder = operands[0].builder
    graph, batched = batch(graphs[0], instances.batched, instances.size)
    inputs = [*operands, *size_operands(builder, instances.size)]
    return builder.apply(checkpoint, inputs, {"graphs": (graph,), "apart": apart}), batched


# With `apart`, the graph is a backward pass: it must run in its own place, and share no work with what is around it.
checkpoint: Control = Control("checkpoint", infer_call, evaluate_call, jvp=_jvp, transpose=_transpose, batch=_batch)
