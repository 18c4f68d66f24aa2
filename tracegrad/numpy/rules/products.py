"""Dot, matrix, inner and outer products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import canonical
from tracegrad.numpy.rules.contraction import Factor, contract
from tracegrad.numpy.rules.operands import array, dtype_given_by, integer, one_axis, some_axes
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat, moved
from tracegrad.numpy.rules.ufuncs import apply, loop_dtypes
from tracegrad.ops import Expr
from tracegrad.trace import Form


def _misaligned(name: str, a: Expr, b: Expr) -> ValueError:
    return ValueError(f"{name}: shapes {a.shape} and {b.shape} are not aligned")


def _stacked_product(ufunc: np.ufunc, a: Expr, b: Expr, a_core: str, b_core: str, dtype: Any, casting: str) -> Expr:
    """The last axes have the core labels, and "k" is summed over. The axes before them broadcast."""
    operands = ((a, a_core), (b, b_core))
    if a.ndim < len(a_core) or b.ndim < len(b_core):
        raise ValueError(f"{ufunc.__name__}: shapes {a.shape} and {b.shape} do not have enough axes")
    dtype = loop_dtypes(ufunc, (a.dtype, b.dtype), None if dtype is None else canonical(dtype), casting)[0]
    left, right = (Factor(x.astype(dtype), [*range(len(core) - x.ndim, 0), *core]) for x, core in operands)
    sizes = left.sizes
    for label, size in right.sizes.items():
        known = sizes.setdefault(label, size)
        stretches = label != "k" and (a.builder.stretches(known, size) or a.builder.stretches(size, known))
        common = a.builder.broadcast_shapes((known,), (size,)) if stretches else ops.common_shape((known,), (size,))
        if common is None:
            raise _misaligned(ufunc.__name__, a, b)
        (sizes[label],) = common
    result = [*sorted(label for label in sizes if isinstance(label, int)), *(a_core + b_core).replace("k", "")]
    return contract(left.without_broadcast_axes(sizes), right.without_broadcast_axes(sizes), result).ordered(result)


@implements(np.matmul, np.linalg.matmul, typed=2)
def matmul(x1: Any, x2: Any, *, dtype: Any = None, casting: str = "same_kind") -> Expr:
    a, b = array(x1), array(x2)
    return _stacked_product(np.matmul, a, b, "mk" if a.ndim > 1 else "k", "kn" if b.ndim > 1 else "k", dtype, casting)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: int = -1, dtype: Any = None, casting: str = "same_kind") -> Expr:
    a, b = (moved(x, [one_axis(axis, x.ndim)], [x.ndim - 1]) for x in (array(x1), array(x2)))
    return _stacked_product(np.vecdot, a.conj(), b, "k", "k", dtype, casting)


def _register_matrix_and_vector(ufunc: np.ufunc, a_core: str, b_core: str) -> None:
    @implements(ufunc)
    def multiply(x1: Any, x2: Any, *, dtype: Any = None, casting: str = "same_kind") -> Expr:
        a = array(x1).conj() if a_core == "k" else array(x1)
        return _stacked_product(ufunc, a, array(x2), a_core, b_core, dtype, casting)


if hasattr(np, "matvec"):  # since NumPy 2.2
    _register_matrix_and_vector(np.matvec, "mk", "k")
    _register_matrix_and_vector(np.vecmat, "k", "kn")


def _paired_product(name: str, a: Expr, b: Expr, a_axes: Sequence[int], b_axes: Sequence[int]) -> Expr:
    """Sums over pairs of axes. The result has the other axes of `a`, then those of `b`."""
    summed = ops.common_shape(tuple(a.shape[axis] for axis in a_axes), tuple(b.shape[axis] for axis in b_axes))
    if summed is None:
        raise _misaligned(name, a, b)
    a, b = (
        x.fitted(tuple(summed[axes.index(axis)] if axis in axes else size for axis, size in enumerate(x.shape)))
        for x, axes in ((a, a_axes), (b, b_axes))
    )
    dtype = dtype_given_by(np.dot, a.dtype, b.dtype)
    partners = dict(zip(b_axes, a_axes, strict=True))
    left = Factor(a.astype(dtype), range(a.ndim))
    right = Factor(b.astype(dtype), [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)])
    result = [label for label in (*left.labels, *right.labels) if label not in a_axes]
    return contract(left, right, result).ordered(result)


@implements(np.dot, method="dot", typed=2)
def dot(a: Any, b: Any, out: None = None) -> Expr:
    a, b = array(a), array(b)
    axes = ([a.ndim - 1], [max(b.ndim - 2, 0)]) if a.ndim and b.ndim else ([], [])
    return _paired_product("dot", a, b, *axes)


@implements(np.inner)
def inner(a: Any, b: Any) -> Expr:
    a, b = array(a), array(b)
    axes = ([a.ndim - 1], [b.ndim - 1]) if a.ndim and b.ndim else ([], [])
    return _paired_product("inner", a, b, *axes)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Expr:
    return _paired_product("vdot", flat(array(a)).conj(), flat(array(b)), [0], [0])


@implements(np.tensordot, np.linalg.tensordot, form=Form.ARRAY)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Expr:
    a, b = array(a), array(b)
    a_axes, b_axes = axes if np.iterable(axes) else (range(-integer(axes), 0), range(integer(axes)))
    return _paired_product("tensordot", a, b, some_axes(a_axes, a.ndim), some_axes(b_axes, b.ndim))


@implements(np.outer, typed=2)
def outer(a: Any, b: Any, out: None = None) -> Expr:
    column = flat(array(a))
    return apply(np.multiply, column.reshape((*column.shape, 1)), flat(array(b)))
