"""What all differentiating transforms share: a graph, linearised, that can be pushed forward or pulled back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Graph, Type, Value
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.passes.linearize import linearize
from tracegrad.passes.mask_branches import mask_branches
from tracegrad.passes.stabilize import stabilize
from tracegrad.passes.transpose import transpose
from tracegrad.trace import Cell, Form, Tracer, call, current_trace, describe, lift


def require_differentiable(leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        dtype = describe(leaf)[0].dtype
        if not is_differentiable(dtype):
            fix = f"write {leaf}.0" if type(leaf) is int else "convert it with .astype(float)"
            raise TypeError(f"cannot differentiate with respect to a value of dtype {dtype}; {fix}")


def as_variables(leaves: Sequence[Any], tracers: Sequence[Tracer]) -> list[Any]:
    """What a function is given for the leaves that it is differentiated by, at the start of its trace.

    A shared variable stays itself, and holds its tracer. One that comes twice has its whole gradient in both places.
    """
    trace = current_trace()
    for leaf, tracer in zip(leaves, tracers, strict=True):
        if isinstance(leaf, Cell):
            trace.state[leaf] = ops.perturb(lift(leaf), lift(tracer)).value if leaf in trace.state else tracer.value
    return [leaf if isinstance(leaf, Cell) else tracer for leaf, tracer in zip(leaves, tracers, strict=True)]


def conform(direction: Any, like: Type, role: str) -> Any:
    """A tangent or cotangent, in the dtype of the value that it belongs to."""
    direction = direction.as_operand() if isinstance(direction, Cell) else direction
    if not isinstance(direction, Tracer | np.ndarray):
        direction = np.asarray(direction)
    dtype, shape = describe(direction)[0]
    fixed = [(m, n) for m, n in zip(shape, like.shape, strict=False) if isinstance(m, int) and isinstance(n, int)]
    if len(shape) != len(like.shape) or any(m != n for m, n in fixed):
        raise ValueError(f"a {role} has shape {shape}, but the value that it belongs to has shape {like.shape}")
    return direction if dtype == like.dtype else direction.astype(like.dtype)


class Derivative:
    """The derivative of `graph` at `operands`, by its first `count` inputs. Only the first `wanted` results matter."""

    def __init__(
        self, graph: Graph, operands: Sequence[Any], count: int, forms: Sequence[Form | None], wanted: int
    ) -> None:
        self.operands, self.forms = operands, list(forms)
        self.variables = [value.type for value in graph.inputs[:count]]
        self.results = [value.type for value in graph.outputs]
        active = [position < count for position in range(len(graph.inputs))]
        differentiated = [position < wanted for position in range(len(graph.outputs))]
        self._primal, self._linear, self._residuals = linearize(mask_branches(stabilize(graph), differentiated), active)
        tangents = iter(self._linear.outputs)
        self._tangents = [next(tangents) if is_differentiable(result.dtype) else None for result in self.results]

    def push_forward(self, tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The results, and their tangents. Those of integer results are zeros."""

        def with_zeros(builder: Builder, derived: list[Expr]) -> list[Expr]:
            remaining = iter(derived)
            pairs = zip(self._tangents, self.results, strict=True)
            return [next(remaining) if t else builder.full(shape, 0, dtype) for t, (dtype, shape) in pairs]

        directions = [conform(t, like, "tangent") for t, like in zip(tangents, self.variables, strict=True)]
        return self._evaluate(self._linear, directions, with_zeros)

    def pull_back(self, cotangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The results, and the variables' cotangents. A cotangent of None takes no part."""
        return self._evaluate(*self._transposed(cotangents), lambda builder, derived: derived)

    def pullback(self) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
        """The results now, and a function that pulls cotangents back later, from saved residuals."""
        values = call(self._primal, self.operands, [*self.forms, *[None] * self._residuals])
        residuals = values[len(self.results) :]

        def pull(cotangents: Sequence[Any]) -> list[Any]:
            graph, directions = self._transposed(cotangents)
            return call(graph, [*residuals, *directions], [None] * len(self.variables))

        return values[: len(self.results)], pull

    def _transposed(self, cotangents: Sequence[Any]) -> tuple[Graph, list[Any]]:
        outputs: list[Value] = []
        directions = []
        for cotangent, tangent, like in zip(cotangents, self._tangents, self.results, strict=True):
            if cotangent is not None and tangent is not None:
                outputs.append(tangent)
                directions.append(conform(cotangent, like, "cotangent"))
        linear = Graph(self._linear.inputs, self._linear.nodes, outputs).pruned()
        return transpose(linear, [False] * self._residuals + [True] * len(self.variables)), directions

    def _evaluate(
        self, linear: Graph, directions: list[Any], complete: Callable[[Builder, list[Expr]], list[Expr]]
    ) -> tuple[list[Any], list[Any]]:
        """Runs the primal and a linear graph as one, so that unused residuals are never computed."""
        builder, count = Builder(), len(self.results)
        values = builder.inline(self._primal, builder.inputs_like(self._primal.inputs))
        sizes = Copy(builder, zip(linear.inputs, [residual.value for residual in values[count:]], strict=False))
        seeds = sizes.inputs(linear.inputs[self._residuals :])
        derived = complete(builder, builder.inline(linear, [*values[count:], *seeds]))
        graph = builder.finish([*values[:count], *derived])
        outputs = call(graph, [*self.operands, *directions], [*self.forms, *[None] * len(derived)])
        return outputs[:count], outputs[count:]
