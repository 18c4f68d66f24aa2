"""Traces one call of a jitted function, and describes it as the contents and the arrays of a file."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import Parameter
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.errors import UnsupportedError
from tracegrad.exporting.versions import VERSION
from tracegrad.exporting.writing import GraphWriter, Tables
from tracegrad.ir.dtypes import HANDLE
from tracegrad.random import RandomStreams
from tracegrad.runtime.residence import on_host
from tracegrad.saving import plain
from tracegrad.saving.structures import encode_structure
from tracegrad.trace import Cell, Recording, as_resident, is_dynamic
from tracegrad.trace.cells import locked
from tracegrad.trace.guards import MOST_GUARDS
from tracegrad.trace.recording import HOLE
from tracegrad.trace.write_back import Argument, left_alone
from tracegrad.transforms.jit.cache import Cache
from tracegrad.transforms.jit.reasons import name_of
from tracegrad.transforms.lists import List
from tracegrad.transforms.shared import Shared


def describe_call(cache: Cache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, np.ndarray]]:
    passing = _passing(cache.function, len(args), kwargs)
    kwargs = {name: kwargs[name] for name in [*passing][len(args) :]}
    is_static = cache.options.static.mask(len(args), kwargs)
    rows = zip(passing.items(), (*args, *kwargs.values()), is_static, strict=True)
    parameters = [{"name": name, "passed": how, **_argument(name, x, static)} for (name, how), x, static in rows]

    arguments, path = cache.arguments(args, kwargs), cache.new_path()
    with left_alone(arguments.values, arguments.objects):
        recording = cache.trace(arguments, path)
    if not path.is_guarded:
        raise UnsupportedError(
            f"Python asks for more than {MOST_GUARDS} traced values in this call, so it cannot be exported; branch "
            "with tg.cond or np.where, and loop with tg.while_loop or tg.fori_loop"
        )
    results = _results(recording)
    passes, tables, axes = cache.passes(), Tables(path.answers), cache.options.dynamic
    contents = {
        "version": VERSION,
        "name": name_of(cache.function),
        "parameters": parameters,
        "dynamic": axes.everywhere or {name: [*chosen] for name, _, chosen in axes.named if name in passing},
        "fastmath": passes.options.fastmath,
        "captures": _captures(recording, tables.arrays),
        "results": results,
        "writes": [*_writes(recording)],
        "in_c_order": [{"input": position, "dense": dense} for position, dense in recording.in_c_order],
        "graph": GraphWriter(tables).graph(passes.prepare(recording.graph)),
        "constants": tables.constants,
        "origins": tables.origins,
    }
    return contents, tables.arrays


def _passing(function: Callable[..., Any], positional: int, kwargs: dict[str, Any]) -> dict[str, str]:
    """The name of each argument, in the function's own order, and how a later call may pass it."""
    declared: list[Parameter] = []
    with suppress(TypeError, ValueError):
        declared = [*inspect.signature(function).parameters.values()]
    ordered = [each for each in declared if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    passing = {}
    for position, each in enumerate(ordered):
        is_named = each.kind is Parameter.POSITIONAL_OR_KEYWORD and positional <= len(ordered)
        if position >= positional and not (is_named and each.name in kwargs):
            break
        passing[each.name] = "either" if is_named else "position"
    passing |= {f"arg{position}": "position" for position in range(len(ordered), positional)}
    passing |= {name: "keyword" for name in kwargs if name not in passing}
    if len(passing) != positional + len(kwargs) or not all(name.isidentifier() for name in passing):
        raise TypeError(f"the arguments of an exported function need distinct Python names, unlike {[*passing]}")
    return passing


def _argument(name: str, value: Any, is_static: bool) -> dict[str, Any]:
    leaves, structure = ([value], tree.Structure()) if is_static else tree.flatten(value, sparse="whole")
    _require_no_lists(structure, f"the argument {name}")
    stored = []
    for leaf, path in zip(leaves, tree.paths(structure), strict=True):
        try:
            stored.append({"static": plain.encode(leaf, static=True)} if is_static or not is_dynamic(leaf) else None)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"the argument {name}{path} cannot be exported, since a later call could not be compared with it: "
                f"{error}. Make it a part of the function, as in tg.export(functools.partial(f, {name}=...), ...)"
            ) from None
    return {"static": is_static, "tree": encode_structure(structure), "leaves": stored}


def _require_no_lists(structure: tree.Structure, what: str) -> None:
    if structure.kind is List:
        raise UnsupportedError(f"{what} holds a tg.List, which an exported function can use only inside; pass arrays")
    for child in structure.children:
        _require_no_lists(child, what)


def _results(recording: Recording) -> Any:
    structure, leaves = recording.results
    _require_no_lists(structure, "the result")
    if any(value.dtype == HANDLE for value in (*recording.graph.inputs, *recording.graph.outputs)):
        raise UnsupportedError("the contents of a tg.List cannot enter or leave an exported function; pass arrays")
    forms, stored = iter(recording.forms), []
    for leaf, path in zip(leaves, tree.paths(structure), strict=True):
        try:
            stored.append({"form": next(forms).name.lower()} if leaf is HOLE else {"static": plain.encode(leaf)})
        except UnsupportedError as error:
            raise UnsupportedError(f"result{path} cannot be exported: {error}") from None
    return {"tree": encode_structure(structure), "leaves": stored}


def _captures(recording: Recording, arrays: dict[str, np.ndarray]) -> list[Any]:
    """Adds a copy of each to `arrays`."""
    stored: list[Any] = []
    with locked(source for source in recording.captures if isinstance(source, Cell)):
        for position, source in enumerate(recording.captures):
            if isinstance(source, Cell) and not isinstance(source, Shared | RandomStreams):
                raise UnsupportedError(f"the state of a {type(source).__name__} cannot be exported")
            kind = "shared" if isinstance(source, Shared) else "stream" if isinstance(source, Cell) else "array"
            name, strict = (source.name, source.strict) if isinstance(source, Shared) else (None, False)
            stored.append({"kind": kind, "name": None if name is None else str(name), "strict": strict})
            arrays[f"capture{position}"] = np.array(on_host(as_resident(source)), order="C")
    return stored


def _writes(recording: Recording) -> Iterator[int]:
    """The input that each of the last outputs replaces."""
    first = len(recording.graph.inputs) - len(recording.captures)
    positions = {id(source): position for position, source in enumerate(recording.captures, first)}
    for target in recording.writes:
        yield target.position if isinstance(target, Argument) else positions[id(target)]
