"""Rules for logarithms: of one plus something, of one minus an exponential, and of sums and probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, wraps

from tracegrad import ops
from tracegrad.ir.dtypes import is_float
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rule, Rules
from tracegrad.passes.stabilize.exponentials import Holds, Reader, as_written
from tracegrad.passes.stabilize.reading import Part, Seen, see, split_off, terms, total

RULES = Rules()

# The natural logarithm of each base.
LOGARITHMS = {ops.log: 1.0, ops.log2: math.log(2), ops.log10: math.log(10)}

# Takes the terms of a sum, and gives its natural logarithm or None.
SumRule = Callable[[list[Part]], Expr | None]


def _before_narrowing(x: Expr) -> Expr:
    """`x` as it was before a conversion rounded it, so that a formula can be finished in the wider dtype."""
    seen = see(x)
    if seen.op is ops.convert:
        source = seen.inputs[0]
        if is_float(source.dtype) and source.dtype.itemsize > x.dtype.itemsize:
            return seen.carry(source)
    return x


def _on_logarithms(rule: SumRule) -> SumRule:
    """Adds a rule for every way to write a logarithm."""

    def in_base(scale: float, x: Expr) -> Expr | None:
        result = rule(terms(Part(see(_before_narrowing(x)))))
        return None if result is None else (result if scale == 1 else result / scale).astype(x.dtype)

    def of_one_plus(x: Expr) -> Expr | None:
        wide = _before_narrowing(x)
        result = rule(terms(Part(see(wide.full_like(1))), Part(see(wide))))
        return None if result is None else result.astype(x.dtype)

    spellings: dict[ops.Primitive, Rule] = {op: partial(in_base, scale) for op, scale in LOGARITHMS.items()}
    for op, spelled in {**spellings, ops.log1p: of_one_plus}.items():
        RULES.on(op)(wraps(rule)(spelled))
    return rule


def _subtracted_from_one(parts: list[Part]) -> Seen | None:
    match split_off(1, parts):
        case [Part(seen, True)]:
            return seen
    return None


@_on_logarithms
def log_of_one_minus_sigmoid(parts: list[Part]) -> Expr | None:
    """log1p(-sigmoid(x)) -> -softplus(x)"""
    seen = _subtracted_from_one(parts)
    return 0 - ops.softplus(seen.operands[0].build()) if seen and seen.op is ops.sigmoid else None


@_on_logarithms
def log_of_one_minus_exp(parts: list[Part]) -> Expr | None:
    """log1p(-exp(x)), log(-expm1(x)) -> log1mexp(x), and likewise for one minus a softmax"""
    if len(parts) == 1 and parts[0].inverse and parts[0].seen.op is ops.expm1:
        return ops.log1mexp(parts[0].seen.operands[0].build()) + 0
    seen = _subtracted_from_one(parts)
    found = Reader().read(seen) if seen and (seen.exponent or seen.op is ops.softmax) else None
    return ops.log1mexp(found.exponent) + 0 if found else None


@_on_logarithms
def log_of_exponentials(parts: list[Part]) -> Expr | None:
    """Logarithms of sums of exponentials, of sigmoid and of softmax. A lone log(exp(x)) stays as it is."""
    found = Reader().sum(parts)
    return found.log() if found and found.holds is not Holds.EXPONENTIAL else None


def _log_of_one_plus(op: ops.Primitive, scale: float, x: Expr) -> Expr | None:
    rest = split_off(1, terms(Part(see(_before_narrowing(x))), limit=8))
    if not rest:
        return None
    small = total(rest)
    accurate = (ops.log1p(small) if scale == 1 else ops.log1p(small) / scale).astype(x.dtype)
    if scale == 1 and len(rest) == 1:
        return accurate
    # Away from 1 the formula is best as written: `1 - p + q` may cancel exactly, and log2(1 + 7) is exactly 3.
    written = ops.Builder.emit(x.builder, op, [x.value], {})[0]
    return ops.select(abs(small) < 0.25, accurate, as_written(Expr(x.builder, written)))


@RULES.on(ops.log)
def log_of_one_plus(x: Expr) -> Expr | None:
    """log(1 + x) -> log1p(x)"""
    match split_off(1, terms(Part(see(_before_narrowing(x))), limit=2)):
        case [rest]:
            return ops.log1p(total([rest])).astype(x.dtype)
    return _log_of_one_plus(ops.log, 1, x)


@RULES.on(ops.log2)
def log2_of_one_plus(x: Expr) -> Expr | None:
    return _log_of_one_plus(ops.log2, LOGARITHMS[ops.log2], x)


@RULES.on(ops.log10)
def log10_of_one_plus(x: Expr) -> Expr | None:
    return _log_of_one_plus(ops.log10, LOGARITHMS[ops.log10], x)


@RULES.on(ops.logaddexp)
def logaddexp_with_zero(x: Expr, y: Expr) -> Expr | None:
    """logaddexp(0, x) -> softplus(x)"""
    return ops.softplus(y) if see(x).number == 0 else ops.softplus(x) if see(y).number == 0 else None
