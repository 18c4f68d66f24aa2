"""Which rows of a batch a rank takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.distributed.replicas import own_to_each_rank, same_on_all_ranks
from tracegrad.distributed.world import rank, size
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Dim
from tracegrad.ops import Expr
from tracegrad.trace import (
    Tracer,
    active_trace,
    as_resident,
    current_trace,
    describe,
    is_dynamic,
    is_value,
    lift,
    user_errors,
    wrap,
)
from tracegrad.trace.tracer import operands
from tracegrad.transforms.bodies import as_rows, require_no_lists, type_name
from tracegrad.transforms.vmap import axes_of_leaves, common_size

AUTOMATIC, KEY = "automatic", "key"  # beside axes and None


def shard(batch: Any, axis: Any = 0) -> Any:
    """This rank's part of each array or range in the tree `batch`, as `np.array_split` would cut it.

    axis: an int; or a tree of ints and None like `batch`, or like its upper levels. Scalars stay whole
    """
    with user_errors():
        require_axes(axis, "axis")
        leaves, structure = tree.flatten(batch, sparse="leaf")
        given = axes_of_leaves(axis, batch, "axis", "the batch", "leaf")
        names = [f"batch{path}" for path in tree.paths(structure)]
        chosen = [i for i, x in enumerate(leaves) if given[i] is not None and _has_rows(operands(x))]
        if not chosen:
            raise ValueError("there is no array to shard; a list is a tree, so convert it with np.asarray")
        axes = {i: _within(given[i], leaves[i], f"axis is {given[i]} for {names[i]}") for i in chosen}
        _require_one_length([(names[i], _shape(leaves[i])[axes[i]]) for i in chosen])
        for i in chosen:
            leaves[i] = _rows(operands(leaves[i]), axes[i], *_bounds(_shape(leaves[i])[axes[i]]))
        return tree.unflatten(structure, leaves)


def require_axes(axes: Any, name: str, words: Sequence[str] = ()) -> None:
    for axis in tree.leaves(axes):
        is_number = isinstance(axis, int | np.integer) and not isinstance(axis, bool)
        if not (is_number or (isinstance(axis, str) and axis in words)):
            raise TypeError(f"{name} must be made of {', '.join(['ints', *map(repr, words)])} and None, not {axis!r}")


def _is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, tree.Sparse) or tree.is_scipy_sparse(type(leaf))


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, range) or _is_sparse(leaf) or (is_dynamic(leaf) and bool(_shape(leaf)))


def _is_key(leaf: Any) -> bool:
    if _is_sparse(leaf) or not is_value(leaf):
        return False
    dtype, shape = describe(leaf)[0]
    return dtype == np.uint64 and shape == (2,)


def _shape(leaf: Any) -> Any:
    if isinstance(leaf, range):
        return (len(leaf),)
    if _is_sparse(leaf):
        return leaf.shape
    return lift(leaf).shape if isinstance(leaf, Tracer) else describe(leaf)[0].shape


def _within(axis: int, leaf: Any, subject: str) -> int:
    ndim = len(_shape(leaf))
    if not -ndim <= axis < ndim:
        raise ValueError(f"{subject}, which has {ndim} axes; None leaves it whole")
    return int(axis) % ndim


def _require_one_length(lengths: Sequence[tuple[str, Dim]]) -> None:
    fixed = [(name, length) for name, length in lengths if isinstance(length, int)]
    for name, length in fixed:
        if length != fixed[0][1]:
            raise ValueError(
                f"the sharded axes differ in size: {fixed[0][0]} has {fixed[0][1]} examples, but {name} has {length}; "
                "give None as the axis of what is no part of the batch"
            )


def _least(first: Any, second: Any) -> Any:
    return ops.minimum(first, second) if isinstance(first, Expr) else min(first, second)


def _greatest(first: Any, second: Any) -> Any:
    return ops.maximum(first, second) if isinstance(first, Expr) else max(first, second)


def _quotient(count: Any) -> Any:
    return ops.floor_divide(count, size()) if isinstance(count, Expr) else count // size()


def _dim(formula: Any, *dims: Dim) -> Any:
    return current_trace().dim(formula, *dims) if active_trace() else formula(*dims)


def _bounds(total: Dim) -> tuple[Dim, Dim]:
    """This rank's first row, and how many it has."""
    return (
        _dim(lambda n: rank() * _quotient(n) + _least(n - size() * _quotient(n), rank()), total),
        _dim(lambda n: _quotient(n + (size() - 1 - rank())), total),
    )


