"""What all differentiating transforms share: a graph, linearised, that can be pushed forward or pulled back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Graph, Type, Value
from tracegrad.ir.dtypes import HANDLE, is_differentiable
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.passes.linearize import linearize
from tracegrad.passes.mask_branches import mask_branches
from tracegrad.passes.stabilize import stabilize
from tracegrad.passes.transpose import transpose
from tracegrad.trace import Cell, Form, Tracer, call, current_trace, describe, lift, traceable, wrap


def require_differentiable(leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        dtype = describe(leaf)[0].dtype
        if not is_differentiable(dtype):
            fix = f"write {leaf}.0" if type(leaf) is int else "convert it with .astype(float)"
            fix = f"leave out {leaf!r}" if isinstance(leaf, Cell) else fix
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


def _is_list(leaf: Any) -> bool:
    return leaf is not None and describe(leaf)[0].dtype == HANDLE


@traceable
def _shaped_like(derived: Any, value: Any) -> Tracer:
    return wrap(ops.lists.shaped_like(lift(derived), lift(value)))


def _completed(derived: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """The derivative of a list is sparse, until it gets the shapes of the list itself."""
    return [_shaped_like(d, x) if _is_list(d) else d for d, x in zip(derived, values, strict=False)]


def _require_list_shapes(directions: Sequence[Any], values: Sequence[Any]) -> None:
    def require(direction: Any, value: Any) -> None:
        message = "a tangent or cotangent List must have the shapes of the List that it belongs to"
        ops.lists.require_same_shapes(lift(direction), lift(value), message)

    for direction, value in zip(directions, values, strict=False):
        if direction is not None and _is_list(value):
            traceable(require)(direction, value)


def _fitting(linear: Graph, directions: list[Any]) -> tuple[Graph, list[Any]]:
    """`linear`, made to check its last inputs against `directions` where either has a run-time size; and operands."""
    first = len(linear.inputs) - len(directions)
    given = [Value(describe(direction)[0]) for direction in directions]
    if not any(value.type.sizes for value in (*given, *linear.inputs[first:])):
        return linear, directions
    pairs = zip(directions, given, strict=True)
    sizes = {size: Tracer(direction.owner, size, Form.ARRAY) for direction, x in pairs for size in x.type.sizes}
    copy = Copy(Builder())
    residuals, seeds = copy.inputs(linear.inputs[:first]), copy.builder.inputs_like([*given, *sizes])
    fitted = [seed.fitted(copy.type(wanted).shape) for seed, wanted in zip(seeds, linear.inputs[first:], strict=False)]
    return copy.builder.finish(copy.builder.inline(linear, [*residuals, *fitted])), [*directions, *sizes.values()]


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

        def with_zeros(results: list[Expr], derived: list[Expr]) -> list[Expr]:
            remaining = iter(derived)
            return [next(remaining) if t else x.full_like(0) for t, x in zip(self._tangents, results, strict=True)]

        directions = [conform(t, like, "tangent") for t, like in zip(tangents, self.variables, strict=True)]
        _require_list_shapes(directions, self.operands)
        values, derived = self._evaluate(*_fitting(self._linear, directions), with_zeros)
        return values, _completed(derived, values)

    def pull_back(self, cotangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The results, and the variables' cotangents. A cotangent of None takes no part."""
        values, derived = self._evaluate(*self._transposed(cotangents), lambda results, derived: derived)
        _require_list_shapes(cotangents, values)
        return values, _completed(derived, self.operands)

    def pullback(self) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
        """The results now, and a function that pulls cotangents back later, from saved residuals."""
        values = call(self._primal, self.operands, [*self.forms, *[None] * self._residuals])
        residuals = values[len(self.results) :]

        def pull(cotangents: Sequence[Any]) -> list[Any]:
            graph, directions = self._transposed(cotangents)
            _require_list_shapes(cotangents, values)
            return _completed(call(graph, [*residuals, *directions], [None] * len(self.variables)), self.operands)

        return values[: len(self.results)], pull

    def _transposed(self, cotangents: Sequence[Any]) -> tuple[Graph, list[Any]]:
        outputs: list[Value] = []
        directions = []
        for cotangent, tangent, like in zip(cotangents, self._tangents, self.results, strict=True):
            if cotangent is not None and tangent is not None:
                outputs.append(tangent)
                directions.append(conform(cotangent, like, "cotangent"))
        linear = Graph(self._linear.inputs, self._linear.nodes, outputs).pruned()
        return _fitting(transpose(linear, [False] * self._residuals + [True] * len(self.variables)), directions)

    def _evaluate(
        self, linear: Graph, directions: list[Any], complete: Callable[[list[Expr], list[Expr]], list[Expr]]
    ) -> tuple[list[Any], list[Any]]:
        """Runs the primal and a linear graph as one, so that unused residuals are never computed."""
        builder, count = Builder(), len(self.results)
        values = builder.inline(self._primal, builder.inputs_like(self._primal.inputs))
        sizes = Copy(builder, zip(linear.inputs, [residual.value for residual in values[count:]], strict=False))
        seeds = sizes.inputs(linear.inputs[self._residuals :])
        derived = complete(values[:count], builder.inline(linear, [*values[count:], *seeds]))
        graph = builder.finish([*values[:count], *derived])
        outputs = call(graph, [*self.operands, *directions], [*self.forms, *[None] * len(derived)])
        return outputs[:count], outputs[count:]
