"""Softmax, its logarithm, and the part of their gradients that cuDNN has a call for."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.cudnn import routines
from tracegrad.cudnn.claims.arranging import Around, without_bfloat16
from tracegrad.cudnn.claims.policy import Policy
from tracegrad.ops import Expr, Primitive


def claim(policy: Policy, op: Primitive, x: Expr, axes: tuple[int, ...]) -> Expr | None:
    if not axes or not (granted := policy.claim("softmax", (op, axes), [x])):
        return None
    around = Around(x, axes)
    (y,) = granted.call(routines.Softmax(op is ops.log_softmax), [around.joined(without_bfloat16(x))], around.shape)
    return around.restored(y).astype(x.dtype)


def claim_gradient(policy: Policy, g: Expr, correction: Expr) -> Expr | None:
    """g + y * sum(-g), with y a softmax, is the gradient of its logarithm; and if g = y * dy, its own."""
    if not (product := correction.made_by(ops.multiply)):
        return None
    y, repeated = product
    (shares,), total = y.made_by(ops.copy) or [y], _through(repeated, ops.broadcast)
    logits, summed = _through(shares, ops.softmax), _through(repeated, ops.broadcast, ops.reduce_sum, ops.negative)
    if logits is None or total is None or summed is None or summed.value is not g.value:
        return None
    axes = shares.params["axes"]
    if not axes or not axes == total.params["axes"] == repeated.params["axes"]:
        return None
    factors = g.made_by(ops.multiply) or []
    is_log = not factors or factors[0].value is not y.value
    if not (granted := policy.claim("softmax", (ops.log_softmax if is_log else ops.softmax, axes), [logits])):
        return None
    around, operands = Around(y, axes), [ops.log_softmax(logits, axes=axes), g] if is_log else [y, factors[1]]
    joined = [around.joined(without_bfloat16(each)) for each in operands]
    (dx,) = granted.call(routines.Softmax(is_log, backward=True), joined, around.shape)
    return around.restored(dx).astype(g.dtype)


def _through(x: Expr, *makers: Primitive) -> Expr | None:
    """The operand from which these operations, the last one first, make `x`."""
    for maker in makers:
        if not (operands := x.made_by(maker)):
            return None
        x = operands[0]
    return x
