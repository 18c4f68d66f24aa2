"""Theano's way to differentiate: between values inside a traced function. `gradients`, `Rop`, `Lop` and more."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.errors import DisconnectedInputError
from tracegrad.ir import Graph, Node, Value
from tracegrad.ir.dtypes import HANDLE, is_differentiable
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.ops.communication import Kind, messages_in
from tracegrad.ops.nested import gives_ordered_results
from tracegrad.passes.effects import copy_silenced
from tracegrad.trace import (
    Cell,
    Skeleton,
    Storage,
    Trace,
    Tracer,
    active_trace,
    is_value,
    lift,
    split,
    user_errors,
    wrap,
)
from tracegrad.trace.tracer import Form
from tracegrad.transforms.derivative import Derivative, require_differentiable
from tracegrad.transforms.differentiate import require_cost
from tracegrad.transforms.directional import jvp, vjp

_ORDERED = (
    "a derivative between values would have to repeat this message or ordered call; differentiate a function instead, "
    "as in tg.grad(f) or tg.Rop(f, x, v)"
)


class _History:
    """The open traces as one graph. Its first inputs are handles that perturb `variables`.

    Nothing is differentiated through `constants`. The gradients of `given` values are supplied, so their users see
    constants too. That holds for this derivative alone, and not for outer ones.
    """

    def __init__(self, variables: Sequence[Tracer], constants: Iterable[Tracer], given: Iterable[Tracer]) -> None:
        self.builder = Builder()
        self.copy = Copy(self.builder)
        self.operands: list[Any] = [wrap(_no_change(lift(variable))) for variable in variables]
        sizes = {size: Tracer(x.owner, size, Form.ARRAY) for x in variables for size in x.value.type.sizes}
        self.operands += sizes.values()
        self.handles = self.builder.inputs_like([*(x.value for x in variables), *sizes])[: len(variables)]
        self._given: dict[Value, Value | None] = {tracer.value: None for tracer in given}
        self._constants = {tracer.value for tracer in constants}
        self._sent: list[Expr] = []
        self._handles_of: dict[Value, list[Expr]] = {}
        for variable, handle in zip(variables, self.handles, strict=True):
            self._handles_of.setdefault(variable.value, []).append(handle)

    def graph(self, results: Sequence[Tracer]) -> Graph:
        for trace in _innermost().lineage():
            self._copy_trace(trace)
        outputs = [self._given.get(result.value) or self.copy[result.value] for result in results]
        if self._sent:  # other ranks' costs depend on these, though this rank's does not
            outputs = [self._after_sends(Expr(self.builder, x)).value for x in outputs]
        return Graph(self.builder.inputs, self.builder.nodes, outputs).pruned(keep_effects=False)

    def _after_sends(self, x: Expr) -> Expr:
        return ops.no_derivative(x, *self._sent, message=_ORDERED) if is_differentiable(x.dtype) else x

    def _copy_trace(self, trace: Trace) -> None:
        outer_values = {inner: outer for outer, inner in trace.captured_values.items()}
        for value in trace.inputs:
            self.copy[value] = self.copy[outer_values[value]] if value in outer_values else self._input(trace, value)
            cell = trace.sources[value]
            if trace.parent and is_differentiable(value.dtype) and (outer := _outer_contents(trace.parent, cell)):
                # It keeps a value of its own, since in a loop's body it may have moved on from the outer one.
                self.copy[value] = ops.perturb(self.copy.expr(value), self.copy.expr(outer)).value
            self._mark(trace, value)
        for node in trace.nodes:
            if gives_ordered_results(node):
                self._take_results(trace, node)
            else:
                copy_silenced(self.copy, node)
            for value in node.outputs:
                self._mark(trace, value)

    def _take_results(self, trace: Trace, node: Node) -> None:
        """An effect cannot happen again, so its results are given, and a derivative through it raises."""
        self.builder.origin = node.origin
        causes = [self.copy.expr(value) for value in node.inputs if is_differentiable(value.dtype)]
        if any(message.kind is Kind.SEND and message.is_differentiable for message in messages_in(node)):
            self._sent += causes
        for value in node.outputs:
            self.copy[value] = self._input(trace, value)
            if causes and is_differentiable(value.dtype):
                self.copy[value] = ops.no_derivative(self.copy.expr(value), *causes, message=_ORDERED).value

    def _input(self, trace: Trace, value: Value) -> Value:
        self.operands.append(Tracer(trace, value, Form.ARRAY))
        return self.builder.input(self.copy.type(value)).value

    def _mark(self, trace: Trace, value: Value) -> None:
        if value in self._constants:
            self.copy[value] = self._input(trace, value)
        self.copy[value] = self._perturbed(value)
        if value in self._given:
            self._given[value], self.copy[value] = self.copy[value], self._input(trace, value)

    def _perturbed(self, value: Value) -> Value:
        expr = self.copy.expr(value)
        for handle in self._handles_of.get(value, ()):
            expr = ops.perturb(expr, handle)
        return expr.value


def _outer_contents(parent: Trace, source: Any) -> Value | None:
    if isinstance(source, Storage):
        return parent.holding(source)[1]
    return parent.state.get(source) if isinstance(source, Cell) else None


def _no_change(x: Expr) -> Expr:
    """A handle's value is never read; but a list's gradient takes its shapes from it."""
    return ops.stop_gradient(x) if x.dtype == HANDLE else x.full_like(0)


def _innermost() -> Trace:
    trace = active_trace()
    if trace is None:
        raise TypeError("values can be differentiated only inside a traced function; outside, pass a function")
    return trace


def _tracers(values: Any, role: str) -> list[Tracer]:
    trace = _innermost()
    leaves = [_held_by(leaf, trace) if isinstance(leaf, Cell) else leaf for leaf in tree.leaves(values)]
    for leaf in leaves:
        if not isinstance(leaf, Tracer):
            raise TypeError(f"{role} must be traced values, not {type(leaf).__name__}; pass it as an argument")
        leaf.owner.require_open()
    return [trace.snapshot(leaf) for leaf in leaves]


def _held_by(cell: Cell, trace: Trace) -> Tracer:
    """What a shared variable holds now, in the trace where it got that value. All reads since then descend from it."""
    value = trace.read(cell).value
    if trace.parent and trace.sources.get(value) is cell:
        return _held_by(cell, trace.parent)
    return Tracer(trace, value, Form.ARRAY)


def _skeleton(wrt: Any) -> Skeleton:
    return split(wrt, is_value)[1]


def _derivative(
    results: Sequence[Any], wrt: Any, disconnected: str = "ignore", constants: Any = None, given: Any = None
) -> Derivative:
    variables = _tracers(wrt, "wrt")
    require_differentiable(variables)
    traced = [result if isinstance(result, Tracer) else wrap(lift(result)) for result in results]
    history = _History(variables, _tracers(constants, "consider_constant"), _tracers(given, "known_grads' keys"))
    graph = history.graph(_tracers(traced, "the results"))
    used = {value for node in graph.nodes for value in node.inputs}
    for position, handle in enumerate(history.handles):
        if handle.value not in used and disconnected != "ignore":
            message = f"the result does not depend on leaf {position} of wrt, {variables[position]}"
            if disconnected == "raise":
                raise DisconnectedInputError(f"{message}; tg.gradients gives zeros with disconnected_inputs='ignore'")
            warnings.warn(message, stacklevel=3)
    return Derivative(graph, history.operands, len(variables), [None] * len(traced), len(traced))


def gradients(
    cost: Any,
    wrt: Any,
    *,
    known_grads: Mapping[Any, Any] | None = None,
    consider_constant: Any = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The gradient of the traced scalar `cost` by the tree of traced values `wrt`, which may be intermediate ones.

    A shared variable stands for the value that it has now, so take the gradient before updating it.
    `known_grads` maps traced values to their gradients, which are then taken as given; `cost` may be None.
    Nothing is differentiated through `consider_constant`. When `cost` does not depend on a leaf of `wrt`,
    `disconnected_inputs` says what to do: "raise", "warn" or "ignore".
    """
    with user_errors():
        if disconnected_inputs not in ("raise", "warn", "ignore"):
            raise ValueError(f"disconnected_inputs must be 'raise', 'warn' or 'ignore', not {disconnected_inputs!r}")
        given = _tracers(list(known_grads or {}), "known_grads' keys")
        seeds = list(zip(given, (known_grads or {}).values(), strict=True))
        if cost is not None or not seeds:
            seeds.append((require_cost(cost), np.float64(1)))
        derivative = _derivative([value for value, _ in seeds], wrt, disconnected_inputs, consider_constant, given)
        return _skeleton(wrt).fill(derivative.pull_back([seed for _, seed in seeds])[1])


