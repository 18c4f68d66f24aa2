"""From a graph to the plan of its launches, and their kernels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tracegrad.codegen_ptx.frame import Context
from tracegrad.codegen_ptx.plan import ALIGNMENT, Plan
from tracegrad.codegen_ptx.routines import ROUTINES
from tracegrad.codegen_ptx.rows import write_kernel
from tracegrad.codegen_ptx.schedule import alone, schedule
from tracegrad.codegen_ptx.small_loops import small_loop
from tracegrad.codegen_ptx.target import new_module
from tracegrad.codegen_ptx.thread_loops import write_loop
from tracegrad.codegen_ptx.tiles import tiling, write_tiled
from tracegrad.ir import Graph
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.lower import lower
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.nesting import loops_over
from tracegrad.loops.scalars import Buffer, Scalars
from tracegrad.loops.steps import Branch, Contraction, HostCall, Kernel, Product, Repeat, Step, View


def generate(graph: Graph) -> Plan:
    """The graph must have been through `runtime.pipeline.optimize_for_gpu`."""
    program, context = lower(graph), Context(new_module(), bool(graph.effect), [], {})
    steps = _block(context, program.steps)
    buffers = (program.inputs, program.constants, program.outputs)
    return Plan(context.module, *buffers, program.output_shapes, steps, context.checks, program.foreseen)


def _block(context: Context, steps: Sequence[Step]) -> list[Any]:
    return [planned for step in steps for planned in _step(context, step)]


def _step(context: Context, step: Step) -> Iterator[Any]:
    if isinstance(step, Kernel):
        yield from _kernel(context, step)
    elif isinstance(step, Contraction):
        yield from _contraction(context, step)
    elif isinstance(step, Product):
        yield from _product(context, step)
    elif isinstance(step, Branch):
        yield dataclasses.replace(step, blocks=[_block(context, block) for block in step.blocks])
    elif isinstance(step, Repeat):
        yield from _repeat(context, step)
    else:
        assert isinstance(step, HostCall)
        yield from ROUTINES[step.node.op](context.module, step) if step.node.op in ROUTINES else [step]


def _kernel(context: Context, kernel: Kernel) -> Iterator[Any]:
    if not any(map(tiling, kernel.nests)):
        yield from (write_kernel(context, plan) for plan in schedule(kernel))
        return
    for nest in kernel.nests:
        if tiles := tiling(nest):
            yield write_tiled(context, tiles, kernel.registers)
        else:
            yield from _kernel(context, Kernel([nest], kernel.rows, kernel.registers, kernel.registers))


def _product(context: Context, product: Product) -> Iterator[Any]:
    *batch, m, n = product.shape
    views = []
    for view, shape in ((product.a, (*batch, m, product.depth)), (product.b, (*batch, product.depth, n))):
        if not _suits_blas(view, shape):
            view, copy = _contiguous(view, shape)
            yield from _kernel(context, Kernel([copy]))
        views.append(view)
    yield Product(views[0], views[1], product.depth, product.shape, product.result)
    yield from _epilogue(context, product)


def _contraction(context: Context, step: Contraction) -> Iterator[Any]:
    *rows, columns = step.shape
    rank, shape, scalars = len(rows), (*step.shape, *step.depths), Scalars()
    variables, at = loops_over(
        (*shape[:rank], step.groups, columns // step.groups, *step.depths), range(len(shape) + 1)
    )
    row, (group, column, *depth) = at[:rank], at[rank:]
    factors = [
        scalars.load(view.buffer, sum((i * s for i, s in zip(place, view.strides, strict=True)), view.offset))
        for view, place in ((step.a, (group, *row, *depth)), (step.b, (group, *depth, column)))
    ]
    offset = ix.ravel([*row, group, column], [*rows, step.groups, columns // step.groups])
    term = Store(step.result, offset, scalars.apply("multiply", step.result.dtype, *factors), "add")
    yield from _kernel(context, Kernel([Nest(variables, [term])]))
    yield from _epilogue(context, step)


def _epilogue(context: Context, product: Product) -> Iterator[Any]:
    for nest in product.epilogue.nests:
        registers = product.epilogue.registers
        yield from _kernel(context, Kernel([nest], private=registers, registers=registers))


def _suits_blas(view: View, shape: Sequence[Integer]) -> bool:
    *batch, down, across = view.strides
    rows, columns = shape[-2:]

    def lies_along(step: Integer, length: Integer, pitch: Integer, lines: Integer) -> bool:
        return (step == 1 or length == 1) and (lines == 1 or ix.never_negative(pitch - length))

    is_matrix = lies_along(across, columns, down, rows) or lies_along(down, rows, across, columns)
    return is_matrix and all(map(ix.never_negative, batch))


def _contiguous(view: View, shape: Sequence[Integer]) -> tuple[View, Nest]:
    """A copy, and the nest that makes it."""
    buffer, (variables, at) = Buffer(view.buffer.dtype, tuple(shape)), loops_over(tuple(shape), range(len(shape)))
    source = sum((index * stride for index, stride in zip(at, view.strides, strict=True)), view.offset)
    strides = tuple(ix.product(shape[axis + 1 :]) for axis in range(len(shape)))
    copy = Store(buffer, ix.ravel(at, shape), Scalars().load(view.buffer, source))
    return View(buffer, 0, strides), Nest(variables, [copy])


def _repeat(context: Context, loop: Repeat) -> Iterator[Any]:
    for whole, row in (*loop.reads, *loop.writes):
        context.alignments[row] = math.gcd(context.alignment(whole), *ix.terms(row.bytes).values())
    for result, current, following, _ in loop.carries:
        context.alignments.update(dict.fromkeys((current, following), min(context.alignment(result), ALIGNMENT)))
    plan = small_loop(loop)
    if plan is None:
        yield dataclasses.replace(loop, body=_block(context, loop.body))
        return
    starts = {}
    for result, current, _, _ in loop.carries if plan.by_rows else ():
        if current not in plan.by_rows and current.size != 0:
            view, copy = _contiguous(View(result, 0, (1,)), [current.size])
            starts[result] = view.buffer
            yield from (write_kernel(context, each) for each in alone(copy, set()))
    yield write_loop(context, plan, starts)
