"""The JSON nodes of a checkpoint, which docs/saving.md lists. Once they have passed here, readers may trust them."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, TypeAlias

from tracegrad.limits import MOST_TREE_LEVELS
from tracegrad.saving import plain
from tracegrad.saving.tensors import Tensor

Node: TypeAlias = dict[str, Any]

# What a node of each kind must have, besides its kind. A container may also have a `class`, and something `static`.
_FIELDS = {
    kind: set(fields.split())
    for kinds, fields in {
        "array scalar stream": "tensor",
        "shared": "tensor name strict",
        "value": "value",
        "name": "name",
        "again": "id",
        "tuple list deque registered List": "children",
        "dict OrderedDict record wrapper sparse": "keys children",
        "object Generator RandomState": "keys children id",
    }.items()
    for kind in kinds.split()
}
_TYPES = {"tensor": str, "strict": bool, "id": int, "keys": list, "children": list, "class": str}


def require_well_formed(root: Any, tensors: Mapping[str, Tensor]) -> None:
    """Raises whatever shows the fault, so it belongs inside `Reader.parsing`."""
    ids: set[int] = set()

    def visit(node: Node, level: int) -> None:
        kind = node["kind"]
        optional = {"class", "static"} if "children" in node else set()
        is_typed = all(type(node[field]) is _TYPES[field] for field in node if field in _TYPES)
        _require(node.keys() - optional == {"kind", *_FIELDS[kind]} and is_typed, "has the wrong fields", node)
        if "tensor" in node:
            _require(node["tensor"] in tensors, "names a tensor that the file lacks", node)
            _require(kind != "scalar" or not tensors[node["tensor"]].shape, "has axes", node)
        if "id" in node:
            _require((node["id"] in ids) == (kind == "again"), "has the wrong id", node)
            ids.add(node["id"])
        values = {field: plain.decode(node[field]) for field in ("value", "name", "static") if field in node}
        if "keys" in node:
            keys = {plain.decode(key) for key in node["keys"]}
            _require(len(keys) == len(node["keys"]) == len(node["children"]), "lacks one key for each child", node)
            _require(type(values.get("static", {})) in (dict, str), "has the wrong static part", node)
        if "children" in node:
            _require(level < MOST_TREE_LEVELS, f"is nested more than {MOST_TREE_LEVELS} deep", kind)
            for child in node["children"]:
                visit(child, level + 1)

    visit(root, 0)


def _require(holds: bool, fault: str, node: Any) -> None:
    if not holds:
        raise ValueError(f"the node {reprlib.repr(node)} {fault}")
