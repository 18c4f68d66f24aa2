"""Kronecker and cross products."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.numpy.rules.joining import stack
from tracegrad.numpy.rules.operands import array, one_axis, promote
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.sizes import product
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.trace import Form


@implements(np.kron)
def kron(a: Any, b: Any) -> Expr:
    a, b = array(a), array(b)
    rank = max(a.ndim, b.ndim)
    blocks, within = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    a = a.reshape(dim for size in blocks for dim in (size, 1))
    b = b.reshape(dim for size in within for dim in (1, size))
    return apply(np.multiply, a, b).reshape(map(product, zip(blocks, within, strict=True)))


def _components(x: Expr, axis: int) -> list[Expr]:
    """A run-time size is taken to be 3."""
    x = x.move_axis(one_axis(axis, x.ndim), 0)
    count = x.shape[0] if isinstance(x.shape[0], int) else 3
    if count not in (2, 3):
        raise ValueError(f"a cross product needs vectors of 3 elements, not of {count}")
    x = x.fitted((count, *x.shape[1:]))
    return [ops.slice_axis(x, 0, i, 1).reshape(x.shape[1:]) for i in range(count)]


@implements(np.cross, form=Form.ARRAY)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Expr:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = map(_components, promote(array(a), array(b)), (axisa, axisb))
    np.cross(np.ones(len(u)), np.ones(len(v)))  # for what this version of NumPy says to vectors of 2 elements

    def minor(i: int, j: int) -> Expr:
        """A missing third element is an exact zero, even against infinity."""
        if j >= len(v) or i >= len(u):
            return apply(np.negative, u[j] * v[i])
        return u[i] * v[j] if j >= len(u) or i >= len(v) else apply(np.subtract, u[i] * v[j], u[j] * v[i])

    if len(u) == len(v) == 2:
        return minor(0, 1)
    result = stack([minor(1, 2), minor(2, 0), minor(0, 1)])
    return result.move_axis(0, one_axis(axisc, result.ndim))


@implements(np.linalg.cross)
def _cross_in_space(x1: Any, x2: Any, *, axis: int = -1) -> Expr:
    if any(len(_components(array(x), axis)) != 3 for x in (x1, x2)):
        raise ValueError("np.linalg.cross needs vectors of 3 elements")
    return cross(x1, x2, axis=axis)
