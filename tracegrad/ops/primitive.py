"""What makes an operation a primitive: its type rule, NumPy evaluation, derivatives and batching, side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracegrad.errors import VerificationError
from tracegrad.ir import Dim, Effect, Op, Shape, Type, Value
from tracegrad.ir.dtypes import DType
from tracegrad.ir.graph import Params

if TYPE_CHECKING:
    from tracegrad.ops.expr import Expr

PRIMITIVES: dict[str, Primitive] = {}


class Linear(NamedTuple):
    """Stands, in a transpose rule, for an operand that the operation is linear in. It has a type but no value."""

    dtype: DType
    shape: Shape


class Instances(NamedTuple):
    """Tells a batching rule how many instances there are, and which operands have a first axis that runs over them."""

    size: Dim
    batched: Sequence[bool]

    def repeat(self, x: Expr) -> Expr:
        """A value that the instances share, with a first axis for them."""
        return x.expand((self.size, *x.shape), [0])

    def stacked(self, operands: Sequence[Expr]) -> list[Expr]:
        """The operands, all with that axis."""
        return [x if on else self.repeat(x) for x, on in zip(operands, self.batched, strict=True)]


@dataclass(eq=False, repr=False)
class Primitive(Op):
    """An operation with one result. Each rule also takes the node's parameters, as keywords.

    infer(*values) -> Type
    evaluate(*arrays) -> array
    jvp(tangents, out, *operands) -> the tangent of `out`. A tangent of None is zero, and so is a missing rule.
    transpose(cotangent, *operands) -> a cotangent for each operand; only those of `Linear` operands are used
    decompose(*operands) -> the same value from simpler primitives, for targets with no code of their own for it
    batch(instances, *operands) -> the results of all instances, along a new first axis. Some operand is batched, and
        no run-time size is. With no rule, or one that gives None, a loop runs the operation once for each instance.
    """

    name: str
    infer: Callable[..., Any]
    evaluate: Callable[..., Any]
    jvp: Callable[..., Any] | None = None
    transpose: Callable[..., Any] | None = None
    decompose: Callable[..., Any] | None = None
    declared_effect: Effect = Effect.PURE
    batch: Callable[..., Any] | None = None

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


def bilinear_jvp(name: str) -> Callable[..., Expr]:
    """The product rule, for an operation that is linear in each of its last two operands."""

    def jvp(tangents: Sequence[Expr | None], out: Expr, *operands: Expr, **params: Any) -> Expr:
        *fixed, a, b = operands
        pairs = [(x, y) for x, y in ((tangents[-2], b), (a, tangents[-1])) if x is not None and y is not None]
        first, *rest = (PRIMITIVES[name](*fixed, *pair, **params) for pair in pairs)
        return sum(rest, first)

    return jvp


# What becomes of a parameter, by its name, when every operand gains a first axis of `size`.
_WITH_FIRST_AXIS: dict[str, Callable[[Any, Dim], Any]] = {
    "axis": lambda axis, size: axis + 1,
    "axes": lambda axes, size: tuple(axis + 1 for axis in axes),
    "order": lambda order, size: (0, *(axis + 1 for axis in order)),
    "shape": lambda shape, size: (size, *shape),
    "starts": lambda starts, size: (0, *starts),
    "steps": lambda steps, size: (1, *steps),
}


def batch_first(name: str) -> Callable[..., Expr]:
    """The batching rule of an operation that can leave a first axis alone: itself, with its parameters moved along."""

    def batch(instances: Instances, *operands: Expr, **params: Any) -> Expr:
        moved = {key: _WITH_FIRST_AXIS[key](params[key], instances.size) for key in params if key in _WITH_FIRST_AXIS}
        return PRIMITIVES[name](*instances.stacked(operands), **{**params, **moved})

    return batch


def require(condition: bool, message: str) -> None:
    """For type rules. Users' mistakes are reported before a node is built, so a failure here is ours."""
    if not condition:
        raise VerificationError(message)
