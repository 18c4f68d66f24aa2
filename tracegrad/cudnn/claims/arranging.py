"""Brings arrays into the shapes and dtypes that cuDNN takes."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import FLOAT32
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import inverse_order, without


def without_bfloat16(x: Expr) -> Expr:
    """Only cuDNN's convolutions are sure to take it."""
    return x.astype(FLOAT32) if x.dtype.name == "bfloat16" else x


def are_adjacent(axes: Sequence[int]) -> bool:
    return bool(axes) and axes[-1] - axes[0] == len(axes) - 1


class Around:
    """Sees arrays like `x` as three axes, of which the middle one joins `axes`. If those are apart, they go last."""

    def __init__(self, x: Expr, axes: Sequence[int]) -> None:
        everything = range(x.ndim)
        self._order = tuple(everything) if are_adjacent(axes) else (*without(everything, axes), *axes)
        start = axes[0] if are_adjacent(axes) else x.ndim - len(axes)
        self._ordered = tuple(x.shape[axis] for axis in self._order)
        parts = self._ordered[:start], self._ordered[start : start + len(axes)], self._ordered[start + len(axes) :]
        self.shape: Shape = tuple(ops.element_count(x.builder, part) for part in parts)

    def joined(self, x: Expr) -> Expr:
        return x.transpose(self._order).reshape(self.shape)

    def restored(self, x: Expr) -> Expr:
        return x.reshape(self._ordered).transpose(inverse_order(self._order))
