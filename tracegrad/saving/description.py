"""Takes a tree apart into the JSON nodes of `nodes`, and named tensors."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tracegrad.cuda.foreign import as_device_array, is_on_gpu
from tracegrad.errors import TracerError, UnsupportedError
from tracegrad.limits import MOST_TREE_LEVELS
from tracegrad.random.streams import RandomStreams
from tracegrad.saving import branches, bundles, plain
from tracegrad.saving.branches import Branch
from tracegrad.saving.container import RESERVED_NAME
from tracegrad.saving.nodes import Node
from tracegrad.saving.tensors import dtype_name
from tracegrad.trace import Cell, Tracer
from tracegrad.trace.cells import locked
from tracegrad.transforms.holders import shared_variables
from tracegrad.transforms.shared import Shared

OBJECTS = ("object", "wrapper")
_STATE = "shared variables, random streams or generators"


class _Refusal(Exception):
    """Has its path in its message, so the levels above leave it alone."""


def is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes)) or is_on_gpu(value)


def is_plain(value: Any) -> bool:
    """Whether it is a leaf that JSON holds."""
    if isinstance(value, tuple | list | dict) or is_array(value):
        return False
    try:
        plain.encode(value)
    except UnsupportedError:
        return False
    return True


class Description:
    """`root` is the tree's node. `paths` has the dotted names by which each tensor is reached."""

    def __init__(self, value: Any, verb: str = "save", where: str = "tree") -> None:
        self.paths: dict[str, list[str]] = {}
        self.optional: set[str] = set()  # the tensors of random state, which other tools do not save
        self._verb = verb
        self._sources: dict[str, Any] = {}
        # By `id`, with the values, so that no id is used twice.
        self._tensors: dict[int, tuple[Any, str]] = {}
        self._numbers: dict[int, tuple[Any, int]] = {}
        self._open: set[int] = set()
        self._in_object = False
        self._states = 0
        try:
            self.root = self._node(value, where, ())
        except _Refusal as refusal:
            raise UnsupportedError(*refusal.args) from None

    def arrays(self) -> dict[str, Any]:
        """All variables are read at one moment, even while other threads train."""
        with locked(source for source in self._sources.values() if isinstance(source, Cell)):
            return {
                name: source.array if isinstance(source, Cell) else source for name, source in self._sources.items()
            }

    def _node(self, value: Any, where: str, path: tuple[Any, ...]) -> Node:
        try:
            return self._described(value, where, path)
        except (TypeError, ValueError) as error:
            advice = f"; or {self._verb} only tg.shared_variables(the object)" if self._in_object else ""
            raise _Refusal(f"cannot {self._verb} {where}: {error}{advice}") from None

    def _described(self, value: Any, where: str, path: tuple[Any, ...]) -> Node:
        if isinstance(value, Tracer):
            raise TracerError("it is a traced value; return it from the traced function")
        if isinstance(value, Shared | RandomStreams):
            self._states += 1
            tensor = self._tensor(value, value, path)
            if isinstance(value, Shared):
                return {"kind": "shared", "tensor": tensor, "name": plain.encode(value.name), "strict": value.strict}
            self.optional.add(tensor)
            return {"kind": "stream", "tensor": tensor}
        if is_array(value):
            array = _checked(value)
            is_scalar = isinstance(array, np.generic) or getattr(array, "is_scalar", False)
            return {"kind": "scalar" if is_scalar else "array", "tensor": self._tensor(value, array, path)}
        if is_plain(value):
            return {"kind": "value", "value": plain.encode(value)}
        if id(value) in self._numbers:
            self._states += 1
            return {"kind": "again", "id": self._numbers[id(value)][1]}
        if branch := bundles.split(value) or branches.split(value):
            return self._branch(value, branch, where, path)
        if self._in_object and (name := plain.name_of(value)):
            return {"kind": "name", "name": name}
        raise _not_data(value)

    def _branch(self, value: Any, branch: Branch, where: str, path: tuple[Any, ...]) -> Node:
        node: Node = {"kind": branch.kind}
        if branch.kind in ("record", "registered", "object"):
            node["class"] = type(value).__name__
        if branch.keys is not None:
            node["keys"] = branch.encoded_keys()
        if branch.static is not None:
            node["static"] = plain.encode(branch.static, static=True)
        if id(value) in self._open:
            raise UnsupportedError(f"this {type(value).__name__} contains itself")
        if len(path) >= MOST_TREE_LEVELS:
            raise UnsupportedError(f"containers and objects can be nested {MOST_TREE_LEVELS} deep; keep them in a list")
        outer, states, tensors = (self._open, self._in_object), self._states, len(self.paths)
        self._open = {*self._open, id(value)}
        if branch.kind in ("object", *bundles.GENERATORS):
            node["id"] = len(self._numbers)
            self._numbers[id(value)] = value, node["id"]
        if branch.kind == "object":
            self._open = set()  # a circle that passes through an object ends there
        self._in_object |= branch.kind in OBJECTS
        children = zip(branch.children, branch.steps(), branch.keys or itertools.count(), strict=False)
        try:
            node["children"] = [self._node(child, where + step, (*path, key)) for child, step, key in children]
        except _Refusal:
            if branch.kind in OBJECTS and not outer[1] and self._states == states and not shared_variables(value):
                raise _not_data(value) from None
            raise
        finally:
            self._open, self._in_object = outer
        if branch.kind in bundles.GENERATORS:
            self._states += 1
            self.optional.update(list(self.paths)[tensors:])
        if branch.kind in OBJECTS and not self._in_object and self._states == states:
            raise _not_data(value)
        return node

    def _tensor(self, value: Any, source: Any, path: tuple[Any, ...]) -> str:
        dotted = ".".join(map(str, path)).encode(errors="replace").decode() if path else "value"
        if id(value) not in self._tensors:
            candidates = itertools.chain([dotted], (f"{dotted}~{number}" for number in itertools.count(2)))
            name = next(name for name in candidates if name not in self.paths and name != RESERVED_NAME)
            self._sources[name], self.paths[name] = source, []
            self._tensors[id(value)] = value, name
        name = self._tensors[id(value)][1]
        self.paths[name].append(dotted)
        return name


def _checked(array: Any) -> Any:
    if is_on_gpu(array):
        return as_device_array(array)
    if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
        raise UnsupportedError(f"a {type(array).__name__} is more than its elements; if they will do, use np.asarray")
    dtype_name(array.dtype)
    return array


def _not_data(value: Any) -> UnsupportedError:
    if callable(value) and plain.name_of(value):
        return UnsupportedError("it is code, not data; leave it out, or make it a tg.tree.static field")
    return UnsupportedError(
        f"a {type(value).__name__} is not an array, a plain value, a tree, or an object with {_STATE}; "
        "convert it, or use tg.tree.register"
    )
