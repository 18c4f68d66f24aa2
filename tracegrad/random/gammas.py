"""The gamma and beta distributions. A gamma draw differentiates as the quantile that it is."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import FLOAT64
from tracegrad.numpy.rules.operands import cast
from tracegrad.ops.special.incomplete_gamma import log_kernel, tail_moment
from tracegrad.random.arguments import float_dtype, require, result_shape, sampler
from tracegrad.random.continuous import scale_factor, unit_exponential, unit_normal
from tracegrad.random.keys import subkey
from tracegrad.random.rejection import first_accepted
from tracegrad.trace import Tracer, lift, wrap
from tracegrad.transforms.custom import custom_jvp
from tracegrad.transforms.markers import stop_gradient

_NEGLIGIBLE = 1e-20  # a draw that adds less than rounding error to its own slope
_NEARLY_NORMAL = 1e10


@sampler("shape")
def gamma(key: Any, a: Any, shape: Any = None, dtype: Any = float, scale: Any = None) -> Tracer:
    """Gamma with shape parameter `a`, times `scale`."""
    a, factor = cast(a, FLOAT64), scale_factor(scale, FLOAT64)
    require((a >= 0) & (a < math.inf), "the shape parameter of gamma must be finite and not negative")
    a = a.broadcast_to(result_shape(shape, a.shape, factor.shape))
    x = ops.exp(lift(log_gamma(key, wrap(ops.select(a > 0, a, 1)))))
    return wrap((factor * ops.select(a > 0, x, 0)).astype(float_dtype(dtype)))


@sampler("shape")
def beta(key: Any, a: Any, b: Any, shape: Any = None, dtype: Any = float) -> Tracer:
    """Beta, as one gamma's share of the sum of two."""
    a, b = cast(a, FLOAT64), cast(b, FLOAT64)
    require((a > 0) & (a < math.inf) & (b > 0) & (b < math.inf), "a and b must be finite and positive")
    shape = result_shape(shape, a.shape, b.shape)
    first, second = (lift(log_gamma(subkey(key, i), wrap(x.broadcast_to(shape)))) for i, x in enumerate((a, b)))
    return wrap(ops.sigmoid(first - second).astype(float_dtype(dtype)))


def log_gamma(key: Any, a: Tracer) -> Tracer:
    """Logarithms, since draws for a small `a` underflow."""
    return _at_fixed_rank(a, _draw_log_gamma(key, stop_gradient(a)))


def _draw_log_gamma(key: Any, a: Any) -> Tracer:
    """Marsaglia and Tsang's method (2000). Below 1, it draws for `a + 1` and scales by `uniform ** (1 / a)`."""
    d = np.where(a < 1, a + 1, a) - 1 / 3

    def propose(key: Tracer, shape: Shape) -> tuple[Any, Any]:
        z = wrap(unit_normal(subkey(key, 0), shape))
        step = z / np.sqrt(9 * d)
        log_cube = 3 * np.log1p(step)
        log_ratio = z * z / 2 + d * (log_cube - step * (3 + step * (3 + step)))
        # For a huge `a` that difference is all rounding error, and the first term of its series is all that counts.
        log_ratio = np.where(d > _NEARLY_NORMAL, -0.75 * d * step**4, log_ratio)
        return log_cube, (step > -1) & (-wrap(unit_exponential(key, shape)) < log_ratio)

    log_cube = first_accepted(key, propose, (a > 0) & (a < math.inf), lift(a).full_like(math.nan))
    return np.log(d) + log_cube - np.where(a < 1, wrap(unit_exponential(key, lift(a).shape)) / a, 0)


@custom_jvp
def _at_fixed_rank(a: Tracer, log_x: Tracer) -> Tracer:
    """`log_x`, which moves with `a` so that its cumulative probability stays the same."""
    return log_x


@_at_fixed_rank.defjvp
def _at_fixed_rank_jvp(primals: tuple[Tracer, Tracer], tangents: tuple[Tracer, Tracer]) -> tuple[Tracer, Tracer]:
    log_x = _at_fixed_rank(*primals)
    return log_x, tangents[0] * _log_slope(primals[0], log_x)


def _log_slope(a: Any, log_x: Any) -> Any:
    """d log(x) / da at a fixed cumulative probability."""
    # P(a, x) = P(a + 1, x) + pdf(a + 1, x) leads to a shape of at least 1, whose tails are short.
    is_huge, raised = a > _NEARLY_NORMAL, a + 1
    x, score = np.exp(log_x), log_x - wrap(ops.special.digamma(lift(raised)))
    is_felt = (x > _NEGLIGIBLE) & ~is_huge
    point = lift(np.where(is_felt, raised, 1)), lift(np.where(is_felt, x, 1))
    mass_slope, density = wrap(tail_moment(*point, order=1)), wrap(ops.exp(log_kernel(*point, 1)))
    slope = -(np.where(is_felt, mass_slope / density, 0) + score) / a
    return np.where(is_huge, 0.5 / np.where(is_huge, x, 1) + 0.5 / a, slope)
