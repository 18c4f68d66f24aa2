"""Lowers a graph to loops: one nest for each value that is stored, which `fuse` then groups into kernels."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Type, Value
from tracegrad.ir.dtypes import BOOL, INT64
from tracegrad.loops import index as ix
from tracegrad.loops.elements import Elements, size_products
from tracegrad.loops.emitter import Emitter
from tracegrad.loops.fuse import fuse
from tracegrad.loops.in_place import can_overwrite, drop_copies
from tracegrad.loops.materialize import is_piecewise, is_unrolled, materialized
from tracegrad.loops.nest import size_buffers
from tracegrad.loops.nesting import MOST_SCALARS
from tracegrad.loops.operations import (
    emit_check,
    emit_piecewise,
    emit_reduction,
    emit_running,
    emit_scatter,
    emit_update,
)
from tracegrad.loops.products import emit_contraction, emit_product
from tracegrad.loops.scalars import Buffer, Scalar, Scalars
from tracegrad.loops.steps import Branch, Carry, HostCall, LibraryCall, LoopProgram, Repeat, Rows
from tracegrad.loops.successors import behind_reshapes, is_written_in_place, successors
from tracegrad.ops.loop import Layout
from tracegrad.passes.running import DEFAULTS, CompileOptions, compiling_with, is_excluded
from tracegrad.stages import stage


@stage("lower and fuse")
def lower(graph: Graph, options: CompileOptions = DEFAULTS) -> LoopProgram:
    """The graph must be decomposed already: see `passes.simplify.decompose`."""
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
    """The run-time sizes that are formulas of the integer inputs, and so are known before any step runs."""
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
                is_check = node.op is ops.check
                known[value] = formulas[0] if is_check else scalars.apply(node.op.name, value.dtype, *formulas)
    return {elements.buffers[value]: formula for value, formula in known.items() if value in sizes}


class _Block(Emitter):
    """The steps of one graph. An entry of `targets` is the buffer that an output must be written to, if any."""

    def __init__(
        self,
        elements: Elements,
        graph: Graph,
        inputs: list[Buffer],
        targets: Sequence[Buffer | None],
        repeated: bool = False,
    ) -> None:
        super().__init__(elements, repeated)
        elements.buffers.update(zip(graph.inputs, inputs, strict=True))
        elements.products = size_products(graph)
        # An output is computed straight into its buffer, unless it is an input, a constant or an earlier output.
        self._output_of: dict[Value, int] = {}
        for position, value in enumerate(graph.outputs):
            if behind_reshapes(value).node:
                self._output_of.setdefault(behind_reshapes(value), position)
        self._targets, self._successors = targets, {} if is_excluded("in_place") else successors(graph)
        self._promised: dict[Value, Buffer] = {}
        stored = materialized(graph, self._successors)
        for node in graph.nodes:
            if not node.outputs or node.outputs[0] in stored:
                self.node = node
                self._lower(node)
        self.node = None
        self.outputs = [
            elements.buffers[value] if self._output_of.get(behind_reshapes(value)) == i else self.copy(value, target)
            for i, (value, target) in enumerate(zip(graph.outputs, targets, strict=True))
        ]
        sizes = size_buffers(extent for value in graph.outputs for extent in elements.extents(value.shape))
        self.steps = fuse(self.unfused, {*self.outputs, *sizes}, self.copied_from)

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
            self.unfused.append(call(node, [*map(self.in_memory, node.inputs)], given, results, wanted))
        elif op is ops.from_pairs:
            self.copy(node.inputs[0], results[0])
        elif op is ops.dot:
            emit_product(self, node, *results)
        elif op is ops.contract:
            emit_contraction(self, node, *results)
        elif op is ops.check:
            emit_check(self, node, *results)
        elif op in (ops.scatter_add, ops.scatter_onto, ops.scatter):
            emit_scatter(self, node, *results)
        elif is_written_in_place(node):
            emit_update(self, node, *results)
        elif isinstance(op, ops.Running):
            emit_running(self, node, *results)
        elif isinstance(op, ops.Reduction) and not is_unrolled(node):
            emit_reduction(self, node, op.combine, *results)
        elif is_piecewise(node):
            emit_piecewise(self, node, *results)
        else:
            self.map(node.outputs[0], results[0], lambda at: e.compute(node.outputs[0], at))
        e.buffers.update(zip(node.outputs, results, strict=True))

    def _branch(self, node: Node, results: list[Buffer]) -> None:
        index, *operands = map(self.in_memory, node.inputs)
        blocks = [
            _Block(self.elements.nested(), graph, operands, results, self.repeated).steps for graph in node.graphs
        ]
        self.unfused.append(Branch(index, operands, results, blocks, node))

    def _repeat(self, node: Node, results: list[Buffer]) -> None:
        e, loop = self.elements, Layout(**node.params)
        starts, xs, consts = loop.inputs(node.inputs)
        count, finals, _ = loop.results(results)

        for start, final in zip(starts, finals, strict=True):
            self.start_from(start, final)
        carries = [
            Carry(final, e.room_for(start), e.room_for(start)) for start, final in zip(starts, finals, strict=True)
        ]
        reads = [Rows(self.in_memory(x), e.room_for(x, 1)) for x in xs]
        ys = zip(loop.results(results)[2], loop.results(node.outputs)[2], strict=True)
        writes = [Rows(buffer, e.room_for(y, 1)) for buffer, y in ys]
        fixed, stop = [self.in_memory(const) for const in consts], Buffer(BOOL, ()) if loop.stops else None
        inputs = [*(carry.current for carry in carries), *(x.row for x in reads), *fixed]
        targets = [*(carry.next for carry in carries), *(y.row for y in writes), *[stop] * loop.stops]
        body = _Block(e.nested(), loop.body, inputs, targets, repeated=True).steps
        for i, carry in enumerate(() if is_excluded("in_place") else carries):
            if ix.estimate(carry.current.size) > MOST_SCALARS and can_overwrite(body, carry.current, carry.next):
                drop_copies(body, carry.current, carry.next)
                carries[i] = carry._replace(in_place=True)
        (length,), counter = e.extents(loop.shape), count[0] if count else None
        self.unfused.append(Repeat(length, loop.reverse, carries, reads, writes, fixed, body, stop, counter, node))
