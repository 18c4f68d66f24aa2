"""Finds what a function can read besides its arguments, by walking from it along the paths in its bytecode.

A path from a global or closure variable is followed exactly. The object at its end is *loose*: it may be looped over,
called or handed on. Of a loose container every item is loose, of a loose function the code is read, and to any loose
object are applied all the paths that start from a local variable in any code that the walk has met.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial, partialmethod
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from tracegrad.pickling import Wrapper
from tracegrad.runtime import watches
from tracegrad.runtime.values import Key, value_key
from tracegrad.runtime.watches import (
    ABSENT,
    ATTRIBUTE,
    CELL,
    ENTRY,
    GLOBAL,
    ITEM,
    ITSELF,
    MEMBERS,
    ROOT,
    Expected,
    OnDeath,
    Read,
    Watch,
)
from tracegrad.trace import Cell
from tracegrad.trace.scipy_sparse import is_scipy_sparse
from tracegrad.transforms.jit.bytecode import ASSIGNED_INTO, Item, Path, Reads, reads_of
from tracegrad.transforms.jit.objects import (
    CONTAINERS,
    attribute_names,
    classes,
    dictionary,
    has_fallback,
    imported,
    installed_package,
    is_library,
    is_library_file,
    is_read_whole,
    user_classes,
)

LONGEST_CONTAINER = 2_000
MOST_WATCHES = 50_000
# One call into a large package can lead to thousands of its functions, and every watch costs time on every call.
MOST_FOREIGN_FUNCTIONS = 64

_ONLY_WRITE = frozenset({"add", "append", "appendleft", "clear", "extend", "insert", "update"})
# Where the callables of Python's own making keep what they call.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}
_KEEP_SPARSE_MEMORY = frozenset({"T", "transpose", "dot", "shape", "dtype", "ndim", "format", "nnz", "size"})
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_NEVER_COMPUTE = frozenset({"__repr__", "__del__", "__getstate__", "__setstate__", "__reduce__", "__init_subclass__"})


class Walk:
    """The watches for everything that can be read from `roots`, except at the `ignored` places."""

    def __init__(self, roots: Iterable[Any], ignored: Collection[Key] = (), on_death: OnDeath = None) -> None:
        self.watches: list[Watch] = []
        self.found: list[Any] = []
        self.computed_from: set[int] = set()  # the sparse matrices whose other methods are called
        self._places: list[Key] = []  # the route to each watch, which is the same from one walk to the next
        self._ignored, self._on_death = ignored, on_death
        self._by_place: dict[Key, int] = {}
        self._by_identity: dict[int, int] = {}
        self._pending: deque[tuple[int, Path]] = deque()
        self._followed: set[tuple[int, Path]] = set()
        # Loose objects and the code's paths meet by attribute name, whichever is found first.
        self._holders: defaultdict[str, list[int]] = defaultdict(list)
        self._paths: defaultdict[str, dict[Path, None]] = defaultdict(dict)
        self._loose: list[int] = []
        self._probes: dict[str, None] = {}
        self._stores: set[str] = set()
        self._stores_items = self._reflects = False
        self._home = ""  # the file of the first function that is read
        self._foreign_functions = 0

        for root in roots:
            self._follow(self._root(root))
        while self._pending and len(self.watches) < MOST_WATCHES:
            self._advance(*self._pending.popleft())
        self.is_complete = not self._pending

    def changes(self) -> tuple[set[Key], bool]:
        """After tracing: the places that the function itself has changed, and whether anything else has changed too.

        A place that held None or nothing is not among them: it has been initialised, and is worth watching.
        """
        own, disturbed = set(), False
        for position in watches.failures(self.watches, self.found):
            source, read, _, _ = self.watches[position]
            if read is not ROOT and self.watches[source].read is MEMBERS:
                own.add(self._places[source])  # members have no places of their own: they shift when one is added
                continue
            disturbed |= not self._could_assign(position)
            if self.found[position] is not None and self.found[position] is not ABSENT:
                own.add(self._places[position])
        return own, disturbed

    def _could_assign(self, position: int) -> bool:
        source, read, key, _ = self.watches[position]
        if read in (ITEM, ENTRY):
            return self._stores_items or key in self._stores or self.found[position] is ABSENT
        name = self.found[source].__code__.co_freevars[key] if read is CELL else key
        return name in self._stores or read not in (GLOBAL, CELL, ATTRIBUTE)

    # Adding watches. Each method gives the position of the first watch that found the object, or None if it is ignored.

    def _root(self, value: Any) -> int | None:
        if id(value) in self._by_identity:
            return self._by_identity[id(value)]
        reference = watches.Reference(value, self._on_death)
        return self._add((id(value),), Watch(-1, ROOT, reference, watches.Alive()), value)

    def _read(self, source: int | None, read: Read, key: Any = None) -> int | None:
        if source is None:
            return None
        place = (self._places[source], read.name, value_key(key) or id(key))
        if place in self._by_place or place in self._ignored:
            return self._by_place.get(place)
        value = read(self.found[source], key)
        return self._add(place, Watch(source, read, key, self._expect(value, is_fresh=read is MEMBERS)), value)

    def _require(self, position: int, expected: Expected) -> None:
        place = (self._places[position], type(expected))
        if place not in self._ignored:
            self._add(place, Watch(position, ITSELF, None, expected), self.found[position])

    def _add(self, place: Key, watch: Watch, value: Any) -> int:
        position = len(self.watches)
        self.watches.append(watch)
        self.found.append(value)
        self._places.append(place)
        if not isinstance(watch.expected, watches.Equal) and watch.read is not MEMBERS:
            position = self._by_identity.setdefault(id(value), position)
        self._by_place[place] = position
        if issubclass(type(value), np.ndarray) and watch.read is not ITSELF and position == len(self.watches) - 1:
            self._require(position, watches.OfLayout(value))
        return position

    def _expect(self, value: Any, is_fresh: bool) -> Expected:
        kind = type(value)
        if is_fresh and value is not ABSENT:
            return watches.OfType(kind)
        if value is ABSENT or value_key(value) is not None:
            return watches.Equal(value)
        if id(value) in self._by_identity:
            return watches.SameAs(self._by_identity[id(value)])
        if kind is MethodType or (issubclass(kind, CONTAINERS) and len(value) <= LONGEST_CONTAINER):
            return watches.OfType(kind)
        return watches.Identical(value, self._on_death)

    # Following paths

    def _follow(self, position: int | None, path: Path = ()) -> None:
        if position is None or isinstance(self.watches[position].expected, watches.Equal):
            return
        if (position, path) not in self._followed:
            self._followed.add((position, path))
            self._pending.append((position, path))

    def _advance(self, position: int, path: Path) -> None:
        value = self.found[position]
        if is_scipy_sparse(value):  # see `sparse_watches`
            if not _KEEP_SPARSE_MEMORY.issuperset(path):
                self.computed_from.add(id(value))
            return
        if is_library(value) or issubclass(type(value), Cell) or path == (ASSIGNED_INTO,):
            return
        if not path:
            self._loosen(position)
        elif isinstance(path[0], Item):
            self._follow_item(position, path[0].key, path[1:])
        else:
            self._follow_attribute(position, path[0], path[1:])

    def _follow_item(self, position: int, key: Any, rest: Path) -> None:
        value = self.found[position]
        kind = type(value)
        if getattr(kind, "__getitem__", None) is dict.__getitem__ and key in value:
            self._follow(self._read(position, ENTRY, key), rest)
        elif kind in (list, tuple, dict) or (kind is np.ndarray and isinstance(ITEM(value, key), np.number | np.bool)):
            self._follow(self._read(position, ITEM, key), rest)
        else:
            self._follow(position)
            self._add_path(rest)

    def _follow_attribute(self, position: int, name: str, rest: Path) -> None:
        value = self.found[position]
        definitions = [vars(owner)[name] for owner in classes(value) if name in vars(owner)]
        descriptor = type(definitions[0]) if definitions else object
        is_stored = name in dictionary(value) and not hasattr(descriptor, "__set__")
        is_computed = hasattr(descriptor, "__get__") if definitions else has_fallback(value)
        is_slot = descriptor is MemberDescriptorType and not isinstance(value, type)
        if type(value) is not MethodType and (is_stored or is_slot or not is_computed):
            self._follow(self._read(position, ATTRIBUTE, name), rest)
        elif not (name in _ONLY_WRITE and type(value) in CONTAINERS):
            # Code runs, and is given the object.
            self._follow(position)
            self._add_path(rest)
            if self._follow_definitions(value, name):
                self._watch_absence(position, name)

    def _follow_definitions(self, value: Any, name: str) -> bool:
        """Follows a method in every class of the user's that has it, for the sake of `super()`. Says if any has."""
        owners = [owner for owner in user_classes(value) if name in vars(owner)]
        for owner in owners:
            self._follow(self._read(self._read(self._root(owner), ATTRIBUTE, "__dict__"), ITEM, name))
        return bool(owners)

    def _watch_absence(self, position: int, name: str) -> None:
        value = self.found[position]
        if type(ATTRIBUTE(value, "__dict__")) is dict and name not in dictionary(value):
            self._read(self._read(position, ATTRIBUTE, "__dict__"), ENTRY, name)

    def _add_path(self, path: Path) -> None:
        """Applies a path to all loose objects, present and future. The items of a loose container are loose anyway."""
        while path and isinstance(path[0], Item):
            path = path[1:]
        if path and isinstance(name := path[0], str) and path not in self._paths[name]:
            self._paths[name][path] = None
            for position in self._holders[name]:
                self._follow(position, path)

    # Loose objects

    def _loosen(self, position: int) -> None:
        value = self.found[position]
        kind = type(value)
        if kind is FunctionType:
            self._loosen_function(position)
        elif issubclass(kind, CONTAINERS):
            self._loosen_items(position)
        elif kind is Wrapper:  # it never changes what it calls, so that needs no reading on each call
            self._follow(self._root(value.func))
        for wrapper, names in _WRAPPERS.items():
            for name in names if issubclass(kind, wrapper) and kind is not Wrapper else ():
                self._follow(self._read(position, ATTRIBUTE, name))
        if kind is MethodType:
            return

        self._loose.append(position)
        for name in attribute_names(value):
            self._holders[name].append(position)
            for path in self._paths[name]:
                self._follow(position, path)
        if "__wrapped__" in dictionary(value):
            self._follow(position, ("__wrapped__",))
        self._follow_special_methods(value)
        self._probe(position, self._probes)
        if self._reflects or is_read_whole(value):
            self._loosen_attributes(position)

    def _loosen_items(self, position: int) -> None:
        value = self.found[position]
        is_sequence = isinstance(value, tuple | list)
        if is_sequence or len(value) > LONGEST_CONTAINER:
            self._require(position, watches.OfLength(len(value)))
        if len(value) > LONGEST_CONTAINER:
            return
        if is_sequence:
            for index in range(len(value)):
                self._follow(self._read(position, ITEM, index))
            return
        self._follow(self._read(position, MEMBERS))
        for key in list(value) if isinstance(value, Mapping) else ():
            self._follow(self._read(position, ENTRY if isinstance(value, dict) else ITEM, key))

    def _loosen_attributes(self, position: int) -> None:
        value = self.found[position]
        if is_library(type(value)) and callable(value) and not isinstance(value, type):
            return
        if isinstance(value, ModuleType):
            if self._is_foreign(vars(value).get("__file__") or ""):
                return
        elif type(ATTRIBUTE(value, "__dict__")) is dict:
            self._follow(self._read(position, ATTRIBUTE, "__dict__"))
        for name in attribute_names(value):
            if not name.startswith("__") and name != "_abc_impl":
                self._follow(position, (name,))

    def _follow_special_methods(self, value: Any) -> None:
        """Operators, calls and loops reach these with no name in the bytecode."""
        skipped = _NEVER_COMPUTE if isinstance(value, type) else _NEVER_COMPUTE | _CONSTRUCTORS
        for owner in user_classes(value):
            for name, definition in vars(owner).copy().items():
                is_method = callable(definition) and hasattr(type(definition), "__get__")
                if is_method and name.startswith("__") and name not in skipped:
                    self._follow_definitions(value, name)

    def _probe(self, position: int, names: Iterable[str]) -> None:
        if type(self.found[position]) is not FunctionType:
            for name in names:
                self._watch_absence(position, name)

    def _is_foreign(self, file: str) -> bool:
        """Whether this is in an installed package, other than that of the jitted function itself."""
        return installed_package(file) not in (None, installed_package(self._home or file))

    def _loosen_function(self, position: int) -> None:
        function = self.found[position]
        code = function.__code__
        is_opaque = is_library_file(code.co_filename)
        is_foreign = not is_opaque and self._is_foreign(code.co_filename)
        self._foreign_functions += is_foreign
        if is_opaque or (is_foreign and self._foreign_functions > MOST_FOREIGN_FUNCTIONS):
            # A wrapper such as `grad` keeps the user's function in its closure.
            for index in range(len(code.co_freevars)):
                self._follow(self._read(position, CELL, index))
            return
        self._home = self._home or code.co_filename
        self._read(position, ATTRIBUTE, "__code__")
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                self._follow(self._read(position, ATTRIBUTE, defaults))
        reads = reads_of(code)
        for name, path in reads.globals:
            self._follow(self._read(position, GLOBAL, name), path)
        for name, path in reads.cells:
            self._follow(self._read(position, CELL, code.co_freevars.index(name)), path)
        for name, level in reads.imports:
            for module in imported(name, level, function.__globals__.get("__package__")):
                self._follow(self._root(module))
        self._apply_to_loose_objects(reads, reflects=reads.reflects and not is_foreign)

    def _apply_to_loose_objects(self, reads: Reads, reflects: bool) -> None:
        self._stores |= reads.stores
        self._stores_items |= reads.stores_items
        for path in reads.paths:
            self._add_path(path)
        probes = [name for name in reads.probes if name not in self._probes]
        starts_reflecting = reflects and not self._reflects
        self._probes |= reads.probes
        self._reflects |= reflects
        for position in self._loose if probes or starts_reflecting else ():
            self._probe(position, probes)
            if starts_reflecting:
                self._loosen_attributes(position)