def _rows(leaf: Any, axis: int, start: Any, count: Any) -> Any:
    if isinstance(leaf, Tracer):
        return wrap(ops.slice_axis(lift(leaf), axis, start, count))
    rows = slice(start, start + count)
    whole = leaf if isinstance(leaf, range) or _is_sparse(leaf) else as_resident(leaf)
    return whole[(*[slice(None)] * axis, rows) if axis else rows]


@dataclass
class Shard:
    """A rank's share of one call's batch."""

    count: Dim  # of its examples
    shown: Dim  # to the function: one if there are none, since a mean of nothing is NaN and a maximum raises
    start: Dim = 0
    total: Dim | None = None  # over all ranks, if every rank has the whole batch


def take(leaves: Sequence[Any], axes: Sequence[int], names: Sequence[str], is_own: bool) -> tuple[Shard, list[Any]]:
    """Inside a trace: what the function is given for the leaves of a batch. With `is_own` they are a shard already."""
    require_no_lists(leaves, "data_parallel")
    leaves = [x if _is_sparse(x) else wrap(lift(as_rows(x))) for x in leaves]
    _require_one_length([(name, _shape(x)[axis]) for name, x, axis in zip(names, leaves, axes, strict=True)])
    length, leaves = _with_one_length(leaves, axes, names)
    if size() == 1:
        return Shard(length, length, 0, None if is_own else length), leaves
    mark = own_to_each_rank if is_own else same_on_all_ranks
    leaves = [
        tree.map(lambda x, name=name: wrap(mark(lift(x), name)), leaf) for leaf, name in zip(leaves, names, strict=True)
    ]
    if is_own:
        shown = _dim(lambda n: _greatest(n, 1), length)
        return Shard(length, shown), [_padded(x, axis, shown) for x, axis in zip(leaves, axes, strict=True)]
    start, count = _bounds(length)
    shown = _dim(lambda count, total: _least(_greatest(count, 1), total), count, length)
    first = _dim(lambda start, shown, total: _least(start, total - shown), start, shown, length)
    return Shard(count, shown, start, length), [
        _rows(x, axis, first, shown) for x, axis in zip(leaves, axes, strict=True)
    ]


def _with_one_length(leaves: list[Any], axes: Sequence[int], names: Sequence[str]) -> tuple[Dim, list[Any]]:
    """Run-time sizes that must be equal are checked, and become one."""
    dense = [i for i, leaf in enumerate(leaves) if not _is_sparse(leaf)]
    lengths = [_shape(leaf)[axis] for leaf, axis in zip(leaves, axes, strict=True)]
    if len(set(lengths)) == 1:
        return lengths[0], leaves
    if len(dense) < len(leaves):
        raise UnsupportedError("data_parallel cannot shard a sparse matrix in a batch of run-time size")
    length, arrays = common_size([lift(x).move_axis(axis, 0) for x, axis in zip(leaves, axes, strict=True)], names)
    return length, [wrap(x.move_axis(0, axis)) for x, axis in zip(arrays, axes, strict=True)]


def _padded(leaf: Any, axis: int, length: Dim) -> Any:
    if _is_sparse(leaf) or _shape(leaf)[axis] == length:
        return leaf
    return wrap(ops.pad_axis(lift(leaf), axis, 0, length))


def settled_axes(leaves: Sequence[Any], axes: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """For each leaf of the arguments an axis from 0 on, None or `KEY`."""
    settled = []
    for leaf, axis, name in zip(leaves, axes, names, strict=True):
        if axis == AUTOMATIC:
            axis = KEY if _is_key(leaf) else 0 if _has_rows(leaf) else None
        elif axis == KEY and not (is_value(leaf) and describe(leaf)[0].dtype == np.uint64):
            found = type_name(describe(leaf)[0]) if is_value(leaf) else f"a {type(leaf).__name__}"
            raise TypeError(f"in_axes is 'key' for {name}, which is {found}; make a key with tg.random.key(seed)")
        elif not (is_value(leaf) or _has_rows(leaf)):
            axis = None
        settled.append(axis if axis in (None, KEY) else _within(axis, leaf, f"in_axes is {axis} for {name}"))
    lengths = [_shape(leaf)[axis] for leaf, axis in zip(leaves, settled, strict=True) if axis not in (None, KEY)]
    for given, axis, name in zip(axes, settled, names, strict=True):
        if given == AUTOMATIC and axis == KEY and 2 in lengths:
            raise ValueError(f"{name} could be a key or a batch of two; say which in in_axes, as 'key' or 0")
    return settled
