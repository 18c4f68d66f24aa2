"""The description of a matrix product that `i32 tg_gemm_f32(ptr context, ptr problem)` and `tg_gemm_f64` take."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.gemm.geometry import divide_with_rest
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I64, PTR, Reg, Ty
from tracegrad.loops.steps import Product

WORDS_PER_BATCH_AXIS = 3


class Problem(Words):
    """The 64-bit words of `C = A @ B`. Strides count elements and are arbitrary. C is contiguous and is overwritten.

    The epilogue is null, or

        i32 epilogue(ptr context, ptr arguments, i64 row_start, i64 row_stop, i64 column_start, i64 column_stop)

    It is called once for each finished block of C, on the thread that made the block, and may overwrite it. Rows are
    numbered `batch * M + row`, and `column_start` is a multiple of 64 bytes. A status other than OK ends the product.

    PACKED is null, or points at `packed_bytes` bytes, 64-byte aligned, in which B stays packed from call to call. The
    caller zeroes their first word, and until it does so again passes the same sizes, no batch axes and the same B.
    One call at a time may use them. The bits of C do not depend on PACKED.
    """

    M = 0
    N = 1
    K = 2
    A = 3
    A_ROW = 4
    A_COLUMN = 5
    B = 6
    B_ROW = 7
    B_COLUMN = 8
    C = 9
    EPILOGUE = 10
    EPILOGUE_ARGUMENTS = 11
    PACKED = 12
    A_SCALE = 13  # null, or points at a number that each element of A is multiplied by, and rounded, before it is used
    B_SCALE = 14
    BATCH_RANK = 15
    BATCHES = 16  # from here on, for each batch axis, outermost first: its extent, A's stride and B's stride


def words(
    product: Product, integer: Callable[[Integer], Reg | int], a: Reg | int, b: Reg | int, *c_to_scales: Reg | int
) -> list[Reg | int]:
    (*batches, m, n), a_strides, b_strides = product.shape, product.a.strides, product.b.strides
    axes = [x for axis in zip(batches, a_strides, b_strides, strict=False) for x in axis]
    operands = [a, *map(integer, a_strides[-2:]), b, *map(integer, b_strides[-2:])]
    return [*map(integer, (m, n, product.depth)), *operands, *c_to_scales, len(batches), *map(integer, axes)]


def operands_of_batch(problem: Reg, matrix: Reg, element: Ty) -> tuple[Reg, Reg, Reg]:
    """The addresses of A and B for a matrix's number, and what is left of that number after the batch axes."""
    fn, rank = problem.fn, Problem.BATCH_RANK.load(problem)
    a, b = (fn.variable(PTR, word.load(problem, PTR)) for word in (Problem.A, Problem.B))
    number = fn.variable(I64, matrix)
    with fn.loop(0, rank) as inner_axes:
        axis = Problem.BATCHES.address(problem).offset((rank - 1 - inner_axes) * WORDS_PER_BATCH_AXIS, I64)
        extent, a_stride, b_stride = (fn.load(I64, axis.offset(i, I64)) for i in range(WORDS_PER_BATCH_AXIS))
        outer, index = divide_with_rest(number.get(), extent)
        number.set(outer)
        a.set(a.get().offset(index * a_stride, element))
        b.set(b.get().offset(index * b_stride, element))
    return a.get(), b.get(), number.get()
