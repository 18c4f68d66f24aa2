"""One element of a value, as a scalar expression. Index maps leave no trace but in the addresses of loads."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Constant, Dim, Graph, Node, Type, Value
from tracegrad.ir.dtypes import INT64, is_complex, real_dtype
from tracegrad.ir.graph import as_dim
from tracegrad.loops import index as ix
from tracegrad.loops.decays import apply_with_decays
from tracegrad.loops.index import Integer
from tracegrad.loops.scalars import Apply, Buffer, Literal, Position, Scalar, Scalars, index_operands
from tracegrad.ops.index_maps import inverse_order, replaced, without
from tracegrad.ops.reduction import identity

_LARGEST_FACTOR = 1 << 20

At: TypeAlias = tuple[Integer, ...]
# Where the element is wanted; None is everywhere. Elsewhere its position may be out of range, and nothing is read.
Guard: TypeAlias = Scalar | None


def size_products(graph: Graph) -> dict[Value, list[Dim]]:
    """The sizes that are products of dimensions, with those. Indices keep the factors, so that reshapes cancel."""
    products: dict[Value, list[Dim]] = {}
    dims = {size for value in graph.inputs for size in value.type.sizes}
    dims.update(size for node in graph.nodes if node.sizes for value in node.outputs for size in value.type.sizes)
    for node in graph.nodes if dims else ():
        if node.op is ops.multiply and node.outputs[0].type == Type(INT64):
            factors = [as_dim(x) for x in node.inputs]
            if all(0 < x < _LARGEST_FACTOR if isinstance(x, int) else x in dims or x in products for x in factors):
                products[node.outputs[0]] = factors
    return products


class Elements:
    """Knows which values of one graph are in buffers, and gives an element of any value in terms of those."""

    def __init__(self) -> None:
        self.scalars = Scalars()
        self.buffers: dict[Value, Buffer] = {}
        self.constants: list[Buffer] = []
        self.products: dict[Value, list[Dim]] = {}
        self._known: dict[tuple[Value, At, Guard], Scalar] = {}

    def extents(self, dims: Iterable[Dim]) -> At:
        return tuple([dim if isinstance(dim, int) else self._extent(dim) for dim in dims])

    def _extent(self, size: Value) -> Integer:
        factors = self.products.get(size)
        return ix.product(self.extents(factors)) if factors else ix.of(ix.Size(self.buffers[size]))

    def room_for(self, value: Value, first_axis: int = 0) -> Buffer:
        """A new buffer. That of a complex array holds pairs of floats."""
        pair = (2,) if is_complex(value.dtype) else ()
        return Buffer(real_dtype(value.dtype), self.extents((*value.shape[first_axis:], *pair)))

    def nested(self) -> Elements:
        """For a graph inside this one."""
        inner = Elements()
        inner.constants = self.constants
        return inner

    def stored(self, value: Value) -> Buffer | None:
        if isinstance(value, Constant) and value.data.ndim and value not in self.buffers:
            self.buffers[value] = Buffer(value.dtype, self.extents(value.shape), value.data)
            self.constants.append(self.buffers[value])
        return self.buffers.get(value)

    def inlined(self, values: Sequence[Value]) -> list[Node]:
        """The nodes whose formulas make up the elements of these values, operands first."""
        found: dict[Node, None] = {}
        pending: list[Value | Node] = [*reversed(values)]
        while pending:
            item = pending.pop()
            if isinstance(item, Node):
                found[item] = None
            elif item.node and item.node not in found and item not in self.buffers:
                pending += (item.node, *reversed(item.node.inputs))
        return list(found)

    def element(self, value: Value, at: At, guard: Guard = None) -> Scalar:
        """A load if the value has a buffer, and otherwise its formula."""
        key, (dtype, shape) = (value, at, guard), value.type
        if (scalar := self._known.get(key)) is None:
            buffer = self.stored(value)
            if 0 in shape:
                scalar = self.scalars.literal(dtype, 0)
            elif buffer is not None:
                scalar = self.scalars.load(buffer, ix.ravel(at, self.extents(shape)), guard)
            else:
                scalar = self.compute(value, at, guard)
            self._known[key] = scalar
        return scalar

    def compute(self, value: Value, at: At, guard: Guard = None) -> Scalar:
        """The element by its own node's formula, even if the value has a buffer."""
        if isinstance(value, Constant):
            return self.scalars.literal(value.dtype, value.data)
        node = value.node
        assert node is not None
        if isinstance(node.op, ops.Elementwise):
            operands = [self.element(operand, at, guard) for operand in node.inputs]
            return apply_with_decays(self.scalars, node.op.name, value.dtype, *operands)
        rule = _unrolled_reduction if isinstance(node.op, ops.Reduction) else _RULES.get(node.op)
        if rule is None:
            raise UnsupportedError(f"{node.op.name} at {node.origin} cannot be compiled")
        return rule(self, node, at, guard, **node.params)

    def guarded(self, condition: Scalar, guard: Guard, inside: Callable[[Guard], Scalar], outside: Any) -> Any:
        """`inside` where `condition` holds, and `outside` elsewhere. An `outside` of None is never wanted."""
        if isinstance(condition, Literal):
            return inside(guard) if condition.value else outside
        value = inside(self.scalars.all([guard, condition]))
        return value if outside is None else self.scalars.apply("select", outside.dtype, condition, value, outside)

    def addressed(self, indices: Sequence[Value], whole: At, at: At, guard: Guard) -> At:
        """The position in an array of shape `whole` that a gather or scatter reaches from `at`."""
        rank = len(indices[0].shape)
        picks = [self.element(index, at[:rank], guard) for index in indices]
        leading = (
            int(pick.value) if isinstance(pick, Literal) else ix.of(ix.Data(pick, extent))
            for pick, extent in zip(picks, whole, strict=False)
        )
        return (*leading, *at[rank:])


