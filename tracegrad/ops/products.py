"""The batched matrix product, which every dot, matmul and einsum comes down to."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import accumulator
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import element_count
from tracegrad.ops.primitive import Instances, Linear, Primitive, bilinear_jvp, require


def swap_last(x: Expr) -> Expr:
    return x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _infer_dot(a: Value, b: Value) -> Type:
    require(a.dtype == b.dtype and len(a.shape) == len(b.shape) >= 2, "dot needs matrices of one dtype and rank")
    require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], "dot's operands do not line up")
    return Type(a.dtype, (*a.shape[:-1], b.shape[-1]))


def _evaluate_dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    wide = accumulator(a.dtype)
    return np.matmul(a.astype(wide, copy=False), b.astype(wide, copy=False)).astype(a.dtype, copy=False)


def _transpose_dot(ct: Expr, a: Any, b: Any) -> list[Expr | None]:
    return [dot(ct, swap_last(b)), None] if isinstance(a, Linear) else [None, dot(swap_last(a), ct)]


def _by_shared(a: Expr, b: Expr) -> Expr:
    """A batched `a` by a shared `b`, as one product with the rows of all instances."""
    size, *batch, m, k = a.shape
    rows = a.move_axis(0, len(batch)).reshape((*batch, element_count(a.builder, (size, m)), k))
    return dot(rows, b).reshape((*batch, size, m, b.shape[-1])).move_axis(len(batch), 0)


def _batch_dot(instances: Instances, a: Expr, b: Expr) -> Expr:
    if all(instances.batched):
        return dot(a, b)
    return _by_shared(a, b) if instances.batched[0] else swap_last(_by_shared(swap_last(b), swap_last(a)))


# (batch..., m, k) by (batch..., k, n).
dot: Primitive = Primitive(
    "dot", _infer_dot, _evaluate_dot, jvp=bilinear_jvp("dot"), transpose=_transpose_dot, batch=_batch_dot
)


def _infer_contract(a: Value, b: Value, winograd: str | None = None) -> Type:
    (groups, *depth, columns), rows = b.shape, a.shape[1 : len(a.shape) - len(b.shape) + 2]
    require(a.dtype == b.dtype and a.shape == (groups, *rows, *depth), "contract's operands do not line up")
    assert isinstance(groups, int) and isinstance(columns, int)
    return Type(a.dtype, (*rows, groups * columns))


def _evaluate_contract(a: np.ndarray, b: np.ndarray, winograd: str | None = None) -> np.ndarray:
    return np.concatenate([np.tensordot(x, y, b.ndim - 2) for x, y in zip(a, b, strict=True)], axis=-1)


# (groups, *rows, *depth) by (groups, *depth, columns) gives (*rows, groups * columns). Its operands are read where they
# lie, so overlapping windows are never copied out. Only `passes.convolution` makes it, after all transforms.
# With `winograd`, it is the "output" or the "filters" of a 3x3 convolution, which may be computed by that algorithm.
contract = Primitive("contract", _infer_contract, _evaluate_contract)
