"""The kinds of values in a function's file: how each is written as JSON, and how it is checked when it is read."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tracegrad.ir.dtypes import HANDLE, DType, canonical
from tracegrad.limits import MOST_AXES
from tracegrad.saving.tensors import dtype_name, dtype_named


class Malformed(ValueError):
    """What a file says makes no sense, although its checksum is right."""


def expect(holds: Any, wanted: str, found: Any) -> None:
    if not holds:
        raise Malformed(f"expected {wanted}, found {reprlib.repr(found)}")


class Kind(NamedTuple):
    """Both functions also take the graph's writer or reader, which knows the values that a size may name."""

    write: Callable[[Any, Any], Any]
    read: Callable[[Any, Any], Any]


def _plain(wanted: str, convert: Callable[[Any], Any], is_valid: Callable[[Any], bool]) -> Kind:
    def read(stored: Any, _: Any) -> Any:
        expect(is_valid(stored), wanted, stored)
        return stored

    return Kind(lambda value, _: convert(value), read)


def integer(low: int, high: int) -> Kind:
    return _plain(f"an integer from {low} to {high}", int, lambda x: type(x) is int and low <= x <= high)


def one_of(options: Mapping[str, Any] | str) -> Kind:
    """Objects that go by these names; or, given words, those words."""
    named = {word: word for word in options.split()} if isinstance(options, str) else options
    names = {value: name for name, value in named.items()}

    def read(stored: Any, _: Any) -> Any:
        expect(type(stored) is str and stored in named, f"one of {', '.join(named)}", stored)
        return named[stored]

    return Kind(lambda value, _: names[value], read)


def optional(kind: Kind) -> Kind:
    return Kind(*((lambda x, scope, f=f: None if x is None else f(x, scope)) for f in kind))


def many(kind: Kind, length: int | None = None) -> Kind:
    """A tuple, which is stored as a list."""

    def read(stored: Any, scope: Any) -> tuple[Any, ...]:
        is_list = type(stored) is list and length in (None, len(stored))
        expect(is_list, "a list" if length is None else f"a list of {length}", stored)
        return tuple([kind.read(item, scope) for item in stored])

    return Kind(lambda items, scope: [kind.write(item, scope) for item in items], read)


def read_fields(stored: Any, fields: Mapping[str, Kind], scope: Any = None) -> dict[str, Any]:
    if type(stored) is not dict or stored.keys() != fields.keys():
        expect(False, f"an object with {sorted(fields)}", stored)
    found = {}
    for name, kind in fields.items():
        try:
            found[name] = kind.read(stored[name], scope)
        except Malformed as error:
            raise Malformed(f"{name}: {error}") from None
    return found


def record(build: Callable[..., Any], /, **fields: Kind) -> Kind:
    """An object with these attributes."""
    return Kind(
        lambda value, scope: {name: kind.write(getattr(value, name), scope) for name, kind in fields.items()},
        lambda stored, scope: build(**read_fields(stored, fields, scope)),
    )


def union(options: Mapping[str, tuple[type, Kind]]) -> Kind:
    """An object of one of these classes, which is stored as `{name: contents}`."""

    def write(value: Any, scope: Any) -> Any:
        (stored,) = ({name: kind.write(value, scope)} for name, (cls, kind) in options.items() if type(value) is cls)
        return stored

    def read(stored: Any, scope: Any) -> Any:
        expect(type(stored) is dict and len(stored) == 1 and stored.keys() <= options.keys(), f"{[*options]}", stored)
        ((name, contents),) = stored.items()
        return options[name][1].read(contents, scope)

    return Kind(write, read)


def _read_dtype(stored: Any, _: Any) -> DType:
    try:
        return HANDLE if stored == "list" else canonical(dtype_named(TEXT.read(stored, None)))
    except (TypeError, ValueError, LookupError):
        raise Malformed(f"expected a dtype, found {reprlib.repr(stored)}") from None


def _number(value: Any) -> int | float:
    return int(value) if isinstance(value, int | np.integer) else float(value)


MOST_ELEMENTS = 2**56  # so that no count of bytes overflows
ANYTHING = _plain("anything", lambda x: x, lambda _: True)
BOOL = _plain("true or false", bool, lambda x: type(x) is bool)
TEXT = _plain("a string", str, lambda x: type(x) is str)
NUMBER = _plain("a number", _number, lambda x: type(x) in (int, float) and abs(x) < math.inf)
INT, COUNT, POSITIVE = (integer(low, 2**63 - 1) for low in (-(2**63), 0, 1))
AXIS = integer(0, MOST_AXES - 1)
DTYPE = Kind(lambda dtype, _: "list" if dtype == HANDLE else dtype_name(dtype), _read_dtype)