def _iota(e: Elements, node: Node, at: At, guard: Guard, **_: Any) -> Scalar:
    return e.scalars.position(at[0])


def _broadcast(e: Elements, node: Node, at: At, guard: Guard, axes: Sequence[int], **_: Any) -> Scalar:
    return e.element(node.inputs[0], without(at, axes), guard)


def _transpose(e: Elements, node: Node, at: At, guard: Guard, order: Sequence[int]) -> Scalar:
    return e.element(node.inputs[0], tuple(at[axis] for axis in inverse_order(order)), guard)


def _reshape(e: Elements, node: Node, at: At, guard: Guard, shape: Sequence[Dim]) -> Scalar:
    (x,) = node.inputs
    if 0 in x.shape:  # which run-time sizes in the new shape do not show
        return e.scalars.literal(x.dtype, 0)
    offset, buffer = ix.ravel(at, e.extents(shape)), e.stored(x)
    if buffer is not None:
        return e.scalars.load(buffer, offset, guard)
    return e.element(x, _before_reshape(at, e.extents(shape), e.extents(x.shape)), guard)


def _before_reshape(at: At, new: At, old: At) -> At:
    """Runs of axes with as many elements are matched one by one, so that an index beyond a pad divides no other."""
    ends = {ix.product(old[:end]): end for end in range(len(old) + 1)}
    position: list[Integer] = []
    start = 0
    for stop in range(len(new) + 1):
        end = len(old) if stop == len(new) else ends.get(ix.product(new[:stop]), 0)
        if end > len(position) and (stop == len(new) or end < len(old)):
            run = [axis for axis in range(start, stop) if new[axis] != 1]
            offset = ix.ravel([at[axis] for axis in run], [new[axis] for axis in run])
            position += ix.unravel(offset, old[len(position) : end])
            start = stop
    return tuple(position)


def _slice(e: Elements, node: Node, at: At, guard: Guard, starts: Sequence[Dim], steps: At, **_: Any) -> Scalar:
    moved = (start + index * step for start, index, step in zip(e.extents(starts), at, steps, strict=True))
    return e.element(node.inputs[0], tuple(moved), guard)


def _windows(e: Elements, node: Node, at: At, guard: Guard, axis: int, stride: int, dilation: int, **_: Any) -> Scalar:
    return e.element(node.inputs[0], (*at[:axis], at[axis] * stride + at[axis + 1] * dilation, *at[axis + 2 :]), guard)


def _in_range(e: Elements, index: Integer, extent: Integer) -> list[Scalar]:
    return [e.scalars.at_least_zero(index), e.scalars.at_least_zero(extent - 1 - index)]


