"""Small products whose B the micro-kernels can read as it lies. Planning them would take as long as multiplying."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.gemm.geometry import LINE_BYTES, Geometry
from tracegrad.codegen_cpu.gemm.plan import BLOCK_DEPTH, SMALLEST_TASK, estimate, kept_layout
from tracegrad.codegen_cpu.gemm.problem import Problem, operands_of_batch
from tracegrad.codegen_cpu.gemm.tiles import Panels
from tracegrad.loops.llvm import I32, I64, PTR, UNOPTIMIZED, VOID, Function, Module, Reg


def multiply_if_small(fn: Function, geometry: Geometry, context: Reg, problem: Reg, batches: Reg) -> None:
    """Returns from `fn` if it does. The product is not empty."""
    rows, columns, depth = (word.load(problem) for word in (Problem.M, Problem.N, Problem.K))
    nanoseconds, width = estimate(geometry, rows, columns, depth), geometry.panel_columns
    is_whole = columns & fn.select(columns < width, fn.const(I64, geometry.lanes - 1), width - 1) == 0
    with fn.when((nanoseconds <= SMALLEST_TASK) & (depth <= BLOCK_DEPTH) & is_whole):
        packed = Problem.PACKED.load(problem, PTR)
        is_ready = fn.variable(
            I64, ((Problem.B_COLUMN.load(problem) == 1) & (Problem.B_SCALE.load(problem) == 0)).to(I64)
        )
        with fn.when(packed != 0):
            is_ready.set((fn.load(I64, packed) == kept_layout(columns, depth)).to(I64))
        with fn.when((is_ready.get() != 0) & (Problem.A_SCALE.load(problem) == 0)):
            with fn.when(batches == 1):
                fn.ret(fn.call("small_task", I32, context, problem, fn.const(I64, 0)))
            task = fn.symbol("small_task")
            fn.ret(fn.call("tg_parallel", I32, context, task, problem, batches, batches * nanoseconds))


def define(module: Module, geometry: Geometry) -> None:
    element, width = geometry.element, geometry.panel_columns
    with module.function("small_task", I32, KERNEL_PARAMETERS) as fn:
        fn.attributes = UNOPTIMIZED
        context, problem, batch = fn.args
        rows, columns, depth = (word.load(problem) for word in (Problem.M, Problem.N, Problem.K))
        a, b, _ = operands_of_batch(problem, batch, element)
        packed, top = Problem.PACKED.load(problem, PTR), batch * rows
        is_kept = packed != 0
        panels = Panels.new(
            fn,
            a_row=Problem.A_ROW.load(problem),
            a_column=Problem.A_COLUMN.load(problem),
            b_row=fn.select(is_kept, fn.minimum(columns, width), Problem.B_ROW.load(problem)),
            b_panel=fn.select(is_kept, depth * width, width),
            c_row=columns,
            depth=depth,
            wanted=problem,
        )
        b, c = (
            fn.select(is_kept, packed.offset(LINE_BYTES), b),
            Problem.C.load(problem, PTR).offset(top * columns, element),
        )
        fn.call("multiply_panels", VOID, panels, a, b, c, rows, columns)
        epilogue, arguments = Problem.EPILOGUE.load(problem, PTR), Problem.EPILOGUE_ARGUMENTS.load(problem, PTR)
        with fn.when(epilogue == 0):
            fn.ret(Status.OK)
        fn.ret(fn.call(epilogue, I32, context, arguments, top, top + rows, fn.const(I64, 0), columns))
