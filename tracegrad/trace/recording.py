"""From a Python function to a graph, and from a graph back to values that Python can use."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import repeat
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from tracegrad import tree
from tracegrad.configuration import config
from tracegrad.cuda.array import DeviceArray, moved
from tracegrad.cuda.devices import Device
from tracegrad.cuda.foreign import is_on_gpu
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Constant, Graph, Type, Value, interpret
from tracegrad.ir.dtypes import HANDLE, INT64
from tracegrad.ops import Builder, Control, Copy, Expr
from tracegrad.runtime.plan import Plan
from tracegrad.runtime.residence import gpu_for, on_host
from tracegrad.trace.cells import Cell
from tracegrad.trace.frozen_draws import warning_of_draws
from tracegrad.trace.guards import Path
from tracegrad.trace.inspection import Inspector, Subject, inspector
from tracegrad.trace.leaves import Varying, as_resident, describe, is_dynamic, is_value
from tracegrad.trace.outline import stabilized
from tracegrad.trace.source import user_errors
from tracegrad.trace.stack import active_trace, assign, within, wrap
from tracegrad.trace.trace import State, Trace
from tracegrad.trace.tracer import Form, Tracer
from tracegrad.trace.write_back import written_arguments

P = ParamSpec("P")
# SciPy's transforms never ask an array what to do, but do ask a registered backend.
_SCIPY_BACKEND = "tracegrad.numpy.scipy_fft"
HOLE: Any = type("Hole", (), {"__repr__": lambda self: "HOLE"})()


class Skeleton(NamedTuple):
    """A tree with a `HOLE` for each run-time value, and its static leaves in place."""

    structure: tree.Structure
    leaves: tuple[Any, ...]

    def fill(self, values: Iterable[Any]) -> Any:
        remaining = iter(values)
        return tree.unflatten(self.structure, [next(remaining) if leaf is HOLE else leaf for leaf in self.leaves])

    def fill_derived(self, values: Iterable[Any], derived: Iterable[Any]) -> Any:
        """With tangents or cotangents of `values`. A sparse one keeps its value's pattern."""
        parts = (
            part for part, leaf in zip(tree.sparse_parts(self.structure), self.leaves, strict=True) if leaf is HOLE
        )
        return self.fill(
            x if part in ("indices", "indptr") else d for part, x, d in zip(parts, values, derived, strict=False)
        )

    def pick(self, other: Any) -> list[Any]:
        """What a tree of the same structure has at the holes."""
        parts = tree.flatten_like(self.structure, other)
        return [part for part, leaf in zip(parts, self.leaves, strict=True) if leaf is HOLE]


def split(
    values: Any, is_hole: Callable[[Any], bool] = is_dynamic, sparse: tree.SparseAs = "data"
) -> tuple[list[Any], Skeleton]:
    leaves, structure = tree.flatten(values, sparse=sparse)
    return [x for x in leaves if is_hole(x)], Skeleton(structure, tuple(HOLE if is_hole(x) else x for x in leaves))


class Recording(NamedTuple):
    """A traced function.

    The graph's inputs are the arguments, then the `captures`: outer tracers, live arrays, cells and outer storages. Its
    outputs, each of which has a form, fill the holes of `results`, and then are the new contents of the `writes`:
    arguments, and after them cells and storages.
    """

    graph: Graph
    captures: list[Any]
    results: Skeleton
    forms: list[Form]
    writes: list[Any]
    consulted: frozenset[State] = frozenset()  # the state that Python has asked about
    in_c_order: tuple[tuple[int, bool], ...] = ()  # arguments that must be, and whether without gaps too

    @property
    def result_count(self) -> int:
        return len(self.forms) - len(self.writes)

    def deliver(self, outputs: Sequence[Any]) -> Any:
        """Carries out the writes, and gives what the function returned."""
        for target, value in zip(self.writes, outputs[self.result_count :], strict=True):
            assign(target, value)
        return self.results.fill(outputs)


