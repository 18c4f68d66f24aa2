"""Formulas and checks on lengths of axes, which stay in Python when the lengths are fixed."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ops import Expr
from tracegrad.trace import current_trace


def total(*lengths: Dim) -> Dim:
    terms = [length for length in lengths if length != 0] or [0]
    return current_trace().dim(lambda first, *rest: sum(rest, first), *terms)


def excess(length: Dim, other: Dim) -> Dim:
    """`length - other`, or 0 if that is negative."""
    return ops.span(current_trace(), other, length)


def shorter(a: Dim, b: Dim) -> Dim:
    if a == b:
        return a
    return current_trace().dim(lambda a, b: min(a, b) if isinstance(a, int) else ops.minimum(a, b), a, b)


def longer(a: Dim, b: Dim) -> Dim:
    if a == b:
        return a
    return current_trace().dim(lambda a, b: max(a, b) if isinstance(a, int) else ops.maximum(a, b), a, b)


def quotient(length: Dim, divisor: int) -> Dim:
    return current_trace().dim(lambda n: n // divisor if isinstance(n, int) else ops.floor_divide(n, divisor), length)


def as_value(length: Dim) -> Expr:
    return current_trace().size(length)


def at_least(length: Dim, least: Dim, message: str, error: type[Exception] = ValueError) -> Dim:
    """`length`, checked. Whatever relies on the check must use the result. `message` may show the length as "{}".

    A size that comes from the result cannot leave a loop's body or a branch, so a function's own should not.
    """
    if isinstance(length, int) and isinstance(least, int):
        if length < least:
            raise error(message.replace("{}", str(length)))
        return length
    return ops.check(as_value(length), as_value(length) >= as_value(least), error=error, message=message).value
