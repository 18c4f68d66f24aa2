"""The functions that SciPy writes in Python, and that therefore cannot take traced values there."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import FLOAT64, accumulator, kind
from tracegrad.numpy.rules.operands import array, cast, floating, integer, promote, require_all
from tracegrad.numpy.rules.reductions import kept, reduced_axes
from tracegrad.ops import Expr, special
from tracegrad.ops.special.gamma import HIGHEST_ORDER
from tracegrad.trace import Tracer, traceable, wrap


def _real(x: Any, name: str) -> Expr:
    x = array(x)
    if kind(x.dtype) == "complex":
        raise UnsupportedError(f"{name} is traced for real arguments only, not for {x.dtype}")
    return floating(x)


def _single_or_double(x: Expr) -> Expr:
    return x if accumulator(x.dtype) == x.dtype else x.astype(FLOAT64)


@traceable
def polygamma(n: Any, x: Any) -> Tracer:
    """The `n`th derivative of `digamma`, for whole numbers from 0 to 170. Unlike SciPy's, it keeps float32."""
    x = _single_or_double(_real(x, "polygamma"))
    problem = f"the order of polygamma must be a whole number from 0 to {HIGHEST_ORDER}"
    if isinstance(n, int | float | np.integer | np.floating):
        if n not in range(HIGHEST_ORDER + 1):
            raise ValueError(f"{problem}, not {n}")
        return wrap(special.polygamma(n, x) if n else special.digamma(x))
    n = cast(n, x.dtype)
    require_all((n >= 0) & (n <= HIGHEST_ORDER) & ops.equal(ops.floor(n), n), ValueError, problem)
    return wrap(ops.select(n < 1, special.digamma(x), special.polygamma(ops.maximum(n, 1), x)))


@traceable
def multigammaln(a: Any, d: int) -> Tracer:
    """The logarithm of the gamma function of dimension `d`. It needs `a > (d - 1) / 2`."""
    a, d = _single_or_double(_real(a, "multigammaln")), int(d) if isinstance(d, float) and d % 1 == 0 else integer(d)
    if d < 1:
        raise ValueError(f"the dimension of multigammaln must be positive, not {d}")
    require_all(~(a <= (d - 1) / 2), ValueError, f"multigammaln of dimension {d} needs a > {(d - 1) / 2}")
    terms = special.gammaln(a.expand((*a.shape, d), [a.ndim]) - 0.5 * a.builder.iota(d).astype(a.dtype))
    return wrap(terms.sum([a.ndim]) + d * (d - 1) / 4 * math.log(math.pi))


@traceable
def softmax(x: Any, axis: Any = None) -> Tracer:
    """`exp(x) / sum(exp(x), axis)`; over all axes by default."""
    x = _real(x, "softmax")
    return wrap(ops.softmax(x, axes=reduced_axes(x, axis)))


@traceable
def log_softmax(x: Any, axis: Any = None) -> Tracer:
    """`log(softmax(x, axis))`."""
    x = _real(x, "log_softmax")
    return wrap(ops.log_softmax(x, axes=reduced_axes(x, axis)))


def _weighted(a: Expr, b: Expr, axes: tuple[int, ...]) -> tuple[Expr, Expr]:
    """The logarithm of `abs(sum(b * exp(a)))`, and that sum's sign."""
    is_absent = ops.equal(b, 0)
    peak = ops.stop_gradient(ops.reduce_max(ops.select(is_absent, -math.inf, a), axes=axes))
    peak = ops.select(abs(peak) < math.inf, peak, 0)
    shifted = a - peak.expand(a.shape, axes)
    # A term of weight 0 is left out whatever its exponent, yet keeps its derivative by the weight where there is one.
    is_void = is_absent & ~(shifted < math.log(np.finfo(a.dtype).max) - 1)
    terms = b * ops.exp(ops.select(is_void, -math.inf, shifted))
    at_peak = ops.equal(shifted, 0)
    lead, rest = ops.select(at_peak, terms, 0).sum(axes), ops.select(at_peak, 0, terms).sum(axes)
    total, excess = lead + rest, (lead - 1) + rest
    is_near_one, is_zero = abs(excess) < 0.5, ops.equal(total, 0)
    far = ops.select(is_zero, -math.inf, ops.log(abs(ops.select(is_zero, 1, total))))
    return peak + ops.select(is_near_one, ops.log1p(ops.select(is_near_one, excess, 0)), far), ops.sign(total)


@traceable
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    """`log(sum(b * exp(a), axis))`. With `return_sign`, the logarithm of the sum's magnitude, and its sign."""
    operands = [_real(x, "logsumexp") for x in (promote(a) if b is None else promote(a, b))]
    shape = operands[0].builder.broadcast_shapes((1,), *(x.shape for x in operands))
    operands = [x.broadcast_to(shape) for x in operands]
    axes, dtype = reduced_axes(operands[0], axis), operands[0].dtype
    if b is None:
        value = ops.logsumexp(operands[0], axes=axes)
        sign = ops.select(ops.isnan(value), math.nan, (value > -math.inf).astype(dtype))
    else:
        a, b = (x.astype(accumulator(dtype)) for x in operands)
        value, sign = (x.astype(dtype) for x in _weighted(a, b, axes))
        value = value if return_sign else ops.select(sign < 0, math.nan, value)
    results = tuple(wrap(kept(x, axes, keepdims)) for x in (value, sign))
    return results if return_sign else results[0]
