"""Writes to device arrays. Where NumPy gives a view they give a copy, so a write to one is passed on, or refused."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tracegrad.cuda import transfers
from tracegrad.cuda.array import DeviceArray, overlap, part_of
from tracegrad.cuda.contents import Contents

_COPIED = "on a GPU this array is a copy, where NumPy has a view, and a write to it could not reach the array that"
_REMEDY = "assign to that array itself, as in x[index] = value, or write to a .copy()"


@dataclass
class Origin:
    """Some contents, of `shape`, were taken from a `base` of `base_shape`: by `index`, unless that is None."""

    base: Callable[[], Contents | None]
    version: int
    base_shape: tuple[int, ...]
    index: tuple[Any, ...] | None
    shape: tuple[int, ...]


def note_view(part: DeviceArray, whole: DeviceArray, index: tuple[Any, ...] | None = None) -> None:
    base = whole.contents
    # Nobody can miss a write to an array that is gone. But one in the middle of a chain must stay, to pass it on.
    held = weakref.ref(base) if base.origin is None and base.partner is None else lambda: base
    part.contents.origin = Origin(held, base.version, whole.shape, index, part.shape)
    part.read_only = whole.read_only


def require_writable(array: DeviceArray) -> None:
    if array.is_scalar:
        raise TypeError("a scalar on a GPU cannot be written to, as NumPy's cannot")
    if array.read_only:
        raise ValueError(f"assignment destination is read-only: it is {array.read_only}")
    contents, problem = array.contents, ""
    while origin := contents.origin:
        if (contents := origin.base()) is None:
            return
        if origin.index is None:
            problem = f"{_COPIED} it came from; {_REMEDY}"
        elif origin.version != contents.version:
            problem = f"{_COPIED} it came from, which has changed since; {_REMEDY}"
    if problem:
        raise ValueError(problem)


def overwrite(array: DeviceArray, new: DeviceArray, start: int = 0) -> None:
    """Replaces the elements from number `start` on."""
    require_writable(array)
    contents, stream = array.contents, array.contents.device.stream
    new = part_of(new, 0, new.shape) if overlap(array, new) else new
    transfers.copy(stream, contents.write_on(stream) + start * array.itemsize, new.contents.read_on(stream), new.nbytes)
    contents.hand_back(stream)
    new.contents.hand_back(stream)
    if (origin := contents.origin) and origin.index is not None and (base := origin.base()):
        DeviceArray(base, array.dtype, origin.base_shape)[origin.index] = DeviceArray(
            contents, array.dtype, origin.shape
        )
        origin.version = base.version
