"""Pooling, softmax, batch normalization and the spatial transformer, with Theano's options."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import nn, ops
from tracegrad.nn.arguments import coefficient, require_choice, shaped
from tracegrad.nn.batch_normalization import blended, normalize, unbiased_variance
from tracegrad.numpy.rules.operands import Ints, array, cast, fixed_size, floating, integers, require_all
from tracegrad.numpy.rules.shapes import with_unit_axes
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import without
from tracegrad.trace import Tracer, traceable, wrap

_POOLINGS = {
    "max": "max",
    "max_deterministic": "max",
    "sum": "sum",
    "average_inc_pad": "average_inc_pad",
    "average_exc_pad": "average_exc_pad",
    "average": "average_inc_pad",
}
_LEAST_EPSILON = 1e-5


@traceable
def dnn_pool(img: Any, ws: Any, stride: Any = None, mode: str = "max", pad: Any = None) -> Tracer:
    """Pools `img` (N, C, *space) by windows `ws` of two or three axes. `stride` is 1 by default, not the window."""
    require_choice(mode, tuple(_POOLINGS), "mode")
    img, window = array(img), integers(ws)
    if len(window) not in (2, 3) or img.ndim != len(window) + 2:
        raise ValueError(
            f"dnn_pool takes a window of 2 or 3 axes and images of two more; got {window} and shape {img.shape}"
        )
    stride, pad = 1 if stride is None else stride, 0 if pad is None else pad
    return nn.pool(wrap(img), window, stride, padding=pad, mode=_POOLINGS[mode])


@traceable
def dnn_softmax(x: Any, algo: str = "accurate", mode: str = "channel") -> Tracer:
    """The softmax of `x` (N, C, ...) over C, or with mode "instance" over all but N. `algo` "log" gives its log."""
    require_choice(algo, ("fast", "accurate", "log"), "algo")
    require_choice(mode, ("channel", "instance"), "mode")
    x = array(x)
    if x.ndim < 2:
        raise ValueError(f"dnn_softmax takes an array (N, C, ...), not one of shape {x.shape}")
    return (nn.log_softmax if algo == "log" else nn.softmax)(wrap(x), 1 if mode == "channel" else range(1, x.ndim))


@traceable
def dnn_batch_normalization_train(
    inputs: Any,
    gamma: Any,
    beta: Any,
    mode: str = "per-activation",
    epsilon: Any = 1e-4,
    running_average_factor: Any = 0.1,
    running_mean: Any = None,
    running_var: Any = None,
) -> tuple[Tracer, ...]:
    """Batch normalization by the batch's own statistics.

    It gives the result, the mean and `1 / sqrt(variance + epsilon)`; then the new running mean and variance, if given.
    "per-activation" averages over axis 0, and "spatial" over all but axis 1. The other arrays have size 1 on those.
    """
    if (running_mean is None) != (running_var is None):
        raise ValueError("give both running_mean and running_var, or neither")
    x = floating(inputs)
    axes, epsilon = _averaged_axes(x, mode), _epsilon(epsilon)
    scale, bias = _squeezed(x, axes, gamma=gamma, beta=beta)
    y, mean, variance = normalize(x, scale, bias, axes, epsilon)
    statistics = [mean, 1 / ops.sqrt(variance + cast(epsilon, variance.dtype))]
    if running_mean is not None:
        running = _squeezed(x, axes, running_mean=running_mean, running_var=running_var)
        statistics += blended(running, [mean, unbiased_variance(variance, x, axes)], running_average_factor, x, axes)
    return wrap(y.astype(x.dtype)), *(wrap(with_unit_axes(each, axes)) for each in statistics)


@traceable
def dnn_batch_normalization_test(
    inputs: Any, gamma: Any, beta: Any, mean: Any, var: Any, mode: str = "per-activation", epsilon: Any = 1e-4
) -> Tracer:
    """`(inputs - mean) / sqrt(var + epsilon) * gamma + beta`, with shapes as in `dnn_batch_normalization_train`."""
    x = floating(inputs)
    axes = _averaged_axes(x, mode)
    scale, bias, *known = _squeezed(x, axes, gamma=gamma, beta=beta, mean=mean, var=var)
    return wrap(normalize(x, scale, bias, axes, _epsilon(epsilon), known)[0].astype(x.dtype))


def _averaged_axes(x: Expr, mode: str) -> Ints:
    require_choice(mode, ("per-activation", "spatial"), "mode")
    if x.ndim < (2 if mode == "spatial" else 1):
        raise ValueError(f"inputs of shape {x.shape} have too few axes for mode {mode!r}")
    return (0, *range(2, x.ndim)) if mode == "spatial" else (0,)


def _epsilon(given: Any) -> Any:
    epsilon, problem = coefficient(given, "epsilon"), f"epsilon must be at least {_LEAST_EPSILON}"
    least = float(np.float32(_LEAST_EPSILON))  # which is a little less
    if not isinstance(epsilon, float):
        require_all(array(epsilon) >= least, ValueError, problem)
    elif not epsilon >= least:
        raise ValueError(f"{problem}, not {epsilon}")
    return epsilon


def _squeezed(x: Expr, axes: Ints, **given: Any) -> list[Expr]:
    """Each of `given`, without the axes of size 1 that it must have at `axes`."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    checked = (shaped(array(value), shape, f"{name} for inputs of shape {x.shape}") for name, value in given.items())
    return [value.reshape(without(shape, axes)) for value in checked]


@traceable
def dnn_spatialtf(img: Any, theta: Any, scale_width: Any = 1, scale_height: Any = 1) -> Tracer:
    """Samples `img` (N, C, H, W) on the affine grids of `theta` (N, 2, 3). H and W are scaled, and rounded up."""
    img = floating(img)
    if img.ndim != 4:
        raise ValueError(f"images to sample have shape (N, C, H, W), not {img.shape}")
    scales = coefficient(scale_height, "scale_height"), coefficient(scale_width, "scale_width")
    if not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"scale_height and scale_width must be positive and finite, not {scales}")
    size = None if scales == (1, 1) else [math.ceil(fixed_size(img, i) * scale) for i, scale in enumerate(scales, 2)]
    return nn.spatial_transform(wrap(img), wrap(array(theta).astype(img.dtype)), size)
