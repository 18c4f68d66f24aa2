"""Convolution, and its gradients by the image and by the filters.

All three come from one sum, over n, g, o, c and the positions i and j:

    x[n, g*C + c, i*stride + j*dilation - padding] * w[g*O + o, c, j] * y[n, g*O + o, i]

with `x` zero outside its bounds. Each primitive takes two of `x`, `w` and `y`, and gives the factor of the third. So
each is linear in either operand, and its transposes are the other two. `passes.convolution` has their lowering.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad.ir import Dim, Shape, Type, Value
from tracegrad.ir.dtypes import DType, accumulator
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import Ints, element_count, replaced
from tracegrad.ops.primitive import Instances, Linear, Primitive, bilinear_jvp, require

IMAGE, FILTERS, OUTPUT = range(3)  # x, w and y


class Sliding(NamedTuple):
    """How filters move over an image. Padding after an axis follows from the shapes, and either may be negative."""

    strides: Ints
    dilations: Ints
    padding: Ints  # before each axis
    groups: int = 1
    algos: tuple[str | None, str | None, str | None] = (None, None, None)  # asked for, by the role of the result
    precision: DType | None = None  # of the sums, if it is not the operands' usual one

    def sum_dtype(self, dtype: DType) -> DType:
        """Where there is no arithmetic of the dtype asked for, the next wider one does."""
        return accumulator(dtype if self.precision is None else self.precision)


class Convolution(Primitive):
    """Takes the two other roles in their order. Filters and channels have fixed sizes."""

    role: int

    def by_role(self, operands: Sequence[Any], result: Any) -> list[Any]:
        """`x`, `w` and `y`."""
        return [*operands[: self.role], result, *operands[self.role :]]


def _require_shapes(x: Shape, w: Any, y: Shape, sliding: Sliding) -> None:
    require(len(x) == len(w) == len(y) == len(sliding.strides) + 2, "a convolution's arrays differ in rank")
    require(all(isinstance(dim, int) for dim in w), "filters have a fixed shape")
    fits = x[0] == y[0] and x[1] == w[1] * sliding.groups and y[1] == w[0] and w[0] % sliding.groups == 0
    require(fits, "a convolution's arrays do not line up")


def _taps(x: Ints, w: Ints, y: Ints, sliding: Sliding) -> Iterator[tuple[Any, Any, Any]]:
    """For each position in the filters that meets the image, the indices of what meets."""
    axes = []
    for length, size, count, stride, dilation, before in zip(x[2:], w[2:], y[2:], *sliding[:3], strict=True):
        starts = (tap * dilation - before for tap in range(size))
        spans = ((at, max(-(at // stride), 0), min(-((at - length) // stride), count)) for at in starts)
        axes.append(
            [
                (slice(at + low * stride, at + (high - 1) * stride + 1, stride), tap, slice(low, high))
                for tap, (at, low, high) in enumerate(spans)
                if low < high
            ]
        )
    for meeting in itertools.product(*axes):
        in_x, in_w, in_y = ((..., *indices) for indices in zip(*meeting, strict=True))
        yield in_x, in_w, in_y


def _evaluate(role: int, arrays: list[np.ndarray], sliding: Sliding) -> None:
    """One matrix product for each position in the filters, added to the zeros in `arrays[role]`."""
    x, w, y = arrays
    batch, groups = len(x), sliding.groups
    filters = w.reshape(groups, len(w) // groups, *w.shape[1:])

    def grouped(part: np.ndarray) -> np.ndarray:
        return part.reshape(batch, groups, part.shape[1] // groups, math.prod(part.shape[2:]))

    for in_x, in_w, in_y in _taps(x.shape, w.shape, y.shape, sliding):
        if role == FILTERS:
            filters[in_w] += (grouped(y[in_y]) @ grouped(x[in_x]).swapaxes(2, 3)).sum(0, w.dtype)
        elif role == IMAGE:
            x[in_x] += (filters[in_w].swapaxes(1, 2).copy() @ grouped(y[in_y])).reshape(x[in_x].shape)
        else:
            y[in_y] += (filters[in_w].copy() @ grouped(x[in_x])).reshape(y[in_y].shape)


def _with_instances(x: Expr, axis: int, outside: int) -> Expr:
    """Folds the first axis into another, where it comes after a factor of `outside`."""
    size, *shape = x.shape
    inside = x.builder.dim(lambda n: n // outside, shape[axis]) if outside > 1 else shape[axis]
    split = x.reshape((size, *shape[:axis], outside, inside, *shape[axis + 1 :])).move_axis(0, axis + 1)
    return split.reshape(replaced(shape, axis, element_count(x.builder, (size, shape[axis]))))


def _without_instances(x: Expr, size: Dim, shape: Shape, axis: int, outside: int) -> Expr:
    inside = x.builder.dim(lambda n: n // outside, shape[axis]) if outside > 1 else shape[axis]
    split = x.reshape((*shape[:axis], outside, size, inside, *shape[axis + 1 :]))
    return split.move_axis(axis + 1, 0).reshape((size, *shape))


def _batch(op: Convolution, instances: Instances, operands: Sequence[Expr], sliding: Sliding, shape: Shape) -> Any:
    """The instances join an index of the sum that all batched arrays have, and no other: n, o, c or g."""
    size, groups, batched = instances.size, sliding.groups, op.by_role(instances.batched, True)
    if batched[FILTERS] and (not isinstance(size, int) or size == 0):
        return None
    places: list[Any]  # for x, w and y: the axis, and the factor of it that stays outermost
    if not batched[FILTERS]:
        places = [(0, 1), None, (0, 1)]
    elif not batched[IMAGE]:
        places = [None, (0, groups), (1, groups)]
    elif not batched[OUTPUT]:
        places = [(1, groups), (1, 1), None]
    else:
        assert isinstance(size, int)
        places, sliding = [(1, 1), (0, 1), (1, 1)], sliding._replace(groups=groups * size)
    axis, outside = places.pop(op.role)
    merged = [_with_instances(x, *place) if place else x for x, place in zip(operands, places, strict=True)]
    whole = replaced(shape, axis, element_count(operands[0].builder, (size, shape[axis])))
    if not batched[FILTERS]:  # one name for the size that both have
        merged = [x.reshape((whole[0], *x.shape[1:])) if place else x for x, place in zip(merged, places, strict=True)]
    return _without_instances(op(*merged, sliding=sliding, shape=whole), size, shape, axis, outside)


def _convolution(name: str, role: int) -> Convolution:
    def infer(a: Value, b: Value, sliding: Sliding, shape: Shape) -> Type:
        require(a.dtype == b.dtype, "a convolution's operands differ in dtype")
        x, w, y = op.by_role([a.shape, b.shape], shape)
        _require_shapes(x, w, y, sliding)
        return Type(a.dtype, shape)

    def evaluate(a: np.ndarray, b: np.ndarray, sliding: Sliding, shape: Ints) -> np.ndarray:
        result = np.zeros(shape, sliding.sum_dtype(a.dtype))
        _evaluate(role, op.by_role([x.astype(result.dtype, copy=False) for x in (a, b)], result), sliding)
        return result.astype(a.dtype, copy=False)

    def transpose(ct: Expr, a: Any, b: Any, sliding: Sliding, shape: Shape) -> list[Expr | None]:
        arrays = op.by_role([a, b], ct)
        wanted = next(i for i, x in enumerate(arrays) if isinstance(x, Linear))
        unknown = arrays.pop(wanted)
        cotangent = CONVOLUTIONS[wanted](*arrays, sliding=sliding, shape=unknown.shape)
        return [cotangent if x is unknown else None for x in (a, b)]

    def batch(instances: Instances, *operands: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
        return _batch(op, instances, operands, sliding, shape)

    op = Convolution(name, infer, evaluate, bilinear_jvp(name), transpose, batch=batch)
    op.role = role
    return op


conv_image = _convolution("conv_image", IMAGE)  # (w, y): the transposed convolution
conv_filters = _convolution("conv_filters", FILTERS)  # (x, y)
conv = _convolution("conv", OUTPUT)  # (x, w)
CONVOLUTIONS = (conv_image, conv_filters, conv)
