"""Watches for the SciPy sparse matrices that a function can read without being given them."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tracegrad.runtime.captures import owner_of
from tracegrad.runtime.watches import ITEM, ITSELF, ROOT, Alive, Expected, Reference, Watch
from tracegrad.trace.scipy_sparse import is_scipy_sparse

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.entry import Register, TableWriter
    from tracegrad.trace import Path
    from tracegrad.transforms.jit.watch import Walk


def _arrays(matrix: Any) -> list[Any]:
    if matrix.format in ("csr", "csc", "bsr"):
        return [matrix.data, matrix.indices, matrix.indptr]
    triplets = matrix.tocoo()
    return [triplets.data, *triplets.coords]


def _is_canonical(matrix: Any) -> bool:
    return importlib.import_module("tracegrad.sparse.host").is_canonical(matrix)


class _InPython(Expected):
    def write(self, table: TableWriter, register: Register, registers: Sequence[Register]) -> None:
        table.require_value(register, object(), lambda value: self.holds(value, ()))


class ReadInPlace(_InPython):
    """Its three arrays are hidden inputs. It must still have those, and they must still be safe to index by."""

    def __init__(self, matrix: Any) -> None:
        self.shape, self.arrays = matrix.shape, [(Reference(x), x.dtype, x.shape) for x in _arrays(matrix)]

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        pairs = zip(_arrays(value), self.arrays, strict=True)
        is_same = all(x is was.get() and x.dtype == dtype and x.shape == shape for x, (was, dtype, shape) in pairs)
        return is_same and value.shape == self.shape and _is_canonical(value)


class Unchanged(_InPython):
    """The trace may have kept something that SciPy made from it."""

    def __init__(self, matrix: Any) -> None:
        self.contents = self._contents(matrix)

    @staticmethod
    def _contents(matrix: Any) -> list[Any]:
        return [matrix.shape, *((x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, _arrays(matrix)))]

    def holds(self, value: Any, found: Sequence[Any]) -> bool:
        return self._contents(value) == self.contents


def _memory(matrix: Any) -> int:
    return id(owner_of(getattr(matrix, "data", matrix)))


def sparse_watches(walk: Walk, path: Path, views: Iterable[Any]) -> list[Watch]:
    """For a trace with this `path`, whose hidden inputs are `views`."""
    found = {id(x): (position, x) for position, x in enumerate(walk.found) if is_scipy_sparse(x)}
    known, entered = {_memory(x) for _, x in found.values()}, {_memory(x): x for x in path.matrices}
    strangers = [x for memory, x in entered.items() if memory not in known]
    # A matrix that the walk has not found may have been made from any that it has, and so may a frozen array.
    live = set() if strangers or path.has_frozen_arrays else {id(owner_of(view)) for view in views} & entered.keys()
    watches = []
    for key, (position, x) in found.items():
        is_in_place = _memory(x) in live and key not in walk.computed_from and _is_canonical(x)
        watches.append(Watch(position, ITSELF, None, ReadInPlace(x) if is_in_place else Unchanged(x)))
    for x in filter(_is_canonical, strangers):  # it may also lie where the walk cannot see, and be written to
        watches.append(Watch(-1, ROOT, Reference((x,)), Alive()))
        watches.append(Watch(len(walk.watches) + len(watches) - 1, ITEM, 0, ReadInPlace(x)))
    return watches
