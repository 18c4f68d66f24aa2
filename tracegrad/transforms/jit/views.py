"""What a notebook or a terminal shows of a jitted function, and of a lowered call."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tracegrad.display.graphs import count_nodes, graph_parts
from tracegrad.display.listing import Listing, highlighted
from tracegrad.display.style import Html, card, counted, note, section, shortened, table
from tracegrad.ir import Graph
from tracegrad.places import printable, short_place
from tracegrad.trace import Cell, Recording
from tracegrad.transforms.jit.arguments import Arguments
from tracegrad.transforms.jit.cache import Cache
from tracegrad.transforms.jit.names import leaf_names, names_by_paths
from tracegrad.transforms.jit.reasons import leaf_kind, name_of
from tracegrad.transforms.jit.selection import Static

if TYPE_CHECKING:
    from tracegrad.transforms.jit.lowered import Lowered

# For a larger graph, showing a lowered call runs no stage that has not been asked for.
MOST_NODES_UNASKED = 200
_MOST_ARGUMENTS = 24


def with_names(function: Callable[..., Any], arguments: Arguments, recording: Recording) -> Graph:
    """The recorded graph, with its inputs named as the user knows them."""
    leaves, names = leaf_names(function, arguments.structure.children, arguments.keywords), []
    for name, (kind, *details) in zip(leaves, arguments.leaf_keys, strict=True):
        if kind is not Static:
            names += [*(f"{name}.shape[{axis}]" for axis, size in enumerate(details[1]) if size is None), name]
    names += [_captured(source) for source in recording.captures]
    graph = recording.graph
    return Graph(graph.inputs, graph.nodes, graph.outputs, names)


def _captured(source: Any) -> str:
    if not isinstance(source, Cell):
        return "captured array"
    name = getattr(source, "name", None)
    return str(name) if name is not None else "shared variable" if source.is_array else "state"


def signature(function: Callable[..., Any]) -> str:
    try:
        declared = inspect.signature(function)
    except (TypeError, ValueError):
        return f"{printable(name_of(function))}(...)"
    # A default may be a huge array, and annotations are often longer than all the rest.
    parameters = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else _Brief(each.default))
        for each in declared.parameters.values()
    ]
    return printable(f"{name_of(function)}{declared.replace(parameters=parameters, return_annotation=declared.empty)}")


class _Brief:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return reprlib.repr(self.value) if isinstance(self.value, int | float | str | None) else "..."


def counts(cache: Cache) -> str:
    info = cache.info
    from_disk = f", {info.disk_hits:,} from the disk cache" if info.disk_hits else ""
    return f"{counted(info.traces, 'trace')}, {counted(info.compiles, 'compilation')}{from_disk}"


def jitted_card(cache: Cache) -> Html:
    rows = [(label, shortened(text, 160)) for label, text in _facts(cache) if text]
    return card(f"jit {signature(cache.function)}", counts(cache), *([table(rows)] if rows else []))


def _facts(cache: Cache) -> Iterator[tuple[str, str | None]]:
    code = getattr(inspect.unwrap(cache.function), "__code__", None)
    yield "defined at", code and short_place(code.co_filename, code.co_firstlineno)
    yield "options", ", ".join(_options(cache))
    yield "traced again since", cache.info.last_retrace
    if call := cache.latest:
        leaves = list(zip(names_by_paths(cache.function, call.paths, call.keywords), call.leaf_keys, strict=True))
        for position, (name, key) in enumerate(leaves[:_MOST_ARGUMENTS]):
            yield "" if position else "last traced for", f"{name}: {leaf_kind(*key)}"
        if len(leaves) > _MOST_ARGUMENTS:
            yield "", f"and {len(leaves) - _MOST_ARGUMENTS:,} more"


def _options(cache: Cache) -> Iterator[str]:
    for name, value in cache.options._asdict().items():
        if name in ("static", "donated"):
            if chosen := sorted(value.names) or sorted(value.positions):
                yield f"{name}={chosen}"
        elif name == "stabilize":
            yield from [] if value else ["stabilize=False"]
        elif value:
            yield name if name == "dynamic" else f"{name}={value!r}"


def lowered_summary(lowered: Lowered) -> str:
    return f"{counted(len(lowered.graph.inputs), 'input')}, {counted(count_nodes(lowered.graph), 'operation')}"


def lowered_card(name: str, lowered: Lowered) -> Html:
    is_small = count_nodes(lowered.graph) <= MOST_NODES_UNASKED
    stages: list[tuple[str, str, Callable[[], Graph | Listing], bool]] = [
        ("Traced graph", ".graph", lambda: lowered.graph, True),
        ("Optimised graph", ".optimized", lambda: lowered.optimized, is_small or "optimized" in vars(lowered)),
        ("Loops", ".loops()", lowered.loops, is_small),
        ("LLVM IR", ".llvm_ir()", lowered.llvm_ir, is_small),
    ]
    sections = [_stage(*each, is_open=position == 0) for position, each in enumerate(stages)]
    return card(f"lowered {name}", lowered_summary(lowered), *sections)


def _stage(title: str, spelling: str, make: Callable[[], Graph | Listing], is_cheap: bool, is_open: bool) -> Html:
    if not is_cheap:
        return section(title, spelling, note(f"For a graph this large it takes a while, so ask for {spelling}"))
    try:
        made = make()
    except Exception as error:  # the stages before it help to find out why
        return section(title, f"{spelling}, which fails", note(f"{type(error).__name__}: {error}"), is_open=True)
    if isinstance(made, Listing):
        return section(title, f"{spelling}, {made.extent}", highlighted(made, made.language))
    extent = counted(count_nodes(made), "operation")
    return section(title, f"{spelling}, {extent}", *graph_parts(made), is_open=is_open)
