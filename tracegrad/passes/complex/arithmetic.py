"""Sums, products and quotients of complex numbers, from their parts.

An elementwise product keeps the terms of an imaginary part that is zero, since the sign of a zero picks the side of a
branch cut. A matrix product, whose sums start from +0, leaves them out.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL, DType, real_dtype
from tracegrad.ops import Builder, Expr, Primitive, make_complex, select
from tracegrad.ops.index_maps import without
from tracegrad.ops.loop import run_scan
from tracegrad.passes.rewrite import Rules

RULES = Rules()


@RULES.on(ops.convert)
def convert(x: Expr, dtype: DType) -> Expr:
    return make_complex(x.real.astype(real_dtype(dtype)), x.imag.astype(real_dtype(dtype)))


@RULES.on(ops.conjugate)
def conjugate(z: Expr) -> Expr:
    return make_complex(z.real, -z.imag)


@RULES.on(ops.multiply)
def multiply(a: Expr, b: Expr) -> Expr:
    return make_complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@RULES.on(ops.divide)
def divide(a: Expr, b: Expr) -> Expr:
    """Smith's method, which never squares a part."""
    is_wide = b.builder.full(b.shape, True, BOOL) if b.imag.uniform == 0 else abs(b.real) >= abs(b.imag)
    large, small = select(is_wide, b.real, b.imag), select(is_wide, b.imag, b.real)
    is_zero = ops.equal(b, 0)
    ratio = small / large
    scale = 1 / select(is_zero, 0, large + small * ratio)
    real = select(is_wide, a.real + a.imag * ratio, a.real * ratio + a.imag)
    imag = select(is_wide, a.imag - a.real * ratio, a.imag * ratio - a.real)
    return make_complex(select(is_zero, a.real, real) * scale, select(is_zero, a.imag, imag) * scale)


@RULES.on(ops.absolute)
def absolute(z: Expr) -> Expr:
    return abs(z.real) if z.imag.uniform == 0 else ops.hypot(z.real, z.imag)


@RULES.on(ops.sign)
def sign(z: Expr) -> Expr:
    size, is_infinite = abs(z), [ops.equal(abs(part), float("inf")) for part in (z.real, z.imag)]
    real, imag = (
        select(own & ~other, ops.sign(part), part / select(ops.equal(size, 0), 1, size))
        for part, own, other in zip((z.real, z.imag), is_infinite, is_infinite[::-1], strict=True)
    )
    return make_complex(real, imag)


def _bilinear(op: Primitive, a: Expr, b: Expr, **params: Any) -> Expr:
    def product(x: Expr, y: Expr) -> Expr | None:
        return None if x.uniform == 0 or y.uniform == 0 else op(x, y, **params)

    def total(*terms: Expr | None) -> Expr:
        present = [term for term in terms if term is not None]
        return reduce(ops.add, present) if present else op(a.real, b.real, **params).full_like(0)

    both = product(a.imag, b.imag)
    real = total(op(a.real, b.real, **params), None if both is None else -both)
    return make_complex(real, total(product(a.real, b.imag), product(a.imag, b.real)))


for _op in (ops.dot, ops.correlate, *ops.CONVOLUTIONS):
    RULES.on(_op)(partial(_bilinear, _op))


def _running(step: Callable[..., Expr], operands: list[Expr], axis: int, reverse: bool) -> Expr:
    """`step(previous, *elements)` along an axis, starting with an element of the last operand."""
    rows, builder = [x.move_axis(axis, 0) for x in operands], operands[0].builder

    def body(inner: Builder, state: list[Expr], elements: list[Expr], consts: list[Expr]) -> list[Expr]:
        result = select(state[1], elements[-1], step(state[0], *elements))
        return [result, state[1].full_like(False), result]

    start = builder.full(rows[0].shape[1:], 0, rows[0].dtype)
    is_first = builder.full((), True, BOOL)
    (results,) = run_scan(builder, body, [start, is_first], rows, [], rows[0].shape[0], reverse=reverse).ys
    return results.move_axis(0, axis)


@RULES.on(ops.cumprod)
def cumprod(z: Expr, axis: int, reverse: bool) -> Expr:
    return _running(ops.multiply, [z], axis, reverse)


@RULES.on(ops.recurrence)
def recurrence(factors: Expr, terms: Expr, axis: int, reverse: bool) -> Expr:
    return _running(lambda previous, factor, term: term + factor * previous, [factors, terms], axis, reverse)


@RULES.on(ops.reduce_prod)
def product(z: Expr, axes: tuple[int, ...]) -> Expr:
    builder, kept = z.builder, without(z.shape, axes)
    count = ops.element_count(builder, [z.shape[axis] for axis in axes])
    rows = z.transpose([*axes, *without(range(z.ndim), axes)]).reshape((count, *kept))
    start = builder.full(kept, 1, z.dtype)
    return run_scan(builder, lambda _, total, row, __: [total[0] * row[0]], [start], [rows], [], count).carries[0]
