"""What a value of dtype `HANDLE` is in the interpreter: an immutable sparse map from positions to arrays.

An entry is a vector of int64 words, here and in native code: their number, the rank, each dimension, and then the
elements, as float64 or int64. The entries hang in a binary tree, numbered as in a heap, which new maps share with old.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import FLOAT64, INT64

HEADER = 2  # the words before the dimensions
_ABSENT = np.array([HEADER, 0], INT64)


def make_entry(dims: np.ndarray, elements: np.ndarray) -> np.ndarray:
    header = np.array([HEADER + len(dims) + len(elements), len(dims)], INT64)
    return np.concatenate([header, dims, elements.view(INT64)])


def dims_of(entry: np.ndarray) -> np.ndarray:
    return entry[HEADER : HEADER + entry[1]]


def elements_of(entry: np.ndarray) -> np.ndarray:
    return entry[HEADER + entry[1] :]


class _Node(NamedTuple):
    left: _Node | None
    right: _Node | None
    entry: np.ndarray | None
    entries: int  # here and below


def _node(left: _Node | None, right: _Node | None, entry: np.ndarray | None) -> _Node:
    return _Node(left, right, entry, (entry is not None) + sum(child.entries for child in (left, right) if child))


def _merged(a: _Node | None, b: _Node | None) -> _Node | None:
    if a is None or b is None:
        return a or b
    entry = b.entry if a.entry is None else a.entry
    if a.entry is not None and b.entry is not None:
        entry = make_entry(dims_of(a.entry), elements_of(a.entry).view(FLOAT64) + elements_of(b.entry).view(FLOAT64))
    return _node(_merged(a.left, b.left), _merged(a.right, b.right), entry)


class ArrayMap:
    """Maps add entry by entry, and the empty one is their zero. Only derivatives, of floats, have keys in common."""

    __slots__ = ("_root",)

    def __init__(self, root: _Node | None = None) -> None:
        self._root = root

    @classmethod
    def single(cls, key: int, entry: np.ndarray) -> ArrayMap:
        node, number = _node(None, None, entry), key + 1
        while number > 1:
            node, number = _node(None, node, None) if number & 1 else _node(node, None, None), number >> 1
        return cls(node)

    @classmethod
    def of(cls, entries: Sequence[np.ndarray]) -> ArrayMap:
        """With the keys 0, 1, 2..."""

        def subtree(number: int) -> _Node | None:
            if number > len(entries):
                return None
            return _node(subtree(2 * number), subtree(2 * number + 1), entries[number - 1])

        return cls(subtree(1))

    @classmethod
    def unpacked(cls, words: np.ndarray) -> ArrayMap:
        entries, start = [], 1
        for _ in range(words[0]):
            entries.append(words[start : start + words[start]])
            start += len(entries[-1])
        return cls.of(entries)

    def packed(self) -> np.ndarray:
        """The length, and then the entries: how a map enters and leaves native code."""
        entries = list(self.entries())
        if any(entry is _ABSENT for entry in entries):
            raise UnsupportedError(
                "a pullback that uses lists cannot be compiled apart from its vjp; jit both together"
            )
        return np.concatenate([np.array([self.length], INT64), *entries])

    def sealed(self) -> ListContents:
        return ListContents(self._root)

    def as_array(self) -> np.ndarray:
        return np.array(ArrayMap(self._root))

    @property
    def length(self) -> int:
        return self._root.entries if self._root else 0

    def entry(self, key: int) -> np.ndarray:
        """One of no elements where there is none."""
        node = self._root
        for bit in f"{key + 1:b}"[1:]:
            node = node and (node.right if bit == "1" else node.left)
        return _ABSENT if node is None or node.entry is None else node.entry

    def entries(self) -> Iterator[np.ndarray]:
        return map(self.entry, range(self.length))

    def __add__(self, other: Any) -> ArrayMap:
        return ArrayMap(_merged(self._root, as_map(other)._root))

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"<{self.length} arrays>"


class ListContents(ArrayMap):
    """A map as the leaf of a tree, where users can reach it. To them it is no number."""

    __slots__ = ()

    def __add__(self, other: Any) -> ArrayMap:
        return NotImplemented

    __radd__ = __add__


EMPTY = ArrayMap()


def as_map(element: Any) -> ArrayMap:
    """NumPy pads arrays of objects with the integer 0."""
    return element if isinstance(element, ArrayMap) else EMPTY


def holds_maps(array: np.ndarray) -> bool:
    return array.dtype.kind == "O" and all(isinstance(element, ArrayMap) for element in array.flat)
