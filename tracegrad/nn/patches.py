"""Patches cut out of images, and put back."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import accumulator
from tracegrad.nn.arguments import checked_shape, require_choice, shaped
from tracegrad.nn.geometry import margins, per_axis, require_size, spans, window_counts, window_shape, with_fixed
from tracegrad.numpy.rules.operands import Ints, array, floating, require_all
from tracegrad.ops import Expr
from tracegrad.trace import Tracer, current_trace, traceable, wrap


@traceable
def extract_patches(x: Any, window: Any, stride: Any = None, *, padding: Any = 0, dilation: Any = 1) -> Tracer:
    """The windows over the last `len(window)` axes, as (..., *positions, *window). Options are as in `pool`."""
    x = array(x)
    window = window_shape(window, x)
    counts, *steps = _plan(x, window, stride, padding, dilation)
    return wrap(ops.patches(x, counts, window, *steps))


@traceable
def combine_patches(
    patches: Any, size: Any, stride: Any = None, *, padding: Any = 0, dilation: Any = 1, average: bool = False
) -> Tracer:
    """Puts what `extract_patches` gave back into axes of `size`. Overlaps add up, or with `average` are averaged.

    Whatever no patch covers is zero.
    """
    parts, size = floating(patches) if average else array(patches), checked_shape(size)
    rank = len(size)
    if not 0 < 2 * rank <= parts.ndim:
        raise ValueError(f"patches of an image of size {size} have shape (..., *positions, *window), not {parts.shape}")
    parts = with_fixed(parts, range(parts.ndim - rank, parts.ndim))
    window = per_axis(parts.shape[-rank:], rank, "window")
    counts, *steps = _plan(parts.builder.full(size, 0, parts.dtype), window, stride, padding, dilation)
    parts = shaped(parts, (*parts.shape[: -2 * rank], *counts, *window), f"patches of an image of size {size}")
    wide = parts.astype(accumulator(parts.dtype))
    total = ops.add_patches(wide, size, *steps)
    if average:
        covers = ops.add_patches(parts.builder.full((*counts, *window), 1, wide.dtype), size, *steps)
        total = total / ops.maximum(covers, 1)
    return wrap(total.astype(parts.dtype))


def _plan(x: Expr, window: Ints, stride: Any, padding: Any, dilation: Any) -> tuple[list[Dim], Ints, Ints, Ints]:
    """The numbers of patches, the strides, the dilations and the padding before each axis."""
    strides = window if stride is None else per_axis(stride, len(window), "stride")
    dilations = per_axis(dilation, len(window), "dilation")
    reaches = spans(window, dilations)
    added = margins(padding, x, reaches, strides)
    return window_counts(x, reaches, strides, added), strides, dilations, tuple(low for low, _ in added)


@traceable
def images2neibs(images: Any, neib_shape: Any, neib_step: Any = None, mode: str = "valid") -> Tracer:
    """Theano's form of `extract_patches`: a matrix with a row for each patch of the last two axes.

    With "valid" the patches must end where the image does, and "ignore_borders" drops what is left. "wrap_centered"
    centres a patch of odd sizes on every `neib_step`-th pixel, and wraps around the edges.
    """
    require_choice(mode, ("valid", "ignore_borders", "wrap_centered"), "mode")
    x = array(images)
    window, strides = _neighbourhood(x, neib_shape, neib_step, mode)
    if mode == "wrap_centered":
        x = _wrapped(x, window)
    parts = array(extract_patches(wrap(x), window, strides))
    return wrap(parts.reshape((ops.element_count(x.builder, parts.shape[:-2]), window[0] * window[1])))


@traceable
def neibs2images(
    neibs: Any, neib_shape: Any, original_shape: Any, mode: str = "valid", *, neib_step: Any = None
) -> Tracer:
    """Puts the rows of `images2neibs` back into images. Ignored borders are zero, and overlaps add up."""
    require_choice(mode, ("valid", "ignore_borders"), "mode")
    rows = array(neibs)
    image = current_trace().full(checked_shape(original_shape), 0, rows.dtype)
    window, strides = _neighbourhood(image, neib_shape, neib_step, mode)
    grid = (*image.shape[:-2], *_plan(image, window, strides, 0, 1)[0])
    expected = (ops.element_count(rows.builder, grid), window[0] * window[1])
    rows = shaped(rows, expected, f"the patches {window} of images of shape {image.shape}")
    return wrap(ops.add_patches(rows.reshape((*grid, *window)), image.shape[-2:], strides, (1, 1), (0, 0)))


def _neighbourhood(x: Expr, shape: Any, step: Any, mode: str) -> tuple[Ints, Ints]:
    if x.ndim < 2:
        raise ValueError(f"images need two axes at least, but have shape {x.shape}")
    window = per_axis(shape, 2, "neib_shape")
    strides = window if step is None else per_axis(step, 2, "neib_step")
    for size, span, stride in zip(x.shape[-2:], window, strides, strict=True):
        require_size(x, size, span, f"patches of {window} do not fit into images of shape {x.shape}")
        problem = f"patches of {window} at steps of {strides} leave a border of {x.shape}; use mode='ignore_borders'"
        if mode == "valid" and not isinstance(size, int):
            require_all(ops.equal(ops.remainder(x.builder.size(size) - span, stride), 0), ValueError, problem)
        elif mode == "valid" and isinstance(size, int) and (size - span) % stride:
            raise ValueError(problem)
    return window, strides


def _wrapped(x: Expr, window: Ints) -> Expr:
    if not all(size % 2 for size in window):
        raise ValueError(f"centred patches need odd sizes, not {window}")
    widths = [(0, 0)] * (x.ndim - 2) + [(size // 2, size // 2) for size in window]
    return array(np.pad(wrap(x), widths, "wrap"))
