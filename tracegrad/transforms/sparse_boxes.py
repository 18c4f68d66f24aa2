"""Lets a sparse value leave a branch or a step with another number of entries, by keeping its arrays in lists."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tracegrad import tree
from tracegrad.ir import Type
from tracegrad.ir.dtypes import INT64
from tracegrad.trace import Skeleton, lift, wrap
from tracegrad.trace.recording import HOLE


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


def need_boxes(skeleton: Skeleton, *alternatives: Iterable[Type | None]) -> bool:
    """Whether the types for its holes may differ in a sparse value's pattern. None is a type with a size of its own."""
    parts = [part for part, x in zip(tree.sparse_parts(skeleton.structure), skeleton.leaves, strict=True) if x is HOLE]
    for part, *types in zip(parts, *alternatives, strict=False) if any(parts) else ():
        shown = {type and (type.shape if part == "data" else type) for type in types}
        if part and (None in shown or len(shown) > 1):
            return True
    return False
