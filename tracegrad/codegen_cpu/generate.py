"""Writes a graph's one native function, which runs the steps in order."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.codegen_cpu.abi import PROGRAM_PARAMETERS
from tracegrad.codegen_cpu.kernels.frame import LARGEST
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.program import ENTRY_SYMBOL, Program
from tracegrad.codegen_cpu.steps.blocks import ProgramWriter
from tracegrad.codegen_cpu.steps.forecast import foreseen_outputs, write_forecast
from tracegrad.ir import Graph
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I32, UNOPTIMIZED, Function
from tracegrad.loops.lower import lower
from tracegrad.loops.steps import LoopProgram, Repeat, all_steps
from tracegrad.passes.running import DEFAULTS, CompileOptions
from tracegrad.stages import stage

NewWriter = Callable[[Function, Machine, LoopProgram], ProgramWriter]


def generate(
    graph: Graph,
    machine: Machine,
    options: CompileOptions = DEFAULTS,
    new_writer: NewWriter = ProgramWriter,
    eager: bool = False,
) -> Program:
    """The graph must have been through `runtime.pipeline.optimize`. See `Machine.module` for `eager`."""
    loops, module = lower(graph, options), machine.module(eager)
    with stage("write LLVM"), module.function(ENTRY_SYMBOL, I32, PROGRAM_PARAMETERS, export=True) as fn:
        if not any(isinstance(step, Repeat) for step in all_steps(loops.steps)):
            fn.attributes = UNOPTIMIZED  # it only makes calls
        writer = new_writer(fn, machine, loops)
        writer.write()
    if loops.foreseen:
        write_forecast(module, writer.target, loops, writer.work)
    return Program(
        module,
        inputs=[value.type for value in graph.inputs],
        constants=[buffer.data for buffer in loops.constants if buffer.data is not None],
        outputs=[value.type for value in graph.outputs],
        arena_bytes=min(writer.memory.arena.size, LARGEST),
        nanoseconds=_nanoseconds(writer.work),
        checks=writer.target.checks,
        host_calls=writer.host_calls,
        overwritable=[(old, new) for old, new, _ in writer.overwritable],
        foreseen=foreseen_outputs(loops) if loops.foreseen else None,
        nanoseconds_to_miss=_nanoseconds(writer.work_to_last_guard),
    )


def _nanoseconds(work: Integer) -> int:
    return min(ix.estimate(work) // WORK_PER_NANOSECOND, LARGEST)
