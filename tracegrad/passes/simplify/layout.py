"""Rewrites of index maps: chains collapse, and work moves inside a broadcast, where there is less of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracegrad import ops
from tracegrad.ir import Op, Shape
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import Ints, without
from tracegrad.passes.rewrite import Rule, Rules

RULES = Rules()


def _kept_axes(x: Expr) -> tuple[int, ...]:
    """The axes of a broadcast that its operand has too."""
    return without(range(x.ndim), x.params["axes"])


@RULES.on(ops.reshape)
def reshape_once(x: Expr, shape: Shape) -> Expr | None:
    if source := x.made_by(ops.reshape):
        return source[0].reshape(shape)
    return x if x.shape == shape else None


@RULES.on(ops.transpose)
def transpose_once(x: Expr, order: Ints) -> Expr | None:
    source = x.made_by(ops.transpose)
    return source[0].transpose(x.params["order"][axis] for axis in order) if source else None


@RULES.on(ops.transpose)
def transpose_unit_axes(x: Expr, order: Ints) -> Expr | None:
    moved = [axis for axis in order if x.shape[axis] != 1]
    return x.reshape(x.shape[axis] for axis in order) if moved == sorted(moved) else None


@RULES.on(ops.transpose)
def transpose_before_broadcast(x: Expr, order: Ints) -> Expr | None:
    if not (source := x.made_by(ops.broadcast)):
        return None
    kept = _kept_axes(x)
    inner = source[0].transpose(kept.index(axis) for axis in order if axis in kept)
    return inner.expand(tuple(x.shape[axis] for axis in order), (i for i, axis in enumerate(order) if axis not in kept))


@RULES.on(ops.broadcast)
def broadcast_once(x: Expr, shape: Shape, axes: Ints) -> Expr | None:
    if not (source := x.made_by(ops.broadcast)):
        return None
    places = without(range(len(shape)), axes)
    return source[0].expand(shape, sorted([*axes, *(places[axis] for axis in x.params["axes"])]))


@RULES.on(ops.broadcast)
def broadcast_unit_axes(x: Expr, shape: Shape, axes: Ints) -> Expr | None:
    return x.reshape(shape) if all(shape[axis] == 1 for axis in axes) else None


@RULES.on(ops.reshape)
def reshape_repeated_scalar(x: Expr, shape: Shape) -> Expr | None:
    source = x.made_by(ops.broadcast)
    return source[0].broadcast_to(shape) if source and source[0].ndim == 0 else None


@RULES.on(ops.slice, ops.pad)
def whole_window(x: Expr, starts: Shape, steps: Ints, shape: Shape) -> Expr | None:
    return x if shape == x.shape and all(start == 0 for start in starts) else None


@RULES.on(ops.update)
def update_all_or_nothing(base: Expr, new: Expr, starts: Shape, steps: Ints) -> Expr | None:
    if 0 in new.shape:
        return base
    return whole_window(new, starts, steps, base.shape)


@RULES.on(ops.concatenate)
def concatenate_one(*parts: Expr, axis: int, shape: Shape) -> Expr | None:
    return parts[0] if len(parts) == 1 and parts[0].shape == shape else None


def _elementwise_before_broadcast(op: Op) -> Rule:
    def elementwise_before_broadcast(*operands: Expr, **params: Any) -> Expr | None:
        for x in operands:
            if x.value.node and x.value.node.op is not ops.broadcast:
                return None
        repeated = [x for x in operands if x.uniform is None] or [x for x in operands if x.value.node]
        if not repeated or not all(x.made_by(ops.broadcast) for x in repeated):
            return None
        shape = operands[0].shape
        axes = [axis for axis in range(len(shape)) if all(axis in x.params["axes"] for x in repeated)]
        if not axes:
            return None
        smaller = [_without_axes(x, axes) for x in operands]
        return operands[0].builder.apply(op, smaller, params)[0].expand(shape, axes)

    return elementwise_before_broadcast


def _reduction_before_broadcast(op: Op) -> Rule:
    def reduction_before_broadcast(x: Expr, axes: Ints) -> Expr | None:
        repeated = [axis for axis in x.params["axes"] if axis not in axes] if x.made_by(ops.broadcast) else []
        if not repeated:
            return None
        inner, outer = without(range(x.ndim), repeated), without(range(x.ndim), axes)
        (reduced,) = x.builder.apply(op, [_without_axes(x, repeated)], {"axes": tuple(map(inner.index, axes))})
        return reduced.expand(without(x.shape, axes), map(outer.index, repeated))

    return reduction_before_broadcast


def _without_axes(x: Expr, axes: Sequence[int]) -> Expr:
    """A broadcast or a uniform value, less some of the axes that it repeats along."""
    shape = without(x.shape, axes)
    if x.uniform is not None:
        return x.builder.full(shape, x.uniform, x.dtype)
    source = x.made_by(ops.broadcast)
    assert source
    remaining = without(range(x.ndim), axes)
    return source[0].expand(shape, (i for i, axis in enumerate(remaining) if axis in x.params["axes"]))


for _op in ops.PRIMITIVES.values():
    if isinstance(_op, ops.Elementwise) and not _op.declared_effect:
        RULES.on(_op)(_elementwise_before_broadcast(_op))
    elif isinstance(_op, ops.Reduction):
        RULES.on(_op)(_reduction_before_broadcast(_op))
