"""Small matrices, written out element by element: code that calls no library, and vectorises across a stack."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tracegrad.ir import Dim
from tracegrad.ops.builder import Builder
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import concatenate, join, reshape, slice_axis, without
from tracegrad.ops.loop import run_scan

# Rows of elements, each of which has the axes of the stack.
Grid: TypeAlias = list[list[Expr]]

# Up to here it runs four times faster than LAPACK or more. At 8 an inverse gains nothing, and takes seconds to compile.
LONGEST_SIDE = 6


def is_small(*sides: Dim) -> bool:
    return all(isinstance(side, int) and 0 < side <= LONGEST_SIDE for side in sides)


def unstacked(x: Expr, axis: int = -1) -> list[Expr]:
    """The parts along an axis of fixed size. If `stacked` made `x` of them, it never has to be stored."""
    axis %= x.ndim
    count: Any = x.shape[axis]
    parts = x.made_by(concatenate)
    if not (parts and x.params["axis"] == axis and [part.shape[axis] for part in parts] == [1] * count):
        parts = [slice_axis(x, axis, i, 1) for i in range(count)]
    return [part.reshape(without(x.shape, [axis])) for part in parts]


def stacked(parts: Sequence[Expr], axis: int = -1) -> Expr:
    shape = parts[0].shape
    axis %= len(shape) + 1
    return join([part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def elements(x: Expr) -> Grid:
    """The matrices of a stack as a `Grid`. `matrix` is the reverse."""
    *batch, rows, columns = x.shape
    assert isinstance(rows, int) and isinstance(columns, int)
    source = x.made_by(reshape)
    flat = unstacked((source[0] if source else x).reshape([*batch, rows * columns]))
    return [flat[i * columns : (i + 1) * columns] for i in range(rows)]


def matrix(grid: Grid) -> Expr:
    return stacked([x for row in grid for x in row]).reshape([*grid[0][0].shape, len(grid), len(grid[0])])


def for_each_index(step: Callable[..., Sequence[Expr]], carries: Sequence[Expr], *xs: Expr) -> Sequence[Expr]:
    """Folds `step(*carries, index, *parts)` over the first axis of `xs`: in a loop, unless that is short."""
    builder, count = xs[0].builder, xs[0].shape[0]
    if is_small(count):
        for index, parts in enumerate(zip(*(unstacked(x, 0) for x in xs), strict=True)):
            carries = step(*carries, builder.size(index), *parts)
        return carries

    def body(_: Builder, carried: list[Expr], parts: list[Expr], __: list[Expr]) -> Sequence[Expr]:
        return step(*carried, *parts)

    return run_scan(builder, body, carries, [builder.iota(count), *xs], [], count).carries
