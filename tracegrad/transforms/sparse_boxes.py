"""Lets a sparse value leave a branch or a step with another number of entries, by keeping its arrays in lists."""

from __future__ import annotations

from typing import Any, NamedTuple

from tracegrad import tree
from tracegrad.ir.dtypes import INT64
from tracegrad.trace import lift, wrap


class _Box(NamedTuple):
    arrays: list[Any]
    structure: tree.Structure


class _Opened:
    """Stands for `_Box` in a structure that is to give the sparse value back."""


def _opened(structure: tree.Structure, arrays: list[Any]) -> Any:
    data, indices, indptr = arrays
    return tree.unflatten(structure, [data[0], indices[0], indptr])


tree.register(_Box, lambda box: box, lambda structure, arrays: _Box(arrays, structure))
tree.register(_Opened, lambda opened: opened, _opened)


def _box(leaf: Any) -> Any:
    from tracegrad.transforms.lists import List  # which is built on loops

    arrays, structure = tree.flatten(leaf, sparse="whole")
    if structure.kind is None:
        return leaf
    data, (indices, indptr) = wrap(lift(arrays[0])), (wrap(lift(x).astype(INT64)) for x in arrays[1:])
    return _Box([List([data]), List([indices]), indptr], structure)


def boxed(values: Any) -> Any:
    leaves, structure = tree.flatten(values, sparse="leaf")
    return tree.unflatten(structure, map(_box, leaves))


def unboxed(values: Any) -> Any:
    def opening(structure: tree.Structure) -> tree.Structure:
        kind = _Opened if structure.kind is _Box else structure.kind
        return structure._replace(kind=kind, children=tuple(map(opening, structure.children)))

    leaves, structure = tree.flatten(values)
    return tree.unflatten(opening(structure), leaves)
