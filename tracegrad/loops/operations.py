"""The nests of operations that do more than store one formula at each index of their result."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Node, Value
from tracegrad.loops import index as ix
from tracegrad.loops.elements import At
from tracegrad.loops.emitter import Emitter
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import Check, Statement, Store
from tracegrad.loops.nesting import Body
from tracegrad.loops.scalars import Buffer, Scalar
from tracegrad.ops.index_maps import replaced, without


def emit_check(out: Emitter, node: Node, buffer: Buffer) -> None:
    shape = out.elements.extents(node.outputs[0].shape)

    def body(at: At) -> list[Statement]:
        value, ok = (out.elements.element(operand, at) for operand in node.inputs)
        return [Check(ok, value, node), Store(buffer, ix.ravel(at, shape), value)]

    out.add_nest(shape, body)


def emit_reduction(out: Emitter, node: Node, combine: str, buffer: Buffer) -> None:
    (x,), axes = node.inputs, node.params["axes"]
    shape = out.elements.extents(x.shape)

    def body(at: At) -> list[Statement]:
        offset = ix.ravel(without(at, axes), without(shape, axes))
        return [Store(buffer, offset, out.elements.element(x, at), combine)]

    out.add_nest(shape, body, free_order=True)


def emit_scatter(out: Emitter, node: Node, buffer: Buffer) -> None:
    e, fresh = out.elements, node.op is ops.scatter_add
    updates, *indices = node.inputs[0 if fresh else 1 :]
    whole = e.extents(node.outputs[0].shape)

    def body(at: At) -> list[Statement]:
        offset = ix.ravel(e.addressed(indices, whole, at, None), whole)
        return [Store(buffer, offset, e.element(updates, at), None if node.op is ops.scatter else "add", fresh)]

    if not fresh:
        out.start_from(node.inputs[0], buffer)
    elif 0 in updates.shape:
        out.map(node.outputs[0], buffer, lambda at: out.scalars.literal(buffer.dtype, 0))
    if 0 not in whole:
        is_by_element = all(dim == 1 for dim in updates.shape[len(indices[0].shape) :])
        in_order = node.op is ops.scatter and not node.params["unique"] and is_by_element
        out.add_nest(e.extents(updates.shape), body, sequential=in_order)


def emit_update(out: Emitter, node: Node, buffer: Buffer) -> None:
    e, (base, new) = out.elements, node.inputs
    whole = e.extents(base.shape)
    window = list(zip(e.extents(node.params["starts"]), node.params["steps"], strict=True))

    def body(at: At) -> list[Statement]:
        position = [start + index * step for index, (start, step) in zip(at, window, strict=True)]
        return [Store(buffer, ix.ravel(position, whole), e.element(new, at), fresh=False)]

    out.start_from(base, buffer)
    out.add_nest(e.extents(new.shape), body)


def emit_running(out: Emitter, node: Node, buffer: Buffer) -> None:
    e, s, dtype = out.elements, out.scalars, buffer.dtype
    axis, reverse = node.params["axis"], node.params["reverse"]
    shape = e.extents(node.outputs[0].shape)

    def body(counted: At) -> list[Statement]:
        at, before = (
            replaced(counted, axis, shape[axis] - 1 - step if reverse else step)
            for step in (counted[axis], counted[axis] - 1)
        )
        *factors, term = (e.element(operand, at) for operand in node.inputs)

        def following(guard: Scalar | None) -> Scalar:
            previous = s.load(buffer, ix.ravel(before, shape), guard)
            scaled = s.apply("multiply", dtype, factors[0], previous) if factors else previous
            return s.apply("multiply" if node.op is ops.cumprod else "add", dtype, scaled, term)

        value = e.guarded(s.at_least_zero(counted[axis] - 1), None, following, term)
        return [Store(buffer, ix.ravel(at, shape), value)]

    out.add_nest(shape, body, sequential=True)


def emit_piecewise(out: Emitter, node: Node, buffer: Buffer) -> None:
    e, axis = out.elements, node.params["axis"]
    whole = e.extents(node.outputs[0].shape)

    def placed(part: Value, start: Integer) -> Body:
        return lambda at: [Store(buffer, ix.ravel(replaced(at, axis, at[axis] + start), whole), e.element(part, at))]

    start: Integer = 0
    for part in node.inputs:
        shape = e.extents(part.shape)
        out.add_nest(shape, placed(part, start), copied=part)
        start = start + shape[axis]
