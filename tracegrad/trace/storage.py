"""Mutation ends here. An array is a storage and a chain of views; a write gives the storage a new, pure value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tracegrad import ops
from tracegrad.ir import Dim, Node, Shape, Value
from tracegrad.ir.graph import as_dim
from tracegrad.ops import Copy, Expr
from tracegrad.ops.index_maps import inverse_order

if TYPE_CHECKING:
    from tracegrad.trace.trace import Trace

_INDEX_MAPS = (ops.slice, ops.transpose, ops.reshape, ops.broadcast, ops.gather, ops.real, ops.imag)


class Storage:
    """The memory that an array shares with its views. Inner traces keep their own record of what they write to it."""

    __slots__ = ("first", "owner", "read_only", "twin", "value")

    def __init__(self, owner: Trace, value: Value) -> None:
        self.owner, self.first, self.value = owner, value, value
        self.read_only = ""  # what it is, if it cannot be written
        self.twin: Twin | None = None


class Twin(NamedTuple):
    """An array was made as a copy of these `contents` of a `storage`, though the two may be one memory."""

    storage: Storage
    contents: Value
    problem: str  # with a write to either; there is none if this is empty and the storage lies in C order


class View:
    """How an array follows from its `parent`, or from the storage: by the index map of a node of `trace`, if any."""

    __slots__ = ("is_reshaped", "node", "parent", "read_only", "trace")

    def __init__(self, parent: View | None, trace: Trace, node: Node | None) -> None:
        self.parent, self.trace, self.node = parent, trace, node
        self.read_only: str = parent.read_only if parent else ""
        # Whether NumPy's reshape made it, and so whether it is a view at all depends on the storage's layout.
        self.is_reshaped: bool = parent.is_reshaped if parent else False


def extended(view: View | None, trace: Trace, source: Value, result: Value) -> View | None:
    """`view`, followed by the nodes that lead from `source` to `result`."""
    nodes = []
    while result is not source:
        assert result.node and result.node.op in _INDEX_MAPS
        nodes.append(result.node)
        result = result.node.inputs[0]
    for node in reversed(nodes):
        view = View(view, trace, node)
        if node.op is ops.broadcast and any(node.outputs[0].shape[axis] != 1 for axis in node.params["axes"]):
            view.read_only = "a broadcast array"
    return view


def steps(view: View | None) -> list[tuple[Trace, Node]]:
    """From the storage to the view."""
    found = []
    while view:
        found += [(view.trace, view.node)] if view.node else []
        view = view.parent
    return found[::-1]


def replayed(trace: Trace, view: View | None, contents: Expr) -> list[Expr]:
    """The contents, and what each step makes of them, in the innermost `trace`."""
    stages = [contents]
    for owner, node in steps(view):
        copy = Copy(trace, ((value, trace.capture(owner, value)) for value in (*node.inputs[1:], *node.sizes)))
        operands = [stages[-1], *map(copy.expr, node.inputs[1:])]
        stages += trace.apply(node.op, operands, node.params_with(copy))
    return stages


class _Patch(NamedTuple):
    """New elements for a window of an array."""

    new: Expr
    starts: Shape
    steps: tuple[int, ...]

    @classmethod
    def whole(cls, new: Expr) -> _Patch:
        return cls(new, (0,) * new.ndim, (1,) * new.ndim)

    def applied_to(self, old: Expr) -> Expr:
        if self.new.shape == old.shape and all(start == 0 for start in self.starts):
            return self.new
        return ops.update(old, self.new, starts=self.starts, steps=self.steps)


def written(trace: Trace, view: View | None, contents: Expr, new: Expr, unique: bool = False) -> Expr:
    """The contents once `new` is assigned to a view of them. With `unique`, no gather in it reads a place twice.

    The window is carried outwards for as long as it stays one, so that `a[i][j] = x` changes one element of `a`.
    """
    stages, patch = replayed(trace, view, contents), _Patch.whole(new)
    for stage in reversed(stages[1:]):
        patch = _outwards(patch, stage, unique)
    return patch.applied_to(contents)


def _outwards(patch: _Patch, stage: Expr, unique: bool) -> _Patch:
    """From a patch of an index map's result to one of its operand."""
    node, builder = stage.value.node, stage.builder
    assert node
    source, *indices = (Expr(builder, value) for value in node.inputs)
    if node.op is ops.slice:
        windows = list(zip(node.params["starts"], node.params["steps"], patch.starts, patch.steps, strict=True))
        starts = (_moved(builder, first, start, step) for first, step, start, _ in windows)
        return _Patch(patch.new, tuple(starts), tuple(outer * inner for _, outer, _, inner in windows))
    if node.op is ops.real or node.op is ops.imag:
        old = ops.slice(source, starts=patch.starts, steps=patch.steps, shape=patch.new.shape)
        parts = (patch.new, old.imag) if node.op is ops.real else (old.real, patch.new)
        return patch._replace(new=ops.make_complex(*parts))
    if node.op is ops.transpose:
        return _rearranged(patch, inverse_order(node.params["order"]))
    if node.op is ops.gather and not indices[0].ndim:
        placed = _rearranged(patch, [*[None] * len(indices), *range(stage.ndim)])
        return placed._replace(starts=(*(as_dim(index.value) for index in indices), *patch.starts))
    if node.op is ops.gather:
        return _Patch.whole(ops.scatter(source, patch.applied_to(stage), *indices, unique=unique))
    long_axes = [axis for axis, size in enumerate(stage.shape) if size != 1]
    keeps_units = all(own == 1 for own, size in zip(patch.new.shape, stage.shape, strict=True) if size == 1)
    if keeps_units and [stage.shape[axis] for axis in long_axes] == [size for size in source.shape if size != 1]:
        remaining = iter(long_axes)
        return _rearranged(patch, [None if size == 1 else next(remaining) for size in source.shape])
    return _Patch.whole(patch.applied_to(stage).reshape(source.shape))


def _moved(builder: ops.Builder, first: Dim, start: Dim, step: int) -> Dim:
    if start == 0 or (first == 0 and step == 1):
        return first if start == 0 else start
    return builder.dim(lambda a, b: a + b * step, first, start)


def _rearranged(patch: _Patch, axes: Sequence[int | None]) -> _Patch:
    """With these of its axes, in this order. None is a new axis of size 1, and those left out have that size."""

    def picked(items: Sequence[Any], default: int) -> tuple[Any, ...]:
        return tuple(default if axis is None else items[axis] for axis in axes)

    new = patch.new
    if len(axes) == new.ndim and None not in axes:
        new = new.transpose(picked(range(new.ndim), 0))
    return _Patch(new.reshape(picked(patch.new.shape, 1)), picked(patch.starts, 0), picked(patch.steps, 1))
