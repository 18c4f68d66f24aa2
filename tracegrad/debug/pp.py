"""`pp`: a function, or a traced value, as a formula."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.debug.formula import Term, Writer, is_hidden, type_of
from tracegrad.ir import Graph, Value
from tracegrad.ir.dtypes import BOOL
from tracegrad.passes.effects import silenced
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.simplify import RULES, simplify
from tracegrad.trace import Cell, Path, Tracer, active_trace, current_trace, record, split, user_errors
from tracegrad.trace.knowledge import Axis
from tracegrad.trace.recording import HOLE
from tracegrad.trace.trace import Trace
from tracegrad.transforms.jit.names import leaf_names

_READABLE = Rules()


@_READABLE.on(ops.not_equal)
def truth_of_a_bool(x: ops.Expr, y: ops.Expr) -> ops.Expr | None:
    return x if x.dtype == BOOL and y.uniform == 0 else None


class Formula(str):
    """Text that a prompt or a notebook shows as it is, with no quotes."""

    def __repr__(self) -> str:
        return str(self)


def pp(f: Any, /, *args: Any, depth: int | None = None, types: bool = False, **kwargs: Any) -> Formula:
    """What `f(*args, **kwargs)` computes, as text. Inside a traced function, `pp(y)` is how `y` was computed.

    depth: shows only this many operations back from the results, with "..." for the rest
    types: gives each operation a line, with its dtype and shape
    """
    with user_errors():
        if depth is not None and (type(depth) is not int or depth < 1):
            raise ValueError(f"depth must be None or a whole number from 1 up, not {depth!r}")
        if isinstance(f, Tracer) and not args and not kwargs:
            return _of_value(f, depth, types)
        if not callable(f):
            raise TypeError(
                f"pp takes a function and its arguments, or a traced value, not a {type(f).__name__}; "
                "an ordinary array does not remember how it was computed"
            )
        return _of_function(f, args, kwargs, depth, types)


def _of_function(f: Callable[..., Any], args: Any, kwargs: dict[str, Any], depth: int | None, types: bool) -> Formula:
    leaves, skeleton = split((*args, *kwargs.values()), sparse="whole")

    def traced(*tracers: Tracer) -> Any:
        given = skeleton.fill(tracers)
        return f(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

    recording = record(traced, leaves, Path(is_guarded=False))
    every = leaf_names(f, skeleton.structure.children, tuple(kwargs))
    names = [name for name, leaf in zip(every, skeleton.leaves, strict=True) if leaf is HOLE]
    known = {id(leaf): name for leaf, name in zip(leaves, names, strict=True)} | _variables_of(f)
    captures = [_name_of(x, known, i) for i, x in enumerate(recording.captures, 1)]
    lines, terms = _written(recording.graph, [*names, *captures], depth, types)
    count, by_capture = recording.result_count, dict(zip(map(id, recording.captures), captures, strict=True))
    for target, term in zip(recording.writes, terms[count:], strict=True):
        name = by_capture.get(id(target)) or names[target.position]
        lines.append(f"{name}[...] = {term.text}")
    result = _shown(recording.results.structure, recording.results.leaves, terms)
    return Formula("\n".join([*lines, f"return {result}"]) if lines else result)


def _shown(structure: tree.Structure, leaves: Sequence[Any], terms: Sequence[Term]) -> str:
    remaining = iter(terms)
    texts = iter([next(remaining).text if leaf is HOLE else repr(leaf) for leaf in leaves])

    def show(part: tree.Structure) -> str:
        if part.kind is None:
            return next(texts)
        if part.kind is type(None):
            return "None"
        children = [*map(show, part.children)]
        if part.kind is dict:
            keys = tree.leaf_order(part.data[0])
            return "{" + ", ".join(f"{key!r}: {child}" for key, child in zip(keys, children, strict=True)) + "}"
        listed = ", ".join(children)
        if part.kind is tuple:
            return f"({listed}{',' * (len(children) == 1)})"
        return f"[{listed}]" if part.kind is list else f"{part.kind.__name__}({listed})"

    return show(structure)


def _of_value(tracer: Tracer, depth: int | None, types: bool) -> Formula:
    if active_trace() is None:
        tracer.owner.require_open()
    trace = current_trace()
    value = trace.lift(tracer).value
    graph = silenced(Graph(trace.inputs, trace.nodes, [value]).pruned(keep_effects=False))
    known = dict(_locals(sys._getframe()))
    names = [_name_of_input(trace, x, known, i) for i, x in enumerate(graph.inputs, 1)]
    lines, (term,) = _written(graph, names, depth, types)
    return Formula("\n".join([*lines, term.text]))


def _locals(frame: FrameType | None) -> Iterator[tuple[Any, str]]:
    """The names that the user's open functions have for values and shared variables. Later ones are better."""
    frames, traced = [], 0
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith("tracegrad."):
            frames.append(frame)
        traced = len(frames) if frame.f_code is record.__code__ else traced
        frame = frame.f_back
    for frame in frames[:traced]:
        for name, held in reversed(frame.f_locals.items()):
            with suppress(TypeError, ValueError):  # it is not a tree
                leaves, structure = tree.flatten(held)
                for leaf, path in zip(leaves, tree.paths(structure), strict=True):
                    yield leaf.value if isinstance(leaf, Tracer) else id(leaf), name + path


