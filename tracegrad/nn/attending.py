"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from tracegrad import ops
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import BOOL, accumulator, is_float
from tracegrad.nn.arguments import coefficient
from tracegrad.nn.geometry import with_fixed
from tracegrad.nn.masks import drawn, dropped
from tracegrad.numpy.rules.operands import array, cast, floating, positions, promote
from tracegrad.numpy.rules.products import matmul
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.trace import Tracer, traceable, wrap


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: Any = None,
    dropout: Any = 0.0,
    key: Any = None,
) -> Any:
    """`softmax(scale * q @ k.mT + mask) @ v`, for arrays (..., heads, length, depth). `scale` is `1 / sqrt(depth)`.

    A boolean `mask` is true where a query may see a key. With `causal`, query i sees keys 0 to i at most. A query that
    sees none gives zeros. `k` and `v` may have fewer heads, each shared by a run of neighbouring heads of `q`.
    `dropout` is the share of the weights that is dropped, by the random `key` or a `RandomStreams`.
    """
    is_off = (key is None or isinstance(dropout, int | float)) and not dropout
    return _attention(q, k, v, mask, causal, scale, dropout, None if is_off else drawn(key))


@traceable
def _attention(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any, rate: Any, key: Any) -> Tracer:
    q, k, v = map(floating, promote(array(q), array(k), array(v)))
    dtype, wide, has_heads = q.dtype, accumulator(q.dtype), max(q.ndim, k.ndim, v.ndim) > 2
    q, k, v = (x.astype(wide) for x in _aligned(q, k, v))
    shape, last = (*q.shape[:-1], k.shape[-2]), q.ndim - 1
    visible, bias = _masks(mask, bool(causal), shape, has_heads, q)
    sees = None
    if visible is not None and (mask is not None or shape[-2] != shape[-1]):
        # A weight of zero would not keep NaN out of a product, so what takes no part at all is cleared first.
        sees = ops.reduce_max(visible, axes=(last,))
        seen = ops.reduce_max(_grouped(visible, k), axes=(last - 1,))
        q, k, v = _cleared(q, sees), _cleared(k, seen), _cleared(v, seen)
    scores = _by_groups(q, ops.swap_last(k)) * _scale(scale, q)
    if bias is not None:
        scores = scores + bias
    if visible is not None:
        scores = ops.select(visible, scores, -math.inf)
    if sees is not None:  # the softmax of nothing but -inf is NaN
        scores = _cleared(scores, sees)
    weights = ops.softmax(scores, axes=(last,))
    result = _by_groups(weights if key is None else dropped(key, weights, rate), v)
    result = (result if sees is None else _cleared(result, sees)).astype(dtype)
    return wrap(result if has_heads else result.reshape(result.shape[1:]))


def _aligned(q: Expr, k: Expr, v: Expr) -> list[Expr]:
    """With one batch shape, an axis of heads, and equal names for the sizes that must agree."""
    problem = (
        "attention takes q (..., H, L, D), k (..., G, S, D) and v (..., G, S, E), where G divides H; "
        f"got shapes {q.shape}, {k.shape} and {v.shape}"
    )
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ValueError(problem)
    q, k, v = (x.reshape((1, *x.shape)) if x.ndim == 2 else x for x in (q, k, v))
    q, k, v = (with_fixed(x, [x.ndim - 3]) for x in (q, k, v))
    depth, length = ops.common_shape(q.shape[-1:], k.shape[-1:]), ops.common_shape(k.shape[-2:-1], v.shape[-2:-1])
    try:
        *batch, groups = q.builder.broadcast_shapes((*q.shape[:-3], 1), k.shape[:-2], v.shape[:-2])
    except ValueError:
        raise ValueError(problem) from None
    heads = groups if q.shape[-3] == 1 else q.shape[-3]
    assert isinstance(heads, int) and isinstance(groups, int)
    if depth is None or length is None or (heads % groups if groups else heads):
        raise ValueError(problem)
    cores = [(heads, q.shape[-2], *depth), (groups, *length, *depth), (groups, *length, v.shape[-1])]
    return [
        x.fitted((*x.shape[:-2], *core[1:])).broadcast_to((*batch, *core))
        for x, core in zip((q, k, v), cores, strict=True)
    ]


def _masks(mask: Any, causal: bool, shape: Shape, has_heads: bool, q: Expr) -> tuple[Expr | None, Expr | None]:
    """Which keys each query sees, and what is added to the scores. Each has their `shape`, or is None."""
    visible = bias = None
    if mask is not None:
        mask, wanted = array(mask), shape if has_heads else shape[1:]
        if mask.dtype != BOOL and not is_float(mask.dtype):
            raise TypeError(f"a mask is boolean, or floats to add to the scores, not {mask.dtype}; use mask != 0")
        try:
            mask = mask.broadcast_to(wanted).broadcast_to(shape)
        except ValueError:
            raise ValueError(f"a mask of shape {mask.shape} does not broadcast to the scores' shape {wanted}") from None
        if mask.dtype != BOOL:
            bias = mask.astype(q.dtype)
        visible = mask if bias is None else ops.not_equal(bias, -math.inf)
    if causal:
        earlier = (positions(shape[-2:], 1) <= positions(shape[-2:], 0)).broadcast_to(shape)
        visible = earlier if visible is None else visible & earlier
    return visible, bias


def _scale(given: Any, q: Expr) -> Expr:
    if given is not None:
        return cast(coefficient(given, "scale"), q.dtype)
    return 1 / ops.sqrt(ops.maximum(q.builder.size(q.shape[-1]), 1).astype(q.dtype))


def _cleared(x: Expr, kept_rows: Expr) -> Expr:
    return ops.select(kept_rows.expand(x.shape, [x.ndim - 1]), x, 0)


def _grouped(x: Expr, shared: Expr) -> Expr:
    """The rows of all the heads of `x` that have one head of `shared`, as one matrix."""
    heads, groups = x.shape[-3], shared.shape[-3]
    if heads == groups:
        return x
    assert isinstance(heads, int) and isinstance(groups, int)
    rows: Dim = ops.element_count(x.builder, (heads // groups, x.shape[-2]))
    return x.reshape((*x.shape[:-3], groups, rows, x.shape[-1]))


def _by_groups(x: Expr, shared: Expr) -> Expr:
    """`x @ shared`, with no copy of `shared` for each head."""
    return matmul(_grouped(x, shared), shared).reshape(replaced(x.shape, x.ndim - 1, shared.shape[-1]))
