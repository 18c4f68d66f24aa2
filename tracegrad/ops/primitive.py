"""What makes an operation a primitive: its type rule, NumPy evaluation, derivative and transpose, side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracegrad.errors import VerificationError
from tracegrad.ir import Effect, Op, Shape, Type, Value
from tracegrad.ir.dtypes import DType
from tracegrad.ir.graph import Params

if TYPE_CHECKING:
    from tracegrad.ops.builder import Expr

PRIMITIVES: dict[str, Primitive] = {}


class Linear(NamedTuple):
    """Stands, in a transpose rule, for an operand that the operation is linear in. It has a type but no value."""

    dtype: DType
    shape: Shape


@dataclass(eq=False, repr=False)
class Primitive(Op):
    """An operation with one result. Each rule also takes the node's parameters, as keywords.

    infer(*values) -> Type
    evaluate(*arrays) -> array
    jvp(tangents, out, *operands) -> the tangent of `out`. A tangent of None is zero, and so is a missing rule.
    transpose(cotangent, *operands) -> a cotangent for each operand; only those of `Linear` operands are used
    decompose(*operands) -> the same value from simpler primitives, for targets with no code of their own for it
    """

    name: str
    infer: Callable[..., Any]
    evaluate: Callable[..., Any]
    jvp: Callable[..., Any] | None = None
    transpose: Callable[..., Any] | None = None
    decompose: Callable[..., Any] | None = None
    declared_effect: Effect = Effect.PURE

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __call__(self, *operands: Any, **params: Any) -> Expr:
        builder = operands[0].builder
        return builder.apply(self, operands, params)[0]

    def result_types(self, inputs: Sequence[Value], params: Params) -> Sequence[Type]:
        return (self.infer(*inputs, **params),)

    def run(self, arrays: Sequence[np.ndarray], params: Params) -> Sequence[np.ndarray]:
        return (self.evaluate(*arrays, **params),)

    def effect(self, params: Params) -> Effect:
        return self.declared_effect


def linear_jvp(name: str) -> Callable[..., Expr]:
    """The derivative of an operation that is linear in its first operand: the operation itself, on the tangent."""

    def jvp(tangents: Sequence[Expr], out: Expr, x: Expr, *rest: Expr, **params: Any) -> Expr:
        return PRIMITIVES[name](tangents[0], *rest, **params)

    return jvp


def require(condition: bool, message: str) -> None:
    """For type rules. Users' mistakes are reported before a node is built, so a failure here is ours."""
    if not condition:
        raise VerificationError(message)
