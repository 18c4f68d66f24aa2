"""One level of whatever a checkpoint can look into: trees' containers, a few more, and objects."""

from __future__ import annotations

import copy
import enum
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from tracegrad import tree
from tracegrad.errors import UnsupportedError
from tracegrad.saving import plain
from tracegrad.saving.structures import fields_of
from tracegrad.transforms.holders import is_transformed, shared_variables

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # among a type's flags


class Branch(NamedTuple):
    kind: str
    keys: Sequence[Any] | None  # None where the children go by position
    children: Sequence[Any]
    join: Callable[[list[Any]], Any] | None = None  # None for an object, which is restored in place
    static: Any = None

    def encoded_keys(self) -> list[Any]:
        return [plain.encode(key, static=isinstance(key, enum.Enum)) for key in self.keys or ()]

    def steps(self) -> list[str]:
        """How Python reaches each child."""
        if self.keys is None:
            return [f"[{position}]" for position in range(len(self.children))]
        return [f"[{key!r}]" if self.kind in ("dict", "OrderedDict") else f".{key}" for key in self.keys]


def split(value: Any) -> Branch | None:
    kind = type(value)
    if kind in (tuple, list):
        return Branch(kind.__name__, None, value, kind)
    if kind is deque:
        return Branch("deque", None, list(value), partial(deque, maxlen=value.maxlen), value.maxlen)
    level = tree.one_level(value)
    if isinstance(value, dict) and (level is None or kind.__module__ in ("builtins", "collections")):
        if (extra := getattr(value, "__dict__", None)) and extra is not value:
            raise UnsupportedError(f"this {kind.__name__} has attributes as well as items; convert it with dict()")
        name = "OrderedDict" if isinstance(value, OrderedDict) else "dict"
        return Branch(name, list(value), list(value.values()), partial(_refilled, value))
    if level is not None:
        children, structure = level
        fields, static = fields_of(kind, structure.data)
        join = partial(tree.unflatten, structure)
        if fields is None:
            return Branch("registered", None, children, join, static)
        return Branch("record", fields, children, join, static or None)
    if (wrapped := _wrapped(value)) is not None:
        return Branch("wrapper", list(wrapped), list(wrapped.values()))
    is_code = plain.name_of(value) is not None and not shared_variables(value)
    if not is_code and (attributes := _attributes(value)) is not None:
        return Branch("object", list(attributes), list(attributes.values()))
    return None


def _refilled(mapping: dict[Any, Any], values: list[Any]) -> dict[Any, Any]:
    new = copy.copy(mapping)
    for key, value in zip(mapping, values, strict=True):
        new[key] = value
    return new


def _wrapped(function: Any) -> dict[str, Any] | None:
    """What a function holds, where that could be state."""
    if isinstance(function, MethodType):
        return {"__self__": function.__self__}
    if is_transformed(function):
        while is_transformed(function):  # how many layers `hessian` has, say, is no part of the format
            if isinstance(getattr(type(function), "state", None), property):  # an exported function has its own
                return {"state": function.state}
            function = function.__wrapped__
        return {} if _is_our_closure(function) else {"__wrapped__": function}
    if isinstance(function, partial):
        return {"func": function.func, "args": function.args, "keywords": function.keywords}
    return None


def _is_our_closure(function: Any) -> bool:
    """Such as a schedule. Its name may change with a release, so no file holds that."""
    is_ours = type(function) is FunctionType and str(function.__module__).startswith("tracegrad.")
    return is_ours and "<" in function.__qualname__


def _attributes(value: Any) -> dict[str, Any] | None:
    """None unless they are all there is to it: a class written in C may keep more."""
    owners = [owner for owner in type(value).__mro__ if owner not in (object, SimpleNamespace)]
    if any(owner.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE for owner in owners):
        return None
    slots = [name for owner in owners for name, member in vars(owner).items() if type(member) is MemberDescriptorType]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}
