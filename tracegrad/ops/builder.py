"""Builds graphs: node by node, or by copying the nodes of another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tracegrad.ir import UNKNOWN, Constant, Dim, Graph, Node, Op, Origin, Shape, Type, Value
from tracegrad.ir.dtypes import INT64, DType
from tracegrad.ir.graph import Params, as_dim, replace_sizes
from tracegrad.ops.expr import Expr
from tracegrad.ops.primitive import PRIMITIVES

_type_of = attrgetter("type")


class Builder:
    """A graph under construction. New nodes are marked with the current `origin`."""

    def __init__(self, origin: Origin = UNKNOWN) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.origin = origin
        self.model: Node | None = None  # that is being copied. A node like it needs no type rule

    def input(self, type: Type) -> Expr:
        self.inputs.append(Value(type))
        return Expr(self, self.inputs[-1])

    def constant(self, array: np.ndarray) -> Expr:
        """`array` is kept, and must not change afterwards."""
        return Expr(self, Constant.of(array))

    def full(self, shape: Shape, element: Any, dtype: DType) -> Expr:
        if not (type := Type(dtype, shape)).sizes:
            return Expr(self, Constant.full(type, element))
        return PRIMITIVES["broadcast"](self.full((), element, dtype), shape=shape, axes=tuple(range(len(shape))))

    def iota(self, length: Dim) -> Expr:
        """0, 1, 2... as int64."""
        return self.apply(PRIMITIVES["iota"], (), {"shape": (length,)})[0]

    def size(self, dim: Dim) -> Expr:
        """A dimension as an int64 scalar."""
        return Expr(self, dim) if isinstance(dim, Value) else self.full((), dim, INT64)

    def dim(self, formula: Callable[..., Any], *dims: Dim) -> Dim:
        """Arithmetic on dimensions, which stays in Python when all of them are fixed."""
        if not any(isinstance(dim, Value) for dim in dims):
            return formula(*dims)
        return as_dim(formula(*map(self.size, dims)).value)

    def stretches(self, size: Dim, other: Dim) -> bool:
        """Whether an axis is repeated when it meets the `other`. Only a trace can tell that of a run-time size."""
        return size == 1

    def match(self, size: Dim, other: Dim, problem: str) -> Dim:
        """Checks that two sizes are equal, and gives a zero that makes whatever uses it wait for the check."""
        shown = self.size(size if isinstance(size, Value) else other)
        message = f"{problem}, where a run-time size is {{}}; here such a size must match exactly, even if it is 1"
        same = PRIMITIVES["equal"](self.size(size), self.size(other))
        return (PRIMITIVES["check"](shown, same, error=ValueError, message=message) - shown).value

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        """By NumPy's rule. Where a run-time size meets another size, `Expr.fitted` checks them later."""
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, dim in enumerate(shape, len(result) - len(shape)):
                if dim == result[axis] or dim == 1:
                    continue
                if self.stretches(result[axis], dim):
                    result[axis] = dim
                elif isinstance(dim, int):
                    if isinstance(result[axis], int):
                        names = " ".join(map(str, shapes))
                        raise ValueError(f"operands could not be broadcast together with shapes {names}")
                    result[axis] = dim
        return tuple(result)

    def emit(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        """A subclass that overrides this is handed every node, and so can rewrite a graph as it grows."""
        model = self.model
        if model and model.params is params and model.op is op and _keeps_type(model, inputs):
            node = Node.of_type(model.outputs[0].type, op, inputs, params, self.current_origin())
        else:
            node = Node(op, inputs, params, self.current_origin())
        self.nodes.append(node)
        return node.outputs

    def current_origin(self) -> Origin:
        return self.origin

    def apply(self, op: Op, operands: Sequence[Expr], params: Params) -> list[Expr]:
        return [Expr(self, value) for value in self.emit(op, [operand.value for operand in operands], params)]

    def inline(self, graph: Graph, operands: Sequence[Expr]) -> list[Expr]:
        """Adds the nodes of `graph`, on these operands, and gives its outputs."""
        copy = Copy(self, zip(graph.inputs, [operand.value for operand in operands], strict=True))
        origin = self.origin
        for node in graph.nodes:
            copy.node(node)
        self.origin = origin
        return [copy.expr(value) for value in graph.outputs]

    def inputs_like(self, values: Iterable[Value]) -> list[Expr]:
        return Copy(self).inputs(list(values))

    def finish(self, outputs: Iterable[Expr]) -> Graph:
        """The graph, without its dead code."""
        return Graph(self.inputs, self.nodes, [output.value for output in outputs]).pruned()


class Copy(dict[Value, Value]):
    """Copies one graph's nodes into a builder, mapping each old value to its new one."""

    def __init__(self, builder: Builder, known: Iterable[tuple[Value, Value]] = ()) -> None:
        super().__init__(known)
        self.builder = builder

    def __missing__(self, value: Value) -> Value:
        if isinstance(value, Constant):
            return value
        raise KeyError("a value of another graph")

    def expr(self, value: Value) -> Expr:
        return Expr(self.builder, self[value])

    def type(self, value: Value) -> Type:
        return Type(value.dtype, replace_sizes(value.shape, self)) if value.type.sizes else value.type

    def inputs(self, values: Sequence[Value]) -> list[Expr]:
        """New inputs like `values`, among which a run-time size may come after the arrays that it measures."""
        sizes = {size: Value(size.type) for value in values for size in value.type.sizes if size not in self}
        self.update(sizes)
        new = [sizes.pop(value) if value in sizes else Value(self.type(value)) for value in values]
        self.builder.inputs += new
        for value, copy in zip(values, new, strict=True):
            self.setdefault(value, copy)
        return [Expr(self.builder, value) for value in new]

    def operands(self, operands: Sequence[Expr]) -> list[Expr]:
        """New inputs for a nested graph's operands. Gives what the graph should read for each.

        Sizes in types are compared by identity: one that comes twice is read from one input, and a constant stays one.
        """
        values = [operand.value for operand in operands]
        read = self.inputs(values)
        for position, value in enumerate(values):
            if value.type == Type(INT64):
                read[position] = Expr(self.builder, value if isinstance(value, Constant) else self[value])
        return read

    def node(self, node: Node) -> None:
        builder, params = self.builder, node.params_with(self) if node.sizes else node.params
        builder.origin, builder.model = node.origin, node
        results = builder.emit(node.op, [*map(self.__getitem__, node.inputs)], params)
        if len(node.outputs) == 1:
            (self[node.outputs[0]],) = results
        else:
            self.update(zip(node.outputs, results, strict=True))

    def node_with(self, node: Node, **changed: Any) -> None:
        """Copies a node with some of its parameters changed, but not the number of its results."""
        self.builder.origin, params = node.origin, {**node.params_with(self), **changed}
        results = self.builder.emit(node.op, [self[value] for value in node.inputs], params)
        self.update(zip(node.outputs, results, strict=True))


def _keeps_type(node: Node, inputs: Sequence[Value]) -> bool:
    """Whether a copy with these inputs is certain to have the node's one result type."""
    if node.sizes or len(node.outputs) != 1 or node.outputs[0].type.sizes:
        return False
    return [*map(_type_of, node.inputs)] == [*map(_type_of, inputs)]
