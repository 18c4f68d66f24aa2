"""Kronecker and cross products, and chains of matrix products."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.numpy.rules.einsum import einsum
from tracegrad.numpy.rules.joining import stack
from tracegrad.numpy.rules.operands import array, fixed_size, integer, one_axis, positions, promote
from tracegrad.numpy.rules.products import dot, matmul, outer
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.sizes import product
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.trace import Form, wrap


@implements(np.kron)
def kron(a: Any, b: Any) -> Expr:
    a, b = array(a), array(b)
    rank = max(a.ndim, b.ndim)
    blocks, within = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    a = a.reshape(dim for size in blocks for dim in (size, 1))
    b = b.reshape(dim for size in within for dim in (1, size))
    return apply(np.multiply, a, b).reshape(map(product, zip(blocks, within, strict=True)))


def _components(x: Expr, axis: int) -> list[Expr]:
    x = x.move_axis(one_axis(axis, x.ndim), 0)
    count = fixed_size(x, 0)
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


@implements(np.linalg.outer)
def _outer_of_vectors(x1: Any, x2: Any) -> Expr:
    a, b = array(x1), array(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"np.linalg.outer needs two vectors, not shapes {a.shape} and {b.shape}")
    return outer(a, b)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Expr:
    """`einsum` picks the order."""
    chain = [array(x) for x in arrays]
    if len(chain) < 2:
        raise ValueError("np.linalg.multi_dot needs two arrays or more")
    if len(chain) == 2:
        return dot(chain[0], chain[1])
    labels = [[i, i + 1] for i in range(len(chain))]
    labels[0], labels[-1] = labels[0][2 - chain[0].ndim :], labels[-1][: chain[-1].ndim]
    if any(x.ndim != len(own) or x.ndim == 0 for x, own in zip(chain, labels, strict=True)):
        raise np.linalg.LinAlgError("np.linalg.multi_dot needs matrices, with vectors only at the ends")
    for left, right in pairwise(chain):  # einsum would stretch an axis of size 1
        if ops.common_shape(left.shape[-1:], right.shape[:1]) is None:
            raise ValueError(f"multi_dot: shapes {left.shape} and {right.shape} are not aligned")
    return einsum(*(item for pair in zip(chain, labels, strict=True) for item in pair))


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    x, n = array(a), integer(n)
    side = ops.common_shape(x.shape[-2:-1], x.shape[-1:]) if x.ndim > 1 else None
    if side is None:
        raise np.linalg.LinAlgError(f"np.linalg.matrix_power needs square matrices, not shape {x.shape}")
    x = x.fitted(x.shape[:-2] + side * 2)
    if n == 0:
        return ops.equal(positions(x.shape, x.ndim - 2), positions(x.shape, x.ndim - 1)).astype(x.dtype)
    result = base = x if n > 0 else array(np.linalg.inv(wrap(x)))
    for bit in f"{abs(n):b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, base) if bit == "1" else result
    return a if n == 1 else result
