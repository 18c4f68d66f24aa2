"""An array with some elements changed. These are pure like all the rest; only the memory plan does them in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Shape, Type, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ops import index_maps
from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import equal, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import Ints, as_slices, element_count, without
from tracegrad.ops.indexing import add_at, gather, scatter_add, with_instance_index
from tracegrad.ops.primitive import PRIMITIVES, Instances, Linear, Primitive, batch_first, require


def _jvp_of(name: str) -> Callable[..., Expr]:
    """For an operation that is linear in its first two operands together."""

    def jvp(tangents: Sequence[Expr | None], out: Expr, *operands: Expr, **params: Any) -> Expr:
        both = (x.full_like(0) if t is None else t for t, x in zip(tangents[:2], operands, strict=False))
        return PRIMITIVES[name](*both, *operands[2:], **params)

    return jvp


def _infer_update(base: Value, new: Value, starts: Shape, steps: Ints) -> Type:
    require(index_maps.slice.infer(base, starts, steps, new.shape) == new.type, "an update differs in dtype")
    return base.type


def _evaluate_update(base: np.ndarray, new: np.ndarray, starts: Ints, steps: Ints) -> np.ndarray:
    result = np.array(base)
    result[as_slices(starts, steps, new.shape)] = new
    return result


def _transpose_update(ct: Expr, base: Expr | Linear, new: Expr | Linear, **window: Any) -> list[Expr]:
    taken = index_maps.slice(ct, shape=new.shape, **window)
    return [update(ct, taken.full_like(0), **window), taken]


# (base, new): `base`, with `new` in the window that `slice` would take.
update: Primitive = Primitive(
    "update",
    _infer_update,
    _evaluate_update,
    jvp=_jvp_of("update"),
    transpose=_transpose_update,
    batch=batch_first("update"),
)


def _infer_scatter(base: Value, updates: Value, *indices: Value, unique: bool = False) -> Type:
    require(scatter_add.infer(updates, *indices, shape=base.shape) == base.type, "updates differ in dtype")
    return base.type


def scatter_in_place(base: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    # Flat and contiguous, since NumPy takes other index arrays in the order that they lie in memory.
    flat = np.ascontiguousarray(updates).reshape(indices[0].size, *base.shape[len(indices) :])
    base[tuple(index.flatten() for index in indices)] = flat
    return base


def scatter_onto_in_place(base: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    add_at(base, indices, updates)
    return base


def _is_last_write(indices: Sequence[Expr], whole: Shape) -> Expr:
    builder, shape = indices[0].builder, indices[0].shape
    turn = builder.iota(element_count(builder, shape)).reshape(shape)
    latest = scatter(builder.full(whole[: len(indices)], 0, INT64), turn, *indices, unique=False)
    return equal(gather(latest, *indices), turn)


def _transpose_scatter(ct: Expr, base: Any, updates: Any, *indices: Expr, unique: bool) -> list[Expr | None]:
    taken = gather(ct, *indices)
    if not unique and isinstance(updates, Linear):
        last = _is_last_write(indices, ct.shape)
        taken = select(last.expand(taken.shape, range(last.ndim, taken.ndim)), taken, 0)
    return [scatter(ct, taken.full_like(0), *indices, unique=unique), taken, *[None] * len(indices)]


def _batch_of(name: str) -> Callable[..., Expr]:
    def batch(instances: Instances, *operands: Expr, **params: Any) -> Expr:
        base, updates, *indices = instances.stacked(operands)
        return PRIMITIVES[name](base, updates, *with_instance_index(instances, indices), **params)

    return batch


# (base, updates, *indices): `base`, with each update where `gather` would have read it. Of several for one place, the
# last stays; `unique` promises that there are none such.
scatter: Primitive = Primitive(
    "scatter",
    _infer_scatter,
    lambda base, *operands, unique: scatter_in_place(np.array(base), *operands),
    jvp=_jvp_of("scatter"),
    transpose=_transpose_scatter,
    batch=_batch_of("scatter"),
)
# (base, updates, *indices): `base + scatter_add(updates, *indices)`, touching only the elements that are indexed.
scatter_onto = Primitive(
    "scatter_onto",
    _infer_scatter,
    lambda base, *operands: scatter_onto_in_place(np.array(base), *operands),
    jvp=_jvp_of("scatter_onto"),
    transpose=lambda ct, base, updates, *indices: [ct, gather(ct, *indices), *[None] * len(indices)],
    batch=_batch_of("scatter_onto"),
)
UPDATES = (update, scatter, scatter_onto)


def window_indices(builder: Builder, whole: Shape, window: Shape, starts: Shape, steps: Ints) -> list[Expr]:
    """A window's positions as index arrays: for the axes up to the last that it does not fill in order."""
    rank = 1 + max(axis for axis, size in enumerate(whole) if (starts[axis], steps[axis], window[axis]) != (0, 1, size))
    places = (builder.iota(window[axis]) * steps[axis] + builder.size(starts[axis]) for axis in range(rank))
    return [index.expand(window[:rank], without(range(rank), [axis])) for axis, index in enumerate(places)]
