"""The batching rule of `scan`: instances that take the same number of steps take them together."""

from __future__ import annotations

from typing import Any

from tracegrad.ops.builder import Expr
from tracegrad.ops.loop import Layout, scan
from tracegrad.ops.nested import Batch, size_operands
from tracegrad.ops.primitive import Instances


def _batch(batch: Batch, instances: Instances, *operands: Expr, **params: Any) -> tuple[list[Expr], list[bool]] | None:
    loop, outer = Layout(**params), operands[0].builder
    at_start, in_xs, in_consts = loop.inputs(instances.batched)
    in_carries = at_start
    while True:  # a carry is batched if any step can make it so
        body, in_outputs = batch(loop.body, [*in_carries, *in_xs, *in_consts], instances.size, in_carries)
        in_next, in_ys, in_stop = loop.outputs(in_outputs)
        if any(in_stop):
            return None
        if in_next == in_carries:
            break
        in_carries = in_next

    carries, xs, consts = loop.inputs(operands)
    starts = zip(carries, at_start, in_carries, strict=True)
    carries = [instances.repeat(x) if now and not before else x for x, before, now in starts]
    inputs = [*carries, *_swapped(xs, in_xs), *consts, *size_operands(outer, instances.size)]
    count, final, ys = loop.results(outer.apply(scan, inputs, {**params, "graphs": (body,)}))
    return [*count, *final, *_swapped(ys, in_ys)], [*[False] * loop.stops, *in_carries, *in_ys]


def _swapped(arrays: list[Expr], batched: list[bool]) -> list[Expr]:
    """Steps come first for the loop, and instances for everything else."""
    return [x.move_axis(0, 1) if on else x for x, on in zip(arrays, batched, strict=True)]


scan.batch = _batch
