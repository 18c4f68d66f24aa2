"""Binary networks: signs, their product on packed bits, and multiplication by shifts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL, accumulator, is_float
from tracegrad.nn.masks import drawn
from tracegrad.nn.precision import nearest_exponent, power_of_two, straight_through
from tracegrad.numpy.rules.formulas import ldexp
from tracegrad.numpy.rules.lengths import quotient
from tracegrad.numpy.rules.operands import Ints, array, floating, is_weak, one_axis, promote, require_all, require_real
from tracegrad.numpy.rules.products import matmul
from tracegrad.numpy.rules.sizes import fixed_or_traced, plus, product
from tracegrad.numpy.rules.statistics import mean
from tracegrad.ops import Expr
from tracegrad.random.arguments import float_dtype, sampler
from tracegrad.random.continuous import unit_uniform
from tracegrad.trace import Tracer, lift, traceable, wrap

_WORD, _COUNT = np.dtype(np.uint32), np.dtype(np.int32)
_BITS = 8 * _WORD.itemsize


def binarize(x: Any, key: Any = None) -> Any:
    """+1 where `x >= 0`, and -1 elsewhere. With a key or a `RandomStreams`, +1 with probability `(x + 1) / 2`.

    The gradient passes straight through where `abs(x) <= 1`, and is 0 beyond.
    """
    return _binarize(x, None if key is None else drawn(key))


@traceable
def _binarize(x: Any, key: Any) -> Tracer:
    x = floating(x)
    wide = x.astype(accumulator(x.dtype))
    is_plus = x >= 0 if key is None else 2 * unit_uniform(key, x.shape, wide.dtype) - 1 < wide
    return wrap(straight_through(ops.select(is_plus, 1, x.full_like(-1)), ops.select(abs(x) <= 1, x, 0)))


def _words_for(length: Any) -> Any:
    return quotient(plus(length, _BITS - 1), _BITS)


@traceable
def pack_signs(x: Any, axis: int = -1) -> Tracer:
    """A bit for each element along `axis`, set where `x >= 0`, or where a boolean is true.

    They fill uint32 words from the lowest bit, and the last word is padded with zeros.
    """
    require_real("pack_signs", x := array(x))
    axis = one_axis(axis, x.ndim)
    before, words, after = x.shape[:axis], _words_for(x.shape[axis]), x.shape[axis + 1 :]
    signs = ops.pad_axis((x if x.dtype == BOOL else x >= 0).astype(_WORD), axis, 0, product([words, _BITS]))
    places = x.builder.iota(_BITS).astype(_WORD).reshape((_BITS, *[1] * len(after)))
    return wrap(ops.left_shift(signs.reshape((*before, words, _BITS, *after)), places).sum([axis + 1]))


def _packed(words: Any, axis: int, length: Any) -> Expr:
    """`words`, once they are known to hold `length` signs along `axis`."""
    words = array(words)
    if words.dtype != _WORD:
        raise TypeError(f"packed signs are {_WORD}, not {words.dtype}; make them with tg.nn.pack_signs")
    count, size = words.shape[axis], words.builder.size
    problem = f"axis {axis} of shape {words.shape} does not have one word for each {_BITS} signs"
    if not (isinstance(length, int) and isinstance(count, int)):
        require_all((size(length) >= 0) & ops.equal(size(_words_for(length)), size(count)), ValueError, problem)
    elif length < 0 or _words_for(length) != count:
        raise ValueError(f"{problem} of {length}")
    return words


@traceable
def unpack_signs(words: Any, length: Any, axis: int = -1, dtype: Any = float) -> Tracer:
    """The `length` signs that `pack_signs` packed along `axis`, as +1 and -1."""
    axis, length = one_axis(axis, array(words).ndim), fixed_or_traced(length)
    words = _packed(words, axis, length)
    last = words.ndim - 1
    rows = words.move_axis(axis, last)
    bits = ops.right_shift(rows.reshape((*rows.shape, 1)), rows.builder.iota(_BITS).astype(_WORD)) & 1
    bits = ops.slice_axis(bits.reshape((*rows.shape[:-1], product([rows.shape[-1], _BITS]))), last, 0, length)
    return wrap((2 * bits.astype(float_dtype(dtype)) - 1).move_axis(last, axis))


def _require_matrices(a: Expr, b: Expr) -> None:
    if a.ndim < 2 or b.ndim < 2 or ops.common_shape(a.shape[-1:], b.shape[-2:-1]) is None:
        raise ValueError(f"a binary product needs matrices (..., m, k) and (..., k, n), not {a.shape} and {b.shape}")


@sampler()  # NumPy would take memory for every pair of words
def packed_matmul(a: Any, b: Any, length: Any) -> Tracer:
    """The int32 product of matrices of signs, packed along their inner axis: `length - 2 * popcount(a ^ b)`.

    `a` is from `pack_signs(x)` and `b` from `pack_signs(y, axis=-2)`. Leading axes broadcast.
    """
    length = fixed_or_traced(length)
    _require_matrices(array(a), array(b))
    a, b = _packed(a, -1, length), _packed(b, -2, length)
    size, words = a.builder.size(length), a.shape[-1]
    # The padding may hold anything: ~a, say, is the packed form of -x.
    used = ops.minimum(size - _BITS * a.builder.iota(words), _BITS).astype(_WORD)
    mask = ~ops.left_shift(~used.full_like(0), used)
    a, b = a & mask, b.fitted((*b.shape[:-2], words, b.shape[-1])) & mask.reshape((words, 1))
    differing = ops.count_ones(a.reshape((*a.shape, 1)) ^ b.reshape((*b.shape[:-2], 1, *b.shape[-2:])))
    return wrap(size.astype(_COUNT) - 2 * differing.sum([differing.ndim - 2]).astype(_COUNT))


@sampler()
def xnor_matmul(a: Any, b: Any) -> Tracer:
    """`binarize(a) @ binarize(b)`, with its gradients. The signs are packed, and multiplied by `packed_matmul`."""
    a, b = promote(floating(a), floating(b))
    _require_matrices(a, b)
    b = b.fitted((*b.shape[:-2], a.shape[-1], b.shape[-1]))
    counts = packed_matmul(pack_signs(a), pack_signs(b, -2), wrap(a.builder.size(a.shape[-1])))
    plain = matmul(binarize(a), binarize(b))
    return wrap(straight_through(lift(counts).astype(a.dtype).fitted(plain.shape), plain))


@traceable
def shift(a: Any, b: Any, *, value: bool = True) -> Tracer:
    """`a` times `sign(b) * 2**round(log2(abs(b)))`; or, if not `value`, `a * 2**b`.

    The gradient passes straight through the rounding of `b`.
    """
    if not value and not is_float(array(b).dtype):
        return wrap(ldexp(floating(a), array(b)))
    a, b = promote(a if is_weak(a) and not is_weak(b) else floating(a), b if is_weak(b) else floating(b))
    dtype, wide = a.dtype, accumulator(a.dtype)
    a, b = a.astype(wide), b.astype(wide)
    return wrap((_times_nearest_power(a, b) if value else a * ops.exp2(b)).astype(dtype))


def _times_nearest_power(a: Expr, b: Expr) -> Expr:
    # The largest numbers round to a power that is out of range, so one doubling waits until after the product.
    exponent, largest = nearest_exponent(b), int(np.finfo(b.dtype).maxexp) - 1
    last = ops.select(exponent > largest, 2, b.full_like(1))
    power = ops.copysign(power_of_two(ops.minimum(exponent, largest), b.dtype), ops.stop_gradient(b))
    return a * straight_through(ops.select(abs(b) < math.inf, power, b), b / last) * last


def normalize_by_shifts(axes: Ints, eps: Expr, x: Expr, scale: Expr, bias: Expr, *known: Expr) -> list[Expr]:
    """Binary batch normalization. Unless the mean and the variance are `known`, they follow the result."""
    centre = known[0] if known else mean(x, axes)
    y = x - centre.expand(x.shape, axes)
    variance = known[1] if known else mean(_times_nearest_power(y, y), axes)
    for factor in (1 / ops.sqrt(variance + eps), scale):
        y = _times_nearest_power(y, factor.expand(x.shape, axes))
    return [y + bias.expand(x.shape, axes), *([] if known else [centre, variance])]
