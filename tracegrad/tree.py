"""Trees: nested tuples, lists, dicts, named tuples and dataclasses, taken apart into leaves and put back."""

from __future__ import annotations

import builtins
import dataclasses
import importlib
import math
import operator
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tracegrad.limits import MOST_TREE_LEVELS

__all__ = ["Structure", "flatten", "leaves", "map", "ravel", "register", "static", "unflatten"]
__dir__ = __all__.copy

_STATIC_FIELD = "tracegrad.static"
SparseAs: TypeAlias = Literal["data", "whole", "leaf"]


class _Rules(NamedTuple):
    split: Callable[[Any], tuple[Iterable[Any], Any]]
    join: Callable[[type, Any, list[Any]], Any]
    kind: type | None = None  # that several classes have in common in a structure
    agree: Callable[[Any, Any], bool] = operator.eq


class Sparse:
    """The kind of a sparse matrix in a structure. Its one leaf is its data, and the structure has its pattern."""


class WholeSparse:
    """The kind of one whose indices and pointers are leaves too, as they are on the way in and out of a graph."""


class Structure(NamedTuple):
    """A tree without its leaves. `kind` is None at a leaf; `data` is whatever else a container needs to be rebuilt."""

    kind: type | None = None
    data: Any = None
    children: tuple[Structure, ...] = ()

    def __repr__(self) -> str:
        if self.kind is None or self.kind is type(None):
            return "*" if self.kind is None else "None"
        if self.kind in (Sparse, WholeSparse):
            format, is_matrix, shape = getattr(self.data, "layout", self.data)
            return f"{format}_{'matrix' if is_matrix else 'array'}{list(shape)}"
        items = [repr(child) for child in self.children]
        if self.kind in _MAPPINGS:
            items = [f"{key!r}: {item}" for key, item in zip(leaf_order(self.data[0]), items, strict=True)]
        return f"{self.kind.__name__}({', '.join(items)})"


_LEAF = Structure()


def leaf_order(keys: Sequence[Any]) -> Sequence[Any]:
    """Keys are sorted where they can be, so that equal dicts give their leaves in the same order."""
    try:
        return sorted(keys)
    except TypeError:
        return keys


def _split_mapping(mapping: dict[Any, Any]) -> tuple[Iterable[Any], Any]:
    keys = tuple(mapping)
    return [mapping[key] for key in leaf_order(keys)], (keys, getattr(mapping, "default_factory", None))


def _join_mapping(kind: type, data: Any, children: list[Any]) -> Any:
    keys, default_factory = data
    by_key = dict(zip(leaf_order(keys), children, strict=True))
    items = [(key, by_key[key]) for key in keys]
    return defaultdict(default_factory, items) if kind is defaultdict else kind(items)


def _split_dataclass(instance: Any) -> tuple[Iterable[Any], Any]:
    fields = dataclasses.fields(instance)
    fixed = [field.name for field in fields if field.metadata.get(_STATIC_FIELD)]
    # Attributes set outside the fields, as `__post_init__` may do, travel too.
    names = dict.fromkeys([field.name for field in fields] + list(getattr(instance, "__dict__", ())))
    free = tuple(name for name in names if name not in fixed and hasattr(instance, name))
    return [getattr(instance, name) for name in free], (free, tuple((name, getattr(instance, name)) for name in fixed))


def _join_dataclass(kind: type, data: Any, children: list[Any]) -> Any:
    # `__init__` is bypassed: it may validate or derive fields, and leaves can be tracers or gradients.
    instance: Any = object.__new__(kind)
    free, fixed = data
    for name, value in (*zip(free, children, strict=True), *fixed):
        object.__setattr__(instance, name, value)
    return instance


