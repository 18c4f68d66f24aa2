"""State that outlives a call. A trace records its reads as inputs and its writes as outputs."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tracegrad.ir import Dim
from tracegrad.locks import new_lock

# The cells that are read and written in place of others, in this context.
substitutes: ContextVar[Mapping[Cell, Cell] | None] = ContextVar("substitutes", default=None)
next_serial = itertools.count().__next__
_RLock: Any = type(threading.RLock())


class Cell:
    """Holds one array. Inside a trace, `lift` reads it and `assign` writes it; its type stays the same there.

    Whoever has got its `array` has a snapshot: compiled code overwrites `contents` only while it holds `lock`, and
    only if nothing but the cell refers to them.
    """

    is_array = True  # in a tree it stands for its contents; otherwise it is a static leaf, like any other object

    def __init__(self, array: np.ndarray) -> None:
        self.contents = array
        self.lock = new_lock()
        self.serial = next_serial()

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            return {name: value for name, value in vars(self).items() if name not in ("lock", "serial")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Cell.__init__(self, self.contents)

    @property
    def array(self) -> np.ndarray:
        with self.lock:
            return _in_effect(self).contents

    @array.setter
    def array(self, array: np.ndarray) -> None:
        with self.lock:
            _in_effect(self).contents = array

    def as_operand(self) -> Any:
        """What a NumPy function is given in the cell's place."""
        return self

    def kept(self, array: Any) -> Any:
        """New contents, on the device where the cell keeps them. By default that is wherever they were computed."""
        return array

    def fork(self, count: Dim) -> Any:
        """For `vmap`: separate contents for `count` instances, as one tracer; or None if they all share the cell.

        What the instances write to a forked cell is dropped, so this is also where the cell moves on.
        """
        return None


def _in_effect(cell: Cell) -> Cell:
    return (substitutes.get() or {}).get(cell, cell)


def locks_of(cells: Iterable[Cell]) -> list[threading.RLock]:
    """In the order that everybody takes them in, which rules out deadlock."""
    return [cell.lock for cell in sorted(set(cells), key=lambda cell: cell.serial)]


@contextmanager
def locked(cells: Iterable[Cell]) -> Iterator[None]:
    """Both loops run in C, where Ctrl-C cannot come between taking a lock and noting it, or between two releases."""
    held: list[threading.RLock] = []
    releases = map(_RLock.release, held)
    try:
        held.extend(filter(_RLock.acquire, locks_of(cells)))
        yield
    finally:
        list(releases)


def store(arrays: Mapping[Cell, np.ndarray]) -> None:
    """Writes all the cells or none: the loop runs in C, where Ctrl-C cannot come between two of them."""
    with locked(arrays):
        list(map(setattr, [_in_effect(cell) for cell in arrays], itertools.repeat("contents"), arrays.values()))
