"""A call's arguments as a cache key, as run-time values, and as the steps by which the native entry recognises them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import MethodType, NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracegrad import tree
from tracegrad.ir.dtypes import canonical
from tracegrad.runtime.values import Key, contents_key, value_key
from tracegrad.runtime.watches import Equal, Reference
from tracegrad.trace import describe, is_dynamic

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.entry import Register, TableWriter
    from tracegrad.runtime.executable import Binding

_BUILT_IN = (tuple, list, dict, NoneType)


class BoundMethod(partial[Any]):
    """A jitted method with its `self`. Unlike Python's own bound methods, it gives `self` to `lower` too."""

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            raise AttributeError(name)  # `inspect.signature` would follow it, and show `self`
        return getattr(self.func, name)


class Selection(NamedTuple):
    """Some of a function's parameters."""

    positions: frozenset[int]
    names: frozenset[str]

    @classmethod
    def of(
        cls, f: Callable[..., Any], argnums: int | Iterable[int], argnames: str | Iterable[str], role: str
    ) -> Selection:
        """A parameter is selected whether it is given by position or by name. `role` starts the options' names."""
        positions = set(map(operator.index, argnums if isinstance(argnums, Iterable) else [argnums]))
        names = {argnames} if isinstance(argnames, str) else set(argnames)
        try:
            parameters = list(inspect.signature(f).parameters.values()) if positions or names else []
        except (TypeError, ValueError):
            return cls(frozenset(positions), frozenset(names))
        kinds = {parameter.kind for parameter in parameters}
        ordered = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := names - {p.name for p in parameters}):
            raise ValueError(f"{role}_argnames has {min(unknown)!r}, but the function has no such parameter")
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            if not all(-len(ordered) <= position < len(ordered) for position in positions):
                raise ValueError(
                    f"{role}_argnums is {sorted(positions)}, but the function has {len(ordered)} positional parameters"
                )
            positions = {position % len(ordered) for position in positions}
        names |= {name for position, name in enumerate(ordered) if position in positions}
        positions |= {position for position, name in enumerate(ordered) if name in names}
        return cls(frozenset(positions), frozenset(names))

    def mask(self, positional: int, keywords: Iterable[str]) -> list[bool]:
        """Whether each argument of a call is selected."""
        chosen = {position + positional if position < 0 else position for position in self.positions}
        return [*(position in chosen for position in range(positional)), *(name in self.names for name in keywords)]

    def marked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All the arguments in one tuple, the selected ones as static leaves."""
        arguments = (*args, *kwargs.values())
        if not self.positions and not self.names:
            return arguments
        pairs = zip(arguments, self.mask(len(args), kwargs), strict=True)
        return tuple(_Static(argument) if is_selected else argument for argument, is_selected in pairs)


class _Static:
    """Makes a whole argument one static leaf."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _unmarked(leaf: Any) -> Any:
    return leaf.value if type(leaf) is _Static else leaf


def static_key(value: Any, objects: list[Any]) -> Key:
    """A key for what `value` is now. Parts that only their identity describes are added to `objects`, to be watched."""
    if (key := value_key(value)) is not None:
        return key
    kind = type(value)
    if kind is MethodType:
        return kind, static_key(value.__func__, objects), static_key(value.__self__, objects)
    if kind is BoundMethod:
        return kind, static_key((value.func, *value.args), objects)
    if kind in (tuple, list, set, frozenset):
        return kind, tuple([static_key(item, objects) for item in value])
    leaves, structure = tree.flatten(value)
    if structure.kind is not None:
        return _structure_key(structure, objects), static_key(leaves, objects)
    objects.append(value)
    # The trace may read an array's values, and may also go on reading its memory.
    return (id(value), contents_key(value)) if issubclass(kind, np.ndarray) else id(value)


def _structure_key(structure: tree.Structure, objects: list[Any]) -> Key:
    kind, data, children = structure
    if kind not in _BUILT_IN:
        objects.append(kind)  # its methods may read variables
    inner = tuple([child.kind and _structure_key(child, objects) for child in children])
    return id(kind), None if data is None else static_key(data, objects), inner


def _has_static_key(key: Key, value: Any) -> bool:
    return static_key(value, []) == key


