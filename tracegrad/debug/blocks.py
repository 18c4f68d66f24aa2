"""`nans` and `monitor`: blocks in which every graph that runs is inspected."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import ContextDecorator, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tracegrad.debug.blame import Blame, earliest, has_bad
from tracegrad.debug.reports import report
from tracegrad.debug.walk import UNMARKED, Held, Walk, evaluate
from tracegrad.errors import TracerError
from tracegrad.ir import Graph, Node
from tracegrad.ir.dtypes import HANDLE
from tracegrad.ir.interpreter import Arrays
from tracegrad.ops.nested import gives_ordered_results
from tracegrad.runtime.residence import on_host
from tracegrad.trace import active_trace
from tracegrad.trace.inspection import Subject, inspected_by, inspector
from tracegrad.trace.signatures import unless_it_takes
from tracegrad.trace.source import user_line

_ONLY_COMPILED = (
    "a result has a NaN or an infinity in compiled code, but not when the graph is run by NumPy; "
    'the two round differently, above all with fastmath, and mode="debug" compares them kernel by kernel'
)


class Operation(NamedTuple):
    """What a monitor is told. The arrays are read-only, and `outputs` is None before the operation has run."""

    name: str
    file: str
    line: int
    inputs: tuple[np.ndarray, ...]
    outputs: tuple[np.ndarray, ...] | None
    steps: tuple[int, ...]  # of the loops around it, the outermost first
    backward: bool


Callback = Callable[[Operation], object]


def nans(f: Callable[..., Any] | None = None, /, *, intermediates: bool = False) -> Any:
    """In this block, a call with a NaN or an infinity in its results raises FloatingPointError, naming the cause.

    It covers `jit` and the other transforms, in this thread. With `intermediates`, the first one anywhere raises, even
    if no result has it, and everything runs in NumPy. It is also a decorator, with or without options.
    """
    if f is not None and not callable(f):
        raise TypeError(f"nans takes a function to decorate, not a {type(f).__name__}; options go by keyword")
    block = _Block("nans", lambda outer: replace(outer, results=True, intermediates=bool(intermediates)))
    return block if f is None else block(f)


def monitor(before: Callback | None = None, after: Callback | None = None) -> _Block:
    """In this block, graphs run in NumPy, and `before(op)` and `after(op)` are called around each operation.

    `op` has `name`, `file`, `line`, `inputs`, `outputs`, `steps` and `backward`.
    """
    for role, callback in (("before", before), ("after", after)):
        if callback is None:
            continue
        if not callable(callback):
            raise TypeError(f"monitor takes functions or None, not a {type(callback).__name__}")
        if parameters := unless_it_takes(callback, 1):
            raise TypeError(
                f"`{role}` takes {parameters}, but monitor calls it as {role}(op), and op has "
                f"{', '.join(Operation._fields)}"
            )
    return _Block("monitor", lambda outer: replace(outer, monitors=(*outer.monitors, (before, after))))


_exits: ContextVar[tuple[ExitStack, ...]] = ContextVar("open debugging blocks", default=())


class _Block(ContextDecorator):
    """A `with` block or a decorator, for any number of uses and threads."""

    def __init__(self, name: str, extended: Callable[[_Inspection], _Inspection]) -> None:
        self._name, self._extended = name, extended
        self._unused_at: tuple[str, int] | None = user_line()

    def __call__(self, f: Any) -> Any:
        self._unused_at = None
        return super().__call__(f)

    def __enter__(self) -> None:
        self._unused_at = None
        if active_trace() is not None:
            raise TracerError(
                f"tg.debug.{self._name}() has nothing to watch inside a traced function, where nothing runs yet; "
                "put it around the outermost call of jit, grad or the like"
            )
        outer, stack = inspector.get(), ExitStack()
        stack.enter_context(inspected_by(self._extended(outer if isinstance(outer, _Inspection) else _Inspection())))
        _exits.set((*_exits.get(), stack))

    def __exit__(self, *error: object) -> None:
        *outer, stack = _exits.get()
        _exits.set(tuple(outer))
        stack.close()

    def __repr__(self) -> str:
        return f"<a block, for `with tg.debug.{self._name}(...):`>"

    def __del__(self) -> None:
        if self._unused_at:  # as a statement, it looks like a switch
            message = f"this has watched nothing; write `with tg.debug.{self._name}(...):` around the calls"
            warnings.warn_explicit(message, RuntimeWarning, *self._unused_at)


@dataclass(frozen=True)
class _Inspection:
    """What all the open blocks ask for."""

    results: bool = False
    intermediates: bool = False
    monitors: tuple[tuple[Callback | None, Callback | None], ...] = ()

    def __call__(self, subject: Subject, arrays: list[Any], run: Callable[[list[Any]], Sequence[Any]]) -> Sequence[Any]:
        with inspected_by(None):
            if subject.graph.nodes and not subject.graph.nodes[0].origin.file:
                return run(arrays)  # one operation on a DeviceArray, which is left alone as NumPy's own are
            # What an effect has returned cannot be had a second time.
            if self.monitors or self.intermediates or any(map(gives_ordered_results, subject.graph.nodes)):
                return _Run(self, subject.graph, is_replay=False).outputs(subject.inputs, arrays)
            outputs = run(arrays)
            if bad := [x for x in map(on_host, outputs) if has_bad(x)]:
                again = _Run(self, subject.graph, is_replay=True).outputs(subject.inputs, arrays)
                if not any(map(has_bad, again)) or any(np.isnan(x).any() for x in bad):
                    raise FloatingPointError(_ONLY_COMPILED)
            return outputs


class _Run(Walk):
    def __init__(self, inspection: _Inspection, graph: Graph, is_replay: bool) -> None:
        super().__init__()
        self._inspection, self._graph, self._is_replay = inspection, graph, is_replay
        self._blame = Blame()

    def outputs(self, names: Sequence[str], arrays: Sequence[Any]) -> list[np.ndarray]:
        inputs = [Held(on_host(x)) for x in arrays]
        if self._inspection.results:
            words = [*names, *["an argument, or an array that the function reads"] * (len(arrays) - len(names))]
            inputs = [self._blame.input(x.array, name) for x, name in zip(inputs, words, strict=True)]
        outputs = self.graph(self._graph, inputs)
        self._refuse_marks(outputs)
        if self._inspection.results:  # a constant has no mark until an operation reads it
            self._refuse_marks([self._blame.input(x.array, "a constant") for x in outputs])
        return [x.array for x in outputs]

    def _refuse_marks(self, results: Sequence[Held]) -> None:
        first = earliest(x for x in results if x.array.dtype != HANDLE)
        if first != UNMARKED:
            has_backward_pass = any(node.origin.backward for node in self._graph.all_nodes())
            raise report(*self._blame.cause_of(first), has_backward_pass)

    def operation(self, node: Node, operands: list[Held], sizes: Arrays) -> list[Held]:
        if self._is_replay and not node.outputs:  # it has printed, or passed, already
            return []
        inspection, arrays = self._inspection, [x.array for x in operands]
        for before, _ in inspection.monitors:
            if before:
                before(self._described(node, arrays, None))
        results = evaluate(node, arrays, sizes)
        for _, after in reversed(inspection.monitors):
            if after:
                after(self._described(node, arrays, results))
        if not inspection.results:
            return [*map(Held, results)]
        held = [self._blame.result(node, operands, sizes, i, x, self.steps) for i, x in enumerate(results)]
        if inspection.intermediates:
            self._refuse_marks(held)
        return held

    def _described(self, node: Node, inputs: list[np.ndarray], outputs: list[np.ndarray] | None) -> Operation:
        origin, steps = node.origin, tuple(step.number for step in self.steps)
        results = None if outputs is None else tuple(map(_read_only, outputs))
        shown = tuple(map(_read_only, inputs))
        name = node.params.get("name", node.op.name)
        return Operation(name, origin.file, origin.line, shown, results, steps, origin.backward)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
