"""Derivatives and integrals of samples, and the unwrapping of phases. These are plain NumPy, on traced arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import BOOL, is_integer
from tracegrad.numpy.rules.joining import joined
from tracegrad.numpy.rules.lengths import at_least
from tracegrad.numpy.rules.operands import array, inexact, is_weak, one_axis, require_castable, some_axes
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat
from tracegrad.ops import Expr
from tracegrad.trace import wrap


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Expr:
    x: Any = wrap(flat(array(ary)))
    parts = [flat(array(part)) for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    for part in parts:
        require_castable(part.dtype, x.dtype, "same_kind")
    return joined([part.astype(x.dtype) for part in parts], 0)


def _inner_slopes(f: Any, gaps: Any) -> Any:
    """Of the parabola through each three neighbours."""
    before, centre, after = f[..., :-2], f[..., 1:-1], f[..., 2:]
    if np.ndim(gaps) == 0:
        return (after - before) / (2.0 * gaps)
    left, right = gaps[:-1], gaps[1:]
    # On an even grid the centre has no weight, and NumPy does not let its NaN through.
    centre = np.where(np.all(gaps == gaps[0]) & ~np.isfinite(centre), 0, centre)
    return (left / right * after - right / left * before) / (left + right) + (right - left) / (left * right) * centre


def _edge_slope(f: Any, gaps: Any, edge_order: int) -> Any:
    """At the first sample."""
    near = gaps[0] if np.ndim(gaps) else gaps
    if edge_order == 1:
        return (f[..., 1] - f[..., 0]) / near
    far = gaps[1] if np.ndim(gaps) else gaps
    both = near + far
    return both / near / far * f[..., 1] - near / far / both * f[..., 2] - (1 / near + 1 / both) * f[..., 0]


def _slopes(x: Expr, axis: int, spacing: Any, edge_order: int) -> Expr:
    at_least(x.shape[axis], edge_order + 1, f"np.gradient needs {edge_order + 1} samples along an axis, not {{}}")
    gaps = spacing if is_weak(spacing) else wrap(array(spacing))
    if np.ndim(gaps):
        if gaps.ndim > 1 or ops.common_shape(gaps.value.shape, (x.shape[axis],)) is None:
            raise ValueError(f"coordinates of shape {gaps.shape} do not fit axis {axis} of shape {x.shape}")
        gaps = np.diff(wrap(inexact(gaps).fitted((x.shape[axis],))))
    f: Any = wrap(x.move_axis(axis, x.ndim - 1))
    first = _edge_slope(f, gaps, edge_order)
    last = _edge_slope(f[..., ::-1], -(gaps[::-1] if np.ndim(gaps) else 1.0 * gaps), edge_order)
    slopes = np.concatenate([first[..., None], _inner_slopes(f, gaps), last[..., None]], -1)
    return array(slopes).astype(x.dtype).move_axis(x.ndim - 1, axis).fitted(x.shape)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = array(f)
    axes = some_axes(axis, x.ndim)
    if x.dtype == BOOL:
        raise TypeError("booleans cannot be subtracted, so they have no np.gradient")
    if len(varargs) <= 1 and not any(map(np.ndim, varargs)):
        varargs = (varargs or (1.0,)) * len(axes)
    if len(varargs) != len(axes):
        raise TypeError(f"np.gradient along {len(axes)} axes was given {len(varargs)} spacings")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order}")
    slopes = tuple(_slopes(inexact(x), *pair, edge_order) for pair in zip(axes, varargs, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights: Any = wrap(array(y))
    axis = one_axis(axis, heights.ndim) - heights.ndim
    trailing = (slice(None),) * (-1 - axis)
    if x is not None:
        x = wrap(array(x))
        dx = np.diff(x)[:, *(None for _ in trailing)] if x.ndim == 1 else np.diff(x, axis=axis)
    return np.sum(dx * (heights[..., 1:, *trailing] + heights[..., :-1, *trailing]) / 2.0, axis)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Expr:
    x = array(p)
    axis = one_axis(axis, x.ndim)
    phases: Any = wrap(x.move_axis(axis, x.ndim - 1))
    dtype = np.result_type(phases, period)
    converts_first = np.unwrap(np.array([1, 0], np.uint8))[1] == 0  # older releases subtract integers, which can wrap
    steps = np.diff(phases.astype(dtype) if converts_first else phases)
    half = period // 2 if is_integer(dtype) else period / 2
    lowest = -half
    shortest = np.mod(steps - lowest, period) + lowest
    # A step of exactly half a period keeps its direction.
    shortest = np.where((shortest == lowest) & (steps > 0) & (2 * half == period), half, shortest)
    jumps = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, shortest - steps)
    unwrapped = np.concatenate([phases[..., :1], phases[..., 1:] + np.cumsum(jumps, -1)], -1)
    return array(unwrapped).astype(dtype).move_axis(x.ndim - 1, axis).fitted(x.shape)
