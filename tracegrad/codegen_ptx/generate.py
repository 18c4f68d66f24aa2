"""From a graph to the plan of its launches, and their kernels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tracegrad.codegen_ptx.contraction.steps import contract
from tracegrad.codegen_ptx.copies import contiguous
from tracegrad.codegen_ptx.frame import Context
from tracegrad.codegen_ptx.plan import ALIGNMENT, MessageCall, Plan, UserLaunch
from tracegrad.codegen_ptx.routines import ROUTINES
from tracegrad.codegen_ptx.rows import write_kernel
from tracegrad.codegen_ptx.schedule import schedule
from tracegrad.codegen_ptx.schedule.apart import alone
from tracegrad.codegen_ptx.small_loops import small_loop
from tracegrad.codegen_ptx.target import new_module
from tracegrad.codegen_ptx.thread_loops import write_loop
from tracegrad.codegen_ptx.transposes import transposition, write_transposition
from tracegrad.ir import Effect, Graph
from tracegrad.ir.dtypes import is_complex
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.lower import lower
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.nesting import loops_over
from tracegrad.loops.scalars import Buffer, Scalar, Scalars
from tracegrad.loops.steps import (
    Branch,
    Contraction,
    HostCall,
    Kernel,
    LibraryCall,
    Product,
    Repeat,
    Step,
    View,
    all_steps,
    nests_of,
    nodes_of,
)
from tracegrad.passes.running import DEFAULTS, CompileOptions
from tracegrad.stages import stage


def generate(graph: Graph, options: CompileOptions = DEFAULTS, sources: dict[Any, Step] | None = None) -> Plan:
    """The graph must have been through `runtime.pipeline.optimize_for_gpu`.

    `sources` is given, for each step of the plan, the step of the loop IR that it is all or a part of.
    """
    program, context = lower(graph, options), Context(new_module(), bool(graph.effect), [], {}, sources)
    with stage("write LLVM"):
        steps = _block(context, program.steps)
    buffers = (program.inputs, program.constants, program.outputs)
    ends = zip((*program.inputs, *program.outputs), (*graph.inputs, *graph.outputs), strict=True)
    dtypes = {buffer: value.dtype for buffer, value in ends if is_complex(value.dtype)}
    return Plan(context.module, *buffers, program.output_shapes, steps, context.checks, program.foreseen, dtypes)


def _block(context: Context, steps: Sequence[Step]) -> list[Any]:
    return [planned for step in steps for planned in _noted(context, step, _step(context, step))]


def _noted(context: Context, source: Step, planned: Iterable[Any]) -> Iterator[Any]:
    """The innermost source counts. A copy that only this target needs belongs to the operation that it is for."""
    for step in planned:
        if context.sources is not None:
            for nest in nests_of(context.sources.setdefault(step, source)):
                nest.nodes = nest.nodes or tuple(nodes_of(source)[:1])
        yield step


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
    elif isinstance(step, LibraryCall) and step.node.effect is Effect.ORDERED:
        yield from _library_call(context, MessageCall(**vars(step), checks_before=len(context.checks)))
    elif isinstance(step, LibraryCall):
        yield from _library_call(context, step)
    elif isinstance(step, HostCall) and step.node.params.get("language") == "ptx":
        yield from _library_call(context, UserLaunch(**vars(step)))
    else:
        assert isinstance(step, HostCall)
        yield from ROUTINES[step.node.op](context.module, step) if step.node.op in ROUTINES else [step]
    for kernel, _ in step.followers if isinstance(step, Product) else ():
        yield from _kernel(context, kernel)


def _kernel(context: Context, kernel: Kernel) -> Iterator[Any]:
    if not any(map(transposition, kernel.nests)):
        yield from _noted(context, kernel, (write_kernel(context, plan) for plan in schedule(kernel)))
        return
    for nest in kernel.nests:
        part = Kernel([nest], kernel.rows, kernel.registers, kernel.registers)
        if found := transposition(nest):
            yield from _noted(context, part, [write_transposition(context, found, kernel.registers)])
        else:
            yield from _kernel(context, part)


def _product(context: Context, product: Product) -> Iterator[Any]:
    *batch, m, n = product.shape
    views = []
    for view, shape in ((product.a, (*batch, m, product.depth)), (product.b, (*batch, product.depth, n))):
        if view.scale:  # cuBLAS would scale the sums, which may have overflowed
            view, copy = _scaled(view, view.scale)
            yield from _kernel(context, Kernel([copy]))
        if not _suits_blas(view, shape):
            view, copy = contiguous(view, shape)
            yield from _kernel(context, Kernel([copy]))
        views.append(view)
    plain = Product(views[0], views[1], product.depth, product.shape, product.result, node=product.node)
    yield from _noted(context, plain, [plain])
    for nest in product.epilogue.nests:
        yield from _nest(context, nest, product.epilogue.registers)


def _contraction(context: Context, step: Contraction) -> Iterator[Any]:
    for each in contract(context, step):
        if isinstance(each, Nest):
            yield from _nest(context, each, step.epilogue.registers)
        else:
            own, launch = each
            yield from _noted(context, own, [launch])


def _nest(context: Context, nest: Nest, registers: set[Buffer]) -> Iterator[Any]:
    return _kernel(context, Kernel([nest], private=registers, registers=registers))


def _suits_blas(view: View, shape: Sequence[Integer]) -> bool:
    *batch, down, across = view.strides
    rows, columns = shape[-2:]

    def lies_along(step: Integer, length: Integer, pitch: Integer, lines: Integer) -> bool:
        return (step == 1 or length == 1) and (lines == 1 or ix.never_negative(pitch - length))

    is_matrix = lies_along(across, columns, down, rows) or lies_along(down, rows, across, columns)
    return is_matrix and all(map(ix.never_negative, batch))


def _scaled(view: View, scale: Scalar) -> tuple[View, Nest]:
    """The view in a scaled copy of its buffer, and the nest that makes that."""
    source, scalars = view.buffer, Scalars()
    buffer, (variables, (at,)) = Buffer(source.dtype, source.shape), loops_over((source.size,), [0])
    copy = Store(buffer, at, scalars.apply("multiply", source.dtype, scale, scalars.load(source, at)))
    return View(buffer, view.offset, view.strides), Nest(variables, [copy])


def _library_call(context: Context, call: LibraryCall) -> Iterator[Any]:
    """A loop's rows lie where they fall, so the library gets aligned copies of them."""

    def aligned(buffer: Buffer) -> Buffer:
        return buffer if context.alignment(buffer) >= ALIGNMENT else Buffer(buffer.dtype, buffer.shape)

    def copies(targets: Sequence[Buffer], sources: Sequence[Buffer]) -> Iterator[Any]:
        for target, source in zip(targets, sources, strict=True):
            if target is not source and target.size != 0:
                variables, (at,) = loops_over((target.size,), [0])
                yield from _kernel(context, Kernel([Nest(variables, [Store(target, at, Scalars().load(source, at))])]))

    operands, results = [*map(aligned, call.operands)], [*map(aligned, call.results)]
    yield from copies(operands, call.operands)
    yield dataclasses.replace(call, operands=operands, results=results)
    yield from copies(call.results, results)


def _repeat(context: Context, loop: Repeat) -> Iterator[Any]:
    for whole, row in (*loop.reads, *loop.writes):
        context.alignments[row] = math.gcd(context.alignment(whole), *ix.terms(row.bytes).values())
    for result, current, following, _ in loop.carries:
        context.alignments.update(dict.fromkeys((current, following), min(context.alignment(result), ALIGNMENT)))
    plan = small_loop(loop)
    if plan is None:
        checks, body = len(context.checks), _block(context, loop.body)
        for step in all_steps(body):
            if isinstance(step, MessageCall) and len(context.checks) > checks:
                step.checks_before = None
        yield dataclasses.replace(loop, body=body)
        return
    starts = {}
    for result, current, _, _ in loop.carries if plan.by_rows else ():
        if current not in plan.by_rows and current.size != 0:
            view, copy = contiguous(View(result, 0, (1,)), [current.size])
            starts[result] = view.buffer
            yield from _noted(context, Kernel([copy]), (write_kernel(context, each) for each in alone(copy, set())))
    yield write_loop(context, plan, starts)
