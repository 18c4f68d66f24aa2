"""Convolution and its transpose, over one to three axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import BOOL, DType, is_float
from tracegrad.nn.geometry import margins, per_axis, spans, window_counts, with_fixed
from tracegrad.numpy.rules.operands import array, dims, floating, integer, promote
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.ops.convolution import Sliding
from tracegrad.trace import Tracer, traceable, wrap

_CHOSEN = ("guess_once", "guess_on_shape_change", "time_once", "time_on_shape_change")
_EVERYWHERE = ("direct", "none", "small", "fft", "fft_tiling", "winograd", "winograd_non_fused", "deterministic")
_ALGOS = (*_EVERYWHERE, "large", *_CHOSEN)
_DIRECTIONS = ("backward_data", "backward_filter", "forward")  # in the order of the roles


@traceable
def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = "valid",
    dilation: Any = 1,
    groups: int = 1,
    flip: bool = False,
    precision: Any = None,
    algo: str | Mapping[str, str] | None = None,
) -> Tracer:
    """Slides the filters `w` (O, C/groups, *window) over the images `x` (N, C, *space), which gives (N, O, *space).

    `padding` is "valid", "full", "half", "same", a number, or for each axis a number or a pair. Without `flip` this is
    a cross-correlation, as in PyTorch. `precision` is the dtype of the sums. `algo` names an algorithm, or one each for
    "forward", "backward_data" and "backward_filter".
    """
    x, w = operands(x, w)
    sliding, shape = plan(x, dims(w), stride, padding, dilation, groups, precision, algo)
    return _biased(ops.conv(x, flipped(w) if flip else w, sliding=sliding, shape=shape), bias)


@traceable
def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    flip: bool = False,
    precision: Any = None,
    algo: str | Mapping[str, str] | None = None,
) -> Tracer:
    """The transpose of `conv` in its images: `x` (N, C, *space) and `w` (C, O/groups, *window) give (N, O, *space).

    An axis of n grows to `(n - 1) * stride + (window - 1) * dilation + 1`, less its padding and plus `output_padding`.
    With "same" it grows to `n * stride`.
    """
    x, w = operands(x, w)
    (channels, per_group, *window), rank, groups = dims(w), x.ndim - 2, _groups(groups)
    if x.shape[1] != channels or channels % groups:
        raise ValueError(
            f"images of shape {x.shape} in {groups} groups need filters (C, O/groups, ...) with C = {x.shape[1]}, "
            f"a multiple of {groups}; got {w.shape}"
        )
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    extra, reaches = per_axis(output_padding, rank, "output_padding", least=0), spans(tuple(window), dilations)
    if any(more >= max(steps) for more, *steps in zip(extra, strides, dilations, strict=True)):
        raise ValueError(f"output_padding {extra} must be less than the stride {strides} or the dilation {dilations}")
    if isinstance(padding, str) and padding == "same":
        totals = (reach - step for reach, step in zip(reaches, strides, strict=True))
        cut = tuple((max(total, 0) // 2, total - max(total, 0) // 2) for total in totals)
    else:
        cut = margins(padding, x, reaches, strides)
    problem = f"padding {cut} leaves nothing of images of shape {x.shape} under filters that span {reaches}"
    growths = (reach - sum(ends) + more for reach, ends, more in zip(reaches, cut, extra, strict=True))
    sizes = [_grown(x, *axis, problem) for axis in zip(x.shape[2:], strides, growths, strict=True)]
    before = tuple(low for low, _ in cut)
    sliding = Sliding(strides, dilations, before, groups, _algos(algo), _precision(precision, x.dtype))
    shape = (x.shape[0], per_group * groups, *sizes)
    return _biased(ops.conv_image(flipped(w) if flip else w, x, sliding=sliding, shape=shape), bias)


def _grown(x: Expr, size: Dim, stride: int, growth: int, problem: str) -> Dim:
    if isinstance(size, int):
        if size < 1 or (size - 1) * stride + growth < 1:
            raise ValueError(problem)
        return (size - 1) * stride + growth
    known = x.builder.size(size)
    ops.check(known, (known > 0) & ((known - 1) * stride + growth > 0), error=ValueError, message=problem)
    return size if stride == growth == 1 else x.builder.dim(lambda n: ops.maximum((n - 1) * stride + growth, 1), size)


def operands(x: Any, w: Any) -> tuple[Expr, Expr]:
    """Images and filters of one dtype and a rank that suits, with fixed numbers of channels and a fixed window."""
    x, w = promote(array(x), array(w))
    if x.dtype == BOOL:
        x, w = floating(x), floating(w)
    if x.ndim != w.ndim or not 3 <= x.ndim <= 5:
        raise ValueError(
            f"a convolution takes images (N, C, *space) and filters with as many axes, 3 to 5; "
            f"got shapes {x.shape} and {w.shape}"
        )
    w = with_fixed(w, range(w.ndim))
    if 0 in w.shape[2:]:
        raise ValueError(f"filters of shape {w.shape} have an empty window")
    return with_fixed(x, [1]), w


def plan(
    x: Expr, filters: tuple[int, ...], stride: Any, padding: Any, dilation: Any, groups: Any, precision: Any, algo: Any
) -> tuple[Sliding, tuple[Dim, ...]]:
    """The parameters of a convolution of `x`, and its result's shape."""
    (count, per_group, *window), rank, groups = filters, x.ndim - 2, _groups(groups)
    if x.shape[1] != per_group * groups:
        raise ValueError(
            f"images of shape {x.shape} have {x.shape[1]} channels, but filters of shape {filters} with "
            f"groups={groups} take {per_group * groups}"
        )
    if count % groups:
        raise ValueError(f"the {count} filters of shape {filters} cannot be shared among {groups} groups")
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    reaches = spans(tuple(window), dilations)
    added = margins(padding, x, reaches, strides)
    before = tuple(low for low, _ in added)
    sliding = Sliding(strides, dilations, before, groups, _algos(algo), _precision(precision, x.dtype))
    return sliding, (x.shape[0], count, *window_counts(x, reaches, strides, added))


