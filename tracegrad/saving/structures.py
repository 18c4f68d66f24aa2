"""A `tree.Structure` as JSON. Classes go by their names, and come back as stand-ins with the same order of leaves."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict, namedtuple
from functools import cache
from types import NoneType
from typing import Any

from tracegrad import tree
from tracegrad.errors import UnsupportedError
from tracegrad.saving import plain
from tracegrad.transforms.lists import List

# These names are a part of the format, so those of our own classes are spelt out.
_BUILT_IN: dict[str, type] = {kind.__name__: kind for kind in (NoneType, tuple, list, dict, OrderedDict, defaultdict)}
_BUILT_IN |= {"sparse": tree.WholeSparse, "List": List}
_NAMES = {kind: name for name, kind in _BUILT_IN.items()}


def encode_structure(structure: tree.Structure) -> Any:
    """For a structure from `tree.flatten(x, sparse="whole")`. A leaf is None."""
    kind, data = structure.kind, structure.data
    if kind is None:
        return None
    if kind is tree.Sparse:
        raise UnsupportedError('a sparse matrix can be stored only if it was flattened with sparse="whole"')
    node: dict[str, Any] = {"kind": _NAMES.get(kind)}
    if kind in (dict, OrderedDict, defaultdict):
        node["data"] = plain.encode((data[0], None))
    elif kind in _NAMES:
        node["data"] = plain.encode(data)
    else:
        fields, static = fields_of(kind, data)
        node = {"kind": "class", "name": kind.__name__, "fields": fields, "data": plain.encode(static, static=True)}
    return {**node, "children": [encode_structure(child) for child in structure.children]}


def fields_of(kind: type, data: Any) -> tuple[list[str] | None, Any]:
    """For a user's container: the names of its children, unless it is a registered one; and what is static."""
    if tree.is_registered(kind):
        return None, data
    return (list(data[0]), dict(data[1])) if dataclasses.is_dataclass(kind) else (list(kind._fields), {})  # type: ignore[attr-defined]


def decode_structure(node: Any) -> tree.Structure:
    """Named tuples and dataclasses become new named tuples, and registered classes become tuples."""
    if node is None:
        return tree.Structure()
    children = tuple(decode_structure(child) for child in node["children"])
    if node["kind"] != "class":
        return tree.Structure(_BUILT_IN[node["kind"]], plain.decode(node["data"]), children)
    kind = tuple if node["fields"] is None else _stand_in(node["name"], tuple(node["fields"]))
    return tree.Structure(kind, None, children)


@cache
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    kind = namedtuple("Record", fields, rename=True)  # type: ignore[misc]
    kind.__name__ = kind.__qualname__ = name
    return kind
