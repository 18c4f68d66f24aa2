"""Writes the call of a matrix product or a contraction, with its epilogue and its followers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad.codegen_cpu import following, gemm, support
from tracegrad.codegen_cpu.abi import EPILOGUE_PARAMETERS, contraction_routine, edge_routine, gemm_routine
from tracegrad.codegen_cpu.kernels.frame import Frame
from tracegrad.codegen_cpu.kernels.lanes import Lanes
from tracegrad.codegen_cpu.kernels.schedule import Schedule
from tracegrad.codegen_cpu.kernels.tasks import write_epilogue, write_kernel
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.steps.writer import Writer, needs_of
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I32, VOID, Reg
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Contraction, Product, Repeat, Step, View, buffers


def write_product(writer: Writer, product: Product, followers: Sequence[Schedule]) -> None:
    fn, address, integer = writer.fn, writer.memory.address, writer.memory.integer
    a, b, result = product.a, product.b, product.lodged_in or product.result
    if not isinstance(product, Contraction):
        routine = gemm_routine(result.dtype.itemsize, gemm.is_plain(product, writer.target.machine))
        if fn.module.compilation:
            support.begin_product(routine, writer.target.machine)
    epilogue: list[Reg | int] = [0, 0]
    if product.epilogue.nests:
        arguments = buffers(product.epilogue)
        grain = _grain(product, writer.target.machine)
        name = write_epilogue(fn.module, writer.target, product.epilogue, arguments, grain)
        epilogue = [
            fn.symbol(name),
            writer.record([address(result if x is product.result else x) for x in arguments]),
        ]
    records = []
    for plan, (_, parts) in zip(followers, product.followers, strict=True):
        if plan.tasks != 1:
            records.append(_follow(writer, product, plan, parts, epilogue))
            epilogue = [fn.symbol(following.BLOCK), records[-1]]
    places = [address(a.buffer, a.offset), address(b.buffer, b.offset), address(result), *epilogue]
    if isinstance(product, Contraction):
        from tracegrad.codegen_cpu import contraction

        routine = contraction_routine(result.dtype.itemsize, product.winograd)
        words = contraction.problem.words(product, integer, *places, _edge(writer, product))
    else:
        packed = address(writer.packed[product]) if product in writer.packed else 0
        words = gemm.problem.words(product, integer, *places, packed, _scale(writer, a), _scale(writer, b))
    writer.work += product.result.bytes * product.depth
    writer.return_on_failure(fn.call(routine, I32, writer.context, writer.record(words)))
    for record in records:
        writer.return_on_failure(fn.call(following.REST, I32, writer.context, record))
    for plan in (plan for plan in followers if plan.tasks == 1):
        writer.kernel(plan, needs_of(None, plan))


def _edge(writer: Writer, step: Contraction) -> Reg | int:
    columns = ix.estimate(step.shape[-1]) // step.groups  # filters, whose number is fixed
    if not (name := edge_routine(step.result.dtype.itemsize, columns, writer.target.machine)):
        return 0
    writer.fn.module.declare(name, VOID, ())
    return writer.fn.symbol(name)


def _grain(product: Product, machine: Machine) -> int:
    """What the first column of every block is a multiple of, as each routine's `Problem` promises."""
    itemsize = product.result.dtype.itemsize
    if not isinstance(product, Contraction):
        return gemm.geometry.LINE_BYTES // itemsize
    panel = machine.panel_vectors * machine.vector_bytes // itemsize
    return panel if product.groups == 1 or ix.divides(panel * product.groups, product.shape[-1]) else 1


def _scale(writer: Writer, view: View) -> Reg | int:
    """The address of the number that multiplies an operand, or null."""
    if not view.scale:
        return 0
    frame = Frame(writer.fn, writer.target, {buffer: writer.memory.address(buffer) for buffer in view.reads()})
    number = Lanes(frame, compact=True).value(view.scale)
    return writer.fn.variable(number.ty, number).address


def _follow(writer: Writer, product: Product, plan: Schedule, parts: Integer, epilogue: Sequence[Reg | int]) -> Reg:
    fn, memory, arguments = writer.fn, writer.memory, needs_of(None, plan)
    work: Integer = sum(nest.work for nest in plan.kernel.nests)
    writer.work += work
    fn.module.declare(following.BLOCK, I32, EPILOGUE_PARAMETERS)
    return following.new_record(
        fn,
        EPILOGUE=epilogue[0],
        EPILOGUE_ARGUMENTS=epilogue[1],
        PRODUCT_ROWS=memory.integer(ix.product(product.shape[:-1])),
        PRODUCT_COLUMNS=memory.integer(product.shape[-1]),
        PARTS=memory.integer(parts),
        KERNEL=fn.symbol(write_kernel(fn.module, writer.target, plan, arguments)),
        ARGUMENTS=writer.record([*map(memory.address, arguments)]),
        NANOSECONDS=memory.measure(work) // WORK_PER_NANOSECOND,
        ROWS=memory.integer(plan.kernel.rows),
        GRAIN=memory.integer(plan.grain),
        TASKS=memory.integer(plan.tasks),
    )


def room_for_packing(writer: Writer, step: Step, loop: Repeat) -> Buffer | None:
    """A right operand that stays the same through a loop is packed by the first step, and kept."""
    if type(step) is not Product or step in writer.packed or not {*step.b.reads()} <= {*loop.consts}:
        return None
    numbers = (*step.shape, step.depth, step.b.offset, *step.b.strides)
    if len(step.shape) != 2 or not all(isinstance(number, int) for number in numbers):
        return None
    m, n, k = map(ix.estimate, numbers[:3])
    if size := gemm.packed_bytes(writer.target.machine, step.result.dtype, m, k, n):
        writer.packed[step] = Buffer(np.dtype(np.uint8), (size,))
    return writer.packed.get(step)