_MAPPINGS = (dict, OrderedDict, defaultdict)
_SEQUENCE = _Rules(lambda items: (items, None), lambda kind, _, children: kind(children))
_NAMED_TUPLE = _Rules(_SEQUENCE.split, lambda kind, _, children: tuple.__new__(kind, children))
_DATACLASS = _Rules(_split_dataclass, _join_dataclass)
_registered: dict[type, _Rules] = {
    tuple: _SEQUENCE,
    list: _SEQUENCE,
    type(None): _Rules(lambda _: ((), None), lambda *_: None),
    **dict.fromkeys(_MAPPINGS, _Rules(_split_mapping, _join_mapping)),
}


def is_scipy_sparse(kind: type) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and issubclass(kind, (getattr(module, "sparray", ()), getattr(module, "spmatrix", ())))


def register_sparse(
    split: Callable[..., Any], join: Callable[..., Any], agree: Callable[..., bool], *whole: Callable[..., Any]
) -> None:
    """For `tracegrad.sparse`: as `register`, for both kinds. `agree` compares two patterns."""
    _registered[Sparse] = _Rules(split, lambda _, data, children: join(data, children), Sparse, agree)
    _registered[WholeSparse] = _Rules(whole[0], lambda _, data, children: whole[1](data, children), WholeSparse)


def _rules(kind: type, sparse: SparseAs = "data") -> _Rules | None:
    if kind in _registered:
        return _registered[kind]
    if kind is np.ndarray:
        return None
    if issubclass(kind, Sparse) or is_scipy_sparse(kind):
        if Sparse not in _registered:
            importlib.import_module("tracegrad.sparse")
        return None if sparse == "leaf" else _registered[WholeSparse if sparse == "whole" else Sparse]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _NAMED_TUPLE
    return _DATACLASS if dataclasses.is_dataclass(kind) else None


def register(
    kind: type, flatten: Callable[[Any], tuple[Iterable[Any], Any]], unflatten: Callable[[Any, list[Any]], Any]
) -> None:
    """Makes a class a container: `flatten(x)` gives `(children, data)`, and `unflatten(data, children)` undoes it."""
    if kind in _registered:
        raise ValueError(f"{kind.__name__} is a tree container already")
    _registered[kind] = _Rules(flatten, lambda _, data, children: unflatten(data, children))


def is_registered(kind: type) -> bool:
    return kind in _registered


def static(**options: Any) -> Any:
    """A dataclass field that belongs to the structure and is no leaf. Takes the options of `dataclasses.field`."""
    return dataclasses.field(metadata={**options.pop("metadata", {}), _STATIC_FIELD: True}, **options)


def flatten(tree: Any, *, sparse: SparseAs = "data") -> tuple[list[Any], Structure]:
    """The leaves, and the structure that `unflatten` needs. `None` is a container with no leaves.

    A sparse matrix gives its "data"; or if "whole", its data, indices and pointers; or it is a "leaf" itself.
    """
    found: list[Any] = []
    return found, _collect(tree, found, sparse, 0)


def _collect(tree: Any, found: list[Any], sparse: SparseAs, level: int) -> Structure:
    rules = _rules(type(tree), sparse)
    if rules is None:
        found.append(tree)
        return _LEAF
    if level == MOST_TREE_LEVELS:
        raise ValueError(
            f"a tree can be nested {MOST_TREE_LEVELS} deep, and this one is deeper or contains itself; keep the links "
            "of a chain in a list, and leave out references that lead back, or make them tg.tree.static fields"
        )
    children, data = rules.split(tree)
    parts = tuple([_collect(child, found, sparse, level + 1) for child in children])
    return Structure(rules.kind or type(tree), data, parts)


