"""Writes `forecast`, which tells a program's caller what follows from the run-time sizes of the inputs."""

from __future__ import annotations

from tracegrad.codegen_cpu.kernels.frame import Frame, Target, saturated
from tracegrad.codegen_cpu.kernels.lanes import Lanes
from tracegrad.codegen_cpu.program import FORECAST_SYMBOL
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.index import Atom, Integer
from tracegrad.loops.llvm import I64, PTR, Module, Reg
from tracegrad.loops.nest import size_buffers
from tracegrad.loops.scalars import walk
from tracegrad.loops.steps import LoopProgram


def is_foreseen(loops: LoopProgram, *integers: Integer) -> bool:
    return all(buffer in loops.foreseen for buffer in size_buffers(integers))


def foreseen_outputs(loops: LoopProgram) -> list[int]:
    """The outputs of run-time size that the caller can allocate."""
    return [i for i, shape in enumerate(loops.output_shapes) if size_buffers(shape) and is_foreseen(loops, *shape)]


def write_forecast(module: Module, target: Target, loops: LoopProgram, work: Integer) -> None:
    with module.function(FORECAST_SYMBOL, I64, (PTR,), export=True) as fn:
        scalars = list(walk(loops.foreseen.values()))

        def slot(number: int) -> Reg:
            return fn.load(PTR, fn.args[0].offset(number, PTR))

        addresses = {buffer: slot(number) for number, buffer in enumerate(loops.inputs) if not buffer.shape}
        scope = Lanes(Frame(fn, target, addresses), compact=True)
        for scalar in scalars:
            scope.value(scalar)

        def size(atom: Atom) -> Reg | int:
            assert isinstance(atom, ix.Size)
            formula = loops.foreseen.get(atom.buffer)
            return scope.value(formula) if formula else ix.estimate(ix.of(atom))

        for position in foreseen_outputs(loops):
            words = slot(len(loops.inputs) + len(loops.constants) + position)
            for axis, extent in enumerate(loops.output_shapes[position], 1):
                fn.store(saturated(fn, extent, size), words.offset(axis, I64))
        fn.ret(saturated(fn, work, size) // WORK_PER_NANOSECOND)
