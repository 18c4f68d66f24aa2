"""Lowers a graph to loops: one nest for each value that is stored, which `fuse` then groups into kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Type, Value
from tracegrad.ir.dtypes import BOOL, INT64, is_complex
from tracegrad.loops import index as ix
from tracegrad.loops.contractions import in_memory_order
from tracegrad.loops.elements import At, Elements, size_products
from tracegrad.loops.fuse import fuse
from tracegrad.loops.in_place import can_overwrite, drop_copies
from tracegrad.loops.index import Integer
from tracegrad.loops.materialize import VIEWS, is_piecewise, is_unrolled, materialized
from tracegrad.loops.nest import Check, Nest, Statement, Store, size_buffers
from tracegrad.loops.nesting import MOST_SCALARS, Body, loops_over, make_nest
from tracegrad.loops.scalars import Apply, Buffer, Load, Position, Scalar, Scalars, walk
from tracegrad.loops.steps import (
    Branch,
    Carry,
    Contraction,
    HostCall,
    LibraryCall,
    LoopProgram,
    Product,
    Repeat,
    Rows,
    Step,
    View,
)
from tracegrad.loops.successors import behind_reshapes, is_written_in_place, successors
from tracegrad.ops.index_maps import replaced, without
from tracegrad.ops.loop import Layout
from tracegrad.passes.running import DEFAULTS, CompileOptions, compiling_with, is_excluded
from tracegrad.stages import stage


@stage("lower and fuse")
def lower(graph: Graph, options: CompileOptions = DEFAULTS) -> LoopProgram:
    """The graph must be decomposed already: see `passes.decompose`."""
    elements = Elements()
    inputs = []
    for value in graph.inputs:
        inputs.append(elements.room_for(value))
        elements.buffers[value] = inputs[-1]
    with compiling_with(options):
        block = _Block(elements, graph, inputs, [None] * len(graph.outputs))
    shapes = [elements.extents(value.shape) for value in graph.outputs]
    if options.poison:
        from tracegrad.loops.poison import poisoned

        block.steps = poisoned(block.steps, {*inputs, *elements.constants})
    return LoopProgram(inputs, elements.constants, block.outputs, shapes, block.steps, _foreseen(graph, elements))


def _foreseen(graph: Graph, elements: Elements) -> dict[Buffer, Scalar]:
    sizes = {size for value in graph.inputs for size in value.type.sizes}
    sizes.update(size for node in graph.nodes for size in node.sizes)
    if not sizes:
        return {}
    scalars = Scalars()
    known = {x: scalars.load(elements.buffers[x], 0) for x in graph.inputs if x.type == Type(INT64)}
    for node in graph.nodes:
        if isinstance(node.op, ops.Elementwise) and not node.outputs[0].shape:
            operands = [
                scalars.literal(x.dtype, x.data) if isinstance(x, Constant) else known.get(x) for x in node.inputs
            ]
            if len(formulas := [x for x in operands if x]) == len(operands):
                (value,) = node.outputs
                known[value] = (
                    formulas[0] if node.op is ops.check else scalars.apply(node.op.name, value.dtype, *formulas)
                )
    return {elements.buffers[value]: formula for value, formula in known.items() if value in sizes}


def _without_scale(element: Scalar) -> tuple[Scalar, Scalar | None]:
    """Takes off a factor that is the same everywhere, and is a plain formula of numbers at fixed places."""
    if isinstance(element, Apply) and element.name == "multiply":
        for scale, rest in (element.operands, element.operands[::-1]):
            indices = (scalar.index for scalar in walk([scale]) if isinstance(scalar, Load | Position))
            if all(isinstance(index, int) for index in indices):
                return rest, scale
    return element, None


class _Block:
    """The steps of one graph. An entry of `targets` is the buffer that an output must be written to, if any."""

    def __init__(
        self,
        elements: Elements,
        graph: Graph,
        inputs: list[Buffer],
        targets: Sequence[Buffer | None],
        repeated: bool = False,
    ) -> None:
        self.elements, self.scalars, self.repeated = elements, elements.scalars, repeated
        self.unfused: list[Nest | Step] = []
        elements.buffers.update(zip(graph.inputs, inputs, strict=True))
        elements.products = size_products(graph)
        # An output is computed straight into its buffer, unless it is an input, a constant or an earlier output.
        self._output_of: dict[Value, int] = {}
        for position, value in enumerate(graph.outputs):
            if behind_reshapes(value).node:
                self._output_of.setdefault(behind_reshapes(value), position)
        self._targets, self._successors = targets, {} if is_excluded("in_place") else successors(graph)
        self._promised: dict[Value, Buffer] = {}
        self._copied_from: dict[Buffer, Buffer] = {}
        stored = materialized(graph, self._successors)
        self._node: Node | None = None  # that is being lowered
        for node in graph.nodes:
            if not node.outputs or node.outputs[0] in stored:
                self._node = node
                self._lower(node)
        self._node = None
        self.outputs = [
            elements.buffers[value] if self._output_of.get(behind_reshapes(value)) == i else self._copy(value, target)
            for i, (value, target) in enumerate(zip(graph.outputs, targets, strict=True))
        ]
        sizes = size_buffers(extent for value in graph.outputs for extent in elements.extents(value.shape))
        self.steps = fuse(self.unfused, {*self.outputs, *sizes}, self._copied_from)

    def _new_buffer(self, value: Value) -> Buffer:
        """An array that is changed in place is made in the buffer that its last successor needs."""
        line = [value]
        while line[-1] not in self._promised and (successor := self._successors.get(line[-1])):
            line.append(successor.value)
        if (last := line[-1]) not in self._promised:
            target = self._targets[self._output_of[last]] if last in self._output_of else None
            self._promised[last] = target or self.elements.room_for(value)
        self._promised.update(dict.fromkeys(line, self._promised[last]))
        return self._promised[value]

    def _start_from(self, value: Value, buffer: Buffer) -> None:
        source = self.elements.stored(behind_reshapes(value))
        if source is not buffer:
            self._copy(value, buffer)
            if source:
                self._copied_from[buffer] = source

    def _lower(self, node: Node) -> None:
        op, e = node.op, self.elements
        if op in ops.RESHAPES and (shared := e.stored(node.inputs[0])):
            e.buffers[node.outputs[0]] = shared
            return
        if op is ops.scan and node.params["stops"]:  # the count measures the other results
            e.buffers[node.outputs[0]] = self._new_buffer(node.outputs[0])
        results = [self._new_buffer(value) for value in node.outputs]
        if op is ops.cond:
            self._branch(node, results)
        elif op is ops.scan:
            self._repeat(node, results)
        elif isinstance(op, ops.InPython | ops.External):
            given, wanted = ([e.extents(value.shape) for value in values] for values in (node.inputs, node.outputs))
            call = LibraryCall if isinstance(op, ops.Delegated) else HostCall
            self.unfused.append(call(node, [*map(self._in_memory, node.inputs)], given, results, wanted))
        elif op is ops.from_pairs:
            self._copy(node.inputs[0], results[0])
        elif op is ops.dot:
            self._product(node, *results)
        elif op is ops.contract:
            self._contraction(node, *results)
        elif op is ops.check:
            self._check(node, *results)
        elif op in (ops.scatter_add, ops.scatter_onto, ops.scatter):
            self._scatter(node, *results)
        elif is_written_in_place(node):
            self._update(node, *results)
        elif isinstance(op, ops.Running):
            self._running(node, *results)
        elif isinstance(op, ops.Reduction) and not is_unrolled(node):
            self._reduction(node, op.combine, *results)
        elif is_piecewise(node):
            self._piecewise(node, *results)
        else:
            self._map(node.outputs[0], results[0], lambda at: e.compute(node.outputs[0], at))
        e.buffers.update(zip(node.outputs, results, strict=True))

    def _add_nest(
        self, shape: At, body: Body, free_order: bool = False, sequential: bool = False, copied: Value | None = None
    ) -> None:
        if 0 not in shape:
            nest = make_nest(self.scalars, shape, body, self.repeated, free_order, sequential)
            nest.nodes = self._nodes(copied)
            self.unfused.append(nest)

    def _nodes(self, copied: Value | None) -> tuple[Node, ...]:
        """What a nest computes. A plain copy belongs to the node that needs it."""
        node = self._node
        if copied is None:
            assert node is not None
            return (*self.elements.inlined(node.inputs), node)
        node = node or copied.node
        return tuple(self.elements.inlined([copied])) or ((node,) if node else ())

    def _map(self, like: Value, buffer: Buffer, element: Callable[[At], Scalar], copied: Value | None = None) -> None:
        shape = self.elements.extents(like.shape)
        self._add_nest(shape, lambda at: [Store(buffer, ix.ravel(at, shape), element(at))], copied=copied)

    def _copy(self, value: Value, target: Buffer | None = None) -> Buffer:
        buffer = target or self.elements.room_for(value)
        if is_complex(value.dtype):
            source = self.elements.buffers[value]
            load = self.scalars.load
            self._add_nest((buffer.size,), lambda at: [Store(buffer, at[0], load(source, at[0]))], copied=value)
        else:
            self._map(value, buffer, lambda at: self.elements.element(value, at), value)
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

        self._add_nest(shape, body, free_order=True)

    def _scatter(self, node: Node, buffer: Buffer) -> None:
        e, fresh = self.elements, node.op is ops.scatter_add
        updates, *indices = node.inputs[0 if fresh else 1 :]
        whole = e.extents(node.outputs[0].shape)

        def body(at: At) -> list[Statement]:
            offset = ix.ravel(e.addressed(indices, whole, at, None), whole)
            return [Store(buffer, offset, e.element(updates, at), None if node.op is ops.scatter else "add", fresh)]

        if not fresh:
            self._start_from(node.inputs[0], buffer)
        elif 0 in updates.shape:
            self._map(node.outputs[0], buffer, lambda at: self.scalars.literal(buffer.dtype, 0))
        if 0 not in whole:
            in_order = node.op is ops.scatter and not node.params["unique"] and indices[0].shape == updates.shape
            self._add_nest(e.extents(updates.shape), body, sequential=in_order)

    def _update(self, node: Node, buffer: Buffer) -> None:
        e, (base, new) = self.elements, node.inputs
        whole, window = (
            e.extents(base.shape),
            list(zip(e.extents(node.params["starts"]), node.params["steps"], strict=True)),
        )

        def body(at: At) -> list[Statement]:
            position = [start + index * step for index, (start, step) in zip(at, window, strict=True)]
            return [Store(buffer, ix.ravel(position, whole), e.element(new, at), fresh=False)]

        self._start_from(base, buffer)
        self._add_nest(e.extents(new.shape), body)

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

        self._add_nest(shape, body, sequential=True)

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
            self._add_nest(shape, placed(part, start), copied=part)
            start = start + shape[axis]

    def _view(self, value: Value, adjacent: bool = False, scalable: bool = False) -> View:
        """The value as strides into a buffer; that of a copy, if it has none of its own.

        With `adjacent`, the last axis has a stride of 1: the value's own, or that of the array which it is windows of.
        """
        if source := self._under_windows(value):  # a copy is made before the windows multiply its size
            self._view(source, adjacent)
            adjacent = False
        shape = self.elements.extents(value.shape)
        variables, at = loops_over(shape, range(len(shape)))
        element = self.elements.element(value, at)
        element, scale = _without_scale(element) if scalable else (element, None)
        is_strided = isinstance(element, Load) and element.guard is None and ix.is_affine(element.index)
        if isinstance(element, Load) and is_strided and not (adjacent and ix.stride(element.index, variables[-1]) != 1):
            buffer, offset = element.buffer, element.index
        else:
            buffer, offset, scale = self._copy(value), ix.ravel(at, shape), None
            self.elements.buffers[value] = buffer
        steps = iter([ix.coefficient(offset, var) for var in variables])
        strides = tuple(0 if extent == 1 else next(steps) for extent in shape)
        for index, step in zip(at, strides, strict=True):
            offset = offset - index * step
        return View(buffer, offset, strides, scale)

    def _under_windows(self, value: Value) -> Value | None:
        while value.node and value.node.op in VIEWS and value not in self.elements.buffers:
            if value.node.op is ops.windows:
                return value.node.inputs[0]
            value = value.node.inputs[0]
        return None

    def _contraction(self, node: Node, buffer: Buffer) -> None:
        (a, b), extents = node.inputs, self.elements.extents
        shape, (groups, *depths, _) = extents(node.outputs[0].shape), extents(b.shape)
        winograd = node.params.get("winograd")
        views = self._view(a, adjacent=bool(winograd)), self._view(b, adjacent=winograd == "filters")
        step = Contraction(*views, ix.product(depths), shape, buffer, groups=ix.estimate(groups), depths=tuple(depths))
        step.node = node
        self.unfused.append(replace(step, winograd=winograd) if winograd else in_memory_order(step))

    def _product(self, node: Node, buffer: Buffer) -> None:
        a, b = node.inputs
        (depth,), shape = self.elements.extents(a.shape[-1:]), self.elements.extents(node.outputs[0].shape)
        views = self._view(a, scalable=True), self._view(b, scalable=True)
        self.unfused.append(Product(*views, depth, shape, buffer, node=node))

    def _branch(self, node: Node, results: list[Buffer]) -> None:
        index, *operands = map(self._in_memory, node.inputs)
        blocks = [
            _Block(self.elements.nested(), graph, operands, results, self.repeated).steps for graph in node.graphs
        ]
        self.unfused.append(Branch(index, operands, results, blocks, node))

    def _repeat(self, node: Node, results: list[Buffer]) -> None:
        e, loop = self.elements, Layout(**node.params)
        starts, xs, consts = loop.inputs(node.inputs)
        count, finals, _ = loop.results(results)

        for start, final in zip(starts, finals, strict=True):
            self._start_from(start, final)
        carries = [
            Carry(final, e.room_for(start), e.room_for(start)) for start, final in zip(starts, finals, strict=True)
        ]
        reads = [Rows(self._in_memory(x), e.room_for(x, 1)) for x in xs]
        ys = zip(loop.results(results)[2], loop.results(node.outputs)[2], strict=True)
        writes = [Rows(buffer, e.room_for(y, 1)) for buffer, y in ys]
        fixed, stop = [self._in_memory(const) for const in consts], Buffer(BOOL, ()) if loop.stops else None
        inputs = [*(carry.current for carry in carries), *(x.row for x in reads), *fixed]
        targets = [*(carry.next for carry in carries), *(y.row for y in writes), *[stop] * loop.stops]
        body = _Block(e.nested(), loop.body, inputs, targets, repeated=True).steps
        for i, carry in enumerate(() if is_excluded("in_place") else carries):
            if ix.estimate(carry.current.size) > MOST_SCALARS and can_overwrite(body, carry.current, carry.next):
                drop_copies(body, carry.current, carry.next)
                carries[i] = carry._replace(in_place=True)
        (length,), counter = e.extents(loop.shape), count[0] if count else None
        self.unfused.append(Repeat(length, loop.reverse, carries, reads, writes, fixed, body, stop, counter, node))
