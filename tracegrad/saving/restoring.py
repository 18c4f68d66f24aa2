"""Builds a tree from a file's nodes: on its own, like a template, or into one."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tracegrad.cuda.array import moved
from tracegrad.cuda.devices import Device
from tracegrad.cuda.foreign import as_device_array, is_on_gpu
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import as_bits, canonical
from tracegrad.random.streams import RandomStreams
from tracegrad.runtime.residence import home_of, named, on_host
from tracegrad.saving import branches, bundles, plain
from tracegrad.saving.branches import Branch
from tracegrad.saving.container import Reader
from tracegrad.saving.description import OBJECTS, is_array, is_plain
from tracegrad.saving.nodes import Node
from tracegrad.saving.tensors import Tensor, dtype_name, dtype_named
from tracegrad.trace import Cell
from tracegrad.trace.cells import store
from tracegrad.transforms.shared import Shared, shared

_NUMBERS = (bool, int, float, complex)
_ARRAYS = ("array", "scalar", "shared")


class Mismatch(Exception):
    """The path, and how the file and the template differ there."""


class Restorer:
    """Changes nothing until `commit`. A template of `...` takes whatever the file has.

    names: for another tool's file, the tensor that stands for each of the nodes'; random state may have none
    """

    def __init__(self, file: Reader, device: str | None, in_place: bool, names: Mapping[str, str] | None) -> None:
        self._file, self._device, self._in_place, self._names = file, device, in_place, names
        self._made: dict[tuple[str, int], Any] = {}  # by tensor and by the `id` of the template
        self._numbered: dict[int, tuple[Any, Any]] = {}  # the template and the result, for nodes that may come again
        self._paths: dict[int, str] = {}  # of those templates, by `id`
        self._cells: dict[Cell, tuple[Any, str, Cell]] = {}  # new contents, their tensor, and the cell that gets them
        self._changes: list[Callable[[], None]] = []
        self.has_state = False

    def commit(self) -> None:
        store({target: contents for contents, _, target in self._cells.values()})
        for change in self._changes:
            change()

    def restore(self, node: Node, template: Any, where: str) -> Any:
        if template is ...:
            with self._file.parsing():
                return self._fresh(node, self._home(None))
        kind = node["kind"]
        if kind == "again":
            first, result = self._numbered.get(node["id"], (..., None))
            if first is not template:
                raise Mismatch(where, "the file has an object here that it has elsewhere too, and this is another")
            return result
        if isinstance(template, Shared | RandomStreams):
            _require(kind in (_ARRAYS if isinstance(template, Shared) else ("stream",)), node, template, where)
            return self._cell(node, template, where)
        if is_array(template) or is_plain(template):
            return self._leaf(node, template, where)
        if branch := bundles.split(template) or branches.split(template):
            return self._branch(node, template, branch, where)
        _require(kind == "name" and node["name"] == plain.name_of(template), node, template, where)
        return template

    # Without a template

    def _fresh(self, node: Node, device: Device | None) -> Any:
        kind = node["kind"]
        if kind in ("value", "name"):
            return plain.decode(node[kind])
        if kind == "again":
            return self._numbered[node["id"]][1]
        if kind in ("array", "scalar"):
            return self._array(node, ..., device)
        if kind in ("shared", "stream"):
            if (key := (node["tensor"], id(...))) not in self._made:
                self._made[key] = self._new_cell(node, self._read(node), self._device)
            return self._made[key]
        static = plain.decode(node.get("static"))
        if kind in bundles.KINDS:
            result = bundles.join(kind, static, [self._fresh(child, None) for child in node["children"]], device)
            self._numbered[node.get("id", -1)] = ..., result
            return result
        children = (self._fresh(child, device) for child in node["children"])
        if kind == "registered":
            return {"children": list(children), "data": static}
        if kind == "deque":
            return deque(children, static)
        if "keys" not in node:
            return {"tuple": tuple, "list": list}[kind](children)
        mapping: dict[Any, Any] = OrderedDict() if kind == "OrderedDict" else {}
        self._numbered[node.get("id", -1)] = ..., mapping
        mapping.update(zip(map(plain.decode, node["keys"]), children, strict=True))
        mapping.update(static or {})
        return mapping

    def _new_cell(self, node: Node, array: np.ndarray, device: str | None) -> Cell:
        if node["kind"] == "shared":
            return shared(array, plain.decode(node["name"]), strict=node["strict"], borrow=True, device=device)
        stream = RandomStreams(0)
        stream.set_state(array)
        return stream

    # Tensors

    def _name(self, node: Node) -> str:
        return node["tensor"] if self._names is None else self._names[node["tensor"]]

    def _read(self, node: Node) -> np.ndarray:
        return self._file.read(self._name(node))

    def _home(self, template: Any) -> Device | None:
        if self._device is not None:
            return named(self._device)
        return home_of(as_device_array(template)) if is_on_gpu(template) else None

    def _array(self, node: Node, template: Any, device: Device | None) -> Any:
        if (key := (node["tensor"], id(template))) not in self._made:
            array: Any = self._read(node)
            array = array[()] if node["kind"] == "scalar" else array
            with suppress(UnsupportedError):  # strings, for example, stay on the host
                canonical(array.dtype)
                array = moved(array, device)
            self._made[key] = array
        return self._made[key]

    def _require_type(self, node: Node, array: Any, where: str) -> None:
        saved = self._file.tensors[self._name(node)]
        if saved != (expected := Tensor(dtype_named(dtype_name(array.dtype)), array.shape)):
            raise Mismatch(where, f"the file has {saved}, not {expected}")

    def _leaf(self, node: Node, template: Any, where: str) -> Any:
        # A counter may start as a Python number, and come out of `jit` as NumPy's.
        if node["kind"] == "value":
            value = plain.decode(node["value"])
            _require(is_plain(template) or (type(value) in _NUMBERS and not template.shape), node, template, where)
            return template if is_plain(template) and repr(value) == repr(template) else value
        _require(node["kind"] in _ARRAYS, node, template, where)
        if is_array(template):
            self._require_type(node, as_device_array(template) if is_on_gpu(template) else template, where)
        else:
            _require(
                type(template) in _NUMBERS and not self._file.tensors[self._name(node)].shape, node, template, where
            )
        return self._array(node, template, self._home(template))

    def _cell(self, node: Node, template: Shared | RandomStreams, where: str) -> Cell:
        self.has_state = True
        if self._names is not None and node["tensor"] not in self._names:
            return template
        self._require_type(node, template.array, where)
        if template in self._cells:
            contents, first, target = self._cells[template]
            if first != self._name(node) and not same_bits(on_host(contents), self._read(node)):
                raise Mismatch(where, f"this variable is {first!r} too, and the file has different values for the two")
            return target
        array, target = self._read(node), template
        home = home_of(template.contents)
        if not self._in_place:
            if isinstance(template, Shared) and node["kind"] != "shared":
                node = {**node, "kind": "shared", "name": template.name, "strict": template.strict}
            target = self._new_cell(node, array, self._device or str(home or "cpu"))
        elif template.is_array and self._device is not None and named(self._device) is not home:
            raise Mismatch(where, f"the variable lives on {home or 'cpu'} for good, so it cannot go to {self._device}")
        contents = template.kept(array) if self._in_place else target.array
        self._cells[template] = contents, self._name(node), target
        return target

    # Containers

    def _branch(self, node: Node, template: Any, branch: Branch, where: str) -> Any:
        _require("children" in node and _family(node["kind"]) == _family(branch.kind), node, template, where)
        if node.get("static") != plain.encode(branch.static, static=True):
            raise Mismatch(where, f"the file has {plain.decode(node.get('static'))!r}, not {branch.static!r}")
        if branch.kind in OBJECTS and not self._in_place:
            raise Mismatch(where, f"a {type(template).__name__} is not a tree, so it cannot be rebuilt; use into=")
        if branch.kind in ("object", *bundles.GENERATORS):
            if (first := self._paths.setdefault(id(template), where)) != where:
                raise Mismatch(where, f"this is the same object as {first}, but the file has two")
            self._numbered[node.get("id", -1)] = template, template
        if branch.kind in bundles.KINDS:
            return self._bundle(node, template, branch)
        if branch.join and branch.kind in ("list", "deque") and _is_history(node, branch):
            return branch.join([self.restore(child, ..., where) for child in node["children"]])
        steps, children = branch.steps(), list(branch.children)
        for child, position in zip(node["children"], _positions(node, branch, where), strict=True):
            children[position] = self.restore(child, children[position], where + steps[position])
        changed = [position for position, old in enumerate(branch.children) if children[position] is not old]
        if branch.kind == "object" and branch.keys:
            self._changes += [partial(object.__setattr__, template, branch.keys[i], children[i]) for i in changed]
        return template if branch.join is None or (self._in_place and not changed) else branch.join(children)

    def _bundle(self, node: Node, template: Any, branch: Branch) -> Any:
        if branch.kind not in bundles.GENERATORS:
            with self._file.parsing():
                return self._fresh(node, self._home(branch.children[0] if branch.children else None))
        self.has_state = True
        if self._names is not None:
            return template
        result = self.restore(node, ..., "")
        if self._in_place:
            self._changes.append(partial(bundles.copy_state, template, result))
            result = template
        self._numbered[node["id"]] = template, result
        return result


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and np.array_equal(as_bits(a), as_bits(b))


def _family(kind: str) -> str:
    """Within one, a template may have another container than was saved."""
    if kind in ("dict", "OrderedDict", "record", "object"):
        return "dict"
    return "list" if kind in ("tuple", "deque") else kind


def _is_history(node: Node, branch: Branch) -> bool:
    """A list of scalars, such as the losses so far, may have another length."""
    return (
        len(node["children"]) != len(branch.children)
        and all(child["kind"] in ("value", "scalar") for child in node["children"])
        and all(is_plain(x) or isinstance(x, np.generic) or getattr(x, "is_scalar", False) for x in branch.children)
    )


def _positions(node: Node, branch: Branch, where: str) -> Sequence[int]:
    """Among the template's children, of each of the file's."""
    if branch.keys is None:
        if len(node["children"]) != len(branch.children):
            raise Mismatch(where, f"the file has {len(node['children'])} items, not {len(branch.children)}")
        return range(len(branch.children))
    own = {plain.decode(key): position for position, key in enumerate(branch.encoded_keys())}
    saved = dict.fromkeys(map(plain.decode, node["keys"]))
    if saved.keys() != own.keys():
        raise Mismatch(where, difference([key for key in own if key not in saved], [k for k in saved if k not in own]))
    return [own[key] for key in saved]


def difference(missing: Sequence[Any], extra: Sequence[Any]) -> str:
    def listed(names: Sequence[Any]) -> str:
        return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

    parts = [f"lacks {listed(missing)}"] * bool(missing) + [f"also has {listed(extra)}"] * bool(extra)
    return f"the file {', and '.join(parts)}"


def _require(fits: bool, node: Node, template: Any, where: str) -> None:
    if not fits:
        kind = node["kind"]
        saved = repr(plain.decode(node[kind])) if kind in ("value", "name") else node.get("class", kind)
        expected = repr(template) if is_plain(template) else plain.name_of(template) or type(template).__name__
        if isinstance(template, type) and kind != "name":
            expected = f"the class {expected}; a template is an instance"
        raise Mismatch(where, f"the file has {saved}, not {expected}")
