"""A call's arguments as a cache key, as run-time values, and as the steps by which the native entry recognises them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress, repeat
from types import MethodType, NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracegrad import tree
from tracegrad.cuda.array import DeviceArray
from tracegrad.cuda.devices import Device
from tracegrad.cuda.foreign import as_device_array, is_on_gpu
from tracegrad.ir.dtypes import canonical
from tracegrad.runtime.values import Key, contents_key, value_key
from tracegrad.runtime.watches import Equal, Reference
from tracegrad.trace import Resizable, as_resident, describe, is_dynamic
from tracegrad.transforms.jit.lost import call_and_warn
from tracegrad.transforms.jit.selection import DynamicAxes, Selection, Static, count_leaves

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.entry import Register, TableWriter
    from tracegrad.runtime.executable import Binding

_BUILT_IN = (tuple, list, dict, NoneType)


class BoundMethod(partial[Any]):
    """A jitted method with its `self`. Unlike Python's own bound methods, it gives `self` to `lower` too."""

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        return operator.call, (self.func.__get__, *self.args)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            raise AttributeError(name)  # `inspect.signature` would follow it, and show `self`
        return getattr(self.func, name)


def _unmarked(leaf: Any) -> Any:
    return leaf.value if type(leaf) is Static else leaf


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
    leaves, structure = tree.flatten(value, sparse="whole")
    if structure.kind is not None:
        return _structure_key(structure, objects), static_key(leaves, objects)
    objects.append(value)
    # The trace may read an array's values, and may also go on reading its memory.
    return (id(value), contents_key(value)) if issubclass(kind, np.ndarray) else id(value)


def _structure_key(structure: tree.Structure, objects: list[Any]) -> Key:
    kind, data, children = structure
    if kind not in _BUILT_IN and kind is not tree.WholeSparse:
        objects.append(kind)  # its methods may read variables
    inner = tuple([child.kind and _structure_key(child, objects) for child in children])
    return id(kind), None if data is None else static_key(data, objects), inner


def _has_static_key(key: Key, value: Any) -> bool:
    return static_key(value, []) == key


class OnGpu(NamedTuple):
    """The kind of a device array."""

    device: Device
    is_scalar: bool


