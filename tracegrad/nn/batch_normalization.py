"""Batch normalization, and its running statistics."""

from __future__ import annotations

from typing import Any

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import accumulator
from tracegrad.nn.arguments import coefficient, shaped
from tracegrad.nn.binary import normalize_by_shifts
from tracegrad.numpy.rules.operands import Ints, array, cast, common_dtype, floating, operand, promotable, some_axes
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import without
from tracegrad.ops.labels import BatchNorm
from tracegrad.trace import Tracer, lift, traceable, wrap
from tracegrad.transforms.library import labelled
from tracegrad.transforms.shared import Shared, update

_STATISTICS = ("the running mean", "the running variance")


def batch_norm(
    x: Any,
    scale: Any,
    bias: Any,
    running: Any = None,
    *,
    training: bool = True,
    axes: Any = None,
    eps: Any = 1e-5,
    momentum: Any = 0.1,
    unbiased: bool = True,
    binary: bool = False,
) -> tuple[Any, tuple[Any, Any]]:
    """Gives `(x - mean) / sqrt(variance + eps) * scale + bias`, and the new `running`, a pair (mean, variance).

    In training the statistics are the batch's own, over `axes`: by default all but axis 1. `running` then moves
    `momentum` of the way to them, in place if it holds shared variables; with None, they are its first value. Its
    variance is the unbiased estimate, if `unbiased`. Outside training `running` is used, and stays as it is.

    With `binary`, each multiplication is a `shift`: the square in the variance, then its inverse root, then `scale`.
    """
    if running is not None and not (isinstance(running, tuple | list) and len(running) == 2):
        raise TypeError(f"running must be None or a pair (mean, variance), not {type(running).__name__}")
    if not training:
        if running is None:
            raise ValueError("outside training, batch_norm needs running=(mean, variance)")
        return _infer(x, scale, bias, running, axes, eps, binary), (running[0], running[1])
    y, new = _train(x, scale, bias, running, axes, eps, momentum, unbiased, binary)
    pairs = list(zip(running or new, new, strict=True))
    if shared := {old: value for old, value in pairs if isinstance(old, Shared)}:
        update(shared)
    new_mean, new_variance = (old if isinstance(old, Shared) else value for old, value in pairs)
    return y, (new_mean, new_variance)


@traceable
def _infer(x: Any, scale: Any, bias: Any, running: Any, axes: Any, eps: Any, binary: bool) -> Tracer:
    x = floating(x)
    return wrap(normalize(x, scale, bias, _averaged_axes(x, axes), eps, running, binary)[0])


@traceable
def _train(
    x: Any, scale: Any, bias: Any, running: Any, axes: Any, eps: Any, momentum: Any, unbiased: bool, binary: bool
) -> Any:
    x = floating(x)
    axes = _averaged_axes(x, axes)
    y, *batch = normalize(x, scale, bias, axes, eps, binary=binary)
    if unbiased:
        batch[1] = unbiased_variance(batch[1], x, axes)
    return wrap(y), tuple(map(wrap, batch if running is None else blended(running, batch, momentum, x, axes)))


def _averaged_axes(x: Expr, axes: Any) -> Ints:
    if axes is not None:
        return tuple(sorted(some_axes(axes, x.ndim)))
    if x.ndim < 2:
        raise ValueError(f"batch_norm takes an array (N, C, ...), not one of shape {x.shape}; or give `axes`")
    return (0, *range(2, x.ndim))


def _count(x: Expr, axes: Ints) -> Expr:
    return x.builder.size(ops.element_count(x.builder, [x.shape[axis] for axis in axes]))


def unbiased_variance(variance: Expr, x: Expr, axes: Ints) -> Expr:
    """A single value has no such estimate, and keeps its variance of 0."""
    count = _count(x, axes).astype(variance.dtype)
    return variance * (count / ops.maximum(count - 1, 1))


def blended(running: Any, batch: list[Expr], share: Any, x: Expr, axes: Ints) -> list[Expr]:
    """The running statistics, moved towards those of the batch `x`, unless it is empty. They keep their dtypes."""
    results, share = [], coefficient(share, "momentum")
    for given, new, name in zip(running, batch, _STATISTICS, strict=True):
        old = _per_channel(floating(given), new.shape, name)
        wide = common_dtype(accumulator(old.dtype), new.dtype)
        step = ops.select(_count(x, axes) > 0, cast(share, wide), 0)
        results.append(((1 - step) * old.astype(wide) + step * new.astype(wide)).astype(old.dtype))
    return results


def _per_channel(value: Expr, shape: Shape, name: str) -> Expr:
    return shaped(value, shape, name) if value.ndim else value.broadcast_to(shape)


def normalize(
    x: Expr, scale: Any, bias: Any, axes: Ints, eps: Any, known: Any = (), binary: bool = False
) -> list[Expr]:
    """With a `known` mean and variance, the result alone. Otherwise the batch's own follow it, in float32 at least."""
    given = [operand(1 if scale is None else scale), operand(0 if bias is None else bias), *map(operand, known)]
    dtype = common_dtype(x.dtype, *map(promotable, given[:2]))
    wide, eps = accumulator(dtype), coefficient(eps, "eps")
    if isinstance(eps, float) and not eps >= 0:
        raise ValueError(f"eps must not be negative, not {eps}")
    named = zip(given, ("scale", "bias", *_STATISTICS), strict=False)
    problem = f"for an array of shape {x.shape} normalized over axes {axes}"
    operands = [_per_channel(cast(value, wide), without(x.shape, axes), f"{name} {problem}") for value, name in named]
    if binary:
        y, *statistics = normalize_by_shifts(axes, cast(eps, wide), x.astype(wide), *operands)
        return [y.astype(dtype), *statistics]

    def formula(*tracers: Tracer) -> list[Tracer]:
        results = (_with_known if known else _with_own)(axes, cast(eps, wide), *map(lift, tracers))
        return list(map(wrap, results))

    results = labelled(BatchNorm(axes, eps, not known), formula, list(map(wrap, [x.astype(wide), *operands])))
    y, *statistics = map(array, results)
    return [y.astype(dtype), *statistics]


def _with_known(axes: Ints, eps: Expr, x: Expr, scale: Expr, bias: Expr, centre: Expr, variance: Expr) -> list[Expr]:
    gain = scale / ops.sqrt(variance + eps)
    return [(x - centre.expand(x.shape, axes)) * gain.expand(x.shape, axes) + bias.expand(x.shape, axes)]


def _with_own(axes: Ints, eps: Expr, x: Expr, scale: Expr, bias: Expr) -> list[Expr]:
    # Sums are of differences, which are small beside a large mean: first from one element, and then from a rough mean.
    # The formula holds for any `rough`, so derivatives need not follow it, and the backward pass has only two sums.
    count, first = ops.maximum(_count(x, axes), 1).astype(x.dtype), x
    for axis in axes:
        first = ops.stretch(first, axis, 0, 1)
    first = first.reshape(scale.shape)
    rough = ops.stop_gradient(first + (x - first.expand(x.shape, axes)).sum(axes) / count)
    centred = x - rough.expand(x.shape, axes)
    error = centred.sum(axes) / count
    variance = ops.integer_power(centred, exponent=2).sum(axes) / count - error * error
    variance = variance - ops.stop_gradient(ops.minimum(variance, 0))
    gain = scale / ops.sqrt(variance + eps)
    return [centred * gain.expand(x.shape, axes) + (bias - error * gain).expand(x.shape, axes), rough + error, variance]
