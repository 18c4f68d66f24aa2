"""The Poisson, binomial and multinomial distributions.

Small means invert the distribution function. The others use Hörmann's transformed rejection (1993), on offsets from a
whole number near the mean, so that counts beyond 2**53 keep all their digits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import FLOAT64, INT64, bounds, is_float
from tracegrad.numpy.rules.operands import array, cast
from tracegrad.ops import Expr
from tracegrad.random.arguments import integer_array, integer_dtype, require, result_shape, sampler
from tracegrad.random.continuous import unit_exponential, unit_uniform
from tracegrad.random.keys import subkey
from tracegrad.random.rejection import first_accepted
from tracegrad.trace import Tracer, current_trace, lift, wrap
from tracegrad.transforms.loops import scan, while_loop

_SMALL_MEAN = 10
_LARGEST_MEAN = 9.2e18
_NO_MASS = 2.0**-60
# What log(k!) has beyond Stirling's formula, for the k at which its series is not exact enough.
_STIRLING_ERRORS = (
    0,
    *(math.lgamma(k + 1) - k * math.log(k / math.e) - math.log(2 * math.pi * k) / 2 for k in range(1, 32)),
)


@sampler("shape")
def poisson(key: Any, lam: Any, shape: Any = None, dtype: Any = int) -> Tracer:
    """Poisson with mean `lam`."""
    mean = _real(lam)
    is_valid = (mean >= 0) & (mean <= _LARGEST_MEAN)
    require(is_valid, f"lam must be from 0 to {_LARGEST_MEAN}")
    shape, centre, is_small = result_shape(shape, lift(mean).shape), np.floor(mean), mean < _SMALL_MEAN
    small = _inverted(key, shape, np.where(is_valid & is_small, np.exp(-mean), 0), lambda k: mean / k)

    b = 0.931 + 2.53 * np.sqrt(mean)
    hat = _Hat(0.02483 * b - 0.059, b, mean - centre + 0.43, np.log(1.1239 + 1.1328 / (b - 3.4)))

    def log_mass(offset: Any) -> Any:
        return _log_poisson(centre + offset, mean, offset - (mean - centre))

    offset = hat.sample(key, shape, log_mass, is_valid & ~is_small)
    return _as_counts(np.where(is_small, small, centre.astype(INT64) + offset), dtype)


@sampler("shape")
def binomial(key: Any, n: Any, p: Any, shape: Any = None, dtype: Any = int) -> Tracer:
    """The successes in `n` trials, each with probability `p`."""
    n, p = _trials(n), _real(p)
    require((p >= 0) & (p <= 1), "p must be from 0 to 1")
    return _as_counts(_binomial(key, n, p, result_shape(shape, lift(n).shape, lift(p).shape)), dtype)


@sampler("shape")
def multinomial(key: Any, n: Any, p: Any, shape: Any = None, dtype: Any = int) -> Tracer:
    """How many of `n` trials fall in each category; the result has `shape` and then the last axis of `p`.

    As in NumPy, the last category has whatever probability the others leave.
    """
    n, slack = _trials(n), 1e-12 if array(p).dtype.itemsize == 8 or not is_float(array(p).dtype) else 1e-6
    p = _real(p)
    if p.ndim == 0 or lift(p).shape[-1] == 0:
        raise ValueError("p needs a last axis, with a probability for each category")
    shape, leading = result_shape(shape, lift(n).shape, lift(p).shape[:-1]), np.moveaxis(p, -1, 0)[:-1]
    spare = 1 - np.sum(leading, axis=0)
    require((p >= 0) & (p <= 1), "each p must be from 0 to 1")
    require(spare >= -slack, "the sum of p, without its last entry, must not be above 1")
    # Rounding error in the sum must not give a chance to a last category that has none.
    last = np.where(np.abs(spare - p[..., -1]) <= slack, p[..., -1], np.maximum(spare, 0))
    remaining = wrap(ops.cumsum(lift(leading), axis=0, reverse=True)) + last

    def take_share(state: tuple[Any, Any], share: Any) -> tuple[tuple[Any, Any], Any]:
        category, left = state
        taken = _binomial(subkey(key, category), left, share, lift(left).shape)
        return (category + 1, left - taken), taken

    shares = np.where(remaining > 0, leading / remaining, 0)
    (_, left), taken = scan(take_share, (0, wrap(lift(n).broadcast_to(shape))), shares)
    return _as_counts(np.moveaxis(np.concatenate([taken, left[None]]), 0, -1), dtype)


def _real(parameter: Any) -> Any:
    return wrap(ops.stop_gradient(cast(parameter, FLOAT64)))


def _trials(n: Any) -> Any:
    trials = integer_array(n, "n").astype(INT64)
    require(trials >= 0, "n must not be negative")
    return wrap(trials)


def _as_counts(counts: Any, dtype: Any) -> Tracer:
    values, dtype = lift(counts), integer_dtype(dtype)
    if dtype.itemsize < 8:
        message = f"the count {{}} does not fit in {dtype}"
        values = ops.check(values, values <= bounds(dtype)[1], error=OverflowError, message=message)
    return wrap(values.astype(dtype))


def _binomial(key: Any, n: Any, chance: Any, shape: Shape) -> Any:
    p = np.minimum(chance, 1 - chance)  # counts the rarer outcome
    mean, is_valid = n * p, (p >= 0) & (n >= 0)
    centre, is_small = np.floor(mean), mean < _SMALL_MEAN
    mass_at_zero = np.where(is_valid & is_small, np.exp(n * np.log1p(-p)), 0)
    small = _inverted(key, shape, mass_at_zero, lambda k: (n - k + 1) / k * (p / (1 - p)))

    fraction, others = mean - centre, n - centre.astype(INT64)

    def log_mass(offset: Any) -> Any:
        """Up to a constant, that of two Poisson counts that add up to n."""
        excess = offset - fraction
        return _log_poisson(centre + offset, mean, excess) + _log_poisson(others - offset, n - mean, -excess)

    deviation = np.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * deviation
    log_height = np.log((2.83 + 5.1 / b) * deviation) + log_mass(np.floor(fraction + p))
    hat = _Hat(0.0248 * b + 0.01 * p - 0.0873, b, fraction + 0.5, log_height)
    count = np.where(is_small, small, n - others + hat.sample(key, shape, log_mass, is_valid & ~is_small))
    return np.where(chance > 0.5, n - count, count)


def _inverted(key: Any, shape: Shape, mass_at_zero: Any, ratio: Callable[[Any], Any]) -> Any:
    """Takes the masses of 0, 1, 2... off a uniform number until none is left. `ratio(k)` is mass k over mass k - 1."""

    def following(k: Any, mass: Any, left: Any) -> tuple[Any, Any]:
        mass = mass * ratio(k)
        return mass, (left >= 0) & (mass > _NO_MASS)  # rounding may leave a little over for good

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        k, mass, left, goes_on, count = state
        next_mass, still = following(k + 1, mass, left - mass)
        return k + 1, next_mass, left - mass, goes_on & still, count + goes_on

    left = wrap(unit_uniform(key, shape)) - mass_at_zero
    mass, goes_on = following(1, mass_at_zero, left)
    start = (1, mass, left, goes_on, wrap(_zeros(shape)))
    return while_loop(lambda state: np.any(state[3]), step, start)[4]


class _Hat(NamedTuple):
    """A transformed uniform whose density, times `exp(log_height)`, lies above the masses."""

    a: Any
    b: Any
    shift: Any
    log_height: Any

    def sample(self, key: Any, shape: Shape, log_mass: Callable[[Any], Any], wanted: Any) -> Any:
        def propose(key: Tracer, shape: Shape) -> tuple[Any, Any]:
            u = wrap(unit_uniform(key, shape)) - 0.5
            edge = 0.5 - np.abs(u)
            offset = np.floor((2 * self.a / edge + self.b) * u + self.shift)
            log_hat = self.log_height - np.log(self.a / (edge * edge) + self.b)
            return offset.astype(INT64), log_hat - wrap(unit_exponential(subkey(key, 0), shape)) <= log_mass(offset)

        return first_accepted(key, propose, wanted, _zeros(shape))


def _zeros(shape: Shape) -> Expr:
    return current_trace().full(shape, 0, INT64)


def _log_poisson(k: Any, mean: Any, excess: Any) -> Any:
    """The log of the mass at `k = mean + excess`, with no large terms that cancel. NaN, never accepted, for k < 0."""
    series = (1 / 12 - (1 / 360 - (1 / 1260) / (k * k)) / (k * k)) / k
    size = len(_STIRLING_ERRORS)
    row = np.where((k > 0) & (k < size), k, 0).astype(INT64)
    listed = wrap(ops.gather(current_trace().constant(np.array(_STIRLING_ERRORS)), lift(row)))
    log_mass = excess - k * np.log1p(excess / mean) - np.log(2 * math.pi * k) / 2 - np.where(k < size, listed, series)
    return np.where(k == 0, -mean, log_mass)
