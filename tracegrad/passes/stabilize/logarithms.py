"""Rules for logarithms: of one plus something, of one minus an exponential, and of sums and probabilities."""

from __future__ import annotations

import math

import numpy as np

from tracegrad import ops
from tracegrad.ir import Op
from tracegrad.ir.dtypes import accumulator, is_float
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.stabilize.exponentials import MAX_DEPTH, Holds, Reader, as_written
from tracegrad.passes.stabilize.family import Family, on_each
from tracegrad.passes.stabilize.reading import Part, Seen, see, signed_number, terms, total, with_minus_zero

RULES = Rules()

# The natural logarithm of each base.
LOGARITHMS: dict[Op, float] = {ops.log: 1.0, ops.log2: math.log(2), ops.log10: math.log(10)}

# These take the terms of a sum, and give its natural logarithm.
OF_SUM: Family[[list[Part]]] = Family()


def _before_narrowing(x: Expr) -> Expr:
    """`x` as it was before a conversion rounded it, so that a formula can be finished in the wider dtype."""
    seen = see(x)
    if seen.op is ops.convert:
        source = seen.inputs[0]
        if is_float(source.dtype) and source.dtype.itemsize > x.dtype.itemsize:
            return seen.carry(source)
    return x


def _in_base(op: Op, natural: Expr) -> Expr:
    return natural if op is ops.log else natural / LOGARITHMS[op]


def _log_of_sum(op: Op, x: Expr) -> Expr | None:
    result = OF_SUM(terms(Part(see(_before_narrowing(x)))))
    return None if result is None else _in_base(op, result).astype(x.dtype)


@RULES.on(ops.log1p)
def _log1p_of_sum(x: Expr) -> Expr | None:
    wide = _before_narrowing(x)
    result = OF_SUM(terms(Part(see(wide.full_like(1))), Part(see(wide))))
    return None if result is None else with_minus_zero(result).astype(x.dtype)


def _subtracted_from_one(parts: list[Part]) -> Seen | None:
    if len(parts) == 2:
        for one, other in (parts, parts[::-1]):
            if signed_number(one) == 1 and other.inverse:
                return other.seen
    return None


@OF_SUM.add
def log_of_one_minus_sigmoid(parts: list[Part]) -> Expr | None:
    """log1p(-sigmoid(x)) -> -softplus(x)"""
    seen = _subtracted_from_one(parts)
    return 0 - ops.softplus(seen.operands[0].build()) if seen and seen.op is ops.sigmoid else None


@OF_SUM.add
def log_of_one_minus_exp(parts: list[Part]) -> Expr | None:
    """log1p(-exp(x)), log(-expm1(x)) -> log1mexp(x), and likewise for one minus a softmax"""
    if len(parts) == 1 and parts[0].inverse and parts[0].seen.op is ops.expm1:
        return ops.log1mexp(parts[0].seen.operands[0].build()) + 0
    seen = _subtracted_from_one(parts)
    found = Reader().read(seen) if seen and (seen.exponent or seen.op is ops.softmax) else None
    return ops.log1mexp(found.exponent) + 0 if found else None


@OF_SUM.add
def log_of_exponentials(parts: list[Part]) -> Expr | None:
    """Logarithms of sums of exponentials, of sigmoid and of softmax. A lone log(exp(x)) stays as it is."""
    found = Reader().sum(parts)
    if found is None or found.holds is Holds.EXPONENTIAL:
        return None
    is_mean = Holds.SUM in found.holds and found.weights and found.is_positive
    return _without_residue(found.log(), found.exponent) if is_mean else found.log()


def _without_residue(difference: Expr, term: Expr) -> Expr:
    """0 where a difference is only the last bits of its terms, so that log(mean(exp(zeros))) is 0 as in NumPy."""
    is_residue = abs(difference) < 2 * np.finfo(accumulator(term.dtype)).eps * abs(term)
    return difference - ops.stop_gradient(ops.select(is_residue, difference, 0))


def _beside_one(whole: Part, depth: int) -> list[Part] | None:
    """The other terms of a sum that has a 1 within `depth` levels, in the order and grouping they were added in."""
    parts = terms(whole, limit=2)
    if depth == 0 or len(parts) != 2:
        return None
    for own, other in (parts, parts[::-1]):
        if other.seen.number is None:
            inner = [] if signed_number(own) == 1 else _beside_one(own, depth - 1)
            if inner is not None:
                return [*inner, other]
    return None


def log_of_one_plus(op: Op, x: Expr) -> Expr | None:
    """log(1 + x) -> log1p(x)"""
    rest = _beside_one(Part(see(_before_narrowing(x))), depth=1) if op is ops.log else None
    return ops.log1p(total(rest)).astype(x.dtype) if rest else None


def log_near_one(op: Op, x: Expr) -> Expr | None:
    """log(1 + a + b), log2(1 + a) -> log1p where they are near 0

    Elsewhere they are best as written: `1 - p + q` may cancel exactly, and log2(1 + 7) is exactly 3.
    """
    rest = _beside_one(Part(see(_before_narrowing(x))), depth=MAX_DEPTH)
    if not rest:
        return None
    small = total(rest)
    (written,) = ops.Builder.emit(x.builder, op, [x.value], {})  # past the rules, or this one would fire again
    accurate = _in_base(op, ops.log1p(small)).astype(x.dtype)
    return ops.select(abs(small) < 0.25, accurate, as_written(Expr(x.builder, written)))


on_each(RULES, LOGARITHMS, _log_of_sum, log_of_one_plus, log_near_one)


@RULES.on(ops.logaddexp)
def logaddexp_with_zero(x: Expr, y: Expr) -> Expr | None:
    """logaddexp(0, x) -> softplus(x)"""
    return ops.softplus(y) if see(x).number == 0 else ops.softplus(x) if see(y).number == 0 else None
