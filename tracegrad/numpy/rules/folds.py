"""Reductions and running forms of any binary function, for the ufuncs that have no primitive for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tracegrad import ops
from tracegrad.ops import Builder, Expr
from tracegrad.ops.index_maps import without
from tracegrad.ops.loop import run_scan

Combine: TypeAlias = Callable[[Expr, Expr], Expr]


def by_halves(combine: Combine, x: Expr, axis: int, neutral: Expr) -> Expr:
    """An associative reduction, in a number of steps that is logarithmic in the length, if that is fixed."""
    rows = x.move_axis(axis, 0)
    filler = neutral.broadcast_to((1, *rows.shape[1:]))
    rows = ops.join([filler, rows], 0)
    while isinstance(size := rows.shape[0], int) and size > 1:
        half = (size + 1) // 2
        rows = ops.join([rows, filler], 0) if size % 2 else rows
        rows = combine(ops.slice_axis(rows, 0, 0, half), ops.slice_axis(rows, 0, half, half))
    return rows.reshape(rows.shape[1:]) if size == 1 else in_order(combine, rows)[0]


def by_doubling(combine: Combine, x: Expr, axis: int) -> Expr:
    """The running form of an associative function, likewise."""
    size, done = x.shape[axis], 1
    if not isinstance(size, int):
        return in_order(combine, x.move_axis(axis, 0))[1].move_axis(0, axis)
    while done < size:
        later = combine(ops.slice_axis(x, axis, 0, size - done), ops.slice_axis(x, axis, done, size - done))
        x, done = ops.join([ops.slice_axis(x, axis, 0, done), later], axis), 2 * done
    return x


def in_order(combine: Combine, rows: Expr, restarts: Expr | None = None) -> tuple[Expr, Expr]:
    """A loop down the first axis: its last result, and all of them. It starts afresh wherever `restarts` holds."""
    outer, length = rows.builder, rows.shape[0]
    if restarts is None:
        restarts = ops.equal(outer.iota(length), 0)

    def step(builder: Builder, carries: list[Expr], xs: list[Expr], _: list[Expr]) -> Sequence[Expr]:
        row, fresh = xs
        # Ones are harmless to every ufunc, so the result that is dropped raises nothing and has a finite derivative.
        combined = combine(ops.select(fresh, 1, carries[0]), ops.select(fresh, 1, row))
        return [ops.select(fresh, row, combined)] * 2

    start = outer.full(without(rows.shape, [0]), 0, rows.dtype)
    loop = run_scan(outer, step, [start], [rows, restarts], [], length)
    return loop.carries[0], loop.ys[0]
