"""The arrays that a function reads without being given them. They are hidden inputs, read afresh on every call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tracegrad.cuda.foreign import as_device_array
from tracegrad.ir.dtypes import canonical
from tracegrad.runtime.watches import Reference

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.entry import TableWriter

# Gives a view of the user's memory.
Capture = Callable[[], Any]


def owner_of(array: Any) -> Any:
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array


def capture(views: Iterable[Any], watched: Collection[Any]) -> list[Capture]:
    """Memory that a `watched` array keeps alive is held weakly: use the captures only while the watches hold."""
    watched_owners = {id(owner_of(value)) for value in watched if issubclass(type(value), np.ndarray)}
    return [
        _capture(x, id(owner_of(x)) in watched_owners) if isinstance(x, np.ndarray) else _on_gpu(x, watched)
        for x in views
    ]


def _on_gpu(array: Any, watched: Iterable[Any]) -> Capture:
    get = Reference(array).get if any(value is array for value in watched) else partial(_held, array, None)
    return lambda: as_device_array(get())


def _capture(view: np.ndarray, is_watched: bool) -> Capture:
    # NumPy refuses to resize an array that is weakly referenced, so the memory stays where it is.
    owner = weakref.ref(owner_of(view))
    offset = view.ctypes.data - owner_of(view).ctypes.data
    shape, dtype, strides = view.shape, view.dtype, view.strides

    def rebuilt() -> np.ndarray:
        return np.ndarray(shape, dtype, owner(), offset, strides)

    if is_watched:
        with suppress(TypeError, ValueError, BufferError):  # not every array can be a buffer
            rebuilt()
            return rebuilt
    return partial(_held, view, owner)


def _held(view: np.ndarray, pin: object) -> np.ndarray:
    return view


def binding(table: TableWriter, capture: Capture) -> Callable[[int], None]:
    view = capture()
    dtype = canonical(view.dtype)
    if view.flags.c_contiguous and view.flags.aligned and view.dtype == dtype:
        table.keep(capture)
        return partial(table.bind_address, address=view.ctypes.data)
    current = table.apply(lambda get: get().astype(dtype, copy=False), table.constant(capture))
    return partial(table.bind_array, source=current)
