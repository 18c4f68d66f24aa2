"""The strides that a view would have in NumPy, if its storage lay in C order."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Node, Shape, Value
from tracegrad.ops.index_maps import without
from tracegrad.trace import Tracer
from tracegrad.trace.storage import steps

Strides = Sequence[int]


class _Sizes(dict[Value, int]):
    """Gives each run-time size a number of its own. What is a view with these is one with any."""

    def __missing__(self, size: Value) -> int:
        return self.setdefault(size, (1 << 64) + 2 * len(self) + 1)

    def of(self, shape: Shape) -> list[int]:
        return [dim if isinstance(dim, int) else self[dim] for dim in shape]


def reshapes_in_place(reshaped: Tracer, dense: bool) -> bool | None:
    """Whether strides can describe the view, with `dense` only a step of 1. None if run-time sizes decide."""
    assert reshaped.storage
    sizes = _Sizes()
    strides: Strides | None = _contiguous(sizes.of(reshaped.storage.first.shape))
    for _, node in steps(reshaped.route):
        strides = None if strides is None else _after(node, strides, sizes)
    shape = reshaped.value.shape
    if 0 in shape or (strides is not None and (not dense or shape == (1,) or strides == [1])):
        return True
    return None if sizes else False


def _contiguous(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _after(node: Node, strides: Strides, sizes: _Sizes) -> Strides | None:
    old, new = sizes.of(node.inputs[0].shape), sizes.of(node.outputs[0].shape)
    if node.op is ops.real or node.op is ops.imag:
        return [2 * stride for stride in strides]
    if node.op is ops.transpose:
        return [strides[axis] for axis in node.params["order"]]
    if node.op is ops.slice:
        return [stride * step for stride, step in zip(strides, node.params["steps"], strict=True)]
    if node.op is ops.broadcast:
        kept = dict(zip(without(range(len(new)), node.params["axes"]), strides, strict=True))
        return [kept.get(axis, 0) for axis in range(len(new))]
    if node.op is ops.gather:
        return None if node.inputs[1].shape else strides[len(old) - len(new) :]
    runs = _runs(old, strides)
    return _contiguous(new) if [stride for _, stride in runs] in ([], [1]) else _split(runs, new)


def _runs(shape: Sequence[int], strides: Strides) -> list[tuple[int, int]]:
    """Neighbouring axes that step as one, each as a length and a stride. The innermost is last."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            runs.append((size * (runs.pop()[0] if runs and runs[-1][1] == size * stride else 1), stride))
    return runs


def _split(runs: list[tuple[int, int]], shape: Sequence[int]) -> Strides | None:
    """Each new axis must lie within one run."""
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size != 1 and runs:
            left, stride = runs.pop()
        if not size or left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return strides[::-1]
