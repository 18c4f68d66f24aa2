"""Joining arrays along an axis, and cutting them apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import BOOL, canonical
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.lengths import at_least, quotient, total
from tracegrad.numpy.rules.operands import (
    array,
    cast,
    frozen,
    integer,
    is_weak,
    one_axis,
    operand,
    promote,
    require_castable,
)
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import at_least_3d, flat, moveaxis, with_rank, with_unit_axes
from tracegrad.numpy.rules.sizes import plus, window
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import replaced
from tracegrad.trace import Tracer


def _shapes(parts: Iterable[Expr]) -> str:
    return " ".join(str(part.shape) for part in parts)


def joined(parts: Sequence[Expr], axis: int) -> Expr:
    """`ops.join`, less the parts that are empty."""
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return ops.join(parts, axis) if len(parts) > 1 else parts[0]


@implements(np.concatenate, typed=1)
def concatenate(
    arrays: Any, axis: int | None = 0, out: None = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Expr:
    operands = [operand(x) for x in arrays]
    parts = promote(*operands) if dtype is None else [cast(x, canonical(dtype)) for x in operands]
    for x in operands:
        if not is_weak(x):
            require_castable(x.dtype, parts[0].dtype, casting)
    if axis is None:
        return joined([flat(part) for part in parts], 0)
    if parts[0].ndim == 0:
        raise ValueError("zero-dimensional arrays cannot be concatenated; use np.stack")
    axis = one_axis(axis, parts[0].ndim)
    shape = ops.common_shape(*(replaced(part.shape, axis, 0) for part in parts))
    if shape is None or any(part.ndim != len(shape) for part in parts):
        raise ValueError(f"shapes {_shapes(parts)} cannot be concatenated along axis {axis}")
    return joined([part.fitted(replaced(shape, axis, part.shape[axis])) for part in parts], axis)


@implements(np.stack, typed=1)
def stack(arrays: Any, axis: int = 0, out: None = None, *, dtype: Any = None, casting: str = "same_kind") -> Expr:
    parts = [array(x) for x in arrays]
    if parts and ops.common_shape(*(part.shape for part in parts)) is None:
        raise ValueError(f"stacked arrays must have one shape, not {_shapes(parts)}")
    axis = one_axis(axis, parts[0].ndim + 1)
    return concatenate([with_unit_axes(part, [axis]) for part in parts], axis, dtype=dtype, casting=casting)


def _register_stack(function: Callable[..., Any], raised: Callable[[Expr], Expr], axis: int) -> None:
    @implements(function, typed=1)
    def stacked(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Expr:
        parts = [raised(array(x)) for x in tup]
        return concatenate(parts, min(axis, parts[0].ndim - 1), dtype=dtype, casting=casting)


_register_stack(np.vstack, lambda x: with_rank(x, 2), 0)
_register_stack(np.hstack, lambda x: with_rank(x, 1), 1)
_register_stack(np.dstack, at_least_3d, 2)
_register_stack(np.column_stack, lambda x: with_unit_axes(x, range(x.ndim, 2)), 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Expr:
    return concatenate([array(arr), array(values)], axis)


@implements(np.block)
def block(arrays: Any) -> Expr:
    def depths(nest: Any) -> set[int]:
        if isinstance(nest, tuple):
            raise TypeError("np.block takes nested lists, not tuples")
        return {1 + depth for item in nest for depth in depths(item)} if isinstance(nest, list) else {0}

    def assemble(nest: Any, depth: int) -> Expr:
        if depth == 0:
            return array(nest)
        if not nest:
            raise ValueError("np.block cannot take an empty list")
        parts = [assemble(item, depth - 1) for item in nest]
        rank = max(depth, *(part.ndim for part in parts))
        return concatenate([with_rank(part, rank) for part in parts], -depth)

    depth, *others = depths(arrays)
    if others:
        raise ValueError("the lists of np.block differ in depth")
    return assemble(arrays, depth)


def _section_lengths(size: Dim, sections: int) -> list[Dim]:
    """As even as can be, the longer ones first."""
    if sections <= 0:
        raise ValueError(f"the number of sections must be positive, not {sections}")
    return [quotient(plus(size, sections - 1 - i), sections) for i in range(sections)]


def _sections(ary: Any, axis: int, lengths: Sequence[Dim]) -> list[Tracer]:
    starts: Iterable[Dim] = [0, *accumulate(lengths[:-1], total)]
    return [view(ary, ops.slice_axis(array(ary), axis, *part)) for part in zip(starts, lengths, strict=True)]


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    x = array(ary)
    axis = one_axis(axis, x.ndim)
    if not np.iterable(indices_or_sections):
        return _sections(ary, axis, _section_lengths(x.shape[axis], integer(indices_or_sections)))
    cuts = pairwise((None, *frozen(indices_or_sections), None))
    windows = [window(x.shape[axis], slice(start, stop)) for start, stop in cuts]
    return [view(ary, ops.slice_axis(x, axis, part.start, part.length)) for part in windows]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    if np.iterable(indices_or_sections):
        return array_split(ary, indices_or_sections, axis)
    x, sections = array(ary), integer(indices_or_sections)
    axis = one_axis(axis, x.ndim)
    lengths = _section_lengths(x.shape[axis], sections)
    message = f"axis {axis} of shape {x.shape} does not split into {sections} equal parts"
    at_least(lengths[-1], lengths[0], message)
    return _sections(ary, axis, [lengths[-1]] * sections)


def _register_split(function: Callable[..., Any], least_rank: int, axis: int) -> None:
    @implements(function)
    def split_along(ary: Any, indices_or_sections: Any) -> list[Tracer]:
        x = array(ary)
        if x.ndim < least_rank:
            raise ValueError(f"{function.__name__} needs {least_rank} axes or more, not shape {x.shape}")
        return split(ary, indices_or_sections, min(axis, x.ndim - 1))


_register_split(np.vsplit, 2, 0)
_register_split(np.hsplit, 1, 1)
_register_split(np.dsplit, 3, 2)


def unstack(x: Tracer, *, axis: int = 0) -> tuple[Tracer, ...]:
    return tuple(moveaxis(x, axis, 0))


if hasattr(np, "unstack"):  # since NumPy 2.1
    implements(np.unstack)(unstack)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x, n = array(a), integer(n)
    if n == 0:
        return a
    if n < 0 or x.ndim == 0:
        raise ValueError(f"there is no difference of order {n} for shape {x.shape}")
    axis = one_axis(axis, x.ndim)
    parts = [array(part) for part in (prepend, x, append) if part is not None]
    x = concatenate([part if part.ndim else part.broadcast_to(replaced(x.shape, axis, 1)) for part in parts], axis)
    size = x.shape[axis]
    for _ in range(min(n, size) if isinstance(size, int) else n):
        length = ops.span(x.builder, 1, x.shape[axis])
        later, earlier = (ops.slice_axis(x, axis, start, length) for start in (1, 0))
        x = apply(np.not_equal if x.dtype == BOOL else np.subtract, later, earlier)
    return x
