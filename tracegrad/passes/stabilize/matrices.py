"""Rules for linear algebra: a product with an inverse is a solve, and a determinant's logarithm never forms it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Node, Op
from tracegrad.ir.dtypes import is_complex
from tracegrad.ops import Expr
from tracegrad.ops.linalg.determinants import det, slogdet
from tracegrad.ops.linalg.factored import inverse, solve
from tracegrad.passes.couple.axes import is_diagonal_mask
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.stabilize.family import on_each
from tracegrad.passes.stabilize.logarithms import LOGARITHMS
from tracegrad.passes.stabilize.reading import MAX_FACTORS, Seen, maker, see

RULES = Rules()


def _inverse_behind(x: Expr) -> tuple[Node, list[int]] | None:
    """The inverse that `x` is, with its axes in some order."""
    value, order = x.value, list(range(x.ndim))
    while (node := maker(value)) and node.op is ops.transpose:
        value, order = node.inputs[0], [node.params["order"][axis] for axis in order]
    return (node, order) if node and node.op is inverse else None


def _solved(node: Node, order: list[int], b: Expr) -> Expr | None:
    """The inverse that `node` makes, with its axes in this `order`, times `b`. None if the stack is reordered."""
    if order[:-2] != list(range(len(order) - 2)):
        return None
    a, *factors = (Expr(b.builder, value) for value in node.inputs)
    b = b.broadcast_to((*a.shape[:-1], b.shape[-1]))
    return solve.results(a, b, *factors, **node.params, transposed=order[-2] > order[-1])[0]


def _product_as_solve(x: Expr, b: Expr, is_turned: bool) -> Expr | None:
    """`x @ b`, or `x.T @ b`. Where `b` is one matrix, `x` may be a whole stack with its rows joined."""
    joined = x.made_by(ops.reshape) if x.ndim == 2 and maker(x.value) else None
    summed = (0 if joined else -2) if is_turned else -1
    source = joined[0] if joined else x
    if source.ndim < 2 or source.shape[summed] != b.shape[-2] or not (found := _inverse_behind(source)):
        return None
    node, order = found
    order.append(order.pop(summed))
    result = _solved(node, order, b)
    return None if result is None else result.reshape((*x.shape[:-2], x.shape[-1 if is_turned else -2], b.shape[-1]))


@RULES.on(ops.dot)
def inverse_times_matrix(a: Expr, b: Expr) -> Expr | None:
    """inv(a) @ b -> solve(a, b)"""
    return _product_as_solve(a, b, is_turned=False)


@RULES.on(ops.dot)
def matrix_times_inverse(a: Expr, b: Expr) -> Expr | None:
    """a @ inv(b) -> solve(b.T, a.T).T"""
    if not any(map(_inverse_behind, [b, *(b.made_by(ops.reshape) or ())])):
        return None
    result = _product_as_solve(b, ops.swap_last(a), is_turned=True)
    return None if result is None else ops.swap_last(result)


class _Polar(NamedTuple):
    """A number as its sign and the logarithm of its size."""

    sign: Expr
    logarithm: Expr


def _polar(seen: Seen, depth: int) -> _Polar | None:
    """Of a determinant, or of products, quotients and fixed powers among which there is one."""
    op = seen.op if depth else None
    if op is det:
        sign, logarithm = map(seen.carry, slogdet.results(*seen.inputs))
        if is_complex(seen.dtype):
            return _Polar(sign, logarithm)
        return _Polar(sign.astype(seen.dtype), logarithm.astype(seen.dtype))
    if is_complex(seen.core.dtype):
        return None
    if op in (ops.multiply, ops.divide):
        found = [_polar(x, depth - 1) for x in seen.operands]
        if not any(found):
            return None
        left, right = (
            polar or _Polar(ops.sign(x.build()), ops.log(abs(x.build())))
            for polar, x in zip(found, seen.operands, strict=True)
        )
        sign = left.sign * right.sign
        return _Polar(sign, left.logarithm + (-right.logarithm if op is ops.divide else right.logarithm))
    if op not in (ops.absolute, ops.negative, ops.sqrt, ops.power, ops.integer_power):
        return None
    base = seen.operands[0]
    exponent = seen.operands[1].number if op is ops.power else seen.core.params.get("exponent", 0.5)
    if is_complex(base.core.dtype):
        base = base._replace(dtype=base.core.dtype)
    inner = _polar(base, depth - 1) if exponent else None
    if inner is None:
        return None
    if op is ops.absolute:
        return _Polar(abs(inner.sign).astype(seen.dtype), inner.logarithm.astype(seen.dtype))
    if op is ops.negative:
        return _Polar(-inner.sign, inner.logarithm)
    assert exponent
    if exponent % 1:
        return _Polar(ops.select(inner.sign < 0, math.nan, inner.sign), inner.logarithm * exponent)
    return _Polar(inner.sign if exponent % 2 else abs(inner.sign), inner.logarithm * exponent)


def log_of_determinant(op: Op, x: Expr) -> Expr | None:
    """log(det(a)), log(abs(det(a))), log(c * sqrt(det(a))) -> by slogdet(a), and NaN where they are negative"""
    polar = _polar(see(x), MAX_FACTORS)
    if polar is None:
        return None
    natural = polar.logarithm + ops.select(polar.sign >= 0, 0, x.full_like(math.nan))
    return natural if op is ops.log else natural / LOGARITHMS[op]


on_each(RULES, LOGARITHMS, log_of_determinant)


def power_of_diagonal(op: Callable[..., Expr], x: Expr, *exponents: Expr) -> Expr | None:
    """sqrt(diag(x)), diag(x) ** c -> diag(sqrt(x)), diag(x ** c), whose zeros have no infinite slope"""
    parts = x.made_by(ops.select) if maker(x.value) else None
    if not (parts and parts[2].uniform == 0 and is_diagonal_mask(parts[0])):
        return None
    exponent = see(exponents[0]).number if exponents else 0.5
    return ops.select(parts[0], op(parts[1], *exponents), 0) if exponent and exponent > 0 else None


on_each(RULES, (ops.sqrt, ops.power), power_of_diagonal)
