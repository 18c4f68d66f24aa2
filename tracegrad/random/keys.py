"""Keys, and the random bits that they stand for.

A key is two uint64 words: Philox's own key, and the upper half of its counter. So it names a sequence of 2**64 words,
whose four quarters serve draws, `split`, `fold_in` and the samplers' own subkeys, and these can never overlap.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import DType, canonical, kind
from tracegrad.numpy.rules.operands import array
from tracegrad.ops import Expr
from tracegrad.random.arguments import given_dtype, integer_array, result_shape, sampler
from tracegrad.trace import Tracer, current_trace, wrap
from tracegrad.trace.tracer import operands
from tracegrad.transforms.bodies import type_name

UINT64 = np.dtype(np.uint64)
SPLITS, _FOLDS, _SUBKEYS = (quarter << 62 for quarter in (1, 2, 3))


def key(seed: Any) -> Any:
    """The key for an integer from -2**63 to below 2**128, or for a traced integer."""
    seed = operands(seed)
    if isinstance(seed, Tracer):
        return wrap(ops.pad_axis(_word(seed, "a seed").reshape((1,)), 0, 0, 2))
    if np.ndim(seed) or not isinstance(number := np.asarray(seed).item(), int):
        raise TypeError(f"a seed must be one integer, not {seed!r}")
    if not -(2**63) <= number < 2**128:
        raise ValueError(f"a seed must be at least -2**63 and below 2**128, not {number}")
    return np.array([number % 2**64, max(number, 0) >> 64], UINT64)


@sampler("n")
def split(key: Any, n: Any = 2) -> Tracer:
    """`n` independent keys, as rows. `n` may also be a shape."""
    return wrap(children(as_key(key), SPLITS, positions(result_shape(n))))


@sampler()
def fold_in(key: Any, data: Any) -> Tracer:
    """An independent key for each integer `data`, such as the number of a step."""
    word = _word(data, "the data of fold_in")
    # A quarter of the sequence has no room for every 64-bit number, so the halves go in one after the other.
    upper = children(as_key(key), _FOLDS, ops.right_shift(word, 32))
    return wrap(children(upper, _FOLDS, word & 0xFFFFFFFF))


@sampler("shape")
def bits(key: Any, shape: Any = (), dtype: Any = np.uint64) -> Tracer:
    """Unsigned integers, all of whose bits are random."""
    if kind(given_dtype(dtype)) != "uint":
        raise TypeError(f"bits needs an unsigned integer dtype, not {canonical(dtype)}")
    return wrap(random_bits(key, result_shape(shape), canonical(dtype)))


def as_key(key: Any) -> Expr:
    key = array(key)
    if key.dtype != UINT64 or ops.common_shape(key.shape, (2,)) is None:
        raise TypeError(
            f"a key is a u64[2], not {type_name(key.value.type)}; make one with tg.random.key(seed), "
            "and use tg.vmap for an array of keys"
        )
    return key.fitted((2,))


def subkey(key: Any, number: Any) -> Tracer:
    """For a sampler that needs several draws. No public function gives these keys."""
    return wrap(children(as_key(key), _SUBKEYS, array(number).astype(UINT64)))


def random_bits(key: Any, shape: Shape, dtype: DType) -> Expr:
    """Integers of any dtype. Each depends only on the key and on its place in the flattened array."""
    generator = ops.philox64 if dtype.itemsize == 8 else ops.philox32
    return generator(*_halves(as_key(key)), positions(shape)).astype(dtype)


def positions(shape: Shape) -> Expr:
    trace = current_trace()
    flat = trace.iota(ops.element_count(trace, shape)).reshape(shape) if shape else trace.size(0)
    return flat.astype(UINT64)


def children(key: Expr, quarter: int, numbers: Expr) -> Expr:
    """A key for each of `numbers`, along a new last axis: one whole block of the parent's sequence."""
    starts = (2 * numbers + quarter).expand((*numbers.shape, 2), [numbers.ndim])
    return ops.philox64(*_halves(key), starts + positions((2,)))


def _halves(key: Expr) -> list[Expr]:
    return [ops.slice_axis(key, 0, i, 1).reshape(()) for i in (0, 1)]


def _word(number: Any, name: str) -> Expr:
    word = integer_array(number, name)
    if word.shape:
        raise TypeError(f"{name} must be one integer, not {type_name(word.value.type)}; use tg.vmap for many")
    return word.astype(UINT64)