def subgraph_grad(
    wrt: Any, end: Any, start: Mapping[Any, Any] | None = None, cost: Any = None, details: bool = False
) -> tuple[Any, ...]:
    """One stage of backpropagation: the gradients by `wrt` and by `end`, where the stage stops.

    They are the sum of what flows back from `start`, which maps values to their gradients, and from the scalar `cost`.
    With `details`, these two parts of the gradient by `wrt` follow; one that was not asked for is None.
    """
    with user_errors():
        if cost is None and not start:
            raise ValueError("subgraph_grad needs a cost, or gradients to start from")
        options: dict[str, Any] = {"consider_constant": end, "disconnected_inputs": "ignore"}
        from_start = gradients(None, (wrt, end), known_grads=start, **options) if start else None
        from_cost = None if cost is None else gradients(cost, (wrt, end), **options)
        total = tree.map(np.add, from_start, from_cost) if from_start and from_cost else from_start or from_cost
    parts = [part and part[0] for part in (from_start, from_cost)] if details else []
    return *total, *parts  # type: ignore[misc]


def Rop(f: Any, wrt: Any, eval_points: Any) -> Any:
    """The Jacobian times a vector, `J v`.

    `f` is a function and `wrt` its argument (a tuple means several arguments), or both are values inside a traced
    function. `eval_points` is shaped like `wrt`.
    """
    if callable(f):
        return (jvp(f, wrt, eval_points) if type(wrt) is tuple else jvp(f, (wrt,), (eval_points,)))[1]
    with user_errors():
        results, skeleton = split(f, is_value)
        derivative = _derivative(results, wrt)
        return skeleton.fill(derivative.push_forward(_skeleton(wrt).pick(eval_points))[1])


def Lop(f: Any, wrt: Any, eval_points: Any) -> Any:
    """A vector times the Jacobian, `v J`. As `Rop`, but `eval_points` is shaped like the result of `f`."""
    if callable(f):
        return vjp(f, *wrt)[1](eval_points) if type(wrt) is tuple else vjp(f, wrt)[1](eval_points)[0]
    with user_errors():
        results, skeleton = split(f, is_value)
        derivative = _derivative(results, wrt)
        return _skeleton(wrt).fill(derivative.pull_back(skeleton.pick(eval_points))[1])
