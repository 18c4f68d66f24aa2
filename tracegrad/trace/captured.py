"""NumPy arrays that a traced function uses without being given them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import canonical
from tracegrad.ops.index_maps import inverse_order


class CapturedArray:
    """An input until the trace ends. Then it becomes a constant, unless somebody can still write to it."""

    def __init__(self, array: np.ndarray, stand_in: Callable[[Any, Type], Value]) -> None:
        self._array = array
        # Axes go in memory order, so that a captured `w.T` is read in place.
        self._memory_order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        if array.flags.c_contiguous or not self.live().flags.c_contiguous:
            self._memory_order.sort()
        self.order = inverse_order(self._memory_order)
        self.snapshot = np.array(self.live(), canonical(array.dtype), order="C")
        self.value = stand_in(self.snapshot, Type(self.snapshot.dtype, self.snapshot.shape))

    def live(self) -> np.ndarray:
        """A view of the user's memory, which later writes show through."""
        return np.asarray(self._array).transpose(self._memory_order)

    def unchanged(self) -> bool:
        bits = f"u{self.snapshot.itemsize}"
        now = self.live().astype(self.snapshot.dtype, copy=False)
        return np.array_equal(now.view(bits), self.snapshot.view(bits))

    def is_constant(self) -> bool:
        """True of a temporary, and of a buffer that the function itself rewrote after this use."""
        return self._is_private() or not self.unchanged()

    def _is_private(self) -> bool:
        # What a local variable and a call add to a count differs between Python versions, so measure it.
        holder = [object()]
        owner: Any = holder[0]
        held_once = sys.getrefcount(owner)
        owner = self._array
        while type(owner) is np.ndarray and sys.getrefcount(owner) == held_once:
            owner = owner.base
        return owner is None
