"""Reads sums and products of exponentials and probabilities as one exponential, whose exponent cannot overflow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Flag, auto
from functools import reduce
from typing import NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant
from tracegrad.ir.dtypes import accumulator
from tracegrad.ops import Expr
from tracegrad.passes.stabilize.reading import Part, Seen, factors, negated, product, see, signed_number, terms

MAX_DEPTH, MAX_VISITS = 6, 1024


class Holds(Flag):
    """What a formula is built from."""

    NUMBER = 0
    EXPONENTIAL = auto()
    PROBABILITY = auto()
    SUM = auto()


class Exponential(NamedTuple):
    """`exp(exponent)` times the `weights`, which are whatever factors are not exponentials themselves."""

    exponent: Expr
    holds: Holds
    weights: Sequence[Part] = ()

    @property
    def is_positive(self) -> bool:
        """Whether the weights are known to be positive and finite."""
        cores = [weight.seen.core.value for weight in self.weights]
        return all(isinstance(core, Constant) and ((core.data > 0) & (core.data < np.inf)).all() for core in cores)

    def log(self) -> Expr:
        if not self.weights:
            return self.exponent
        if all(weight.inverse for weight in self.weights):
            return self.exponent - ops.log(product(Part(weight.seen) for weight in self.weights))
        return self.exponent + ops.log(product(self.weights))


def as_written(x: Expr) -> Expr:
    """Closes the node that made `x` to the rules, in this pass and in later ones."""
    if x.value.node:
        x.value.node.origin = x.value.node.origin._replace(stabilize=False)
    return x


def stacked(parts: Sequence[Expr]) -> Expr:
    return ops.join([part.reshape((1, *part.shape)) for part in parts], 0)


def unstacked(stack: Expr, position: int) -> Expr:
    return ops.slice_axis(stack, 0, position, 1).reshape(stack.shape[1:])


def difference(x: Expr, y: Expr) -> Expr:
    return x if see(y).number == 0 else negated(y) if see(x).number == 0 else x - y


def log_of_sum(exponents: Sequence[Expr]) -> Expr:
    # A chain of logaddexp would round each partial result at the exponents' magnitude, and spoil the derivatives.
    return ops.logsumexp(stacked(exponents), axes=(0,)) if len(exponents) > 2 else reduce(ops.logaddexp, exponents)


class Reader:
    """One reading, of bounded cost. Each method gives None where it finds no exponential."""

    def __init__(self) -> None:
        self._depth = self._visits = 0

    def read(self, seen: Seen) -> Exponential | None:
        if exponent := seen.exponent:
            return Exponential(exponent.build(), Holds.PROBABILITY if _is_normalised(exponent) else Holds.EXPONENTIAL)
        if seen.op is ops.sigmoid:
            return Exponential(0 - ops.softplus(negated(seen.operands[0].build())), Holds.PROBABILITY)
        if seen.op is ops.softmax:
            return Exponential(seen.carry(ops.log_softmax(seen.source, **seen.core.params)), Holds.PROBABILITY)
        if seen.op is None or self._depth == MAX_DEPTH or self._visits >= MAX_VISITS:
            return None
        self._depth, self._visits = self._depth + 1, self._visits + 1
        found = self._read_compound(seen)
        self._depth -= 1
        return found

    def _read_compound(self, seen: Seen) -> Exponential | None:
        if seen.op in (ops.add, ops.subtract):
            return self.sum(terms(Part(seen)))
        if seen.op is ops.reduce_sum:
            return self._reduction(seen)
        if seen.op is ops.select:
            return self._choice(seen.operands[1:], lambda a, b: ops.select(seen.carry(seen.inputs[0]), a, b))
        if seen.op is ops.concatenate:
            parts = [see(part, dtype=seen.dtype) for part in seen.inputs]
            return self._choice(parts, lambda *logs: seen.carry(ops.concatenate(*logs, **seen.core.params)))
        parts_of_product = factors(Part(seen))
        if [part.seen.key for part in parts_of_product] != [seen.key]:
            return self._product(parts_of_product)
        return self._power(*seen.operands) if seen.op is ops.power else None

    def summands(self, parts: Sequence[Part]) -> list[Exponential] | None:
        """The terms of a sum, if each is a positive number or holds an exponential."""
        found = []
        for part in parts:
            number = signed_number(part)
            if number is not None:
                summand = _number(part.seen, number) if number > 0 else None
            else:
                summand = None if part.inverse else self.read(part.seen)
            if summand is None:
                return None
            found.append(summand)
        return found if _holds(found) else None

    def sum(self, parts: Sequence[Part]) -> Exponential | None:
        summands = self.summands(parts)
        if summands is None or len(summands) == 1:
            return summands[0] if summands else None
        holds, is_positive = _holds(summands) | Holds.SUM, all(summand.is_positive for summand in summands)
        has_number = any(summand.holds is Holds.NUMBER for summand in summands)
        if has_number and (Holds.PROBABILITY in holds or not is_positive):
            return None  # `p + eps` is safe already, and `1 + w * exp(x)` is better served by log1p
        if is_positive:
            return Exponential(log_of_sum([summand.log() for summand in summands]), holds)
        return _shifted_sum(summands, (), holds)

    def _reduction(self, seen: Seen) -> Exponential | None:
        summand, axes = self.read(see(seen.source)), seen.core.params["axes"]
        if summand is None:
            return None
        holds = summand.holds | Holds.SUM
        if summand.is_positive:
            return Exponential(seen.carry(ops.logsumexp(summand.log(), axes=axes)), holds)
        peak, _, (rest,) = _shifted_sum([summand], axes, holds)
        return Exponential(seen.carry(peak), holds, [Part(see(seen.carry(rest.seen.build())))])

    def _product(self, parts: Sequence[Part]) -> Exponential | None:
        found, weights = [], []
        for part in parts:
            factor = self.read(part.seen)
            if factor is None:
                weights.append(part)
                continue
            found.append(factor._replace(exponent=0 - factor.exponent) if part.inverse else factor)
            weights += [Part(weight.seen, weight.inverse != part.inverse) for weight in factor.weights]
        return Exponential(reduce(ops.add, [f.exponent for f in found]), _holds(found), weights) if found else None

    def _choice(self, options: Sequence[Seen], choose: Callable[..., Expr]) -> Exponential | None:
        found = []
        for option in options:
            number = option.number
            exponential = _number(option, number) if number is not None and number >= 0 else self.read(option)
            if exponential is None or not exponential.is_positive:
                return None
            found.append(exponential)
        return Exponential(choose(*(f.log() for f in found)), _holds(found)) if _holds(found) else None

    def _power(self, base: Seen, power: Seen) -> Exponential | None:
        """`p ** y`, as in a Bernoulli likelihood."""
        probability = self.read(base)
        if probability is None or probability.holds is not Holds.PROBABILITY or probability.weights:
            return None
        log, y = probability.exponent, power.build()
        return Exponential(y * ops.select(ops.equal(y, 0) & ops.equal(log, -np.inf), 0, log), Holds.PROBABILITY)


def _holds(found: Sequence[Exponential]) -> Holds:
    return reduce(Holds.__or__, [exponential.holds for exponential in found], Holds.NUMBER)


def _number(seen: Seen, number: float) -> Exponential:
    return Exponential(seen.build().full_like(math.log(number) if number else -np.inf), Holds.NUMBER)


def _is_normalised(exponent: Seen) -> bool:
    parts = terms(Part(exponent), limit=2)
    return any(seen.op is (ops.logsumexp if minus else ops.log_softmax) for seen, minus in parts)


def _shifted_sum(summands: Sequence[Exponential], axes: tuple[int, ...], holds: Holds) -> Exponential:
    """A sum whose weights may be zero or negative, and so have no logarithm, with its largest term factored out."""
    dtype = summands[0].exponent.dtype
    wide, limits = accumulator(dtype), np.finfo(accumulator(dtype))
    exponents = [summand.exponent.astype(wide) for summand in summands]
    weights = [(product(s.weights) if s.weights else s.exponent.full_like(1)).astype(wide) for s in summands]

    def log_magnitude(x: Expr, weight: Expr) -> Expr:
        return ops.select(ops.equal(weight, 0), -np.inf, x + ops.log(ops.maximum(abs(weight), limits.tiny)))

    peak = reduce(ops.maximum, map(log_magnitude, exponents, weights))
    peak = (ops.reduce_max(peak, axes=axes) if axes else peak).astype(dtype)
    peak = ops.stop_gradient(ops.select(abs(peak) < np.inf, peak, 0))

    def scaled(x: Expr, weight: Expr) -> Expr:
        shifted = x - peak.astype(wide).expand(x.shape, axes)
        # Only a term of weight zero can lie this far above the peak, and it must not become 0 * inf.
        ceiling = math.log(limits.max) - 1
        return weight * ops.exp(ops.select(ops.equal(weight, 0) & (shifted > ceiling), ceiling, shifted))

    rest = reduce(ops.add, map(scaled, exponents, weights)).sum(axes)
    return Exponential(peak, holds, [Part(see(as_written(rest).astype(dtype)))])
