"""The parameters of an exported function, and the checks that a call's arguments are like those it was traced for."""

from __future__ import annotations

import inspect
import json
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tracegrad import tree
from tracegrad.errors import UnsupportedError
from tracegrad.exporting.schema import (
    ANYTHING,
    BOOL,
    TEXT,
    Kind,
    Malformed,
    expect,
    many,
    one_of,
    optional,
    read_fields,
)
from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import INT64, is_inexact
from tracegrad.ops import Expr
from tracegrad.saving import plain
from tracegrad.saving.structures import decode_structure, encode_structure
from tracegrad.trace import Form, Tracer, describe, is_value, lift

_MAPPINGS = ("dict", "OrderedDict", "defaultdict")
_PASSED = {
    "position": inspect.Parameter.POSITIONAL_ONLY,
    "either": inspect.Parameter.POSITIONAL_OR_KEYWORD,
    "keyword": inspect.Parameter.KEYWORD_ONLY,
}


class Fixed(NamedTuple):
    """A static leaf. Its JSON tells 1 from 1.0 and from True."""

    text: str
    value: Any


def read_fixed(stored: Any, _: Any = None) -> Fixed:
    encoded = read_fields(stored, {"static": ANYTHING})["static"]
    try:
        return Fixed(json.dumps(encoded), plain.decode(encoded))
    except (LookupError, TypeError, ValueError):
        raise Malformed(f"expected a plain value, found {reprlib.repr(encoded)}") from None


def read_tree(stored: Any, leaves: int) -> tree.Structure:
    try:
        structure = decode_structure(stored)
        count = len(tree.paths(structure))
        _require_buildable(structure)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Malformed(f"expected a tree, found {reprlib.repr(stored)}") from None
    expect(count == leaves, f"a tree of {leaves} leaves", structure)
    return structure


def _require_buildable(structure: tree.Structure) -> None:
    if structure.kind is tree.WholeSparse:
        format, is_matrix, shape = structure.data
        is_layout = format in ("csr", "csc") and type(is_matrix) is bool and [*map(type, shape)] == [int, int]
        expect(is_layout and structure.children == (tree.Structure(),) * 3, "a sparse matrix", structure.data)
    elif structure.kind is not None:
        stand_ins = structure._replace(children=(tree.Structure(),) * len(structure.children))
        rebuilt = tree.flatten(tree.unflatten(stand_ins, structure.children and range(len(structure.children))))[1]
        expect(rebuilt == stand_ins, "a container", structure)
        for child in structure.children:
            _require_buildable(child)


_FIELDS = {
    "name": TEXT,
    "passed": one_of(_PASSED),
    "static": BOOL,
    "tree": ANYTHING,
    "leaves": many(optional(Kind(ANYTHING.write, read_fixed))),
}


class Parameter:
    def __init__(self, stored: Any) -> None:
        self.name, passed, self.is_static, self._tree, self.leaves = read_fields(stored, _FIELDS).values()
        self.declared = inspect.Parameter(self.name, passed)
        self._structure = read_tree(self._tree, len(self.leaves))
        expect(not self.is_static or (self._tree is None and self.leaves[0]), "one static value", self.leaves)

    def values_of(self, argument: Any) -> Iterator[tuple[str, Any]]:
        """Checks the tree and its static leaves. Gives each of the others, with its name."""
        leaves, structure = ([argument], tree.Structure()) if self.is_static else tree.flatten(argument, sparse="whole")
        if not _is_like(structure, self._structure, self._tree):
            raise TypeError(
                f"the argument {self.name} was exported with the structure {self._structure}, but has {structure}"
                + (", with other static fields" if repr(structure) == repr(self._structure) else "")
            )
        for leaf, fixed, path in zip(leaves, self.leaves, tree.paths(self._structure), strict=True):
            if fixed is None:
                yield self.name + path, leaf
            elif _as_text(leaf) != fixed.text:
                shown = "a run-time value" if isinstance(leaf, Tracer) else reprlib.repr(leaf)
                raise ValueError(
                    f"the argument {self.name}{path} is static, and was exported as {fixed.value!r}, but is {shown}; "
                    "export the function for each value that you need"
                )


def _as_text(leaf: Any) -> str | None:
    try:
        return json.dumps(plain.encode(leaf, static=True))
    except UnsupportedError:
        return None


def _is_like(given: tree.Structure, wanted: tree.Structure, stored: Any) -> bool:
    """A class may be the user's own, or the stand-in that an exported function returns for it."""
    if given.kind is None or wanted.kind is None or len(given.children) != len(wanted.children):
        return given.kind is None and wanted.kind is None
    if stored["kind"] in _MAPPINGS:
        is_mapping = issubclass(given.kind, dict) and given.kind.__name__ in _MAPPINGS
        is_same = is_mapping and [*tree.leaf_order(given.data[0])] == [*tree.leaf_order(wanted.data[0])]
    elif given.kind is wanted.kind:
        is_same = given.data == wanted.data
    else:
        is_same = _top(given) == json.dumps({**stored, "children": []})
    return is_same and all(map(_is_like, given.children, wanted.children, stored["children"]))


def _top(structure: tree.Structure) -> str | None:
    try:
        return json.dumps(encode_structure(structure._replace(children=())))
    except UnsupportedError:
        return None


def _spelt(type: Type) -> str:
    return f"{type.dtype}[{', '.join('?' if isinstance(dim, Value) else str(dim) for dim in type.shape)}]"


def conformed(name: str, leaf: Any, wanted: Type) -> Expr:
    """`leaf`, with the fixed sizes of `wanted`. A Python number takes on its dtype, as it would in NumPy."""
    problem = f"{name} was exported as {_spelt(wanted)}, but is"
    if not is_value(leaf):
        raise TypeError(f"{problem} a {type(leaf).__name__}")
    x, (dtype, shape) = lift(leaf), wanted
    if describe(leaf)[1] is Form.WEAK and is_inexact(dtype) and (x.dtype == INT64 or x.dtype.kind in ("f", dtype.kind)):
        x = x.astype(dtype)
    if x.dtype != dtype:
        raise TypeError(f"{problem} {_spelt(x.value.type)}; convert it with np.asarray(x, np.{np.dtype(dtype)})")
    pairs = [*zip(x.shape, shape, strict=False)]
    if x.ndim != len(shape) or any(type(m) is type(n) is int and m != n for m, n in pairs):
        fix = "; for other sizes, export a function that has jit's dynamic option" if x.ndim == len(shape) else ""
        raise ValueError(f"{problem} {_spelt(x.value.type)}{fix}")
    return x.fitted(tuple(own if isinstance(dim, Value) else dim for own, dim in pairs))
