"""Spells functions in terms of `decay(x) = exp(-|x|)`, so that a value and its slope share one exponential.

Each spelling has the bits of the function that it stands for, so results do not depend on what is fused.
"""

from __future__ import annotations

from tracegrad.ir.dtypes import FLOAT32, FLOAT64, DType
from tracegrad.loops.scalars import Apply, Literal, Scalar, Scalars


def apply_with_decays(scalars: Scalars, name: str, dtype: DType, *operands: Scalar) -> Scalar:
    if name in ("exp", "sigmoid", "softplus") and dtype in (FLOAT32, FLOAT64):  # halves round after each step
        (x,) = operands
        if name != "exp":
            return scalars.apply(f"{name}_from_decay", dtype, x, scalars.apply("decay", dtype, _up_to_sign(x)))
        if _sign(x) == -1:
            return scalars.apply("decay", dtype, _up_to_sign(x))
    return scalars.apply(name, dtype, *operands)


def _sign(x: Scalar, depth: int = 3) -> int:
    """1 if x is never negative, -1 if it is never positive, and 0 if a glance does not tell."""
    match x:
        case Literal():
            return int(x.value > 0) - int(x.value < 0)
        case Apply(name="absolute"):
            return 1
        case Apply(name="multiply", operands=(a, b)) if a is b:
            return 1
        case Apply(name="negative", operands=(a,)) if depth:
            return -_sign(a, depth - 1)
        case Apply(name="multiply", operands=(a, b)) if depth:
            return _sign(a, depth - 1) * _sign(b, depth - 1)
    return 0


def _up_to_sign(x: Scalar) -> Scalar:
    """The plainest expression with the same decay."""
    while True:
        match x:
            case Apply(name="negative" | "absolute", operands=(inner,)):
                x = inner
            case Apply(name="multiply", operands=(Literal(value=-2), Apply(name="absolute", operands=(half,)))) if (
                whole := _before_halving(half)
            ):
                x = whole  # as in the slope of sigmoid. Halving is inexact only where the decay is 1
            case _:
                return x


def _before_halving(x: Scalar) -> Scalar | None:
    match x:
        case Apply(name="multiply", operands=(Literal(value=0.5), whole)):
            return whole
    return None