class Arguments:
    """One call's arguments: their `key`, their run-time `values`, and the static `objects` that must be watched."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Selection) -> None:
        self.positional, self.keywords = len(args), tuple(kwargs)
        self._leaves, self._structure = tree.flatten(static.marked(args, kwargs))
        self.values: list[Any] = []
        self.objects: list[Any] = []
        self._leaf_keys = tuple(map(self._leaf_key, self._leaves))
        self.key = (self.keywords, _structure_key(self._structure, self.objects), self._leaf_keys)

    def _leaf_key(self, leaf: Any) -> Any:
        if type(leaf) is np.ndarray:
            self.values.append(leaf)
            return np.ndarray, canonical(leaf.dtype), leaf.shape
        if is_dynamic(leaf):
            self.values.append(leaf)
            return np.ndarray if isinstance(leaf, np.ndarray) else type(leaf), *describe(leaf)[0]
        return _Static, static_key(_unmarked(leaf), self.objects)

    def call(self, function: Callable[..., Any], *values: Any) -> Any:
        """Calls `function` with `values` in place of the run-time values."""
        remaining = iter(values)
        leaves = [next(remaining) if is_dynamic(leaf) else _unmarked(leaf) for leaf in self._leaves]
        arguments = tree.unflatten(self._structure, leaves)
        by_keyword = zip(self.keywords, arguments[self.positional :], strict=True)
        return function(*arguments[: self.positional], **dict(by_keyword))

    def write(self, table: TableWriter, donated: Selection) -> tuple[list[Binding], dict[int, Register]]:
        """Adds the steps that pass arguments with this key.

        Gives a binding for each run-time value and, by position among those, the registers of the donated arrays.
        """
        mask = zip(self._structure.children, donated.mask(self.positional, self.keywords), strict=True)
        gifts = [is_donated for structure, is_donated in mask for _ in range(_count_leaves(structure))]
        pairs = zip(self._structure.children, table.arguments, strict=True)
        registers = [leaf for structure, argument in pairs for leaf in _take_apart(table, structure, argument)]
        bindings: list[Binding] = []
        spare: dict[int, Register] = {}
        leaves = zip(self._leaves, self._leaf_keys, registers, gifts, strict=True)
        for leaf, (kind, *details), register, is_donated in leaves:
            if kind is _Static:
                _require_static(table, register, _unmarked(leaf), *details)
                continue
            table.require_type(register, kind)
            if kind is np.ndarray:
                table.require_layout(register, *details)
                if is_donated:
                    spare[len(bindings)] = register
            bind = table.bind_array if kind is np.ndarray else table.bind_integer if kind is int else table.bind_scalar
            bindings.append(partial(bind, source=register))
        return bindings, spare


def _take_apart(table: TableWriter, structure: tree.Structure, register: Register) -> Iterator[Register]:
    """Requires a tree of this structure, and gives its leaves."""
    kind, data, children = structure
    if kind is None:
        yield register
    elif kind is NoneType:
        table.require_value(register, None)
    elif kind in _BUILT_IN and value_key(data) is not None:
        table.require_type(register, kind)
        table.require_length(register, len(children))
        parts = _entries(table, register, data[0]) if kind is dict else _elements(table, register, len(children))
        for child, part in zip(children, parts, strict=True):
            yield from _take_apart(table, child, part)
    else:
        leaves = table.apply(partial(_leaves_if_like, _structure_key(structure, [])), register)
        table.require_type(leaves, list)
        yield from _elements(table, leaves, _count_leaves(structure))


def _elements(table: TableWriter, sequence: Register, count: int) -> list[Register]:
    return [table.element(sequence, position) for position in range(count)]


def _entries(table: TableWriter, mapping: Register, keys: Sequence[Any]) -> list[Register]:
    for key, actual in zip(keys, _elements(table, table.members(mapping), len(keys)), strict=True):
        Equal(key).write(table, actual, ())
    return [table.entry(mapping, key) for key in tree.leaf_order(keys)]


def _leaves_if_like(key: Key, value: Any) -> list[Any] | None:
    leaves, structure = tree.flatten(value)
    return leaves if _structure_key(structure, []) == key else None


def _count_leaves(structure: tree.Structure) -> int:
    return 1 if structure.kind is None else sum(map(_count_leaves, structure.children))


def _require_static(table: TableWriter, register: Register, value: Any, key: Key) -> None:
    if key == id(value):
        Reference(value).require(table, register)
    elif value_key(value) is not None:
        Equal(value).write(table, register, ())
    else:
        table.require_value(register, object(), partial(_has_static_key, key))