class Arguments:
    """One call's arguments: their `key`, the static `objects` that must be watched, and their run-time `values`.

    Among those, the sizes of an array's dynamic axes come just before it. A trace is given the `stand_ins`.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Selection, dynamic: DynamicAxes) -> None:
        self.positional, self.keywords = len(args), tuple(kwargs)
        self._leaves, self.structure = tree.flatten(static.marked(args, kwargs), sparse="whole")
        self.values: list[Any] = []
        self.stand_ins: list[Any] = []
        self.objects: list[Any] = []
        free = dynamic.of_leaves(self._leaves, self.structure.children, self.keywords) if dynamic else repeat(())
        parts = zip(tree.sparse_parts(self.structure), free, strict=False)
        free = [
            axes if part is None else (part != "indptr",) for part, axes in parts
        ]  # only the entries' number varies
        self.leaf_keys = tuple(map(self._leaf_key, self._leaves, free))
        self.key = (self.keywords, _structure_key(self.structure, self.objects), self.leaf_keys)

    def _leaf_key(self, leaf: Any, is_free: tuple[bool, ...]) -> Any:
        """Its kind, and for a run-time value its dtype and its shape, with None for a dynamic axis."""
        kind: Any = np.ndarray if isinstance(leaf, np.ndarray) else type(leaf)
        if type(leaf) is np.ndarray:
            dtype, shape = canonical(leaf.dtype), leaf.shape
        elif is_on_gpu(leaf):
            leaf = as_device_array(leaf)
            kind, dtype, shape = OnGpu(leaf.contents.device, leaf.is_scalar), leaf.dtype, leaf.shape
        elif is_dynamic(leaf):
            dtype, shape = describe(leaf)[0]
        else:
            return Static, static_key(_unmarked(leaf), self.objects)
        if any(is_free):
            self.values += compress(shape, is_free)
            shape = tuple(None if free else size for size, free in zip(shape, is_free, strict=True))
        self.values.append(leaf)
        self.stand_ins.append(Resizable(leaf, is_free) if any(is_free) else leaf)
        return kind, dtype, shape

    def call(self, function: Callable[..., Any], *values: Any) -> Any:
        """Calls `function` with `values` in place of the run-time values."""
        remaining = iter(values)
        leaves = [next(remaining) if is_dynamic(leaf) else _unmarked(leaf) for leaf in self._leaves]
        arguments = tree.unflatten(self.structure, leaves)
        by_keyword = zip(self.keywords, arguments[self.positional :], strict=True)
        return call_and_warn(function, arguments[: self.positional], dict(by_keyword))

    def write(self, table: TableWriter, donated: Selection) -> Written:
        """Adds the steps that pass arguments with this key."""
        mask = zip(self.structure.children, donated.mask(self.positional, self.keywords), strict=True)
        gifts = [is_donated for structure, is_donated in mask for _ in range(count_leaves(structure))]
        pairs = zip(self.structure.children, table.arguments, strict=True)
        registers = [leaf for structure, argument in pairs for leaf in _take_apart(table, structure, argument)]
        written = Written([], {}, {})
        leaves = zip(self._leaves, self.leaf_keys, registers, gifts, strict=True)
        for leaf, (kind, *details), register, is_donated in leaves:
            if kind is Static:
                _require_static(table, register, _unmarked(leaf), *details)
                continue
            table.require_type(register, kind)
            if kind in (int, float, complex) or issubclass(kind, np.generic):
                written.bindings.append(
                    partial(table.bind_integer if kind is int else table.bind_scalar, source=register)
                )
                continue
            array = register if kind is np.ndarray else table.apply(as_resident, register)
            if array != register:
                table.require_type(array, np.ndarray)  # another array of its class may be on a GPU
            table.require_layout(array, *details)
            free_axes = [axis for axis, size in enumerate(details[1]) if size is None]
            written.bindings.extend(partial(table.bind_dimension, source=array, axis=axis) for axis in free_axes)
            written.arrays[len(written.bindings)] = register
            if is_donated and kind is np.ndarray:
                written.donated[len(written.bindings)] = array
            written.bindings.append(partial(table.bind_array, source=array))
        return written

    def write_for_gpu(self, table: TableWriter) -> tuple[Register, Callable[[list[Any]], list[Any] | None]]:
        """Adds the steps that take the trees apart. Gives the list of run-time leaves, and what Python does with it."""
        pairs = zip(self.structure.children, table.arguments, strict=True)
        registers = [leaf for structure, argument in pairs for leaf in _take_apart(table, structure, argument)]
        found, keys = [], []
        for leaf, key, register in zip(self._leaves, self.leaf_keys, registers, strict=True):
            if key[0] is Static:
                _require_static(table, register, _unmarked(leaf), key[1])
            else:
                table.require_type(register, DeviceArray if type(key[0]) is OnGpu else key[0])
                found.append(register)
                keys.append(key)
        return table.sequence(list, found), partial(_values_if_like, keys)


def _values_if_like(keys: list[Any], leaves: list[Any]) -> list[Any] | None:
    """The run-time values, for leaves that are known to be of the classes in their keys."""
    values = []
    for leaf, (kind, dtype, shape) in zip(leaves, keys, strict=True):
        array = leaf if type(leaf) is DeviceArray else as_resident(leaf)
        if array.dtype != dtype or (type(array) is DeviceArray and (array.contents.device, array.is_scalar) != kind):
            return None
        if array.shape != shape:
            if array.ndim != len(shape) or any(m not in (n, None) for n, m in zip(array.shape, shape, strict=True)):
                return None
            values += [size for size, fixed in zip(array.shape, shape, strict=True) if fixed is None]
        values.append(leaf)
    return values


class Written(NamedTuple):
    """A binding for each run-time value and, by position among those, the registers of the arrays."""

    bindings: list[Binding]
    arrays: dict[int, Register]
    donated: dict[int, Register]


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
        is_sparse = kind is tree.WholeSparse  # whose structure is plain data, and needs no key
        test = (
            partial(_arrays_if_like, structure)
            if is_sparse
            else partial(_leaves_if_like, _structure_key(structure, []))
        )
        leaves = table.apply(test, register)
        table.require_type(leaves, list)
        yield from _elements(table, leaves, count_leaves(structure))


def _elements(table: TableWriter, sequence: Register, count: int) -> list[Register]:
    return [table.element(sequence, position) for position in range(count)]


def _entries(table: TableWriter, mapping: Register, keys: Sequence[Any]) -> list[Register]:
    for key, actual in zip(keys, _elements(table, table.members(mapping), len(keys)), strict=True):
        Equal(key).write(table, actual, ())
    return [table.entry(mapping, key) for key in tree.leaf_order(keys)]


def _leaves_if_like(key: Key, value: Any) -> list[Any] | None:
    leaves, structure = tree.flatten(value, sparse="whole")
    return leaves if _structure_key(structure, []) == key else None


def _arrays_if_like(wanted: tree.Structure, value: Any) -> list[Any] | None:
    arrays, structure = tree.flatten(value, sparse="whole")
    return arrays if structure == wanted else None


def _require_static(table: TableWriter, register: Register, value: Any, key: Key) -> None:
    if key == id(value):
        Reference(value).require(table, register)
    elif value_key(value) is not None:
        Equal(value).write(table, register, ())
    else:
        table.require_value(register, object(), partial(_has_static_key, key))
