"""Norms of vectors and matrices. Each has gradient 0 at 0."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import accumulator, is_complex, real_dtype
from tracegrad.numpy.rules.formulas import flat_at_zero, squared_size
from tracegrad.numpy.rules.operands import Ints, array, cast, dtype_given_by, some_axes, truth
from tracegrad.numpy.rules.reductions import kept, reduce
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.spectra import singular_values
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr


def _vector_norm(x: Expr, order: Any, axes: Ints) -> Expr:
    if isinstance(order, str):
        raise ValueError(f"invalid norm order {order!r} for vectors")
    if order == np.inf:
        return reduce(np.maximum, abs(x), axes, initial=0)
    if order == -np.inf:
        return reduce(np.minimum, abs(x), axes)
    if order == 0:
        return reduce(np.add, truth(x), axes, real_dtype(x.dtype))
    if order == 1:
        return reduce(np.add, abs(x), axes)
    if order == 2:
        return flat_at_zero(ops.sqrt, reduce(np.add, squared_size(x), axes))
    exponent = cast(order, real_dtype(x.dtype))
    if order < 0:  # one zero makes the norm zero
        has_zero = reduce(np.logical_or, ops.equal(x, 0), axes)
        total = reduce(np.add, apply(np.power, ops.select(ops.equal(x, 0), 1, abs(x)), exponent), axes)
        return ops.select(has_zero & ~ops.isnan(total), 0, ops.power(total, 1 / exponent))
    total = reduce(np.add, flat_at_zero(lambda size: apply(np.power, size, exponent), abs(x)), axes)
    return flat_at_zero(lambda positive: ops.power(positive, 1 / exponent), total)


def _matrix_norm(x: Expr, order: Any, axes: Ints) -> Expr:
    if order in ("fro", "f"):
        return _vector_norm(x, 2, axes)
    if order in (2, -2, "nuc"):
        s = singular_values(x.transpose([*(axis for axis in range(x.ndim) if axis not in axes), *axes]))
        return _vector_norm(s, 1 if order == "nuc" else order * np.inf, (s.ndim - 1,))
    if order not in (1, -1, np.inf, -np.inf):
        raise ValueError(f"invalid norm order {order!r} for matrices")
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    return _vector_norm(_vector_norm(x, 1, (summed,)), order * np.inf, (compared - (compared > summed),))


def _norm(formula: Callable[[Expr, Any, Ints], Expr], x: Expr, order: Any, axes: Ints, keepdims: bool) -> Expr:
    dtype = dtype_given_by(np.linalg.norm, x.dtype)
    wide = x if is_complex(x.dtype) else x.astype(accumulator(dtype))
    return kept(formula(wide, order, axes).astype(dtype), axes, keepdims)


@implements(np.linalg.norm, typed=1)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Expr:
    x = array(x)
    axes = some_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError(f"a norm is taken over one axis or two, not over axes {axes} of shape {x.shape}")
    if ord is None:
        return _norm(_vector_norm, x, 2, axes, keepdims)
    return _norm(_vector_norm if len(axes) == 1 else _matrix_norm, x, ord, axes, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Expr:
    x = array(x)
    return _norm(_vector_norm, x, ord, some_axes(axis, x.ndim), keepdims)


implements(np.linalg.matrix_norm)(lambda x, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))