def record(
    function: Callable[..., Any], arguments: Sequence[Any], path: Path | None = None, *, at_once: bool = False
) -> Recording:
    """Traces `function(*arguments)`: tracers, arrays, numbers, cells, `Varying` or `Resizable`.

    With a `path`, the graph is for later calls too. With `at_once`, it is only for right now.
    """
    if "scipy.fft" in sys.modules and _SCIPY_BACKEND not in sys.modules:
        importlib.import_module(_SCIPY_BACKEND)
    is_reused = (path and path.is_guarded) or any(isinstance(argument, Varying) for argument in arguments)
    trace = Trace(path)
    with warning_of_draws(function) if is_reused else nullcontext():
        parameters, outputs, results, forms = within(trace, _run, trace, function, arguments)
    captures = {value: source for value, source in trace.sources.items() if value not in parameters}
    constants = {}
    # A graph that runs now can read the snapshots, and then it does not matter what has been written since.
    runs_now, shared = at_once and trace.parent is None, {}
    for captured in trace.captured_arrays:
        if captured.is_private() or not (runs_now or captured.unchanged()):
            constants[captured.value] = Constant.of(captures.pop(captured.value))
        else:
            shared[captured.value] = captured.live()
    if constants and trace.path:
        trace.path.has_frozen_arrays = True
    writes: dict[Any, Value] = {**written_arguments(trace, parameters, (captures | shared).values()), **trace.writes}
    captures |= {} if runs_now else shared
    graph = Graph([*parameters, *captures], trace.nodes, [*outputs, *writes.values()]).pruned()
    if config.warn_float64 in ("warn", "raise") and trace.parent is None:
        from tracegrad.trace.float64 import report_float64

        report_float64(Graph(graph.inputs, trace.nodes, graph.outputs))  # with the forward pass that `grad` drops
    forms += [Form.ARRAY] * len(writes)
    ordered = tuple((parameters[value], dense) for value, dense in trace.in_c_order.items() if value in parameters)
    consulted = frozenset(trace.knowledge.consulted)
    is_over = runs_now or path is not None  # and its arrays may be a GPU's, where memory is short
    if is_over and not any(isinstance(node.op, Control) for node in graph.nodes):  # a custom rule may open it again
        trace.release()
    return Recording(_bind(graph, constants), [*captures.values()], results, forms, [*writes], consulted, ordered)


