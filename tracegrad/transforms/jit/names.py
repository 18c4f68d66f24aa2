"""What the user calls the leaves of a call's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tracegrad import tree
from tracegrad.trace import Cell, Resizable
from tracegrad.transforms.jit.arguments import Arguments
from tracegrad.transforms.jit.selection import Static


def leaf_names(function: Callable[..., Any], arguments: Sequence[tree.Structure], keywords: Sequence[str]) -> list[str]:
    """Such as `x` and `params['w']`. The last `arguments` are those of the `keywords`."""
    return names_by_paths(function, [*map(tree.paths, arguments)], keywords)


def names_by_paths(function: Callable[..., Any], paths: Sequence[list[str]], keywords: Sequence[str]) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    count = len(paths) - len(keywords)
    names = [*names[:count], *(f"{rest}[{i}]" for i in range(count - len(names))), *keywords]
    return [name + path for name, leaves in zip(names, paths, strict=True) for path in leaves]


def input_words(
    function: Callable[..., Any], arguments: Arguments, captured: Sequence[Any], cells: Iterable[Cell]
) -> list[str]:
    """For each input of a specialisation."""
    names = leaf_names(function, arguments.structure.children, arguments.keywords)
    traced = [name for name, key in zip(names, arguments.leaf_keys, strict=True) if key[0] is not Static]
    words = []
    for name, stand_in in zip(traced, arguments.stand_ins, strict=True):
        words += [f"the argument {name}"] * (1 + sum(stand_in.is_free) if isinstance(stand_in, Resizable) else 1)
    words += [f"an array of shape {array.shape} that the function reads" for array in captured]
    return [*words, *(f"the variable {cell!r}" for cell in cells)]
