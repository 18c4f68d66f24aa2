"""Identities that only differentiation can tell from their first operand. They vanish before code is generated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tracegrad.ir.dtypes import is_complex
from tracegrad.ops.complex import make_complex
from tracegrad.ops.elementwise import INEXACT, Elementwise, elementwise, maximum, minimum, unchanged
from tracegrad.ops.expr import Expr


def _marker(name: str, *partials: Callable[..., Expr], **rules: Any) -> Elementwise:
    return elementwise(name, (*INEXACT, "handle"), *partials, evaluate=unchanged, decompose=unchanged, **rules)


def _clip_jvp(tangents: Sequence[Expr | None], out: Expr, x: Expr, low: Expr, high: Expr) -> Expr | None:
    return None if tangents[0] is None else clip_cotangent(tangents[0], low, high)


def _transpose_clip(ct: Expr, x: Any, low: Expr, high: Expr) -> list[Expr | None]:
    def clipped(part: Expr) -> Expr:
        return minimum(maximum(part, low.real), high.real)

    # The bounds are for the cotangent that users see, which is the conjugate.
    return [make_complex(clipped(ct.real), -clipped(-ct.imag)) if is_complex(ct.dtype) else clipped(ct), None, None]


# Gives a value an identity of its own, so that `gradients` can tell a copy from its original.
copy = _marker("copy", unchanged)
stop_gradient = _marker("stop_gradient")
# (x, low, high): the cotangent is clipped on its way back. Tangents pass unchanged.
grad_clip = _marker("grad_clip", jvp=_clip_jvp)
clip_cotangent: Elementwise = _marker("clip_cotangent", jvp=_clip_jvp, transpose=_transpose_clip)
# (x, handle): differentiating by `handle` differentiates by `x`, and no rewrite can see through to remove it.
perturb = _marker("perturb", unchanged, unchanged)
