"""NumPy arrays that a traced function uses without being given them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import as_bits, canonical
from tracegrad.ops.index_maps import inverse_order

_SMALL = 1 << 15  # bytes, which are compared sooner than NumPy can start


class CapturedArray:
    """An input until the trace ends. Then it becomes a constant, unless somebody can still write to it."""

    def __init__(self, array: np.ndarray, stand_in: Callable[[Any, Type], Value]) -> None:
        self._array = array
        # Axes go in memory order, so that a captured `w.T` is read in place.
        self._memory_order = self.order = list(range(array.ndim))
        if not array.flags.c_contiguous:
            by_stride = sorted(self.order, key=lambda axis: -array.strides[axis])
            if np.asarray(array).transpose(by_stride).flags.c_contiguous:
                self._memory_order, self.order = by_stride, inverse_order(by_stride)
        self.snapshot = np.array(self.live(), canonical(array.dtype), order="C")
        self.value = stand_in(self.snapshot, Type(self.snapshot.dtype, self.snapshot.shape))

    def live(self) -> np.ndarray:
        """A view of the user's memory, which later writes show through."""
        return np.asarray(self._array).transpose(self._memory_order)

    def unchanged(self) -> bool:
        now = self.live().astype(self.snapshot.dtype, copy=False)
        if now.nbytes <= _SMALL:
            return now.shape == self.snapshot.shape and now.tobytes() == self.snapshot.tobytes()
        return np.array_equal(as_bits(now), as_bits(self.snapshot))

    def is_private(self) -> bool:
        """Whether nothing else refers to its memory."""
        # What a local variable and a call add to a count differs between Python versions, so measure it.
        holder = [object()]
        owner: Any = holder[0]
        held_once = sys.getrefcount(owner)
        owner = self._array
        while type(owner) is np.ndarray and sys.getrefcount(owner) == held_once:
            owner = owner.base
        return owner is None
