"""Cross-entropies, with one loss an example, and the one-hot encoding of labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import is_float, is_integer
from tracegrad.nn.arguments import checked_indices
from tracegrad.numpy.calls import float_or
from tracegrad.numpy.rules.operands import array, cast, floating, one_axis, operand, positions, promotable, promote
from tracegrad.numpy.rules.sizes import given_shape
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced, without
from tracegrad.trace import Tracer, traceable, wrap


@traceable
def one_hot(labels: Any, num_classes: int, *, dtype: Any = None, axis: int = -1) -> Tracer:
    """A new `axis` of `num_classes` zeros, with a one at each label. A label out of range raises `IndexError`."""
    if isinstance(num_classes, int) and num_classes < 0:
        raise ValueError(f"num_classes must not be negative, not {num_classes}")
    (classes,) = given_shape([num_classes])
    labels = checked_indices(array(labels), classes, "label", "classes")
    axis = one_axis(axis, labels.ndim + 1)
    shape = (*labels.shape[:axis], classes, *labels.shape[axis:])
    return wrap(ops.equal(labels.expand(shape, [axis]), positions(shape, axis)).astype(float_or(dtype)))


def _with_target(pred: Any, target: Any) -> list[Expr]:
    """Both as floats. Integer and boolean targets do not widen the predictions."""
    pred, target = floating(pred), operand(target)
    dtype = promotable(target)
    if isinstance(dtype, np.dtype) and is_float(dtype):
        return promote(pred, target)
    return [pred, cast(target, pred.dtype)]


def _weighted(weight: Expr, log_probability: Expr) -> Expr:
    """The product, where an impossible outcome of no weight counts for nothing."""
    return weight * ops.select(ops.equal(weight, 0) & ops.equal(log_probability, -np.inf), 0, log_probability)


def _require_no_crossing(pred: Shape, target: Shape) -> None:
    """Shapes (n, 1) and (n,) would broadcast, and score each prediction against every example's target."""
    fewer, more = sorted((pred, target), key=len)
    pairs = zip(reversed(fewer), reversed(more), strict=False)
    if len(fewer) < len(more) and any(size != 1 and other == 1 for size, other in pairs):
        raise ValueError(
            f"predictions of shape {pred} would each meet many targets of shape {target}; give the two one shape, "
            "or if that is intended, equally many axes"
        )


@traceable
def binary_crossentropy(pred: Any, target: Any, *, from_logits: bool) -> Tracer:
    """`-target * log(p) - (1 - target) * log(1 - p)`, where `p` is `pred`, or `sigmoid(pred)` with `from_logits`."""
    pred, target = _with_target(pred, target)
    _require_no_crossing(pred.shape, target.shape)
    if from_logits:
        log_yes, log_no = -ops.softplus(-pred), -ops.softplus(pred)
    else:
        log_yes, log_no = ops.log(pred), ops.log(1 - pred)
    return wrap(0 - (_weighted(target, log_yes) + _weighted(1 - target, log_no)))


@traceable
def categorical_crossentropy(pred: Any, target: Any, *, from_logits: bool, axis: int = -1) -> Tracer:
    """`-sum(target * log(p), axis)`, where `p` is `pred`, or `softmax(pred, axis)` with `from_logits`.

    `target` is a distribution with the rank of `pred`, or integer labels with the shape of `pred` less `axis`.
    """
    pred, target = floating(pred), array(target)
    axis = one_axis(axis, pred.ndim)
    examples = without(pred.shape, [axis])
    are_labels = is_integer(target.dtype) and ops.common_shape(target.shape, examples) is not None
    if not are_labels:
        if target.ndim != pred.ndim or ops.common_shape((target.shape[axis],), (pred.shape[axis],)) is None:
            raise ValueError(
                f"predictions of shape {pred.shape} need a distribution of that shape or integer labels of shape "
                f"{examples}, not {target.dtype} of shape {target.shape}"
            )
        pred, target = _with_target(pred, target.fitted(replaced(target.shape, axis, pred.shape[axis])))
    log_p = ops.log_softmax(pred, axes=(axis,)) if from_logits else ops.log(pred)
    if are_labels:
        labels = checked_indices(target.fitted(examples), pred.shape[axis], "label", "classes")
        # A selection and not a gather: it fuses with the softmax, and so does its gradient.
        terms = ops.select(ops.equal(labels.expand(pred.shape, [axis]), positions(pred.shape, axis)), log_p, 0)
    else:
        terms = _weighted(target, log_p)
    return wrap(0 - terms.sum([axis]))
