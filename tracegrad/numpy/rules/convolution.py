"""Convolution and correlation of vectors, and sliding windows."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.indexing import gather
from tracegrad.numpy.rules.lengths import at_least, excess, longer, quotient, shorter, total
from tracegrad.numpy.rules.operands import array, integers, one_axis, positions, promote
from tracegrad.numpy.rules.registry import implements, require_option
from tracegrad.numpy.rules.shapes import counts, flipped, with_rank
from tracegrad.numpy.rules.sizes import plus
from tracegrad.ops import Expr
from tracegrad.trace import Tracer


def _vectors(a: Expr, v: Expr) -> list[Expr]:
    if a.ndim != 1 or v.ndim != 1:
        raise ValueError(f"a convolution or correlation is of two vectors, not of shapes {a.shape} and {v.shape}")
    return list(promote(a, v))


def _sliding(x: Expr, taps: Expr, mode: str, rounds_up: Dim = 0) -> Expr:
    """`rounds_up` is 1 if, in mode "same", the first place goes out when an odd number of them must."""
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode must be 'full', 'same' or 'valid', not {mode!r}")
    (size,), (width,) = x.shape, taps.shape
    x, taps = (ops.slice_axis(v, 0, 0, at_least(v.shape[0], 1, "a vector cannot be empty")) for v in (x, taps))
    overlap = excess(shorter(size, width), 1)  # the places at each end where the two meet only in part
    skipped, count = {
        "full": (0, total(longer(size, width), overlap)),
        "same": (quotient(total(overlap, rounds_up), 2), longer(size, width)),
        "valid": (overlap, excess(longer(size, width), overlap)),
    }[mode]
    start = x.builder.dim(lambda skipped, width: skipped + 1 - width, skipped, width)
    return ops.correlate(x, taps, starts=(start,), shape=(count,))


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Expr:
    x, taps = _vectors(with_rank(array(a), 1), with_rank(array(v), 1))
    if isinstance(x.shape[0], int) and isinstance(taps.shape[0], int) and x.shape[0] < taps.shape[0]:
        x, taps = taps, x  # the work is the length of the result times that of the taps
    return _sliding(x, flipped(taps, [0]), mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Expr:
    x, taps = _vectors(array(a), array(v).conj())
    if isinstance(x.shape[0], int) and isinstance(taps.shape[0], int) and x.shape[0] < taps.shape[0]:
        return flipped(_sliding(taps, x, mode), [0])
    return _sliding(x, taps, mode, rounds_up=shorter(excess(taps.shape[0], x.shape[0]), 1))


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Tracer:
    require_option("writeable", writeable, False)
    windows, widths = array(x), counts(window_shape)
    axes = range(windows.ndim) if axis is None else [one_axis(each, windows.ndim) for each in integers(axis)]
    if len(axes) != len(widths):
        raise ValueError(f"a window of shape {widths} does not fit {len(axes)} axes")
    for each, width in zip(axes, widths, strict=True):
        size = windows.shape[each]
        at_least(size, width, f"a window is longer than axis {each}, whose size is {{}}")
        grid = (excess(plus(size, 1), width), width)
        picked = gather(windows, [each], [positions(grid, 0) + positions(grid, 1)], each)
        windows = picked.move_axis(each + 1, windows.ndim)
    return view(x, windows, read_only="a sliding window view")
