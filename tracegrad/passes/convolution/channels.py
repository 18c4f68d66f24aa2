"""Keeps the channels of a contraction's result innermost in memory, through all the work that follows it.

Shapes do not change. An operation on such a value is done between two transposes, and those of neighbours cancel, so
that an array is turned round only where it leaves the graph or meets an operation that has no rule here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tracegrad import ops
from tracegrad.ir import Op, Shape, Value
from tracegrad.ir.graph import Params
from tracegrad.ops import Builder, Expr
from tracegrad.ops.index_maps import without
from tracegrad.passes.rewrite import Rewriter, Rules

_AXIS_BY_AXIS = (ops.slice, ops.pad, ops.update, ops.concatenate, ops.windows)


class ChannelsLast(Rewriter):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.channels: dict[Value, int] = {}  # the axis that should lie innermost

    def emit(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        results = super().emit(op, inputs, params)
        if op is ops.contract:
            self.channels[results[0]] = len(results[0].shape) - 1
        elif (axis := self._of_operands(inputs)) is not None and (kept := _after(op, inputs, params, axis)) is not None:
            self.channels.setdefault(results[0], kept)
        elif op is ops.transpose and params["order"][:2] == (0, len(params["order"]) - 1):
            self.channels.setdefault(results[0], 1)  # the user's images came channels last
        return results

    def _of_operands(self, inputs: Sequence[Value]) -> int | None:
        return next((self.channels[value] for value in inputs if value in self.channels), None)

    def rewrite(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value] | None:
        if (replaced := super().rewrite(op, inputs, params)) is not None:
            return replaced
        axis = self._of_operands(inputs)
        if axis is None or op in (ops.transpose, ops.broadcast) or (kept := _after(op, inputs, params, axis)) is None:
            return None
        rank = len(inputs[0].shape)
        if axis == rank - 1 and (op is not ops.reshape or kept == len(params["shape"]) - 1):
            return None
        if op is ops.reshape:
            return [_reshaped(Expr(self, inputs[0]), axis, params["shape"], kept).value]
        operands = [Expr(self, value).move_axis(axis, rank - 1) for value in inputs]
        # Windows along the channels make two axes of them.
        last = [kept, kept + 1] if op is ops.windows and params["axis"] == axis else [kept]
        (result,) = self.apply(op, operands, _moved(params, axis, last, rank))
        order = _to_end(range(result.ndim), last)
        return [result.transpose(list(map(order.index, range(result.ndim)))).value]


def is_channels_last(image: Expr) -> bool:
    return isinstance(image.builder, ChannelsLast) and image.builder.channels.get(image.value) == 1


def mark_channels_last(image: Expr) -> Expr:
    assert isinstance(image.builder, ChannelsLast)
    image.builder.channels[image.value] = 1
    return image


@contextmanager
def by_hand(builder: Builder) -> Iterator[None]:
    """For a rule that lays out its own arrays: what it builds stays as it is written."""
    assert isinstance(builder, ChannelsLast)
    known, builder.channels = builder.channels, {}
    yield
    builder.channels = known


def _after(op: Op, inputs: Sequence[Value], params: Params, axis: int) -> int | None:
    """Where an axis of the operands is in the result, if it should stay innermost there."""
    if op is ops.transpose:
        return params["order"].index(axis)
    if op is ops.broadcast:
        return without(range(len(params["shape"])), params["axes"])[axis]
    if op is ops.reshape:
        return None if 0 in params["shape"] else _in_reshape(inputs[0].shape, axis, params["shape"])
    if isinstance(op, ops.Reduction):
        return None if axis in params["axes"] else axis - sum(other < axis for other in params["axes"])
    if op is ops.windows:
        return axis + (params["axis"] < axis)
    return axis if op in _AXIS_BY_AXIS or (isinstance(op, ops.Elementwise) and not op.declared_effect) else None


def _to_end(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return (*without(items, axes), *(items[axis] for axis in axes))


def _moved(params: Params, axis: int, kept: Sequence[int], rank: int) -> Params:
    """For operands with `axis` last, and a result with `kept` last."""
    order, moved = _to_end(range(rank), [axis]), dict(params)
    moved.update({key: _to_end(params[key], kept) for key in ("shape", "starts", "steps") if key in params})
    if "axis" in params:
        moved["axis"] = order.index(params["axis"])
    if "axes" in params:
        moved["axes"] = tuple(map(order.index, params["axes"]))
    return moved


def _symbolic_count(dims: Shape) -> tuple[int, list[int]]:
    """Equal for shapes that are sure to have as many elements."""
    count, sizes = 1, []
    for dim in dims:
        if isinstance(dim, int):
            count *= dim
        else:
            sizes.append(id(dim))
    return count, sorted(sizes)


def _in_reshape(old: Shape, axis: int, new: Shape) -> int | None:
    """The new axis that ends where the old one does, if one's length divides the other's."""
    length, before, after = old[axis], _symbolic_count(old[: axis + 1]), _symbolic_count(old[axis + 1 :])
    for kept, size in enumerate(new):
        if not (isinstance(size, int) and isinstance(length, int) and min(size, length) > 1):
            continue
        if before == _symbolic_count(new[: kept + 1]) or after == _symbolic_count(new[kept + 1 :]):
            return kept if max(size, length) % min(size, length) == 0 else None
    return None


def _reshaped(x: Expr, axis: int, shape: Shape, kept: int) -> Expr:
    old: Any = x.shape[axis]
    new: Any = shape[kept]
    last = x.move_axis(axis, x.ndim - 1)
    # If one axis is longer, its outer factor changes sides with the axes that come after the channels.
    if old > new:
        last = last.reshape((*last.shape[:-1], old // new, new)).move_axis(x.ndim - 1, axis)
    elif old < new:
        last = last.reshape((*shape[:kept], new // old, *shape[kept + 1 :], old)).move_axis(kept, len(shape) - 1)
    return last.reshape(_to_end(shape, [kept])).move_axis(len(shape) - 1, kept)


def with_channels_last(x: Expr) -> Expr:
    """The same images, for work that wants their channels innermost. Their other readers are not affected."""
    assert isinstance(x.builder, ChannelsLast)
    last = x.move_axis(1, x.ndim - 1)
    x.builder.channels[last.value] = x.ndim - 1
    return last.move_axis(x.ndim - 1, 1)