def flipped(w: Expr) -> Expr:
    starts, steps = (0, 0, *(size - 1 for size in dims(w)[2:])), (1, 1, *[-1] * (w.ndim - 2))
    return ops.slice(w, starts=starts, steps=steps, shape=w.shape)


def _groups(groups: Any) -> int:
    if (count := integer(groups)) < 1:
        raise ValueError(f"groups must be at least 1, not {count}")
    return count


def _algos(algo: Any) -> tuple[str | None, str | None, str | None]:
    named = algo if isinstance(algo, Mapping) else dict.fromkeys(_DIRECTIONS, algo)
    if unknown := [direction for direction in named if direction not in _DIRECTIONS]:
        raise ValueError(f"algo has the directions {', '.join(map(repr, _DIRECTIONS))}, not {unknown[0]!r}")
    if unknown := [name for name in named.values() if name is not None and name not in _ALGOS]:
        raise ValueError(f"algo must be None or one of {', '.join(map(repr, _ALGOS))}, not {unknown[0]!r}")
    by_image, by_filters, forward = map(named.get, _DIRECTIONS)
    return by_image, by_filters, forward


def _precision(precision: Any, dtype: DType) -> DType | None:
    name = precision if isinstance(precision, str) else getattr(precision, "__name__", None) or str(precision)
    if precision is None or name == "as_input_f32":
        return None
    if name not in ("as_input", "float16", "float32", "float64"):
        raise ValueError(f"precision must be 'as_input', 'as_input_f32' or a float dtype, not {precision!r}")
    if name != "as_input" and not is_float(dtype):
        raise ValueError(f"precision={precision!r} is for floats, but the operands are {dtype}")
    return dtype if name == "as_input" else np.dtype(name)


def _biased(y: Expr, bias: Any) -> Tracer:
    if bias is None:
        return wrap(y)
    if (given := array(bias)).ndim == 0:
        return wrap(apply(np.add, y, bias))
    if given.ndim != 1 or dims(given) != y.shape[1:2]:
        raise ValueError(f"a bias for {y.shape[1]} channels has shape {y.shape[1:2]}, not {given.shape}")
    return wrap(apply(np.add, y, given.fitted(y.shape[1:2]).reshape((y.shape[1], *[1] * (y.ndim - 2)))))
