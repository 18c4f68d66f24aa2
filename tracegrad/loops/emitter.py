"""Collects the nests and steps of one graph, in order, before they are fused."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.ir import Node, Value
from tracegrad.ir.dtypes import is_complex
from tracegrad.loops import index as ix
from tracegrad.loops.elements import At, Elements
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.nesting import Body, make_nest
from tracegrad.loops.scalars import Buffer, Scalar
from tracegrad.loops.steps import Step
from tracegrad.loops.successors import behind_reshapes


class Emitter:
    def __init__(self, elements: Elements, repeated: bool) -> None:
        self.elements, self.scalars, self.repeated = elements, elements.scalars, repeated
        self.unfused: list[Nest | Step] = []
        self.copied_from: dict[Buffer, Buffer] = {}
        self.node: Node | None = None  # that is being lowered

    def add_nest(
        self, shape: At, body: Body, free_order: bool = False, sequential: bool = False, copied: Value | None = None
    ) -> None:
        if 0 not in shape:
            nest = make_nest(self.scalars, shape, body, self.repeated, free_order, sequential)
            nest.nodes = self._nodes(copied)
            self.unfused.append(nest)

    def _nodes(self, copied: Value | None) -> tuple[Node, ...]:
        """What a nest computes. A plain copy belongs to the node that needs it."""
        node = self.node
        if copied is None:
            assert node is not None
            return (*self.elements.inlined(node.inputs), node)
        node = node or copied.node
        return tuple(self.elements.inlined([copied])) or ((node,) if node else ())

    def map(self, like: Value, buffer: Buffer, element: Callable[[At], Scalar], copied: Value | None = None) -> None:
        """Adds a nest that stores `element(at)` at each position of an array shaped `like` this."""
        shape = self.elements.extents(like.shape)
        self.add_nest(shape, lambda at: [Store(buffer, ix.ravel(at, shape), element(at))], copied=copied)

    def copy(self, value: Value, target: Buffer | None = None) -> Buffer:
        buffer = target or self.elements.room_for(value)
        if is_complex(value.dtype):
            source = self.elements.buffers[value]
            load = self.scalars.load
            self.add_nest((buffer.size,), lambda at: [Store(buffer, at[0], load(source, at[0]))], copied=value)
        else:
            self.map(value, buffer, lambda at: self.elements.element(value, at), value)
        return buffer

    def in_memory(self, value: Value) -> Buffer:
        return self.elements.stored(value) or self.copy(value)

    def start_from(self, value: Value, buffer: Buffer) -> None:
        """Makes `buffer` hold `value`, before it is changed in place."""
        source = self.elements.stored(behind_reshapes(value))
        if source is not buffer:
            self.copy(value, buffer)
            if source:
                self.copied_from[buffer] = source
