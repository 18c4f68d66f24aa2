"""What `i32 tg_contract_f32(ptr context, ptr problem)` and `tg_contract_f64` take, and how they share the work out."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.codegen_cpu.abi import Words
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import Reg
from tracegrad.loops.steps import Contraction

WORDS_PER_AXIS = 3
BLOCK_DEPTH = 288  # a 3x3 window of 32 channels
MOST_ROWS = 768
MOST_COLUMNS = 128

_Axis = tuple[Integer, Integer, Integer]


class Problem(Words):
    """The words of `C[row, group * N + column] = sum(A[group, row, depth] * B[group, depth, column])`.

    Strides count elements and are arbitrary. C is contiguous. The epilogue is as in `gemm.problem.Problem`, except that
    a block starts at a whole panel of its group's columns.
    """

    M = 0
    N = 1
    K = 2
    GROUPS = 3
    A = 4
    A_GROUP = 5
    B = 6
    B_GROUP = 7
    B_COLUMN = 8
    C = 9
    EPILOGUE = 10
    EPILOGUE_ARGUMENTS = 11
    EDGE = 12  # the kernel that `abi.edge_routine` names, if it names one
    ROW_RANK = 13
    DEPTH_RANK = 14
    AXES = 15  # for each axis of the rows and then of the depth, innermost first: its extent, A's stride and B's stride


def words(
    step: Contraction, integer: Callable[[Integer], Reg | int], a: Reg | int, b: Reg | int, *c_to_edge: Reg | int
) -> list[Reg | int]:
    (*rows, columns), (a_group, *a_steps), (b_group, *b_steps, b_column) = step.shape, step.a.strides, step.b.strides
    row_axes: list[_Axis] = [(extent, stride, 0) for extent, stride in zip(rows, a_steps, strict=False)]
    depth_axes = list(zip(step.depths, a_steps[len(rows) :], b_steps, strict=True))
    row_axes, depth_axes = (axes[::-1] if step.winograd else _joined(axes) for axes in (row_axes, depth_axes))
    sizes = map(integer, (ix.product(rows), columns // step.groups, step.depth, step.groups))
    operands = [a, integer(a_group), b, integer(b_group), integer(b_column)]
    axes = [integer(x) for axis in (*row_axes, *depth_axes) for x in axis]
    return [*sizes, *operands, *c_to_edge, len(row_axes), len(depth_axes), *axes]


def _joined(axes: list[_Axis]) -> list[_Axis]:
    """Innermost first. Neighbours that walk both operands as one axis would are joined, and there is at least one."""
    joined: list[_Axis] = []
    for extent, a, b in reversed([axis for axis in axes if axis[0] != 1]):
        if joined and (a, b) == (joined[-1][0] * joined[-1][1], joined[-1][0] * joined[-1][2]):
            joined[-1] = (extent * joined[-1][0], *joined[-1][1:])
        else:
            joined.append((extent, a, b))
    return joined or [(1, 0, 0)]


class Cuts(Words):
    """A task takes a block of the rows, a block of one group's columns, and a part of the depth."""

    PROBLEM = 0
    ROWS = 1
    ROW_BLOCKS = 2
    COLUMNS = 3
    COLUMN_BLOCKS = 4
    PART_DEPTH = 5
    PARTS = 6
    SUMS = 7  # a matrix like C for each part; C itself if there is one part


class Block(Words):
    """What `i32 multiply_block(ptr context, ptr problem, ptr block)` computes, within the limits above."""

    TOP = 0
    ROWS = 1
    LEFT = 2
    COLUMNS = 3
    FRONT = 4
    DEPTH = 5
    GROUP = 6
    SUMS = 7  # a matrix like C
    FINISHES = 8  # whether the epilogue follows