def _in_window(e: Elements, node: Node, at: At, starts: Sequence[Dim], steps: Any) -> tuple[Scalar, At]:
    """Whether a position of the node's result lies in the window that its last operand fills, and where."""
    conditions, inner = [], []
    sizes = zip(node.inputs[-1].shape, node.outputs[0].shape, strict=True)
    for index, start, step, (count, whole) in zip(at, e.extents(starts), steps, sizes, strict=True):
        position, gap = ix.divide(index - start if step > 0 else start - index, abs(step))
        inner.append(position)
        if count != whole:
            conditions += _in_range(e, position, *e.extents([count]))
            if step < 0 and isinstance(count, Value) and ix.never_negative(position):
                # That was told from a start which is not negative, but an empty window's may be -1.
                conditions.append(e.scalars.at_least_zero(e.extents([count])[0] - 1))
        if gap != 0:
            conditions.append(e.scalars.at_least_zero(-gap))
    return e.scalars.all(conditions), tuple(inner)


def _pad(e: Elements, node: Node, at: At, guard: Guard, starts: Sequence[Dim], steps: Any, shape: Any) -> Scalar:
    (x,), (inside, position) = node.inputs, _in_window(e, node, at, starts, steps)
    return e.guarded(inside, guard, partial(e.element, x, position), e.scalars.literal(x.dtype, 0))


def _update(e: Elements, node: Node, at: At, guard: Guard, starts: Sequence[Dim], steps: Any) -> Scalar:
    (base, new), (inside, position) = node.inputs, _in_window(e, node, at, starts, steps)
    return e.guarded(inside, guard, partial(e.element, new, position), e.element(base, at, guard))


def _concatenate(e: Elements, node: Node, at: At, guard: Guard, axis: int, **_: Any) -> Scalar:
    parts = [part for part in node.inputs if part.shape[axis] != 0]
    lengths = e.extents(part.shape[axis] for part in parts)
    result, index = None, at[axis]
    for part, length in zip(parts, lengths, strict=True):
        condition = e.scalars.all(_in_range(e, index, length))
        position = replaced(at, axis, index)
        result = e.guarded(condition, guard, partial(e.element, part, position), result)
        index = index - length
    return result or e.scalars.literal(parts[0].dtype, 0)


def _gather(e: Elements, node: Node, at: At, guard: Guard) -> Scalar:
    x, *indices = node.inputs
    position = e.addressed(indices, e.extents(x.shape), at, guard)
    return e.element(x, (*map(_as_address, position[: len(indices)]), *position[len(indices) :]), guard)


def _as_address(picked: Integer) -> Integer:
    """A position, or a sum of two as in a sliding window, is read side by side, not lane by lane."""
    match index_operands(picked):
        case [Position(index=index)] if ix.is_affine(index):
            return index
        case [Apply(name="add", operands=(Position(index=a), Position(index=b)))] if ix.is_affine(a + b):
            return a + b
    return picked


def _unrolled_reduction(e: Elements, node: Node, at: At, guard: Guard, axes: Sequence[int]) -> Scalar:
    (x,) = node.inputs
    assert isinstance(node.op, ops.Reduction)
    combine, kept = node.op.combine, iter(at)
    start = e.scalars.literal(x.dtype, identity(combine, x.dtype))
    if 0 in x.shape:
        return start
    ranges: list[Any] = [range(dim) if axis in axes else [next(kept)] for axis, dim in enumerate(x.shape)]  # type: ignore[arg-type]
    terms = [e.element(x, position, guard) for position in itertools.product(*ranges)]
    # A sum starts from +0, as NumPy's does, so it is never -0.
    return reduce(lambda a, b: e.scalars.apply(combine, x.dtype, a, b), [start, *terms] if combine == "add" else terms)


_RULES: dict[Any, Callable[..., Scalar]] = {
    ops.iota: _iota,
    ops.broadcast: _broadcast,
    ops.transpose: _transpose,
    ops.reshape: _reshape,
    ops.slice: _slice,
    ops.windows: _windows,
    ops.pad: _pad,
    ops.update: _update,
    ops.concatenate: _concatenate,
    ops.gather: _gather,
}
