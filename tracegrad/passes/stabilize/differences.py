"""Rules for sums of two terms that cancel, and for the shift by the maximum that the stable primitives make anyway."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tracegrad import ops
from tracegrad.ops import Expr
from tracegrad.ops.reduction import Axes
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.stabilize.alignment import after_reducing, follow, long_axes, normalised
from tracegrad.passes.stabilize.exponentials import unstacked
from tracegrad.passes.stabilize.reading import (
    Part,
    Seen,
    factors,
    negated,
    product,
    register,
    see,
    terms,
    with_minus_zero,
)

RULES = Rules()

# Takes `x` and `y`, and gives `x - y` or None.
DifferenceRule = Callable[[Seen, Seen], Expr | None]


def as_difference(x: Expr, y: Expr, subtracts: bool) -> tuple[Seen, Seen] | None:
    """`x + y` or `x - y` as one value less another."""
    parts = [_unsigned(part) for part in terms(Part(see(x)), Part(see(y), subtracts), limit=2)]
    if len(parts) != 2 or parts[0].inverse == parts[1].inverse:
        return None
    return (parts[1].seen, parts[0].seen) if parts[0].inverse else (parts[0].seen, parts[1].seen)


def _unsigned(term: Part) -> Part:
    seen, minus = term
    return Part(seen._replace(core=seen.core.full_like(1)), not minus) if seen.number == -1 else term


def _on_differences(rule: DifferenceRule) -> DifferenceRule:
    """Adds a rule for every way to write a difference or its negative."""

    def in_either_order(op: ops.Primitive, x: Expr, y: Expr) -> Expr | None:
        pair = as_difference(x, y, op is ops.subtract)
        if pair is None:
            return None
        if (result := rule(*pair)) is not None:
            return result
        result = rule(pair[1], pair[0])
        return None if result is None else 0 - with_minus_zero(result)

    register(RULES, rule, {op: partial(in_either_order, op) for op in (ops.add, ops.subtract)})
    return rule


@_on_differences
def exp_minus_one(x: Seen, y: Seen) -> Expr | None:
    """exp(x) - 1 -> expm1(x), with -0 made +0"""
    exponent = x.exponent if y.number == 1 else None
    return ops.expm1(exponent.build()) + 0 if exponent else None


@_on_differences
def one_minus_sigmoid(x: Seen, y: Seen) -> Expr | None:
    """1 - sigmoid(x) -> sigmoid(-x)"""
    return ops.sigmoid(negated(y.operands[0].build())) if y.op is ops.sigmoid and x.number == 1 else None


@_on_differences
def logit_minus_logsumexp(x: Seen, y: Seen) -> Expr | None:
    """x - logsumexp(x) -> log_softmax(x), or the elements of it that the first term picks"""
    return normalised(ops.log_softmax, x, see(y.source), y) if y.op is ops.logsumexp else None


@_on_differences
def term_minus_written_logsumexp(x: Seen, y: Seen) -> Expr | None:
    """a - logsumexp(stack(a, b, c)) -> log_softmax(stack(a, b, c))[0]"""
    if y.op is not ops.logsumexp or y.moves or y.core.params["axes"] != (0,):
        return None
    stack = see(y.source)
    if stack.op is ops.concatenate and not stack.moves and stack.core.params["axis"] == 0:
        own = see(x.build().reshape((1, *x.shape))).key
        if len(stack.inputs) == stack.shape[0] and own in (keys := [see(part).key for part in stack.inputs]):
            return unstacked(ops.log_softmax(y.source, axes=(0,)), keys.index(own))
    return None


@_on_differences
def logaddexp_minus_operand(x: Seen, y: Seen) -> Expr | None:
    """logaddexp(a, b) - a -> softplus(b - a)"""
    if x.op is ops.logaddexp:
        for own, other in (x.operands, x.operands[::-1]):
            if own.key == y.key:
                return ops.softplus(other.build() - own.build())
    return None


def softplus_and_logit(op: ops.Primitive, x: Expr, y: Expr) -> Expr | None:
    """softplus(z) - label * z, the cross-entropy of a logit, -> softplus(-z) + (1 - label) * z where z > 0"""
    parts = terms(Part(see(x)), Part(see(y), op is ops.subtract), limit=2)
    for softplus, linear in (parts, parts[::-1]) if len(parts) == 2 else ():
        if softplus.seen.op is ops.softplus:
            loss = _crossentropy(softplus.seen.operands[0], Part(linear.seen, linear.inverse == softplus.inverse))
            if loss is not None:
                return 0 - loss if softplus.inverse else loss
    return None


register(RULES, softplus_and_logit, {op: partial(softplus_and_logit, op) for op in (ops.add, ops.subtract)})


def _crossentropy(logit: Seen, subtracted: Part) -> Expr | None:
    """`softplus(logit) - subtracted`, if that is a multiple of the logit."""
    match terms(Part(logit), limit=1):
        case [Part(unsigned, minus)]:
            flipped = minus != subtracted.inverse
        case _:
            return None
    parts = [Part(unsigned)] if subtracted.seen.key == unsigned.key else factors(Part(subtracted.seen))
    own = next((part for part in parts if part.seen.key == unsigned.key and not part.inverse), None)
    if own is None:
        return None
    z, others = logit.build(), [part for part in parts if part is not own]
    if not others:
        return None if flipped else ops.softplus(negated(z))
    label = -product(others) if flipped else product(others)
    return ops.softplus(ops.select(z > 0, -z, z)) + ((z > 0).astype(z.dtype) - label) * z


def _without_markers(seen: Seen) -> Seen:
    return seen.operands[0] if seen.op is ops.stop_gradient else seen


def _unshifted(x: Expr, axes: Axes) -> tuple[Seen, Seen] | None:
    """The logits and the peak, if `x` is logits less a maximum of theirs that does not vary along `axes`."""
    seen = see(x)
    if seen.op is not ops.subtract:
        return None
    logits, peak = seen.operands
    maximum = _without_markers(peak)
    if maximum.op is not ops.reduce_max or _without_markers(see(maximum.source)).core.value is not logits.core.value:
        return None
    places = follow(long_axes(peak.core.shape), peak.moves)
    return None if any(place is None or place in axes for place in places) else (logits, peak)


@RULES.on(ops.softmax)
def softmax_of_shifted(x: Expr, axes: Axes) -> Expr | None:
    """softmax(x - max(x)) -> softmax(x)"""
    found = _unshifted(x, axes)
    return ops.softmax(found[0].build(), axes=axes) if found else None


@RULES.on(ops.log_softmax)
def log_softmax_of_shifted(x: Expr, axes: Axes) -> Expr | None:
    """log_softmax(x - max(x)) -> log_softmax(x)"""
    found = _unshifted(x, axes)
    return ops.log_softmax(found[0].build(), axes=axes) if found else None


@RULES.on(ops.add)
def logsumexp_shifted_back(x: Expr, y: Expr) -> Expr | None:
    """logsumexp(x - max(x)) + max(x) -> logsumexp(x)"""
    for reduced, added in ((see(x), see(y)), (see(y), see(x))):
        if reduced.op is ops.logsumexp and (found := _unshifted(reduced.source, reduced.core.params["axes"])):
            (logits, peak), axes, rows = found, reduced.core.params["axes"], long_axes(added.core.shape)
            if peak.core.value is added.core.value:
                places = follow(after_reducing(follow(rows, peak.moves), axes), reduced.moves)
                if None not in places and places == follow(rows, added.moves):
                    return reduced.carry(ops.logsumexp(logits.build(), axes=axes))
    return None
