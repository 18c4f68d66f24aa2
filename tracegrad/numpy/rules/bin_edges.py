"""The edges of a histogram's bins: as given, evenly spaced, or as many as an estimator asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import FLOAT64, INT64, DType, is_float
from tracegrad.numpy.rules.operands import array, cast, common_dtype, operand, promotable, require_all
from tracegrad.numpy.rules.selection import flat_positions
from tracegrad.numpy.rules.sizes import fixed_or_traced, plus
from tracegrad.numpy.rules.sorting import neighbours
from tracegrad.ops import Expr
from tracegrad.trace import Tracer, current_trace, lift, wrap

_TOO_MANY = 2**60  # bins: more than memory holds, and fewer than overflow


def _extent(x: Tracer) -> Any:
    return x.max() - x.min()


def _freedman_diaconis(x: Tracer, n: Any) -> Any:
    return 2.0 * (np.percentile(x, np.float64(75)) - np.percentile(x, np.float64(25))) * n ** (-1 / 3)


def _doane(x: Tracer, n: Any) -> Any:
    skew, error = np.mean(((x - x.mean()) / x.std()) ** 3), np.sqrt(6.0 * (n - 2) / ((n + 1.0) * (n + 3)))
    return np.where((n > 2) & (x.std() > 0), _extent(x) / (1.0 + np.log2(n) + np.log2(1.0 + abs(skew) / error)), 0.0)


def _automatic(x: Tracer, n: Any) -> Any:
    return np.minimum(np.maximum(_WIDTHS["fd"](x, n), _WIDTHS["sqrt"](x, n) / 2), _WIDTHS["sturges"](x, n))


# The width of a bin, for the n elements of x.
_WIDTHS: dict[str, Callable[[Tracer, Any], Any]] = {
    "auto": _automatic,
    "doane": _doane,
    "fd": _freedman_diaconis,
    "rice": lambda x, n: _extent(x) / (2.0 * n ** (1 / 3)),
    "scott": lambda x, n: (24.0 * np.pi**0.5 / n) ** (1 / 3) * x.std(),
    "sqrt": lambda x, n: _extent(x) / np.sqrt(n),
    "sturges": lambda x, n: _extent(x) / (np.log2(n) + 1.0),
}


def items(sequence: Any) -> list[Any]:
    """Those of an ndarray are read at each call, and not once while tracing."""
    return list(wrap(lift(sequence)) if isinstance(sequence, np.ndarray) else sequence)


def _limits(x: Expr, given: Any) -> tuple[Expr, Expr, DType]:
    """The outer edges as floats, and the dtype of edges between them that are to be compared with `x`."""
    if given is None:
        is_empty = x.builder.size(x.shape[0]) < 1
        ends = [ops.reduce_min(x, axes=(0,)), ops.reduce_max(x, axes=(0,))]
        ends = [ops.select(is_empty, default, end) for default, end in enumerate(ends)]
    else:
        ends = list(map(operand, items(given)))
    own, shared = (common_dtype(*map(promotable, each)) for each in (ends, [*ends, x]))
    low, high = (cast(end, own if is_float(own) else FLOAT64).broadcast_to(()) for end in ends)
    require_all((abs(low) < np.inf) & (abs(high) < np.inf), ValueError, "the range of a histogram is not finite")
    require_all(low <= high, ValueError, "the range of a histogram must not end before it starts")
    margin = ops.equal(low, high).astype(low.dtype) * 0.5
    return low - margin, high + margin, shared if is_float(shared) else FLOAT64


def _estimated_count(name: str, x: Expr, low: Expr, high: Expr) -> Dim:
    if name == "stone":
        raise UnsupportedError(f"bins='stone' cannot be traced; use one of {', '.join(_WIDTHS)}")
    if name not in _WIDTHS:
        raise ValueError(f"{name!r} is not an estimator for `bins`; use one of {', '.join(_WIDTHS)}")
    data = x if is_float(x.dtype) else x.astype(FLOAT64)
    inside = ops.gather(data, flat_positions((data >= low.astype(data.dtype)) & (data <= high.astype(data.dtype))))
    size = ops.maximum(x.builder.size(inside.shape[0]), 1)
    inside = ops.pad_axis(inside, 0, 0, size.value)  # no element is as good as one: neither has a width
    width = array(_WIDTHS[name](wrap(inside), wrap(size.astype(FLOAT64)))).astype(FLOAT64)
    count = ops.ceil((high - low).astype(FLOAT64) / (width if is_float(x.dtype) else ops.maximum(width, 1)))
    return ops.select(width > 0, ops.minimum(ops.maximum(count, 1), _TOO_MANY), 1).astype(INT64).value


def _given_count(bins: Any) -> Dim:
    count, message = fixed_or_traced(bins), "`bins` must be positive, not {}"
    if isinstance(count, int):
        if count < 1:
            raise ValueError(message.format(count))
        return count
    size = current_trace().size(count)
    return ops.check(size, (size > 0) & (size < _TOO_MANY), error=ValueError, message=message).value


def bin_edges(x: Expr, bins: Any, range: Any, like_data: bool) -> Expr:
    """For the vector `x`. With `like_data`, even edges are rounded to its precision, and must then still differ."""
    if not isinstance(bins, str) and (given := array(bins)).ndim:
        if given.ndim > 1 or given.shape == (0,):
            raise ValueError(f"`bins` must be a number or a vector of edges, but has shape {given.shape}")
        require_all(~ops.less(*reversed(neighbours(given))), ValueError, "`bins` must increase monotonically")
        return given
    low, high, dtype = _limits(x, range)
    count = _estimated_count(bins, x, low, high) if isinstance(bins, str) else _given_count(bins)
    steps, last = x.builder.iota(plus(count, 1)), x.builder.size(count)
    edges = ops.select(steps < last, steps.astype(low.dtype) * ((high - low) / last.astype(low.dtype)) + low, high)
    if like_data:
        edges = edges.astype(dtype)
        require_all(ops.less(*neighbours(edges)), ValueError, "there are too many bins for the range of the data")
    return edges
