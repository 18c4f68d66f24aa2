"""Rules for sums of two terms that cancel, and for the shift by the maximum that the stable primitives make anyway."""

from __future__ import annotations

from itertools import permutations

from tracegrad import ops
from tracegrad.ir import Op
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import long_axes
from tracegrad.ops.reduction import Axes
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.stabilize.alignment import after_reducing, follow, normalised
from tracegrad.passes.stabilize.exponentials import unstacked
from tracegrad.passes.stabilize.family import Family, on_each
from tracegrad.passes.stabilize.reading import (
    Part,
    Seen,
    factors,
    negated,
    product,
    see,
    terms,
    with_minus_zero,
)

RULES = Rules()

# These take `x` and `y`, and give `x - y`.
DIFFERENCES: Family[[Seen, Seen]] = Family()
# And these give `x + y`.
SUMS: Family[[Seen, Part]] = Family()


def two_terms(op: Op, x: Expr, y: Expr) -> list[Part]:
    """The terms of a sum or a difference, with -1 read as a subtracted 1. Empty unless there are two."""
    parts = terms(Part(see(x)), Part(see(y), op is ops.subtract), limit=2)
    return [_unsigned(part) for part in parts] if len(parts) == 2 else []


def _unsigned(term: Part) -> Part:
    seen, minus = term
    return Part(seen._replace(core=seen.core.full_like(1)), not minus) if seen.number == -1 else term


def _in_either_order(op: Op, x: Expr, y: Expr) -> Expr | None:
    for first, second in permutations(two_terms(op, x, y), 2):
        subtracts = first.inverse != second.inverse
        result = DIFFERENCES(first.seen, second.seen) if subtracts else None
        if result is None:
            result = SUMS(first.seen, Part(second.seen, subtracts))
        if result is not None:
            return 0 - with_minus_zero(result) if first.inverse else result
    return None


on_each(RULES, (ops.add, ops.subtract), _in_either_order)


@DIFFERENCES.add
def exp_minus_one(x: Seen, y: Seen) -> Expr | None:
    """exp(x) - 1 -> expm1(x), with -0 made +0"""
    exponent = x.exponent if y.number == 1 else None
    return ops.expm1(exponent.build()) + 0 if exponent else None


@DIFFERENCES.add
def one_minus_sigmoid(x: Seen, y: Seen) -> Expr | None:
    """1 - sigmoid(x) -> sigmoid(-x)"""
    return ops.sigmoid(negated(y.operands[0].build())) if y.op is ops.sigmoid and x.number == 1 else None


@DIFFERENCES.add
def logit_minus_logsumexp(x: Seen, y: Seen) -> Expr | None:
    """x - logsumexp(x) -> log_softmax(x), or the elements of it that the first term picks"""
    return normalised(ops.log_softmax, x, see(y.source), y) if y.op is ops.logsumexp else None


@DIFFERENCES.add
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


@DIFFERENCES.add
def logaddexp_minus_operand(x: Seen, y: Seen) -> Expr | None:
    """logaddexp(a, b) - a -> softplus(b - a)"""
    if x.op is ops.logaddexp:
        for own, other in (x.operands, x.operands[::-1]):
            if own.key == y.key:
                return ops.softplus(other.build() - own.build())
    return None


@SUMS.add
def softplus_and_logit(x: Seen, y: Part) -> Expr | None:
    """softplus(z) - label * z, the cross-entropy of a logit, -> softplus(-z) + (1 - label) * z where z > 0"""
    signed = terms(Part(x.operands[0]), limit=1) if x.op is ops.softplus else []
    if len(signed) != 1:
        return None
    logit, is_negated = signed[0]
    parts = [Part(logit)] if y.seen.key == logit.key else factors(Part(y.seen))
    own = next((part for part in parts if part.seen.key == logit.key and not part.inverse), None)
    if own is None:
        return None
    z, others, subtracts = x.operands[0].build(), [part for part in parts if part is not own], y.inverse != is_negated
    if not others:
        return ops.softplus(negated(z)) if subtracts else None
    label = product(others) if subtracts else -product(others)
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


@SUMS.add
def logsumexp_shifted_back(x: Seen, y: Part) -> Expr | None:
    """logsumexp(x - max(x)) + max(x) -> logsumexp(x)"""
    if x.op is not ops.logsumexp or y.inverse:
        return None
    axes, added = x.core.params["axes"], y.seen
    found = _unshifted(x.source, axes)
    if found is None or found[1].core.value is not added.core.value:
        return None
    (logits, peak), rows = found, long_axes(added.core.shape)
    places = follow(after_reducing(follow(rows, peak.moves), axes), x.moves)
    lines_up = None not in places and places == follow(rows, added.moves)
    return x.carry(ops.logsumexp(logits.build(), axes=axes)) if lines_up else None