def one_level(tree: Any) -> tuple[list[Any], Structure] | None:
    """As `flatten`, with a container's own children for leaves. None for a leaf."""
    if (rules := _rules(type(tree))) is None:
        return None
    parts, data = rules.split(tree)
    children = list(parts)
    return children, Structure(rules.kind or type(tree), data, (_LEAF,) * len(children))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree of this structure with these leaves."""
    items = list(leaves)
    remaining = iter(items)
    try:
        tree = _build(structure, remaining)
    except StopIteration:
        raise ValueError(f"{len(items)} leaves are too few for {structure}") from None
    if list(remaining):
        raise ValueError(f"{len(items)} leaves are too many for {structure}")
    return tree


def _build(structure: Structure, remaining: Iterator[Any]) -> Any:
    if structure.kind is None:
        return next(remaining)
    rules = _rules(structure.kind)
    assert rules is not None
    return rules.join(structure.kind, structure.data, [_build(child, remaining) for child in structure.children])


def leaves(tree: Any) -> list[Any]:
    """The leaves, in the order that `flatten` gives them."""
    return flatten(tree)[0]


def paths(structure: Structure) -> list[str]:
    """How Python would reach each leaf, such as `[0]['w']` or `.bias`."""
    if structure.kind is None:
        return [""]
    steps = [f"[{position}]" for position in range(len(structure.children))]
    if structure.kind in _MAPPINGS:
        steps = [f"[{key!r}]" for key in leaf_order(structure.data[0])]
    elif structure.kind in (Sparse, WholeSparse):
        steps = [".data", ".indices", ".indptr"][: len(steps)]
    elif (rules := _rules(structure.kind)) in (_NAMED_TUPLE, _DATACLASS):
        steps = [f".{name}" for name in (structure.data[0] if rules is _DATACLASS else structure.kind._fields)]  # type: ignore[attr-defined]
    return [step + path for step, child in zip(steps, structure.children, strict=True) for path in paths(child)]


def sparse_parts(structure: Structure) -> list[str | None]:
    """For each leaf of a whole sparse matrix, which of its arrays it is; and None for each other leaf."""
    if structure.kind is WholeSparse:
        return ["data", "indices", "indptr"]
    return [None] if structure.kind is None else [part for child in structure.children for part in sparse_parts(child)]


def flatten_like(structure: Structure, tree: Any) -> list[Any]:
    """The parts of `tree` that stand where `structure` has leaves. Dicts are matched by key."""
    if structure.kind is None:
        return [tree]
    kind = type(tree)
    rules = _rules(kind, "whole" if structure.kind is WholeSparse else "data")
    children: list[Any] | None = None
    if rules is not None and (rules.kind or kind) is structure.kind:
        if structure.kind in _MAPPINGS:
            keys = structure.data[0]
            children = [tree[key] for key in leaf_order(keys)] if set(keys) == set(tree) else None
        else:
            parts, data = rules.split(tree)
            children = list(parts) if rules.agree(data, structure.data) else None
    if children is None or len(children) != len(structure.children):
        raise ValueError(f"trees differ: expected {structure}, got {flatten(tree)[1]}")
    return [
        leaf for inner, child in zip(structure.children, children, strict=True) for leaf in flatten_like(inner, child)
    ]


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to each leaf, along with the matching leaves of `others`."""
    first, structure = flatten(tree)
    return unflatten(structure, builtins.map(function, first, *(flatten_like(structure, other) for other in others)))


def ravel(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """All leaves as one vector, and the function that makes such a vector a tree again."""
    items, structure = flatten(tree)
    parts = [np.ravel(item) for item in items]
    layout = [(np.shape(item), part.dtype) for item, part in zip(items, parts, strict=True)]
    total, is_complex = sum(part.size for part in parts), any(dtype.kind == "c" for _, dtype in layout)

    def unravel(vector: Any) -> Any:
        if np.shape(vector) != (total,):
            raise ValueError(f"expected a vector of shape ({total},), got {np.shape(vector)}")
        pieces, start = [], 0
        for shape, dtype in layout:
            stop = start + math.prod(shape)
            piece = np.reshape(vector[start:stop], shape)
            pieces.append((piece.real if is_complex and dtype.kind != "c" else piece).astype(dtype))
            start = stop
        return unflatten(structure, pieces)

    return (np.concatenate(parts) if parts else np.zeros(0)), unravel
