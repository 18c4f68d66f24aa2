"""Uniform integers, coin flips and categories."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import FLOAT64, DType, accumulator, bounds, kind
from tracegrad.numpy.rules.operands import array, cast, floating, one_axis
from tracegrad.ops import Expr
from tracegrad.random.arguments import integer_array, integer_dtype, require, result_shape, sampler
from tracegrad.random.continuous import unit_exponential, unit_uniform
from tracegrad.random.keys import UINT64, random_bits
from tracegrad.random.rejection import first_accepted
from tracegrad.trace import Tracer, current_trace, lift, wrap


@sampler("shape")
def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Tracer:
    """True with probability `p`."""
    p = cast(p, FLOAT64)
    require((p >= 0) & (p <= 1), "p must be from 0 to 1")
    return wrap(unit_uniform(key, result_shape(shape, p.shape)) < p)


@sampler("axis", "shape")
def categorical(key: Any, logits: Any, axis: int = -1, shape: Any = None) -> Any:
    """Indices along `axis`, with probabilities `softmax(logits, axis)`."""
    logits = floating(logits)
    last = logits.astype(accumulator(logits.dtype)).move_axis(one_axis(axis, logits.ndim), logits.ndim - 1)
    largest = ops.reduce_max(last, axes=(last.ndim - 1,))
    require(abs(largest) < np.inf, "logits must be finite or -inf, and not all -inf")
    waits = unit_exponential(key, (*result_shape(shape, largest.shape), last.shape[-1]), last.dtype)
    # Beside large logits the noise would be rounded away.
    return np.argmax(wrap(last - largest.expand(last.shape, [last.ndim - 1]) - ops.log(waits)), axis=-1)


def integers(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = int, *, endpoint: bool = False) -> Any:
    """Exactly uniform integers from `minval` to below `maxval`; or, with `endpoint`, up to it."""
    if type(maxval) is int and not endpoint:
        maxval, endpoint = maxval - 1, True  # 2**64 fits in no dtype
    return _integers(key, shape, _fitted(minval), _fitted(maxval), integer_dtype(dtype), bool(endpoint))


def _fitted(bound: Any) -> Any:
    if type(bound) is int and not -(2**63) <= bound < 2**64:
        raise ValueError("the bounds of integers must fit in 64 bits")
    return np.uint64(bound) if type(bound) is int and bound >= 2**63 else bound


@sampler("shape")
def _integers(key: Any, shape: Any, minval: Any, maxval: Any, dtype: DType, endpoint: bool) -> Tracer:
    low, high = integer_array(minval, "the lower bound"), integer_array(maxval, "the upper bound")
    low, high = (x.astype(np.dtype(f"{kind(x.dtype)}64")) for x in (low, high))
    require(wrap(low) <= wrap(high) if endpoint else wrap(low) < wrap(high), "the range of integers is empty")
    last = high if endpoint else high - 1
    least, greatest = map(dtype.type, bounds(dtype))
    require((wrap(low) >= least) & (wrap(last) <= greatest), f"the range of integers is out of bounds for {dtype}")
    count = last.astype(UINT64) - low.astype(UINT64) + 1
    return wrap((low.astype(UINT64) + below(key, count, result_shape(shape, count.shape))).astype(dtype))


def below(key: Any, count: Expr, shape: Shape) -> Expr:
    """Uniform on `range(count)`, as uint64, where a count of 0 stands for 2**64.

    Lemire's method (2019): the upper half of `word * count`, unless the lower half marks the word as left over.
    """
    limit, left_over = wrap(count), wrap(ops.remainder(0 - count, ops.maximum(count, 1)))

    def propose(key: Tracer, shape: Shape) -> tuple[Tracer, Tracer]:
        word, count = random_bits(key, shape, UINT64), array(limit)
        value = ops.select(ops.equal(count, 0), word, _upper_product(word, count))
        return wrap(value), wrap(word * count >= lift(left_over))

    return lift(first_accepted(key, propose, np.True_, current_trace().full(shape, 0, UINT64)))


def _upper_product(a: Expr, b: Expr) -> Expr:
    (a_high, a_low), (b_high, b_low) = _high_and_low(a), _high_and_low(b)
    carry, middle = _high_and_low(a_high * b_low + ops.right_shift(a_low * b_low, 32))
    return a_high * b_high + carry + ops.right_shift(a_low * b_high + middle, 32)


def _high_and_low(x: Expr) -> tuple[Expr, Expr]:
    return ops.right_shift(x, 32), x & 0xFFFFFFFF
