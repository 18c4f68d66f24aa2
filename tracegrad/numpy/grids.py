"""`mgrid`, `ogrid`, `r_` and `c_`, which are indexed, not called."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import complex_dtype
from tracegrad.numpy.calls import REPLACEMENTS, call, float_or, leaves
from tracegrad.numpy.constructors import arange, range_dtype, steps_between
from tracegrad.numpy.conversion import array
from tracegrad.numpy.rules.operands import is_weak
from tracegrad.trace import Tracer, current_trace, wrap


class Indexed:
    """Passes for NumPy's `original`, and inside a trace gives what `build` makes of the index."""

    def __init__(self, original: Any, build: Callable[[Any], Any]) -> None:
        self._index = original.__getitem__
        self.__doc__ = original.__doc__
        REPLACEMENTS[self._index] = build

    def __getitem__(self, key: Any) -> Any:
        return call(self._index, key)


def _bounds(item: slice) -> tuple[Any, Any, Any]:
    return 0 if item.start is None else item.start, item.stop, 1 if item.step is None else item.step


def _counts_points(item: slice) -> bool:
    return isinstance(item.step, complex | np.complexfloating)


def _points(item: slice) -> Tracer:
    start, stop, step = _bounds(item)
    if _counts_points(item):
        count = int(abs(step))
        return arange(count) * ((stop - start) / (count - 1) if count != 1 else 1) + start
    return wrap(current_trace().iota(steps_between(start, stop, step))) * step + start


def _grid(key: Any, sparse: bool) -> Any:
    if isinstance(key, slice) and not _counts_points(key):
        return arange(*_bounds(key))
    items = [key] if isinstance(key, slice) else key
    dtype = range_dtype(*(abs(x) if isinstance(x, complex) else x for item in items for x in _bounds(item)))
    axes = np.meshgrid(*(_points(item).astype(dtype) for item in items), indexing="ij", sparse=sparse)
    return axes[0] if isinstance(key, slice) else tuple(axes) if sparse else np.stack(axes)


def _span(item: slice) -> Tracer:
    start, stop, step = _bounds(item)
    return call(np.linspace, start, stop, int(abs(step))) if _counts_points(item) else arange(start, stop, step)


def _joined(key: Any, axis: int, rank: int, position: int) -> Any:
    """An item with fewer axes than `rank` gets axes of size 1, around its own, which start at `position`."""
    items = list(key) if isinstance(key, tuple) else [key]
    if items and isinstance(items[0], str):
        if not items[0].lstrip(" -")[:1].isdecimal():
            raise UnsupportedError(f"the directive {items[0]!r} gives a matrix, which cannot be traced")
        given = [int(number) for number in items.pop(0).split(",")]
        axis, rank, position = (*given, *(axis, rank, position)[len(given) :])[:3]

    pieces = [_span(item) if isinstance(item, slice) else item if is_weak(item) else array(item) for item in items]
    dtype = np.result_type(*pieces)
    if dtype.kind in "fc" and not any(hasattr(leaf, "dtype") and not is_weak(leaf) for leaf in leaves(items)):
        dtype = float_or(None) if dtype.kind == "f" else complex_dtype(float_or(None))

    def raised(x: Tracer) -> Tracer:
        missing = max(rank - x.ndim, 0)
        before = position if position >= 0 else position + missing + 1
        return x.reshape((1,) * before + x.shape + (1,) * (missing - before)) if missing and x.ndim else x

    return np.concatenate([array(raised(array(piece, dtype)), ndmin=rank) for piece in pieces], axis)


GRIDS = {
    "mgrid": Indexed(np.mgrid, partial(_grid, sparse=False)),
    "ogrid": Indexed(np.ogrid, partial(_grid, sparse=True)),
    "r_": Indexed(np.r_, partial(_joined, axis=0, rank=1, position=-1)),
    "c_": Indexed(np.c_, partial(_joined, axis=-1, rank=2, position=0)),
}
