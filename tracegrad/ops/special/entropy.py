"""Log-odds, and the products with logarithms that are 0 where their first factor is."""

from __future__ import annotations

import math

import numpy as np

from tracegrad.ops.elementwise import copysign, equal, isnan, minimum, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.special.defining import by_formula
from tracegrad.ops.stable import softplus
from tracegrad.ops.transcendental import log, log1p

_LIFT = 64  # a power of two that makes any subnormal number normal


def _logit(p: Expr) -> Expr:
    rarer = minimum(p, 1 - p) + 0.0
    is_tiny = rarer < np.finfo(p.dtype).tiny
    size = log1p((1 - 2 * rarer) / select(is_tiny, rarer * 2.0**_LIFT, rarer))
    return copysign(select(rarer < 0, math.nan, select(is_tiny, size + _LIFT * math.log(2), size)), p - 0.5)


logit = by_formula("logit", _logit, lambda out, p: 1 / (p * (1 - p)))


def log_expit(x: Expr) -> Expr:
    return -softplus(-x)


def _is_void(x: Expr, y: Expr, floor: float) -> Expr:
    """Where x is 0 and the logarithm is not finite. Replacing y there keeps every derivative finite too."""
    return equal(x, 0) & ((y <= floor) | equal(y, math.inf))


def xlogy(x: Expr, y: Expr) -> Expr:
    return x * log(select(_is_void(x, y, 0), 1, y)) + 0.0


def xlog1py(x: Expr, y: Expr) -> Expr:
    return x * log1p(select(_is_void(x, y, -1), 0, y)) + 0.0


def entr(x: Expr) -> Expr:
    return select(x < 0, -math.inf, 0 - x * log(select(x <= 0, 1, x)))


def _log_ratio(x: Expr, y: Expr) -> Expr:
    ratio, info = x / y, np.finfo(x.dtype)
    is_normal = (ratio > info.tiny) & (ratio < info.max)
    far = log(select(is_normal, ratio, x)) - select(is_normal, 0, log(y))
    return select((ratio > 0.5) & (ratio < 2), log1p((x - y) / y), far)


# log(x / y) for positive operands, whether they are close together or their ratio is out of range.
log_ratio = by_formula("log_ratio", _log_ratio, lambda out, x, y: 1 / x, lambda out, x, y: -1 / y)


def rel_entr(x: Expr, y: Expr) -> Expr:
    is_edge = ((x <= 0) | (y <= 0)) & ~isnan(x) & ~isnan(y)
    inside = x * log_ratio(select(is_edge, 1, x), select(is_edge, 1, y))
    return select(is_edge, select(equal(x, 0) & (y >= 0), 0, x.full_like(math.inf)), inside)
