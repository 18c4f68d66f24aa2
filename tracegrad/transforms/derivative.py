"""What all differentiating transforms share: a graph, linearised, that can be pushed forward or pulled back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.cuda.foreign import as_device_array, is_on_gpu
from tracegrad.ir import Graph, Type, Value
from tracegrad.ir.dtypes import HANDLE, is_complex, is_differentiable
from tracegrad.ops import Builder, Copy, Expr, Linearized
from tracegrad.ops.nested import with_outputs
from tracegrad.passes.differentiate.mask_branches import mask_branches
from tracegrad.passes.differentiate.tokens import adjoint_in_step, linearize_in_step
from tracegrad.runtime.plan import Plan
from tracegrad.trace import (
    Cell,
    Form,
    Tracer,
    active_trace,
    call,
    current_trace,
    describe,
    lift,
    traceable,
    wrap,
)
from tracegrad.trace.outline import stabilized


class Gradient(NamedTuple):
    variable: Any
    cotangent: Any


# For a transform that must tell gradients from other values: all that are taken, as backward passes end them.
gradient_log: ContextVar[list[Gradient] | None] = ContextVar("gradient log", default=None)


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
        direction = as_device_array(direction) if is_on_gpu(direction) else np.asarray(direction)
    dtype, shape = describe(direction)[0]
    fixed = [(m, n) for m, n in zip(shape, like.shape, strict=False) if isinstance(m, int) and isinstance(n, int)]
    if len(shape) != len(like.shape) or any(m != n for m, n in fixed):
        raise ValueError(f"a {role} has shape {shape}, but the value that it belongs to has shape {like.shape}")
    if is_complex(dtype) and not is_complex(like.dtype):
        raise TypeError(f"a {role} has dtype {dtype}, but the value that it belongs to is real, of dtype {like.dtype}")
    return direction if dtype == like.dtype else direction.astype(like.dtype)


def _is_list(leaf: Any) -> bool:
    return leaf is not None and not isinstance(leaf, float) and describe(leaf)[0].dtype == HANDLE


@traceable
def _shaped_like(derived: Any, value: Any) -> Tracer:
    return wrap(ops.lists.shaped_like(lift(derived), lift(value)))


def completed(derived: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """The derivative of a list is sparse, until it gets the shapes of the list itself."""
    return [_shaped_like(d, x) if _is_list(d) else d for d, x in zip(derived, values, strict=False)]


def require_list_shapes(directions: Sequence[Any], values: Sequence[Any]) -> None:
    def require(direction: Any, value: Any) -> None:
        message = "a tangent or cotangent List must have the shapes of the List that it belongs to"
        ops.lists.require_same_shapes(lift(direction), lift(value), message)

    for direction, value in zip(directions, values, strict=False):
        if direction is not None and _is_list(value):
            traceable(require)(direction, value)


def sizes_of(directions: Sequence[Any]) -> dict[Value, Tracer]:
    """The run-time sizes of tangents or cotangents, which a linear graph takes after them."""
    traced = [x for x in directions if isinstance(x, Tracer)]
    return {size: Tracer(x.owner, size, Form.ARRAY) for x in traced for size in x.value.type.sizes}


def _fitting(linear: Graph, directions: list[Any]) -> Graph:
    """`linear`, made to check its last inputs against `directions` where either has a run-time size."""
    first = len(linear.inputs) - len(directions)
    given = [Value(describe(direction)[0]) for direction in directions]
    if not any(value.type.sizes for value in (*given, *linear.inputs[first:])):
        return linear
    copy = Copy(Builder())
    residuals, seeds = copy.inputs(linear.inputs[:first]), copy.builder.inputs_like([*given, *sizes_of(directions)])
    fitted = [seed.fitted(copy.type(wanted).shape) for seed, wanted in zip(seeds, linear.inputs[first:], strict=False)]
    return copy.builder.finish(copy.builder.inline(linear, [*residuals, *fitted]))


def joined(part: Linearized, linear: Graph, complete: Callable[[list[Expr], list[Expr]], list[Expr]]) -> Graph:
    """The primal and a linear graph as one, so that unused residuals are never computed."""
    builder, count = Builder(), len(part.results)
    builder.inputs += part.primal.inputs
    builder.nodes += part.primal.nodes
    values = [Expr(builder, value) for value in part.primal.outputs]
    seeds = Copy(builder, zip(linear.inputs, part.saved, strict=False)).inputs(linear.inputs[part.residuals :])
    derived = complete(values[:count], builder.inline(linear, [*values[count:], *seeds]))
    return builder.finish([*values[:count], *derived])


def _with_zeros(results: list[Expr], derived: list[Expr]) -> list[Expr]:
    remaining = iter(derived)
    return [next(remaining) if is_differentiable(x.dtype) else x.full_like(0) for x in results]


class Derivative:
    """The derivative of `graph` at `operands`, by its first `count` inputs. Only the first `wanted` results matter.

    Outside `jit`, the graphs that it makes are remembered, for the next graph with the same outline.
    """

    def __init__(
        self, graph: Graph, operands: Sequence[Any], count: int, forms: Sequence[Form | None], wanted: int
    ) -> None:
        trace = active_trace()
        self._outline = stabilized(graph, remember=trace is None or trace.path is None)
        self.operands, self.forms, self._wanted = [*operands, *self._outline.constants], list(forms), wanted
        self.variables = [value.type for value in graph.inputs[:count]]
        self._operand_types = [value.type for value in (*graph.inputs, *self._outline.constants)]
        self.results = [value.type for value in graph.outputs]
        self._linearized: Linearized | None = None

    def push_forward(self, tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The results, and their tangents. Those of integer results are zeros."""

        def graph() -> Graph:
            part = self._linearize()
            return joined(part, _fitting(part.linear, directions), _with_zeros)

        directions = [conform(t, like, "tangent") for t, like in zip(tangents, self.variables, strict=True)]
        require_list_shapes(directions, self.operands)
        outputs, count = self._call("forward", graph, self.operands, directions, self.forms), len(self.results)
        return outputs[:count], completed(outputs[count:], outputs[:count])

    def pull_back(self, cotangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The results, and the variables' cotangents. A cotangent of None takes no part."""

        def graph() -> Graph:
            part = self._linearize()
            return joined(part, self._transposed(part, seeded, directions), lambda results, derived: derived)

        seeded, directions = self._seeds(cotangents)
        outputs, count = self._call(("back", seeded), graph, self.operands, directions, self.forms), len(self.results)
        require_list_shapes(cotangents, outputs[:count])
        return outputs[:count], self._logged(completed(outputs[count:], self.operands))

    def _logged(self, cotangents: list[Any]) -> list[Any]:
        """A backward pass is done with a variable when it gets to its first use."""
        if (log := gradient_log.get()) is not None:
            graph = self._outline.graph()
            uses = {x: i for i, x in enumerate(dict.fromkeys(x for node in graph.nodes for x in node.inputs))}
            order = sorted(range(len(cotangents)), key=lambda i: -uses.get(graph.inputs[i], len(uses)))
            log.extend(Gradient(self.operands[i], cotangents[i]) for i in order)
        return cotangents

    def _linearize(self) -> Linearized:
        if self._linearized is None:
            graph = self._outline.graph()
            active = [position < len(self.variables) for position in range(len(graph.inputs))]
            differentiated = [position < self._wanted for position in range(len(graph.outputs))]
            self._linearized = linearize_in_step(mask_branches(graph, differentiated), active)
        return self._linearized

    def _seeds(self, cotangents: Sequence[Any]) -> tuple[tuple[bool, ...], list[Any]]:
        """Which of the results that can have a cotangent do; and those cotangents."""
        pairs = [(ct, like) for ct, like in zip(cotangents, self.results, strict=True) if is_differentiable(like.dtype)]
        directions = [conform(ct, like, "cotangent") for ct, like in pairs if ct is not None]
        return tuple([ct is not None for ct, _ in pairs]), directions

    def _transposed(self, part: Linearized, seeded: Sequence[bool], directions: list[Any]) -> Graph:
        is_linear = [False] * part.residuals + [True] * len(self.variables)
        return _fitting(adjoint_in_step(with_outputs(part.linear, seeded), is_linear), directions)

    def _call(
        self,
        role: Hashable,
        graph: Callable[[], Graph],
        operands: Sequence[Any],
        directions: list[Any],
        forms: Sequence[Form | None],
    ) -> list[Any]:
        """Runs or inlines `graph()`, which is made only if none is remembered in this role."""
        all_forms = chain(forms, repeat(None))
        if sizes := sizes_of(directions):
            return call(graph(), [*operands, *directions, *sizes.values()], all_forms)
        is_inlined = active_trace() is not None
        details = (role, len(self.variables), self._wanted, is_inlined, *[x.shape for x in directions])
        program = self._outline.derived(details, lambda: graph() if is_inlined else Plan(graph()))
        return call(program, [*operands, *directions], all_forms)
