"""The entry point. It deals with empty products, and splits a long K when C is too small to keep the threads busy."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Status
from tracegrad.codegen_cpu.gemm.geometry import Geometry, divide, divide_up
from tracegrad.codegen_cpu.gemm.plan import BLOCK_DEPTH
from tracegrad.codegen_cpu.gemm.problem import WORDS_PER_BATCH_AXIS, Problem
from tracegrad.codegen_cpu.gemm.small import multiply_if_small
from tracegrad.codegen_cpu.gemm.workspace import Workspace
from tracegrad.loops.llvm import I32, I64, PTR, UNOPTIMIZED, VOID, Function, Module, Reg

SMALLEST_PART_DEPTH = 4 * BLOCK_DEPTH
MOST_PARTS = 64
PARTIAL_SUM_BYTES = 1 << 20
_RESULT_WORDS = (Problem.C, Problem.EPILOGUE, Problem.EPILOGUE_ARGUMENTS)


def define(module: Module, geometry: Geometry, name: str) -> None:
    _define_without_depth(module, geometry)
    _define_in_parts(module, geometry)
    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        fn.attributes = UNOPTIMIZED
        context, problem = fn.args
        batches, depth = _count_batches(fn, problem), Problem.K.load(problem)
        size = batches * Problem.M.load(problem) * Problem.N.load(problem)
        with fn.when(size == 0):
            fn.ret(Status.OK)
        with fn.when(depth == 0):
            fn.ret(fn.call("multiply_without_depth", I32, context, problem, batches))
        multiply_if_small(fn, geometry, context, problem, batches)
        with fn.when((depth >= 2 * SMALLEST_PART_DEPTH) & (2 * size * geometry.element.bytes <= PARTIAL_SUM_BYTES)):
            fn.ret(fn.call("multiply_in_parts", I32, context, problem, batches))
        c, epilogue = Problem.C.load(problem, PTR), Problem.EPILOGUE.load(problem, PTR)
        fn.ret(fn.call("multiply", I32, context, problem, c, epilogue, depth, batches))


def _define_without_depth(module: Module, geometry: Geometry) -> None:
    with module.function("multiply_without_depth", I32, (PTR, PTR, I64)) as fn:
        fn.attributes = UNOPTIMIZED
        context, problem, batches = fn.args
        rows, columns = batches * Problem.M.load(problem), Problem.N.load(problem)
        c, epilogue, arguments = (word.load(problem, PTR) for word in _RESULT_WORDS)
        zeros, one = fn.variable(geometry.element, 0).address, fn.const(I64, 1)
        outer_product = Problem.new(fn, m=rows, n=columns, k=one, a=zeros, b=zeros, epilogue_arguments=arguments)
        fn.ret(fn.call("multiply", I32, context, outer_product, c, epilogue, one, one))


def _define_in_parts(module: Module, geometry: Geometry) -> None:
    with module.function("multiply_in_parts", I32, (PTR, PTR, I64)) as fn:
        fn.attributes = UNOPTIMIZED
        context, problem, batches = fn.args
        rows, columns, depth = batches * Problem.M.load(problem), Problem.N.load(problem), Problem.K.load(problem)
        c, epilogue, arguments = (word.load(problem, PTR) for word in _RESULT_WORDS)
        size, room = rows * columns, fn.const(I64, PARTIAL_SUM_BYTES // geometry.element.bytes)
        zero, one = fn.const(I64, 0), fn.const(I64, 1)

        def multiply(problem: Reg, result: Reg, part_depth: Reg, matrices: Reg) -> Reg:
            return fn.call("multiply", I32, context, problem, result, fn.const(PTR, 0), part_depth, matrices)

        parts = fn.minimum(fn.minimum(divide(depth, SMALLEST_PART_DEPTH), divide(room, size)), MOST_PARTS)
        workspace = fn.call("borrow_workspace", PTR)
        with fn.when(workspace == 0):
            fn.ret(Status.OUT_OF_MEMORY)
        partial_sums = Workspace.PACKED_B.address(workspace)
        status = fn.variable(I32, multiply(problem, partial_sums, divide_up(depth, parts), parts * batches))
        with fn.when(status.get() == Status.OK):
            ones = fn.variable(geometry.element, 1).address
            summation = Problem.new(fn, m=one, n=size, k=parts, a=ones, b=partial_sums, b_row=size, b_column=one)
            status.set(multiply(summation, c, parts, one))
        fn.call("return_workspace", VOID, workspace)
        with fn.when((status.get() == Status.OK) & (epilogue != 0)):
            status.set(fn.call(epilogue, I32, context, arguments, zero, rows, zero, columns))
        fn.ret(status.get())


def _count_batches(fn: Function, problem: Reg) -> Reg:
    batches = fn.variable(I64, 1)
    with fn.loop(0, Problem.BATCH_RANK.load(problem)) as axis:
        extent = fn.load(I64, Problem.BATCHES.address(problem).offset(axis * WORDS_PER_BATCH_AXIS, I64))
        batches.set(batches.get() * extent)
    return batches.get()
