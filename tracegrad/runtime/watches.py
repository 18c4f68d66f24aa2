"""Watches: what a specialisation assumes about Python's objects, in a form that Python and the native entry both check.

Each watch reads something from the object that an earlier watch found. So none has to hold on to the lists, dicts and
objects along the way, and watching keeps almost nothing alive.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracegrad.runtime.values import Key, value_key

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.entry import Register, TableWriter

# What reading something that is not there gives, here and in the native entry.
ABSENT = NotImplemented
OnDeath = Callable[[Any], None] | None


class Reference:
    """Holds an object weakly, if it can be."""

    def __init__(self, target: Any, on_death: OnDeath = None) -> None:
        try:
            self._weak, self._strong = weakref.ref(target, on_death), ABSENT
        except TypeError:
            self._weak, self._strong = None, target  # type: ignore[assignment]

    def get(self) -> Any:
        target = self._weak and self._weak()
        return self._strong if target is None else target

    def load(self, table: TableWriter) -> Register:
        return table.referent(self._weak) if self._weak else table.constant(self._strong)

    def require(self, table: TableWriter, register: Register) -> None:
        if self._weak:
            table.require_referent(register, self._weak)
        else:
            table.require_value(register, self._strong)


class Read(NamedTuple):
    """A way to get from one object to another: `get(source, key)`, and `write(table, source, key)` for a table."""

    name: str
    get: Callable[[Any, Any], Any]
    write: Callable[[TableWriter, Register, Any], Register]

    def __call__(self, source: Any, key: Any) -> Any:
        try:
            return self.get(source, key)
        except Exception:
            return ABSENT


ROOT = Read("root", lambda _, reference: reference.get(), lambda table, _, reference: reference.load(table))
ITSELF = Read("itself", lambda source, _: source, lambda _, source, key: source)
ATTRIBUTE = Read("attribute", getattr, lambda table, source, name: table.attribute(source, name))
ITEM = Read("item", operator.getitem, lambda table, source, key: table.item(source, key))
ENTRY = Read("entry", lambda d, key: dict.get(d, key, ABSENT), lambda table, source, key: table.entry(source, key))
MEMBERS = Read("members", lambda source, _: tuple(source), lambda table, source, _: table.members(source))
GLOBAL = Read("global", lambda f, name: f.__globals__.get(name, ABSENT), lambda t, f, name: t.global_variable(f, name))
CELL = Read("cell", lambda f, i: f.__closure__[i].cell_contents, lambda table, f, i: table.closure_variable(f, i))


class Expected:
    """What a watch must find. `found` and `registers` hold what the earlier watches found."""

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        raise NotImplementedError

    def write(self, table: TableWriter, register: Register, registers: Sequence[Register]) -> None:
        raise NotImplementedError


class Alive(Expected):
    """For a root, which is its reference's object if it is anything."""

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        return value is not ABSENT

    def write(self, table: TableWriter, register: Register, registers: Sequence[Register]) -> None:
        pass


class Identical(Expected):
    def __init__(self, target: Any, on_death: OnDeath) -> None:
        self.reference = Reference(target, on_death)

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        return value is self.reference.get() and value is not ABSENT

    def write(self, table: TableWriter, register: Register, registers: Sequence[Register]) -> None:
        self.reference.require(table, register)


def _has_key(key: Key, value: Any) -> bool:
    return value_key(value) == key


class Equal(Expected):
    """An immutable value: the same object, or another of the same type and bits."""

    def __init__(self, value: Any) -> None:
        self.value = value
        is_unique = value is None or value is ABSENT or type(value) is bool
        self._is_equal = None if is_unique else partial(_has_key, value_key(value))

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        return value is self.value or (self._is_equal is not None and self._is_equal(value))

    def write(self, table: TableWriter, register: Register, registers: Sequence[Register]) -> None:
        table.require_value(register, self.value, self._is_equal)


class SameAs(Expected):
    """The object that an earlier watch found."""

    def __init__(self, position: int) -> None:
        self.position = position

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        return value is found[self.position]

    def write(self, table: TableWriter, register: Register, registers: Sequence[Register]) -> None:
        table.require_same(register, registers[self.position])


class OfType(Expected):
    """A container, of which only the parts that later watches read matter."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        return type(value) is self.kind

    def write(self, table: TableWriter, register: Register, registers: Sequence[Register]) -> None:
        table.require_type(register, self.kind)


class OfLength(Expected):
    def __init__(self, length: int) -> None:
        self.length = length

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        return len(value) == self.length

    def write(self, table: TableWriter, register: Register, registers: Sequence[Register]) -> None:
        table.require_length(register, self.length)


class OfLayout(Expected):
    """An array's `shape` and `dtype` can be assigned to."""

    def __init__(self, array: np.ndarray) -> None:
        self.dtype, self.shape = array.dtype, array.shape

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        return value.shape == self.shape and value.dtype == self.dtype

    def write(self, table: TableWriter, register: Register, registers: Sequence[Register]) -> None:
        table.require_layout(register, self.dtype, self.shape)


class Watch(NamedTuple):
    source: int  # the position of an earlier watch; a root has none
    read: Read
    key: Any
    expected: Expected


def check(watches: Sequence[Watch]) -> list[Any] | None:
    """What the watches find, or None if one of them fails."""
    found: list[Any] = []
    for source, read, key, expected in watches:
        value = read(None if read is ROOT else found[source], key)
        if not expected.holds(value, found):
            return None
        found.append(value)
    return found


def names(watches: Sequence[Watch], found: Sequence[Any]) -> list[str]:
    """What the watches that have `found` these look at, much as the function would spell it."""
    spelt: list[str] = []
    for (source, read, key, _), value in zip(watches, found, strict=False):
        if read is ROOT:
            spelt.append(getattr(value, "__name__", None) or f"<{type(value).__name__}>")
        elif read is GLOBAL or read is CELL:
            spelt.append(key if read is GLOBAL else found[source].__code__.co_freevars[key])
        else:
            spelt.append(spelt[source] + {ATTRIBUTE: f".{key}", ITEM: f"[{key!r}]", ENTRY: f"[{key!r}]"}.get(read, ""))
    return spelt


def name_of_failure(watches: Sequence[Watch]) -> str | None:
    found: list[Any] = []
    for source, read, key, expected in watches:
        value = read(None if read is ROOT else found[source], key)
        if not expected.holds(value, found):
            return names(watches, [*found, value])[-1]
        found.append(value)
    return None


def global_that_died(watches: Sequence[Watch]) -> str | None:
    """The name of one whose watched value is gone. This runs none of the user's code, so a finaliser may ask."""
    watched = ((key, x) for _, read, key, x in watches if read is GLOBAL and isinstance(x, Identical))
    return next((name for name, expected in watched if expected.reference.get() is ABSENT), None)


def failures(watches: Sequence[Watch], found_before: Sequence[Any]) -> list[int]:
    """The positions of the watches that fail, leaving out those that depend on another failure."""
    found: list[Any] = []
    failed = []
    for position, (source, read, key, expected) in enumerate(watches):
        value = ABSENT
        if read is ROOT or found[source] is not ABSENT:
            value = read(None if read is ROOT else found[source], key)
            if not expected.holds(value, found_before):
                failed.append(position)
                value = ABSENT
        found.append(value)
    return failed


def write(watches: Sequence[Watch], table: TableWriter) -> None:
    registers: list[Register] = []
    for source, read, key, expected in watches:
        register = read.write(table, None if read is ROOT else registers[source], key)  # type: ignore[arg-type]
        expected.write(table, register, registers)
        registers.append(register)
