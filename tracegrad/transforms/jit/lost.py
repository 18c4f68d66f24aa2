"""Warns of updates that the caller would miss: assignments made only while tracing, and variables left behind."""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.ir.dtypes import is_inexact
from tracegrad.runtime import watches
from tracegrad.trace import Tracer, as_array, describe, is_dynamic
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


class ReturnedVariables:
    """The shared variables that a function was last given, updated and returned. Its caller gets their values."""

    def __init__(self, objects: Iterable[Any] = (), writes: Iterable[Any] = (), returned: Container[int] = ()) -> None:
        given = set(map(id, objects))
        self._variables = [weakref.ref(x) for x in writes if id(x) in given and getattr(x, "serial", None) in returned]

    def warn_if_replaced(self, values: Sequence[Any], in_use: Iterable[Any]) -> None:
        """After `params = step(params)`, the next call has among its `values` that of a variable that is not in use."""
        used = set(map(id, in_use))

        def left_behind() -> str | None:
            variables = (x for reference in self._variables if (x := reference()) is not None and id(x) not in used)
            return next((repr(x) for x in variables if any(_is_value_of(x, value) for value in values)), None)

        if left_behind():
            gc.collect()  # nobody misses a variable that only garbage refers to
            if variable := left_behind():
                _warn(
                    f"the function returned {variable} as a plain array, and is now given that array, so the variable "
                    "is updated no more; shared variables change in place, so keep passing them and do not rebind them"
                )


def _is_value_of(variable: Any, value: Any) -> bool:
    """Integers are equal by chance too often."""
    type = describe(variable)[0]
    return is_inexact(type.dtype) and describe(value)[0] == type and np.array_equal(as_array(variable), as_array(value))


def _warn(message: str) -> None:
    warnings.warn_explicit(f"under jit, {message}", RuntimeWarning, *user_line())
