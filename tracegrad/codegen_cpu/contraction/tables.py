"""Lists where consecutive positions of several axes lie in memory."""

from __future__ import annotations

from tracegrad.codegen_cpu.contraction.problem import WORDS_PER_AXIS
from tracegrad.codegen_cpu.gemm.geometry import Geometry, divide
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg

IN_A, IN_B = 1, 2  # the word of an axis that has the stride


def define(module: Module, geometry: Geometry) -> None:
    """Defines `void list_offsets(ptr table, ptr axes, i64 rank, i64 operand, i64 first, i64 count)`, in bytes."""
    with module.function("list_offsets", VOID, (PTR, PTR, I64, I64, I64, I64), export=True) as fn:
        table, axes, rank, operand, first, count = fn.args

        def extent_and_step(axis: Reg | int) -> tuple[Reg, Reg]:
            words = axes.offset(axis * WORDS_PER_AXIS, I64)
            return fn.load(I64, words), fn.load(I64, words.offset(operand, I64)) * geometry.element.bytes

        (length, step), done = extent_and_step(0), fn.variable(I64, 0)
        with fn.forever() as runs:
            runs.leave_if(done.get() >= count)
            position = first + done.get()
            outer, offset = fn.variable(I64, divide(position, length)), fn.variable(I64)
            skipped = position - outer.get() * length
            offset.set(skipped * step)
            with fn.loop(1, rank, opaque=True) as axis:
                extent, stride = extent_and_step(axis)
                rest = divide(outer.get(), extent)
                offset.set(offset.get() + (outer.get() - rest * extent) * stride)
                outer.set(rest)
            stop = fn.minimum(done.get() + length - skipped, count)
            with fn.loop(done.get(), stop, runs=True, opaque=True) as entry:
                fn.store(offset.get(), table.offset(entry, I64))
                offset.set(offset.get() + step)
            done.set(stop)
