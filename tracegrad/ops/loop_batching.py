"""The batching rule of `scan`: instances take their steps together, where they can."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from tracegrad.ir.dtypes import INT64
from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import floor_divide
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import pad_axis, slice_axis
from tracegrad.ops.loop import ENDLESS, Layout, run_scan, scan
from tracegrad.ops.masking import can_mask, run_masked, select_instances
from tracegrad.ops.nested import Batch, size_operands
from tracegrad.ops.primitive import Instances
from tracegrad.ops.reduction import reduce_max

# Instances that wait for the slowest among them. Enough to fill a few vectors; few, so that a slow one wastes little.
_GROUP = 32
# Set while a function is traced for a GPU, where each instance gets a thread and so need not wait at all.
for_threads = ContextVar("for_threads", default=False)


def _batch(batch: Batch, instances: Instances, *operands: Expr, **params: Any) -> tuple[list[Expr], list[bool]] | None:
    """Unlike other rules, this one may be given a batched size: a length for each instance."""
    loop = Layout(**params)
    has_one_length = isinstance(loop.length, int) or not loop.length.shape
    if has_one_length and (made := _in_lockstep(batch, instances, operands, loop)):
        return made
    only_carries = loop.carries and not loop.xs and not loop.outputs(loop.body.outputs)[1]
    too_few = isinstance(instances.size, int) and instances.size < _GROUP
    if too_few or for_threads.get() or not only_carries or loop.truncate is not None or not can_mask(loop.graphs):
        return None
    results = _in_groups(batch, instances, operands, loop)
    return results, [True] * len(results)


def _in_lockstep(
    batch: Batch, instances: Instances, operands: Sequence[Expr], loop: Layout
) -> tuple[list[Expr], list[bool]] | None:
    """One loop with a batched body, unless the instances would stop at different steps."""
    outer = operands[0].builder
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
    count, final, ys = loop.results(outer.apply(scan, inputs, loop._replace(graphs=(body,))._asdict()))
    return [*count, *final, *_swapped(ys, in_ys)], [*[False] * loop.stops, *in_carries, *in_ys]


def _swapped(arrays: list[Expr], batched: list[bool]) -> list[Expr]:
    """Steps come first for the loop, and instances for everything else."""
    return [x.move_axis(0, 1) if on else x for x, on in zip(arrays, batched, strict=True)]


def _in_groups(batch: Batch, instances: Instances, operands: Sequence[Expr], loop: Layout) -> list[Expr]:
    """Runs one group of instances after another. The last is filled up with instances of no steps."""
    outer, size = operands[0].builder, instances.size
    divide = operator.floordiv if isinstance(size, int) else floor_divide
    groups = outer.dim(lambda n: divide(n + (_GROUP - 1), _GROUP), size)
    padded = outer.dim(operator.mul, groups, _GROUP)

    def group(builder: Builder, _: list[Expr], rows: list[Expr], __: list[Expr]) -> list[Expr]:
        return _until_all_stop(batch, loop, rows[0], rows[1:])

    arrays = [outer.size(loop.length).broadcast_to((size,)), *instances.stacked(operands)]
    xs = [pad_axis(x, 0, 0, padded).reshape((groups, _GROUP, *x.shape[1:])) for x in arrays]
    ys = run_scan(outer, group, [], xs, [], groups).ys
    return [slice_axis(y.reshape((padded, *y.shape[2:])), 0, 0, size) for y in ys]


def _until_all_stop(batch: Batch, loop: Layout, lengths: Expr, operands: list[Expr]) -> list[Expr]:
    """The loop's results for one group. An instance that has stopped keeps its carries while the others go on."""
    instances = Instances(_GROUP, [True] * len(operands))

    def step(builder: Builder, state: list[Expr], _: list[Expr], fixed: list[Expr]) -> list[Expr]:
        (running, count, *carries), (limit, *consts) = state, fixed
        new, _, stop = loop.outputs(run_masked(batch, instances, loop.body, [*carries, *consts], running))
        carries = [select_instances(running, x, old) for x, old in zip(new, carries, strict=True)]
        count = count + running.astype(INT64)
        running = running & (count < limit)
        if stop:
            running = running & ~stop[0]
        return [running, count, *carries, ~reduce_max(running, axes=(0,))]

    carries, _, consts = loop.inputs(operands)
    state = [lengths > 0, lengths.full_like(0), *carries]
    _, count, *final = run_scan(lengths.builder, step, state, [], [lengths, *consts], ENDLESS, stops=True).carries
    return [*[count] * loop.stops, *final]


scan.batch = _batch
