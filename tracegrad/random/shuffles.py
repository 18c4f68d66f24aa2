"""Permutations, and choices from an array."""

from __future__ import annotations

from collections.abc import MutableSequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.cuda.foreign import is_on_gpu
from tracegrad.errors import TracerError
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import FLOAT64, INT64
from tracegrad.numpy.rules.operands import array, cast, one_axis, positions
from tracegrad.numpy.rules.shapes import flat
from tracegrad.ops import Expr
from tracegrad.ops.sorting import argsort, ranked, search_right
from tracegrad.random.arguments import require, result_shape, sampler
from tracegrad.random.continuous import unit_exponential, unit_uniform
from tracegrad.random.discrete import below
from tracegrad.random.keys import UINT64
from tracegrad.trace import Tracer, active_trace, current_trace, lift, wrap


def permutation(key: Any, x: Any, axis: int = 0, independent: bool = False) -> Any:
    """`x` in a random order along `axis`, where an integer stands for `np.arange(x)`. All orders are equally likely.

    With `independent`, each slice along the axis has an order of its own.
    """
    return _permutation(key, *_population(x), axis, bool(independent))


def shuffle(key: Any, x: Any, axis: int) -> None:
    """`permutation`, in place. Outside a trace only positions are drawn, so the items may be anything."""
    if isinstance(x, Tracer) or is_on_gpu(x):
        one_axis(axis, x.ndim)
        x[...] = permutation(key, x, axis)
    elif active_trace():
        raise TracerError(
            f"a {type(x).__name__} cannot hold a traced order; make an array of it with `import tracegrad.numpy as np` "
            "and np.array, or use permutation"
        )
    elif isinstance(x, np.ndarray):
        x[...] = x.take(permutation(key, x.shape[one_axis(axis, x.ndim)]), axis)
    elif isinstance(x, MutableSequence):
        order = permutation(key, len(x), axis)
        for position, item in enumerate([x[i] for i in order]):
            x[position] = item
    else:
        raise TypeError(f"only an array or a list can be shuffled in place, not a {type(x).__name__}")


def shuffle_row_elements(key: Any, x: Any) -> Any:
    """Shuffles each row, along the last axis, on its own."""
    return permutation(key, x, axis=-1, independent=True)


def choice(key: Any, a: Any, shape: Any = (), replace: bool = True, p: Any = None, axis: int = 0) -> Any:
    """Items of `a` along `axis`, where an integer stands for `np.arange(a)`. `p` are weights, of any positive sum.

    Without `replace`, the result is as if each item in turn were drawn from those that are left.
    """
    weights = np.array(p) if _is_plain_sequence(p) else p
    return _choice(key, *_population(a), shape, bool(replace), weights, axis)


def _is_plain_sequence(x: Any) -> bool:
    return isinstance(x, list | tuple | range) and not any(isinstance(item, Tracer) for item in x)


def _population(x: Any) -> tuple[Any, Any]:
    """An array or a count; the other is None."""
    items = np.array(x) if _is_plain_sequence(x) else x
    return (items, None) if isinstance(items, list | tuple) or np.ndim(items) else (None, items)


def _length(items: Any, count: Any, axis: int) -> Dim:
    if items is None:
        return result_shape(count)[one_axis(axis, 1)]
    return array(items).shape[one_axis(axis, array(items).ndim)]


def _taken(items: Any, picks: Expr, axis: int) -> Any:
    return wrap(picks) if items is None else np.take(wrap(array(items)), wrap(picks), axis=axis)


@sampler("count", "axis")
def _permutation(key: Any, items: Any, count: Any, axis: int, independent: bool) -> Any:
    length = _length(items, count, axis)
    if items is None or not independent:
        return _taken(items, _shuffled(key, 1, length, length).reshape([length]), axis)
    x = array(items)
    axis, last = one_axis(axis, x.ndim), x.ndim - 1
    rows = x.move_axis(axis, last)
    order = _shuffled(key, ops.element_count(current_trace(), rows.shape[:-1]), length, length)
    return wrap(ops.gather(flat(rows), order).reshape(rows.shape).move_axis(last, axis))


def _shuffled(key: Any, rows: Dim, length: Dim, steps: Dim) -> Expr:
    """Positions in a flattened matrix, with the first `steps` of each row drawn by Fisher and Yates's shuffle."""
    trace, shape = current_trace(), (rows, steps)
    here = positions(shape, 0) * trace.size(length) + positions(shape, 1)
    there = here + below(key, (trace.size(length) - trace.iota(steps)).astype(UINT64), shape).astype(INT64)
    swaps = [ops.element_count(trace, shape)]
    return ops.swap_each(
        trace.iota(ops.element_count(trace, (rows, length))), here.reshape(swaps), there.reshape(swaps)
    )


@sampler("count", "shape", "axis")
def _choice(key: Any, items: Any, count: Any, shape: Any, replace: bool, p: Any, axis: int) -> Any:
    trace, length, shape = current_trace(), _length(items, count, axis), result_shape(shape)
    wanted = ops.element_count(trace, shape)
    weights = None if p is None else _weights(p, length)
    if replace:
        require((trace.size(length) > 0) | (trace.size(wanted) <= 0), "cannot choose from an empty population")
        if weights is None:
            return _taken(items, below(key, trace.size(length).astype(UINT64), shape).astype(INT64), axis)
        return _taken(items, _by_weight(key, weights, shape), axis)
    wanted = _at_most(wanted, length, "cannot choose {} items without replacement from a smaller population")
    if weights is None:
        order = _shuffled(key, 1, length, wanted)
    else:
        require((weights > 0).astype(INT64).sum([0]) >= trace.size(wanted), "p has too few items that are not zero")
        # Independent exponential clocks ring in the order of successive weighted draws.
        order = ranked(argsort, ops.log(unit_exponential(key, weights.shape)) - ops.log(weights), count=wanted)
    return _taken(items, ops.slice_axis(order, 0, 0, wanted).reshape(shape), axis)


def _at_most(wanted: Dim, room: Dim, message: str) -> Dim:
    """`wanted`, once it is known to fit."""
    if isinstance(wanted, int) and isinstance(room, int):
        if wanted > room:
            raise ValueError(message.format(wanted))
        return wanted
    size = current_trace().size(wanted)
    return ops.check(size, size <= current_trace().size(room), error=ValueError, message=message).value


def _weights(p: Any, length: Dim) -> Expr:
    weights = cast(p, FLOAT64)
    if ops.common_shape(weights.shape, (length,)) is None:
        raise ValueError(f"p must have a weight for each of {length} items, but has shape {weights.shape}")
    weights = ops.stop_gradient(weights.fitted((length,)))
    total = weights.sum([0])
    require((weights >= 0) & (total > 0) & (total < np.inf), "p must be finite, not negative, and not all zero")
    return weights / total


def _by_weight(key: Any, weights: Expr, shape: Shape) -> Expr:
    """The first running total that is above a uniform number."""
    if weights.shape == (0,):
        return weights.builder.full(shape, 0, INT64)
    totals = ops.cumsum(weights, axis=0, reverse=False)
    targets = flat(unit_uniform(key, shape) * lift(wrap(totals)[-1]))
    return current_trace().apply(search_right, [totals, targets], {})[0].reshape(shape)
