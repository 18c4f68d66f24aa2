"""Warns of Python's assignments of traced values, which happen only while tracing, where the caller would miss them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tracegrad import tree
from tracegrad.runtime import watches
from tracegrad.trace import Tracer, is_dynamic
from tracegrad.trace.source import user_line


def call_and_warn(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a function with copies of the caller's containers, which it may fill with what it does not return."""
    given = {"args": args, "kwargs": kwargs}
    before = tree.leaves(given)
    result = function(*args, **kwargs)
    kept = {id(leaf) for leaf in (*before, *tree.leaves(result))}
    for name, arguments in given.items():
        leaves, structure = tree.flatten(arguments)
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tracer) and id(leaf) not in kept:
                _warn(
                    f"the function assigns to {name}{tree.paths(structure)[position]}, but is given a copy of that "
                    "container, so the caller's stays as it was; return the value, or write into the array with [...]"
                )
                return result
    return result


def warn_of_state(before: Sequence[watches.Watch], found: Sequence[Any]) -> None:
    """After tracing: of a variable, attribute or item that the function can read, and has put a traced value in."""
    for position in watches.failures(before, found):
        source, read, key, _ = before[position]
        if is_dynamic(found[position]) and isinstance(read(found[source], key), Tracer):
            _warn(
                f"the function assigns a traced value to {watches.names(before, found)[position]}, which is of no use "
                "afterwards, and later calls will not assign it again; return the value, or keep it in tg.shared"
            )
            return


def _warn(message: str) -> None:
    warnings.warn_explicit(f"under jit, {message}", RuntimeWarning, *user_line())