def _run(
    trace: Trace, function: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[dict[Value, int], list[Value], Skeleton, list[Form]]:
    # In a frame of its own, so that the function's temporaries are gone when references to them are counted.
    tracers = [trace.argument(argument) for argument in arguments]
    outer_sizes = set(trace.captured_values.values())
    parameters = {value: i for i, value in enumerate(x for x in trace.inputs if x not in outer_sizes)}
    leaves, results = split(
        function(*tracers), lambda leaf: is_value(leaf) and type(leaf) not in (int, float, complex), "whole"
    )
    for leaf in results.leaves:
        if any(isinstance(part, Tracer) for part in tree.leaves(_contents(leaf))):
            raise UnsupportedError(
                f"a {type(leaf).__name__} that holds traced values cannot be returned; "
                "make it a dataclass, or use tg.tree.register"
            )
    if trace.path and trace.parent is None:
        trace.path.returned = {leaf.serial for leaf in leaves if isinstance(leaf, Cell)}
    return parameters, [trace.lift(leaf).value for leaf in leaves], results, [describe(leaf)[1] for leaf in leaves]


def _contents(leaf: Any) -> list[Any]:
    items = leaf.values() if isinstance(leaf, dict) else leaf if isinstance(leaf, list | tuple | set) else ()
    return [*items, *getattr(leaf, "__dict__", {}).values()]


def _bind(graph: Graph, constants: dict[Value, Constant]) -> Graph:
    if not constants:
        return graph
    if all(value.type != Type(INT64) for value in constants):  # none is a size, so no type changes
        for node in graph.nodes:
            node.inputs = tuple(map(constants.get, node.inputs, node.inputs))
        return Graph(graph.inputs, graph.nodes, map(constants.get, graph.outputs, graph.outputs))
    builder = Builder()
    copy = Copy(builder, constants.items())
    copy.inputs(graph.inputs)
    for node in graph.nodes:
        copy.node(node)
    return builder.finish(map(copy.expr, graph.outputs))


def call(graph: Graph | Plan, operands: Sequence[Any], forms: Iterable[Form | None]) -> list[Any]:
    """Inlines a graph into the innermost trace; or, outside all traces, runs it. Forms to spare are ignored."""
    trace = active_trace()
    if trace is not None:
        assert isinstance(graph, Graph)
        results = trace.inline(graph, [Expr(trace, x) if isinstance(x, Constant) else trace.lift(x) for x in operands])
        return [wrap(result, form) for result, form in zip(results, forms, strict=False)]
    arrays = [x.data if isinstance(x, Constant) else as_resident(x) for x in operands]
    if inspect := inspector.get():
        return _inspected(inspect, graph, operands, arrays, forms)
    if DeviceArray in map(type, arrays):
        if device := gpu_for(x for x, given in zip(arrays, operands, strict=True) if is_placed(given)):
            from tracegrad.runtime.gpu.executable import remembered

            return in_forms(remembered(graph if isinstance(graph, Graph) else graph.graph, device)(arrays), forms)
        arrays = [*map(on_host, arrays)]
    return as_new(interpret(graph, arrays) if isinstance(graph, Graph) else graph(arrays), forms)


def _inspected(
    inspect: Inspector, graph: Graph | Plan, operands: Sequence[Any], arrays: list[Any], forms: Iterable[Form | None]
) -> list[Any]:
    subject = Subject(graph if isinstance(graph, Graph) else graph.graph)
    device = gpu_for(x for x, given in zip(arrays, operands, strict=True) if is_placed(given))
    outputs = inspect(subject, arrays, lambda _: call(graph, operands, repeat(Form.ARRAY)))
    return delivered(outputs, device, forms)


def delivered(outputs: Iterable[Any], device: Device | None, forms: Iterable[Form | None]) -> list[Any]:
    """An inspector's outputs, as the caller expects them."""
    if device is None:
        return as_new(outputs, forms)
    return in_forms([x if x.dtype == HANDLE else moved(x, device) for x in outputs], forms)


def as_new(outputs: Iterable[np.ndarray], forms: Iterable[Form | None]) -> list[Any]:
    """An interpreter's outputs, which may be views, as arrays of their own or as scalars."""
    return [
        np.array(x, order="C") if x.ndim or form is Form.ARRAY else x[()]
        for x, form in zip(outputs, forms, strict=False)
    ]


def is_placed(source: Any) -> bool:
    """Whether its device decides where a function runs. A random stream's state just follows its users about."""
    return not isinstance(source, Cell) or source.is_array


def in_forms(outputs: Iterable[Any], forms: Iterable[Form | None]) -> list[Any]:
    """A compiled program's new arrays, with scalars where NumPy would give them."""

    def scalar(x: Any) -> Any:
        return DeviceArray(x.contents, x.dtype, (), is_scalar=True) if type(x) is DeviceArray else x[()]

    return [x if x.shape or form is Form.ARRAY else scalar(x) for x, form in zip(outputs, forms, strict=False)]


def traceable(function: Callable[P, Any]) -> Callable[P, Any]:
    """Lets a function that builds on the innermost trace be called outside any, on NumPy arrays, too."""

    @functools.wraps(function)
    def anywhere(*args: P.args, **kwargs: P.kwargs) -> Any:
        if active_trace() is not None:
            return function(*args, **kwargs)
        with user_errors():
            arrays, skeleton = split(
                (args, kwargs), lambda leaf: isinstance(leaf, np.ndarray) or is_on_gpu(leaf), "whole"
            )

            def on_tracers(*tracers: Tracer) -> Any:
                traced_args, traced_kwargs = skeleton.fill(tracers)
                return function(*traced_args, **traced_kwargs)

            recording = record(on_tracers, arrays, at_once=True)
            outline = stabilized(recording.graph)
            operands = [*arrays, *recording.captures, *outline.constants]
            return recording.deliver(call(outline.plan(), operands, recording.forms))

    return anywhere
