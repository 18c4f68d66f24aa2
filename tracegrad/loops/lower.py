"""Lowers a graph to loops: one nest for each value that is stored, which `fuse` then groups into kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tracegrad import ops
from tracegrad.ir import Graph, Node, Value
from tracegrad.loops import index as ix
from tracegrad.loops.elements import At, Elements
from tracegrad.loops.fuse import fuse
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.materialize import SHORT_AXIS, is_piecewise, is_unrolled, materialized
from tracegrad.loops.nest import Check, Nest, Statement, Store
from tracegrad.loops.scalars import Buffer, Load, Scalar
from tracegrad.loops.steps import Branch, HostCall, LoopProgram, Product, Step, View
from tracegrad.ops.index_maps import replaced, without

Body = Callable[[At], list[Statement]]


def lower(graph: Graph) -> LoopProgram:
    """The graph must be decomposed already: see `passes.decompose`."""
    elements = Elements()
    inputs = []
    for value in graph.inputs:
        inputs.append(Buffer(value.dtype, elements.extents(value.shape)))
        elements.buffers[value] = inputs[-1]
    block = _Block(elements, graph, inputs, [None] * len(graph.outputs))
    shapes = [elements.extents(value.shape) for value in graph.outputs]
    return LoopProgram(inputs, elements.constants, block.outputs, shapes, block.steps)


def _behind_reshapes(value: Value) -> Value:
    while value.node and value.node.op is ops.reshape:
        value = value.node.inputs[0]
    return value


def _variables(shape: At, order: Sequence[int]) -> tuple[list[Var], list[Integer]]:
    """A loop for each axis in `order` that needs one, and the position that they make."""
    variables: list[Var] = []
    at: list[Integer] = [0] * len(shape)
    for axis in order:
        if shape[axis] != 1:
            variables.append(Var(len(variables), shape[axis]))
            at[axis] = ix.of(variables[-1])
    return variables, at


class _Block:
    """The steps of one graph. An entry of `targets` is the buffer that an output must be written to, if any."""

    def __init__(self, elements: Elements, graph: Graph, inputs: list[Buffer], targets: list[Buffer | None]) -> None:
        self.elements, self.scalars = elements, elements.scalars
        self.unfused: list[Nest | Step] = []
        elements.buffers.update(zip(graph.inputs, inputs, strict=True))
        # An output is computed straight into its buffer, unless it is an input, a constant or an earlier output.
        self._output_of: dict[Value, int] = {}
        for position, value in enumerate(graph.outputs):
            if _behind_reshapes(value).node:
                self._output_of.setdefault(_behind_reshapes(value), position)
        self._targets = targets
        stored = materialized(graph)
        for node in graph.nodes:
            if not node.outputs or node.outputs[0] in stored:
                self._lower(node)
        self.outputs = [
            elements.buffers[value] if self._output_of.get(_behind_reshapes(value)) == i else self._copy(value, target)
            for i, (value, target) in enumerate(zip(graph.outputs, targets, strict=True))
        ]
        sizes = [elements.buffers[size] for value in graph.outputs for size in value.type.sizes]
        self.steps = fuse(self.unfused, kept={*self.outputs, *sizes})

    def _new_buffer(self, value: Value) -> Buffer:
        target = self._targets[self._output_of[value]] if value in self._output_of else None
        return target or Buffer(value.dtype, self.elements.extents(value.shape))

    def _lower(self, node: Node) -> None:
        op, e = node.op, self.elements
        if op is ops.reshape and (shared := e.stored(node.inputs[0])):
            e.buffers[node.outputs[0]] = shared
            return
        results = [self._new_buffer(value) for value in node.outputs]
        if op is ops.cond:
            self._branch(node, results)
        elif op is ops.host_call:
            shapes = [e.extents(value.shape) for value in node.inputs]
            self.unfused.append(HostCall(node, [self._in_memory(value) for value in node.inputs], shapes, results))
        elif op is ops.dot:
            self._product(node, *results)
        elif op is ops.check:
            self._check(node, *results)
        elif op is ops.scatter_add:
            self._scatter(node, *results)
        elif isinstance(op, ops.Running):
            self._running(node, *results)
        elif isinstance(op, ops.Reduction) and not is_unrolled(node):
            self._reduction(node, op.combine, *results)
        elif is_piecewise(node):
            self._piecewise(node, *results)
        else:
            self._map(node.outputs[0], results[0], lambda at: e.compute(node.outputs[0], at))
        e.buffers.update(zip(node.outputs, results, strict=True))

    def _add_nest(self, shape: At, body: Body, may_reorder: bool = False, may_unroll: bool = True) -> None:
        if 0 in shape:
            return
        order = [axis for axis, extent in enumerate(shape) if extent != 1]
        nest = self._nest(shape, order, body)
        if may_reorder and (better := _memory_order(nest, order)) != order:
            order, nest = better, self._nest(shape, better, body)
        # A short last axis would leave most of each vector empty, so it is written out and the one before vectorised.
        if may_unroll and len(order) - 1 in nest.breaks:
            outer, inner = (ix.estimate(shape[axis]) for axis in order[-2:])
            if inner <= SHORT_AXIS < outer:
                nest = self._nest(shape, order[:-1], lambda at: self._unrolled(body, at, order[-1], inner))
        self.unfused.append(nest)

    def _nest(self, shape: At, order: Sequence[int], body: Body) -> Nest:
        variables, at = _variables(shape, order)
        return Nest(variables, body(tuple(at)))

    def _unrolled(self, body: Body, at: At, axis: int, count: int) -> list[Statement]:
        checks: list[Statement] = []
        stores: dict[Integer, Store] = {}
        for statement in (statement for k in range(count) for statement in body(replaced(at, axis, k))):
            if isinstance(statement, Check):
                checks.append(statement)
            elif statement.combine and statement.offset in stores:
                earlier, value = stores[statement.offset], statement.value
                both = self.scalars.apply(statement.combine, value.dtype, earlier.value, value)
                stores[statement.offset] = earlier._replace(value=both)
            else:
                stores[statement.offset] = statement
        return [*checks, *stores.values()]

    def _map(self, like: Value, buffer: Buffer, element: Callable[[At], Scalar]) -> None:
        shape = self.elements.extents(like.shape)
        self._add_nest(shape, lambda at: [Store(buffer, ix.ravel(at, shape), element(at))])

    def _copy(self, value: Value, target: Buffer | None = None) -> Buffer:
        buffer = target or Buffer(value.dtype, self.elements.extents(value.shape))
        self._map(value, buffer, lambda at: self.elements.element(value, at))
        return buffer

    def _in_memory(self, value: Value) -> Buffer:
        return self.elements.stored(value) or self._copy(value)

    def _check(self, node: Node, buffer: Buffer) -> None:
        shape = self.elements.extents(node.outputs[0].shape)

        def body(at: At) -> list[Statement]:
            value, ok = (self.elements.element(operand, at) for operand in node.inputs)
            return [Check(ok, value, node), Store(buffer, ix.ravel(at, shape), value)]

        self._add_nest(shape, body)

    def _reduction(self, node: Node, combine: str, buffer: Buffer) -> None:
        (x,), axes = node.inputs, node.params["axes"]
        shape = self.elements.extents(x.shape)

        def body(at: At) -> list[Statement]:
            offset = ix.ravel(without(at, axes), without(shape, axes))
            return [Store(buffer, offset, self.elements.element(x, at), combine)]

        self._add_nest(shape, body, may_reorder=True)

    def _scatter(self, node: Node, buffer: Buffer) -> None:
        e, (updates, *indices) = self.elements, node.inputs
        whole = e.extents(node.outputs[0].shape)

        def body(at: At) -> list[Statement]:
            return [
                Store(buffer, ix.ravel(e.addressed(indices, whole, at, None), whole), e.element(updates, at), "add")
            ]

        if 0 in updates.shape:
            self._map(node.outputs[0], buffer, lambda at: self.scalars.literal(buffer.dtype, 0))
        elif 0 not in whole:
            self._add_nest(e.extents(updates.shape), body)

    def _running(self, node: Node, buffer: Buffer) -> None:
        e, s, dtype = self.elements, self.scalars, buffer.dtype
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

        self._add_nest(shape, body, may_unroll=False)

    def _piecewise(self, node: Node, buffer: Buffer) -> None:
        e, axis = self.elements, node.params["axis"]
        whole = e.extents(node.outputs[0].shape)

        def placed(part: Value, start: Integer) -> Body:
            return lambda at: [
                Store(buffer, ix.ravel(replaced(at, axis, at[axis] + start), whole), e.element(part, at))
            ]

        start: Integer = 0
        for part in node.inputs:
            shape = e.extents(part.shape)
            self._add_nest(shape, placed(part, start))
            start = start + shape[axis]

    def _view(self, value: Value) -> View:
        """The value as strides into a buffer; that of a copy, if it has none of its own."""
        shape = self.elements.extents(value.shape)
        variables, at = _variables(shape, range(len(shape)))
        element = self.elements.element(value, tuple(at))
        if isinstance(element, Load) and element.guard is None and ix.is_affine(element.index):
            buffer, offset = element.buffer, element.index
        else:
            buffer, offset = self._copy(value), ix.ravel(at, shape)
        steps = iter([ix.coefficient(offset, var) for var in variables])
        strides = tuple(0 if extent == 1 else next(steps) for extent in shape)
        for index, step in zip(at, strides, strict=True):
            offset = offset - index * step
        return View(buffer, offset, strides)

    def _product(self, node: Node, buffer: Buffer) -> None:
        a, b = node.inputs
        (depth,), shape = self.elements.extents(a.shape[-1:]), self.elements.extents(node.outputs[0].shape)
        self.unfused.append(Product(self._view(a), self._view(b), depth, shape, buffer))

    def _branch(self, node: Node, results: list[Buffer]) -> None:
        index, *operands = map(self._in_memory, node.inputs)
        blocks = [_Block(self.elements.nested(), graph, operands, list(results)).steps for graph in node.graphs]
        self.unfused.append(Branch(index, operands, results, blocks))


def _memory_order(nest: Nest, order: list[int]) -> list[int]:
    """The axes in the order that the nest's largest operand lies in memory."""
    full = [load for load in nest.loads if len(load.variables) == len(order) and ix.is_affine(load.index)]
    if not full:
        return order
    index = max(full, key=lambda load: ix.estimate(load.buffer.bytes)).index
    steps = [abs(ix.estimate(ix.coefficient(index, var))) for var in nest.variables]
    return order if 0 in steps else [order[depth] for depth in sorted(range(len(order)), key=lambda d: -steps[d])]
