"""Rules for quotients by sums of exponentials, which are sigmoids and softmaxes."""

from __future__ import annotations

from collections.abc import Iterator

from tracegrad import ops
from tracegrad.ir import Op
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.stabilize.alignment import normalised
from tracegrad.passes.stabilize.exponentials import Holds, Reader, difference, stacked, unstacked
from tracegrad.passes.stabilize.family import Family, on_each
from tracegrad.passes.stabilize.reading import (
    Part,
    Seen,
    are_opposite,
    factors,
    product,
    see,
    signed_number,
    terms,
)

RULES = Rules()

# These take `x` and `y`, and give `exp(x) / y`.
SHARES: Family[[Seen, Seen]] = Family()
# And these give `exp(x) * y`.
PRODUCTS: Family[[Seen, Seen]] = Family()


def _pairs(parts: list[Part]) -> Iterator[tuple[Seen, Part, list[Part]]]:
    """Each exponent in the numerator, with each other factor, and the factors that remain."""
    for first in parts:
        if not first.inverse and (exponent := first.seen.exponent):
            for second in parts:
                if second is not first:
                    yield exponent, second, [part for part in parts if part is not first and part is not second]


def _among_factors(op: Op, x: Expr, y: Expr) -> Expr | None:
    """Finds an exponential and its divisor, or a sigmoid that one has become, anywhere in a product."""
    for exponent, (other, divides), rest in _pairs(factors(Part(see(x)), Part(see(y), op is ops.divide))):
        share = SHARES(exponent, other) if divides else PRODUCTS(exponent, other)
        if share is not None:
            return product(rest, share)
    return None


on_each(RULES, (ops.multiply, ops.divide), _among_factors)


def _share(parts: list[Part], position: int) -> Expr | None:
    """One term of a written-out sum of exponentials, divided by the sum."""
    summands = Reader().summands(parts)
    if not summands or len(summands) < 2 or any(Holds.PROBABILITY in s.holds or not s.is_positive for s in summands):
        return None
    logits = [summand.log() for summand in summands]
    if len(logits) == 2:
        return ops.sigmoid(difference(logits[position], logits[1 - position]))
    return unstacked(ops.softmax(stacked(logits), axes=(0,)), position)


@SHARES.add
def share_of_reduction(x: Seen, divisor: Seen) -> Expr | None:
    """exp(x) / sum(exp(x)) -> softmax(x), or the elements of it that the numerator picks"""
    logits = see(divisor.source).exponent if divisor.op is ops.reduce_sum else None
    return normalised(ops.softmax, x, logits, divisor) if logits else None


@SHARES.add
def share_of_written_sum(x: Seen, divisor: Seen) -> Expr | None:
    """exp(a) / (exp(a) + exp(b)) -> sigmoid(a - b), and a softmax for more terms"""
    parts = terms(Part(divisor))
    for position, part in enumerate(parts):
        if (exponent := part.seen.exponent) and exponent.key == x.key:
            return _share(parts, position)
    return None


@SHARES.add
def share_of_other_exponentials(x: Seen, divisor: Seen) -> Expr | None:
    """exp(a) / sum(exp(b)) -> exp(a - logsumexp(b))"""
    parts = terms(Part(divisor))
    found = Reader().sum(parts) if any(part.seen.op is ops.reduce_sum for part in parts) else None
    if found is None or found.holds != Holds.EXPONENTIAL | Holds.SUM or found.weights:
        return None
    return ops.exp(x.build() - found.exponent)


def _reciprocal(divisor: Expr) -> Expr | None:
    parts = terms(Part(see(divisor)))
    numbers = [signed_number(part) for part in parts]
    return _share(parts, numbers.index(1)) if 1 in numbers else None


@RULES.on(ops.divide)
def division_by_one_plus_exp(x: Expr, y: Expr) -> Expr | None:
    """c / (1 + exp(-x)) -> c * sigmoid(x)"""
    share = _reciprocal(y)
    return share if share is None or see(x).number == 1 else x * share


@RULES.on(ops.integer_power)
def integer_power_of_one_plus_exp(x: Expr, exponent: int) -> Expr | None:
    """(1 + exp(-x)) ** -n -> sigmoid(x) ** n"""
    share = _reciprocal(x) if exponent < 0 else None
    return share if share is None or exponent == -1 else ops.integer_power(share, exponent=-exponent)


@PRODUCTS.add
def exp_times_sigmoid(x: Seen, y: Seen) -> Expr | None:
    """exp(x) * sigmoid(-x) -> sigmoid(x)"""
    return ops.sigmoid(x.build()) if y.op is ops.sigmoid and are_opposite(x, y.operands[0]) else None
