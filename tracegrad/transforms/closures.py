"""Traces several Python functions into graphs that take the same closed-over values, so that one node can hold all."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tracegrad import ops, tree
from tracegrad.cuda.foreign import is_on_gpu
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Graph, Type, Value
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ir.graph import replace_sizes
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.ops.nested import nested_graph, outer_types, without_effects
from tracegrad.trace import (
    Cell,
    Form,
    Recording,
    Skeleton,
    Trace,
    Tracer,
    Varying,
    assign,
    current_trace,
    describe,
    is_value,
    lift,
    split,
    wrap,
)
from tracegrad.transforms.bodies import hole_paths, reordered, type_name

T = TypeVar("T")


def traced(values: Any, sparse: tree.SparseAs = "data") -> tuple[list[Tracer], Skeleton]:
    """The run-time leaves of a tree as new tracers of the innermost trace, which no in-place operator can rebind."""
    leaves, skeleton = split(values, is_value, sparse)
    return [Tracer(current_trace(), lift(leaf).value, describe(leaf)[1]) for leaf in leaves], skeleton


class Slot(NamedTuple):
    """The type that a leaf must have, whose run-time sizes belong to `owner`."""

    owner: Trace
    type: Type
    form: Form

    @classmethod
    def of(cls, tracer: Tracer) -> Slot:
        return cls(tracer.owner, tracer.value.type, tracer.form)

    def here(self) -> Varying:
        """With sizes of the innermost trace."""
        sizes = {size: lift(Tracer(self.owner, size, Form.WEAK)).value for size in self.type.sizes}
        return Varying(Type(self.type.dtype, replace_sizes(self.type.shape, sizes)), self.form)

    def zeros(self) -> Tracer:
        dtype, shape = self.here().type
        return wrap(current_trace().full(shape, 0, dtype), self.form)

    def take(self, leaf: Any, names: tuple[str, str]) -> Tracer:
        """`leaf` in this dtype. It must have this shape."""
        value, wanted = lift(leaf), self.here().type
        if ops.common_shape(value.shape, wanted.shape) is None:
            raise TypeError(f"{names[0]} is {type_name(wanted)}, but {names[1]} is {type_name(value.value.type)}")
        return wrap(value.fitted(wanted.shape).astype(wanted.dtype), self.form)


def with_outer_sizes(recording: Recording, arguments: Sequence[Tracer]) -> Recording:
    """The recording, with results that can leave a nested graph: their sizes are computed outside it too."""
    graph, trace = recording.graph, current_trace()
    sizes = list(dict.fromkeys(size for x in graph.outputs for size in x.type.sizes if size not in graph.inputs))
    if not sizes:
        return recording
    operands = [lift(x) for x in (*arguments, *recording.captures)]
    constants = [ops.stop_gradient(x) if is_differentiable(x.dtype) else x for x in operands]
    outer = trace.inline(without_effects(Graph(graph.inputs, graph.nodes, sizes)), constants)

    builder = Builder()
    inputs = builder.inputs_like([*graph.inputs, *(Value(size.type) for size in sizes)])
    renamed = Copy(builder, zip([*graph.inputs, *sizes], [x.value for x in inputs], strict=True))
    results = zip(builder.inline(graph, inputs[: len(graph.inputs)]), graph.outputs, strict=True)
    graph = builder.finish(x.reshape(renamed.type(old).shape) for x, old in results)
    return recording._replace(graph=graph, captures=[*recording.captures, *map(wrap, outer)])


def result_slots(recording: Recording, arguments: Sequence[Tracer]) -> list[Slot]:
    operands = [lift(x).value for x in (*arguments, *recording.captures)]
    types = outer_types(recording.graph, recording.graph.outputs[: recording.result_count], operands)
    return [Slot(current_trace(), type, form) for type, form in zip(types, recording.forms, strict=False)]


def conformed(values: Any, skeleton: Skeleton, slots: Sequence[Slot], names: tuple[str, str]) -> list[Tracer]:
    """The leaves of `values`, which must be a tree like `skeleton` that fits `slots`."""
    leaves, found = split(values, is_value, "whole" if any(tree.sparse_parts(skeleton.structure)) else "data")
    parts = zip(reordered(skeleton, found, names), slots, hole_paths(skeleton), strict=True)
    return [slot.take(leaves[position], (names[0] + path, names[1] + path)) for position, slot, path in parts]


def _identity(capture: Any) -> Hashable:
    if isinstance(capture, np.ndarray):
        return capture.__array_interface__["data"][0], capture.shape, capture.strides, capture.dtype
    return capture.value if isinstance(capture, Tracer) else id(capture) if is_on_gpu(capture) else capture


class Closure:
    """The outer tracers, live arrays and cells that some recordings read, each once, and the cells that they write."""

    def __init__(self, *recordings: Recording) -> None:
        self.captures: dict[Hashable, Any] = {}
        self.writes: dict[Cell, None] = {}
        for recording in recordings:
            self.add(recording.captures, recording.writes)

    def add(self, captures: Iterable[Any], writes: Iterable[Cell] = ()) -> None:
        self.writes.update(dict.fromkeys(writes))
        for capture in captures:
            self.captures.setdefault(_identity(capture), capture)

    def __len__(self) -> int:
        return len(self.captures)

    def covers(self, recording: Recording) -> bool:
        reads = all(_identity(capture) in self.captures for capture in recording.captures)
        return reads and all(cell in self.writes for cell in recording.writes)

    def operands(self) -> list[Expr]:
        return [lift(capture) for capture in self.captures.values()]

    def graph(self, recording: Recording, operands: Sequence[Expr]) -> Graph:
        """The recording, from inputs like `operands`, which are the closure's and then its arguments.

        Its outputs are its results, then all of the closure's `writes`.
        """

        def body(builder: Builder, inputs: list[Expr]) -> list[Expr]:
            inner = dict(zip(self.captures, inputs, strict=False))
            captured = [inner[_identity(capture)] for capture in recording.captures]
            outputs = builder.inline(recording.graph, [*inputs[len(self) :], *captured])
            inner.update(zip(recording.writes, outputs[recording.result_count :], strict=True))
            return [*outputs[: recording.result_count], *(inner[cell] for cell in self.writes)]

        return nested_graph(Builder(), operands, body)

    def deliver(self, recording: Recording, outputs: Sequence[Expr]) -> Any:
        """Writes the cells from the outputs of such a graph, and gives what the recorded function returned."""
        count = recording.result_count
        for cell, value in zip(self.writes, outputs[count:], strict=True):
            assign(cell, wrap(value))
        return recording.results.fill(map(wrap, outputs[:count], recording.forms))


def stateless(recording: Recording, role: str) -> Recording:
    if recording.writes:
        raise UnsupportedError(f"{role} cannot update a shared variable or draw from a random stream; do that outside")
    return recording


class Attempt(Generic[T]):
    """Runs a function now, and keeps its error for whoever needs its result. Only a derivative needs a rule."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.result: T | None = None
        try:
            self.result = function()
        except Exception as error:
            self._error = error

    def __call__(self) -> T:
        if self.result is None:
            raise self._error
        return self.result


def postponed(function: Callable[[], T]) -> Callable[[], T]:
    """A function that runs `function` as if it were now, even when the traces that are open now have ended."""
    context, traces = contextvars.copy_context(), current_trace().lineage()

    def run() -> T:
        ended = [trace for trace in traces if not trace.is_open]
        for trace in ended:
            trace.is_open = True
        try:
            return context.copy().run(function)
        finally:
            for trace in ended:
                trace.is_open = False

    return run