def _name_of_input(trace: Trace, value: Value, known: dict[Any, str], number: int) -> str:
    source = trace.sources.get(value)
    if value not in known and isinstance(source, Tracer):
        return _name_of_input(source.owner, source.value, known, number)
    return known.get(value) or _name_of(source, known, number)


def _variables_of(f: Any) -> dict[int, str]:
    """By identity, the globals and the closure of a function, and of those that it wraps."""
    found: dict[int, str] = {}
    while f is not None:
        if code := getattr(f, "__code__", None):
            found |= {id(f.__globals__[name]): name for name in code.co_names if name in f.__globals__}
            for name, cell in zip(code.co_freevars, f.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is empty
                    found[id(cell.cell_contents)] = name
        f = getattr(f, "__wrapped__", None)
    return found


def _name_of(source: Any, known: dict[Any, str], number: int) -> str:
    if isinstance(source, Axis):
        return f"n{number}"
    own = getattr(source, "name", None) if isinstance(source, Cell) else None
    whole = source.base if isinstance(source, np.ndarray) and id(source) not in known else source
    is_whole = whole is source or getattr(whole, "shape", None) == source.shape
    return own or (is_whole and known.get(id(whole))) or f"a{number}"


def _written(graph: Graph, names: list[str], depth: int | None, types: bool) -> tuple[list[str], list[Term]]:
    graph, terms = simplify(graph, RULES + _READABLE), [*map(Term, names)]
    writer = Writer(names, types)
    if types:
        writer.lines += [f"# {name}: {type_of(x)}" for name, x in zip(names, graph.inputs, strict=True)]
    if depth is not None:
        graph = _last_operations(graph, depth)
        terms += [Term("...")] * (len(graph.inputs) - len(terms))
    return writer.lines, writer.graph(graph, terms)


def _last_operations(graph: Graph, depth: int) -> Graph:
    """What lies farther from the results becomes more inputs."""
    distance, kept = dict.fromkeys(graph.outputs, 0), []
    cut: list[Value] = []
    for node in reversed(graph.nodes):
        own = min((distance[x] for x in node.outputs if x in distance), default=depth)
        if own >= depth:
            cut += node.outputs
            continue
        kept.append(node)
        for value in node.uses:
            distance[value] = min(distance.get(value, depth), own + (not is_hidden(node)))
    return Graph([*graph.inputs, *cut], reversed(kept), graph.outputs)
