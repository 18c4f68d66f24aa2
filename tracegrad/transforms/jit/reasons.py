"""Says why a jitted function is traced again, for `cache_info`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tracegrad.ir.dtypes import short_name
from tracegrad.places import place
from tracegrad.runtime import watches
from tracegrad.trace.guards import Refutation
from tracegrad.transforms.jit.arguments import OnGpu
from tracegrad.transforms.jit.names import names_by_paths
from tracegrad.transforms.jit.selection import Static
from tracegrad.transforms.jit.specialisation import Specialisation


class Call(NamedTuple):
    """What is remembered of one. It refers to no argument."""

    key: tuple[str, Any]
    paths: list[list[str]]  # to the leaves of each argument
    keywords: tuple[str, ...]
    leaf_keys: tuple[Any, ...]


def why_traced(
    function: Callable[..., Any],
    call: Call,
    before: Call | None,
    held: Sequence[Specialisation],
    refutations: Sequence[Refutation],
    rebound: str | None,
) -> str | None:
    """`held` are the specialisations for this call's key. None for the first trace.

    `rebound` is the global variable whose old value took a specialisation with it when it died.
    """
    if before is None:
        return None
    if refutations:
        question, (file, line), *_ = refutations[-1].answers[-1]
        return f"Python asked for {question} at {place(file, line)}, and got a new answer"
    if held:
        latest = max(held, key=lambda specialisation: specialisation.last_used)
        changed = watches.name_of_failure(latest.watches)
        return f"{changed} changed" if changed else "a shared variable changed its shape"
    if call.key == before.key and rebound:
        return f"{rebound} changed"
    if call.key == before.key:
        return "something that the function reads was replaced, or could not be watched"
    return _difference(function, call, before)


def _difference(function: Callable[..., Any], call: Call, before: Call) -> str:
    if (call.paths, call.keywords) == (before.paths, before.keywords):
        names = names_by_paths(function, call.paths, call.keywords)
        for name, new, old in zip(names, call.leaf_keys, before.leaf_keys, strict=True):
            if new != old and new[0] is old[0] is Static:
                return f"the static argument {name} has a new value"
            if new != old:
                return f"the argument {name} was {leaf_kind(*old)}, and is {leaf_kind(*new)}"
    is_setting = (call.key[0], call.key[1][0]) != (before.key[0], before.key[1][0])
    return "a setting of tg.config changed" if is_setting else "the arguments have a new structure"


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def leaf_kind(kind: Any, *details: Any) -> str:
    if kind is Static:
        return "static"
    dtype, shape = details
    dims = ", ".join("?" if size is None else str(size) for size in shape)
    name = f"on {kind.device}, {'a scalar' if kind.is_scalar else 'an array'}" if type(kind) is OnGpu else kind.__name__
    return name if kind in (int, float, complex) else f"{name} {short_name(dtype)}[{dims}]"
