"""Emits the functions that a program calls: one task of a kernel, and the epilogue of a matrix product."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.frame import Frame, Target
from tracegrad.codegen_cpu.nests import Level, NestWriter, Span, whole_levels
from tracegrad.codegen_cpu.schedule import Schedule
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import memory_type, times
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I32, I64, PTR, Function, Module, Reg
from tracegrad.loops.nest import Nest, collapse
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Kernel


def _frame_with_arguments(fn: Function, target: Target, arguments: Sequence[Buffer]) -> Frame:
    return Frame(fn, target, {buffer: fn.load(PTR, fn.args[1].offset(i, PTR)) for i, buffer in enumerate(arguments)})


def write_kernel(module: Module, target: Target, plan: Schedule, arguments: Sequence[Buffer]) -> str:
    fn = Function(module, I32, KERNEL_PARAMETERS)
    write_task(_frame_with_arguments(fn, target, arguments), plan, fn.args[2])
    fn.ret(Status.OK)
    return module.add_unique("kernel", fn)


def write_task(frame: Frame, plan: Schedule, task: Reg) -> None:
    fn, kernel = frame.fn, plan.kernel
    frame.registers, frame.variables[plan.task] = kernel.registers, task
    in_order = dict.fromkeys(store.buffer for nest in kernel.nests for store in nest.stores)
    scratch = {
        buffer: fn.stack(memory_type(buffer.dtype), ix.estimate(plan.row_size(buffer)) * (plan.tile or 1))
        for buffer in in_order
        if buffer in kernel.private and buffer not in kernel.registers
    }
    frame.addresses.update(scratch)
    for nest in plan.setup if kernel.rows != 1 else kernel.nests:
        writer = NestWriter(frame, nest, whole_levels(nest.loops()), plan)
        writer.write()
        writer.finish()
    if kernel.rows != 1:
        _write_rows(frame, plan, _rows_of_task(frame, plan, task), scratch)


def _rows_of_task(frame: Frame, plan: Schedule, task: Reg) -> tuple[Reg, Reg]:
    rows = frame.integer(plan.kernel.rows)
    grains = (rows + (plan.grain - 1)) // plan.grain
    start, stop = (frame.fn.minimum(edge * grains // plan.tasks * plan.grain, rows) for edge in (task, task + 1))
    return start, stop


def _write_rows(frame: Frame, plan: Schedule, rows: tuple[Reg, Reg], scratch: dict[Buffer, Reg]) -> None:
    fn, kernel = frame.fn, plan.kernel
    cuts = [_cut(nest, kernel.rows, plan.tile or -(-ix.estimate(kernel.rows) // plan.tasks)) for nest in kernel.nests]
    writers = [NestWriter(frame, nest, cut[0], plan) for nest, cut in zip(kernel.nests, cuts, strict=True)]

    def write_tile(start: Reg, stop: Reg) -> None:
        for buffer, memory in scratch.items():
            # Addressed as the whole buffer would be, with the tile's first row at the start of its memory.
            frame.addresses[buffer] = memory.offset(
                start * -ix.estimate(plan.row_size(buffer)), memory_type(buffer.dtype)
            )
        for writer, (_, per_row) in zip(writers, cuts, strict=True):
            scale = frame.integer(per_row)
            writer.write([(times(start, scale), times(stop, scale))])

    if plan.tile is None:
        write_tile(*rows)
    else:
        with fn.loop(*rows, plan.tile) as start:
            write_tile(start, fn.minimum(start + plan.tile, rows[1]))
    for writer in writers:
        writer.finish()


def _cut(nest: Nest, rows: Integer, rows_at_once: int) -> tuple[list[Level], Integer]:
    """Levels whose outermost can be cut into `rows` parts, and how many of its iterations make one."""
    loops = nest.loops()
    for count in range(1, len(loops) + 1):
        per_row = ix.exact_quotient(ix.product(loop.extent for loop in loops[:count]), rows)
        if per_row is not None:
            return [Level(loops[:count], ix.estimate(per_row) * rows_at_once), *whole_levels(loops[count:])], per_row
    raise AssertionError("fusion admits only nests that follow the kernel's rows")


def write_epilogue(module: Module, target: Target, kernel: Kernel, arguments: Sequence[Buffer]) -> str:
    fn = Function(module, I32, (PTR, PTR, I64, I64, I64, I64))
    frame = _frame_with_arguments(fn, target, arguments)
    frame.registers = kernel.registers
    block: list[Span] = [(fn.args[2], fn.args[3]), (fn.args[4], fn.args[5])]
    for nest in kernel.nests:
        *rows, columns = collapse(nest.variables, nest.breaks | {len(nest.variables) - 1})
        NestWriter(frame, nest, [Level(rows, 1), *whole_levels([columns])]).write(block)
    fn.ret(Status.OK)
    return module.add_unique("epilogue", fn)
