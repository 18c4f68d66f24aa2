"""Gather and its transpose. Index arrays are int64, of one shape, and known to be in range; see `ops.check`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad.ir import Dim, Shape, Type, Value
from tracegrad.ir.dtypes import INT64, DType, accumulator
from tracegrad.ops.builder import Builder
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import without
from tracegrad.ops.primitive import Instances, Primitive, linear_jvp, require


def positions(builder: Builder, shape: Shape, axis: int, dtype: DType = INT64) -> Expr:
    """Each element's index along `axis`."""
    return builder.iota(shape[axis]).astype(dtype).expand(shape, without(range(len(shape)), [axis]))


def narrowest_index(length: Dim) -> DType:
    """For comparing positions along an axis: a vector holds twice as many of 32 bits."""
    return np.dtype(np.int32) if isinstance(length, int) and length < 2**31 else INT64


def _picked_shape(whole: Shape, indices: Sequence[Value]) -> Shape:
    require(0 < len(indices) <= len(whole), "there must be an axis for each index array")
    require(all(index.type == Type(INT64, indices[0].shape) for index in indices), "index arrays differ in type")
    return indices[0].shape + whole[len(indices) :]


def _infer_scatter_add(updates: Value, *indices: Value, shape: Shape) -> Type:
    require(updates.shape == _picked_shape(shape, indices), "updates do not match their indices")
    return Type(updates.dtype, shape)


def add_at(total: np.ndarray, indices: tuple[np.ndarray, ...], updates: np.ndarray) -> None:
    """As `np.add.at`, which crashes beyond 32 axes."""
    if max(total.ndim, updates.ndim) <= 32:
        np.add.at(total, indices, updates)
        return
    places, flat = np.arange(total.size).reshape(total.shape)[indices], total.flatten()
    np.add.at(flat, places.ravel(), np.broadcast_to(updates, places.shape).ravel())
    total[...] = flat.reshape(total.shape)


def _evaluate_scatter_add(updates: np.ndarray, *indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    total = np.zeros(shape, accumulator(updates.dtype))
    add_at(total, indices, updates.astype(total.dtype, copy=False))
    return total.astype(updates.dtype, copy=False)


def with_instance_index(instances: Instances, indices: Sequence[Expr]) -> list[Expr]:
    """Batched index arrays, led by one that picks each instance's own part of a batched array."""
    return [positions(indices[0].builder, (instances.size, *indices[0].shape[1:]), 0), *indices]


def _batch_gather(instances: Instances, x: Expr, *indices: Expr) -> Expr:
    stacked = instances.stacked([x, *indices])[1:]
    return gather(x, *(with_instance_index(instances, stacked) if instances.batched[0] else stacked))


def _batch_scatter_add(instances: Instances, *operands: Expr, shape: Shape) -> Expr:
    updates, *indices = instances.stacked(operands)
    return scatter_add(updates, *with_instance_index(instances, indices), shape=(instances.size, *shape))


# x[i, j, ...]: the index arrays address the leading axes.
gather: Primitive = Primitive(
    "gather",
    lambda x, *indices: Type(x.dtype, _picked_shape(x.shape, indices)),
    lambda x, *indices: x[indices],
    jvp=linear_jvp("gather"),
    batch=_batch_gather,
    transpose=lambda ct, x, *indices: [scatter_add(ct, *indices, shape=x.shape), *[None] * len(indices)],
)
# Zeros of `shape`, with each update added where `gather` would have read it.
scatter_add: Primitive = Primitive(
    "scatter_add",
    _infer_scatter_add,
    _evaluate_scatter_add,
    jvp=linear_jvp("scatter_add"),
    batch=_batch_scatter_add,
    transpose=lambda ct, updates, *indices, shape: [gather(ct, *indices), *[None] * len(indices)],
)
