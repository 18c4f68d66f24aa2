"""Emits the functions that a program calls: one task of a kernel, and the epilogue of a matrix product."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tracegrad.codegen_cpu import polling
from tracegrad.codegen_cpu.abi import EPILOGUE_PARAMETERS, KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.kernels.cuts import CACHE_LINE, rows_of_task
from tracegrad.codegen_cpu.kernels.frame import LARGEST, Frame, Target, saturated
from tracegrad.codegen_cpu.kernels.nests import NestWriter, Span
from tracegrad.codegen_cpu.kernels.schedule import Schedule
from tracegrad.codegen_cpu.kernels.strips import StripWriter, writer_for
from tracegrad.codegen_cpu.kernels.vectorizing import Level, whole_levels
from tracegrad.ir.dtypes import INT64
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import memory_type, times
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I32, I64, PTR, U8, UNOPTIMIZED, VOID, Function, Module, Reg
from tracegrad.loops.llvm.outlining import Stretch
from tracegrad.loops.nest import Nest, collapse, outermost_cut
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Kernel

T = TypeVar("T")

_RUN_TIME_SCRATCH = 48 << 10  # bytes of stack; longer rows go on the heap


def _frame_with_arguments(fn: Function, target: Target, arguments: Sequence[Buffer]) -> Frame:
    frame = Frame(fn, target, {buffer: fn.load(PTR, fn.args[1].offset(i, PTR)) for i, buffer in enumerate(arguments)})
    frame.is_inline = False
    frame.sizes = {
        x: fn.load(I64, address) for x, address in frame.addresses.items() if (x.dtype, x.size) == (INT64, 1)
    }
    return frame


def write_kernel(
    module: Module, target: Target, plan: Schedule, arguments: Sequence[Buffer], optimized: bool = True
) -> str:
    fn = Function(module, I32, KERNEL_PARAMETERS)
    fn.attributes = "" if optimized else UNOPTIMIZED
    write_task(_frame_with_arguments(fn, target, arguments), plan, fn.args[2])
    fn.ret(Status.OK)
    return module.add_unique("kernel", fn)


def write_task(frame: Frame, plan: Schedule, task: Reg) -> None:
    kernel = plan.kernel
    frame.registers, frame.variables[plan.task] = kernel.registers, task
    with _scratch(frame, plan) as scratch:
        frame.addresses.update(scratch)
        for nest in _in_parts(frame, plan.setup if kernel.rows != 1 else kernel.nests):
            writer = writer_for(frame, nest, whole_levels(nest.loops()), plan)
            writer.write()
            writer.finish()
        if kernel.rows != 1:
            rows, grain, tasks = map(frame.integer, (kernel.rows, plan.grain, plan.tasks))
            _write_rows(frame, plan, rows_of_task(rows, grain, tasks, task), scratch)


def _in_parts(frame: Frame, nests: Sequence[T]) -> Iterator[T]:
    """As a loop goes through these, the code that it has written for them is moved into functions of a fair size."""
    stretch = Stretch(frame.fn)
    for nest in nests:
        if not frame.is_inline:
            stretch.outline_if_long()
        yield nest


@contextmanager
def _scratch(frame: Frame, plan: Schedule) -> Iterator[dict[Buffer, Reg]]:
    """Memory for one tile of each private buffer."""
    fn, kernel = frame.fn, plan.kernel
    in_order = dict.fromkeys(store.buffer for nest in kernel.nests for store in nest.stores)
    rows = {x: plan.row_size(x) for x in in_order if x in kernel.private and x not in kernel.registers}
    fixed = {x: fn.stack(memory_type(x.dtype), n * plan.largest_tile) for x, n in rows.items() if isinstance(n, int)}
    if len(fixed) == len(rows):
        yield fixed
        return
    offsets, end = {}, fn.const(I64, 0)
    for buffer in (x for x in rows if x not in fixed):
        size = saturated(fn, rows[buffer] * (plan.tile or 1) * buffer.dtype.itemsize, frame.atom)
        offsets[buffer], end = end, fn.minimum((end + size + (CACHE_LINE - 1)) & -CACHE_LINE, LARGEST)
    memory, is_long = fn.variable(PTR, fn.stack(U8, _RUN_TIME_SCRATCH)), end > _RUN_TIME_SCRATCH
    with fn.when(is_long, unlikely=True):
        memory.set(fn.call("tg_allocate", PTR, frame.context, end))
        with fn.when(memory.get() == 0):
            fn.ret(Status.OUT_OF_MEMORY)
    yield fixed | {buffer: memory.get().offset(offset) for buffer, offset in offsets.items()}
    with fn.when(is_long, unlikely=True):
        fn.call("tg_free", VOID, frame.context, memory.get())


def _write_rows(frame: Frame, plan: Schedule, rows: tuple[Reg, Reg], scratch: dict[Buffer, Reg]) -> None:
    fn, kernel = frame.fn, plan.kernel
    share = ix.estimate(kernel.rows) if plan.cuts else -(-ix.estimate(kernel.rows) // plan.most_tasks)
    cuts = [_cut(nest, plan, plan.largest_tile if plan.tile else share) for nest in kernel.nests]
    writers = [writer_for(frame, nest, cut[0], plan) for nest, cut in zip(kernel.nests, cuts, strict=True)]

    def write_tile(start: Reg, stop: Reg) -> None:
        for buffer, memory in scratch.items():
            # Addressed as the whole buffer would be, with the tile's first row at the start of its memory.
            frame.addresses[buffer] = memory.offset(
                start * frame.integer(-plan.row_size(buffer)), memory_type(buffer.dtype)
            )
        for writer, (_, per_row) in _in_parts(frame, [*zip(writers, cuts, strict=True)]):
            scale = frame.integer(per_row)
            writer.write([(times(start, scale), times(stop, scale))])

    if plan.tile is None:
        write_tile(*rows)
    else:
        tile, work = frame.integer(plan.tile), plan.demand.work
        with fn.loop(*rows, tile, opaque=True) as start:
            write_tile(start, fn.minimum(start + tile, rows[1]))
            if polling.is_long(work // plan.most_tasks if isinstance(work, int) else work):
                polling.poll(fn)
    for writer in writers:
        writer.finish()


def _cut(nest: Nest, plan: Schedule, rows_at_once: int) -> tuple[list[Level], Integer]:
    """Levels whose outermost can be cut into the kernel's several rows, and how many of its iterations make one."""
    loops, rows = nest.loops(), plan.kernel.rows
    cut = outermost_cut(loops, rows)
    assert cut, "fusion admits only nests that follow the kernel's rows"
    count, per_row = cut
    grain = plan.grain * per_row if isinstance(rows, int) else 1
    outermost = Level(loops[:count], ix.estimate(per_row) * rows_at_once, grain if isinstance(grain, int) else 1)
    return [outermost, *whole_levels(loops[count:])], per_row


def write_epilogue(module: Module, target: Target, kernel: Kernel, arguments: Sequence[Buffer], grain: int) -> str:
    """Blocks start at multiples of `grain` columns."""
    fn = Function(module, I32, EPILOGUE_PARAMETERS)
    frame = _frame_with_arguments(fn, target, arguments)
    frame.registers = kernel.registers
    block: list[Span] = [(fn.args[2], fn.args[3]), (fn.args[4], fn.args[5])]
    for nest in kernel.nests:
        *rows, columns = collapse(nest.variables, (nest.breaks | {len(nest.variables) - 1}) - {0})
        levels = [
            Level(rows, 1),
            Level([columns], ix.estimate(columns.extent), grain if isinstance(columns.extent, int) else 1),
        ]
        if all(columns.stride(store.offset) == 1 for store in nest.stores):
            writer = NestWriter(frame, nest, levels)
            if levels[-1].grain > 1:
                writer.width = min(writer.width, grain)  # so that only the last block has a tail
            writer.write(block)
        else:
            StripWriter(frame, nest, levels[::-1], 0).write(block[::-1])
    fn.ret(Status.OK)
    return module.add_unique("epilogue", fn)
