"""Rules for quotients by sums of exponentials, which are sigmoids and softmaxes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from tracegrad import ops
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.stabilize.alignment import normalised
from tracegrad.passes.stabilize.exponentials import Holds, Reader, difference, stacked, unstacked
from tracegrad.passes.stabilize.reading import (
    Part,
    Seen,
    are_opposite,
    factors,
    product,
    register,
    see,
    signed_number,
    terms,
)

RULES = Rules()

# Takes `x` and `y`, and gives `exp(x) / y` or None.
ShareRule = Callable[[Seen, Seen], Expr | None]


def _factors_of(op: ops.Primitive, x: Expr, y: Expr) -> list[Part]:
    return factors(Part(see(x)), Part(see(y), op is ops.divide))


def _pairs(parts: list[Part]) -> Iterator[tuple[Seen, Part, list[Part]]]:
    """Each exponent in the numerator, with each other factor, and the factors that remain."""
    for first in parts:
        if not first.inverse and (exponent := first.seen.exponent):
            for second in parts:
                if second is not first:
                    yield exponent, second, [part for part in parts if part is not first and part is not second]


def _on_quotients(rule: ShareRule) -> ShareRule:
    """Adds a rule for an exponential and a divisor anywhere in a product."""

    def among_factors(op: ops.Primitive, x: Expr, y: Expr) -> Expr | None:
        for exponent, other, rest in _pairs(_factors_of(op, x, y)):
            if other.inverse and (share := rule(exponent, other.seen)) is not None:
                return product(rest, share)
        return None

    register(RULES, rule, {op: partial(among_factors, op) for op in (ops.multiply, ops.divide)})
    return rule


def _share(parts: list[Part], position: int) -> Expr | None:
    """One term of a written-out sum of exponentials, divided by the sum."""
    summands = Reader().summands(parts)
    if not summands or len(summands) < 2 or any(Holds.PROBABILITY in s.holds or not s.is_positive for s in summands):
        return None
    logits = [summand.log() for summand in summands]
    if len(logits) == 2:
        return ops.sigmoid(difference(logits[position], logits[1 - position]))
    return unstacked(ops.softmax(stacked(logits), axes=(0,)), position)


@_on_quotients
def share_of_reduction(x: Seen, divisor: Seen) -> Expr | None:
    """exp(x) / sum(exp(x)) -> softmax(x), or the elements of it that the numerator picks"""
    logits = see(divisor.source).exponent if divisor.op is ops.reduce_sum else None
    return normalised(ops.softmax, x, logits, divisor) if logits else None


@_on_quotients
def share_of_written_sum(x: Seen, divisor: Seen) -> Expr | None:
    """exp(a) / (exp(a) + exp(b)) -> sigmoid(a - b), and a softmax for more terms"""
    parts = terms(Part(divisor))
    for position, part in enumerate(parts):
        if (exponent := part.seen.exponent) and exponent.key == x.key:
            return _share(parts, position)
    return None


@_on_quotients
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


@RULES.on(ops.multiply)
def exp_times_sigmoid(x: Expr, y: Expr) -> Expr | None:
    """exp(x) * sigmoid(-x) -> sigmoid(x)"""
    for exponent, (other, divides), rest in _pairs(_factors_of(ops.multiply, x, y)):
        if other.op is ops.sigmoid and not divides and are_opposite(exponent, other.operands[0]):
            return product(rest, ops.sigmoid(exponent.build()))
    return None
