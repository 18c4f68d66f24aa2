"""Values that are zero here, but not nearby: they cost nothing to compute, and have a derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad.ops.elementwise import Elementwise
from tracegrad.ops.expr import Expr
from tracegrad.ops.markers import stop_gradient
from tracegrad.ops.primitive import Linear, Primitive, batch_first
from tracegrad.ops.products import dot, swap_last

# Zeros, with the operand's derivative.
vanish = Elementwise(
    "vanish",
    lambda x: x.type,
    np.zeros_like,
    jvp=lambda tangents, out, x: tangents[0],
    decompose=lambda x: x.full_like(0),
)


def with_derivative_of(value: Expr, x: Expr) -> Expr:
    """`value`, with the derivative of `x` in place of its own."""
    return stop_gradient(value) - vanish(-x)


def dot_of_zeros(a: Expr, b: Expr, first: bool = False, second: bool = False) -> Expr:
    """`dot(a, b)`, where the `first` or the `second` is zero. Only a derivative by each zero takes any work."""
    return vanishing_dot(a, b, first=first, second=second) if first or second else dot(a, b)


def _jvp(tangents: Sequence[Any], out: Expr, a: Expr, b: Expr, first: bool, second: bool) -> Expr:
    ta, tb = tangents
    shares = [] if ta is None else [dot_of_zeros(ta, b, second=second)]
    shares += [] if tb is None else [dot_of_zeros(a, tb, first=first)]
    return sum(shares[1:], shares[0])


def _transpose(ct: Expr, a: Any, b: Any, first: bool, second: bool) -> list[Expr | None]:
    if isinstance(a, Linear):
        return [dot_of_zeros(ct, swap_last(b), second=second), None]
    return [None, dot_of_zeros(swap_last(a), ct, first=first)]


vanishing_dot: Primitive = Primitive(
    "vanishing_dot",
    lambda a, b, **_: dot.infer(a, b),
    lambda a, b, **_: np.zeros((*a.shape[:-1], b.shape[-1]), a.dtype),
    jvp=_jvp,
    transpose=_transpose,
    decompose=lambda a, b, **_: a.builder.full((*a.shape[:-1], b.shape[-1]), 0, a.dtype),
    batch=batch_first("vanishing_dot"),
)
