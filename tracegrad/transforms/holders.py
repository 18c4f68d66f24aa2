"""Finds the shared variables and random streams that an object holds."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from tracegrad import tree
from tracegrad.pickling import Wrapper
from tracegrad.trace import Cell, Tracer
from tracegrad.transforms.shared import Shared


def shared_variables(holder: Any) -> list[Shared]:
    """Each shared variable in a tree or in an object's attributes, at any depth: once, in the order that it is met."""
    return [cell for cell in cells_in(holder) if isinstance(cell, Shared)]


def cells_in(holder: Any) -> list[Cell]:
    """As `shared_variables`, with random streams too."""
    seen: dict[int, Any] = {}
    pending = [holder]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            pending += reversed(_parts(value))
    return [value for value in seen.values() if isinstance(value, Cell)]


def is_transformed(value: Any) -> bool:
    """Whether it is a function from `jit` or the like, whose other attributes are caches."""
    return callable(value) and type(value).__module__.startswith("tracegrad.") and hasattr(value, "__wrapped__")


def _parts(value: Any) -> list[Any]:
    """One level only, since objects may refer to each other in circles."""
    if isinstance(value, Cell | Tracer | type | ModuleType | FunctionType | Wrapper):
        return []
    if isinstance(value, MethodType):
        return [value.__self__]
    if is_transformed(value):
        return [value.__wrapped__, getattr(value, "state", None)]  # an exported function has its own
    items: Iterable[Any] = ()
    if isinstance(value, Mapping):
        items = [value[key] for key in tree.leaf_order(list(value))]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        items = value
    members = (member for owner in type(value).__mro__ for member in list(vars(owner).values()))
    slots = [getattr(value, member.__name__, None) for member in members if type(member) is MemberDescriptorType]
    return [*items, *getattr(value, "__dict__", {}).values(), *slots]
