"""Builds graphs. `Expr` is a value with operators and broadcasting, the language that rules are written in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tracegrad.ir import UNKNOWN, Constant, Dim, Graph, Node, Op, Origin, Shape, Type, Value
from tracegrad.ir.dtypes import BOOL, INT64, DType, is_complex
from tracegrad.ir.graph import Params, as_dim, replace_sizes
from tracegrad.ops.primitive import PRIMITIVES

_type_of = attrgetter("type")


def _binary(name: str, swapped: bool = False) -> Callable[[Expr, Any], Expr]:
    if swapped:
        return lambda self, other: PRIMITIVES[name](other, self)
    return lambda self, other: PRIMITIVES[name](self, other)


class Expr:
    """A value in a builder. Operands broadcast as in NumPy but must share a dtype, which Python numbers take on.

    `==` is not overloaded: use `ops.equal`, or compare `.value` by identity.
    """

    __slots__ = ("builder", "value")
    __array_ufunc__ = None

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value

    @property
    def dtype(self) -> DType:
        return self.value.type.dtype

    @property
    def shape(self) -> Shape:
        return self.value.type.shape

    @property
    def ndim(self) -> int:
        return len(self.value.type.shape)

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swapped=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __and__, __or__, __xor__ = _binary("bitwise_and"), _binary("bitwise_or"), _binary("bitwise_xor")
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)

    def __neg__(self) -> Expr:
        return PRIMITIVES["negative"](self)

    def __invert__(self) -> Expr:
        return PRIMITIVES["invert"](self)

    def __abs__(self) -> Expr:
        return PRIMITIVES["absolute"](self)

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth value")

    def astype(self, dtype: DType) -> Expr:
        """Never drops an imaginary part: for that, take `real` first."""
        if dtype == self.dtype:
            return self
        if is_complex(self.dtype) and not is_complex(dtype):
            if dtype != BOOL:
                raise TypeError(f"real numbers are needed here, not {self.dtype}; take .real or abs() first")
            return PRIMITIVES["not_equal"](self, 0)
        return PRIMITIVES["convert"](self, dtype=dtype)

    @property
    def real(self) -> Expr:
        return PRIMITIVES["real"](self) if is_complex(self.dtype) else self

    @property
    def imag(self) -> Expr:
        return PRIMITIVES["imag"](self) if is_complex(self.dtype) else self.full_like(0)

    def conj(self) -> Expr:
        return PRIMITIVES["conjugate"](self) if is_complex(self.dtype) else self

    def full_like(self, element: Any) -> Expr:
        return self.builder.full(self.shape, element, self.dtype)

    def reshape(self, shape: Iterable[Dim]) -> Expr:
        shape = tuple(shape)
        return self if shape == self.shape else PRIMITIVES["reshape"](self, shape=shape)

    def transpose(self, order: Iterable[int]) -> Expr:
        order = tuple(order)
        return self if order == tuple(range(self.ndim)) else PRIMITIVES["transpose"](self, order=order)

    def move_axis(self, source: int, destination: int) -> Expr:
        order = [axis for axis in range(self.ndim) if axis != source]
        order.insert(destination, source)
        return self.transpose(order)

    def expand(self, shape: Shape, axes: Iterable[int]) -> Expr:
        """Repeats this value along `axes` of `shape`: the inverse, in shape, of a reduction over them."""
        axes = tuple(axes)
        if not axes:
            return self
        if isinstance(self.value, Constant) and self.value.data.ndim == 0:
            return self.builder.full(shape, self.value.data, self.dtype)
        return PRIMITIVES["broadcast"](self, shape=shape, axes=axes)

    def broadcast_to(self, shape: Shape) -> Expr:
        if shape == self.shape:
            return self
        if not self.shape:
            return self.expand(shape, range(len(shape)))
        lead = len(shape) - self.ndim
        pairs = zip(self.shape, shape[lead:], strict=False)
        own = tuple(1 if self.builder.stretches(dim, wanted) else wanted for dim, wanted in pairs)
        if lead < 0 or common_shape(self.shape, own) is None:
            raise ValueError(f"cannot broadcast shape {self.shape} to {shape}")
        repeated = [axis for axis in range(len(shape)) if axis < lead or own[axis - lead] != shape[axis]]
        kept = [dim for axis, dim in enumerate(shape) if axis not in repeated]
        return self.fitted(own).reshape(kept).expand(shape, repeated)

    def fitted(self, shape: Shape) -> Expr:
        """This value as one of `shape`, which may differ from its own in run-time sizes. Those are checked."""
        if shape == self.shape:
            return self
        starts = tuple(
            0
            if own == wanted
            else self.builder.match(own, wanted, f"shapes {self.shape} and {shape} differ on axis {i}")
            for i, (own, wanted) in enumerate(zip(self.shape, shape, strict=True))
        )
        return PRIMITIVES["slice"](self, starts=starts, steps=(1,) * self.ndim, shape=shape)

    def sum(self, axes: Iterable[int]) -> Expr:
        axes = tuple(axes)
        return PRIMITIVES["sum"](self, axes=axes) if axes else self

    # Matching, for rewrite rules

    def made_by(self, op: Op) -> list[Expr] | None:
        """The operands, if this is a result of `op`."""
        node = self.value.node
        return [Expr(self.builder, value) for value in node.inputs] if node and node.op is op else None

    @property
    def params(self) -> Params:
        """The parameters of the node that made this."""
        return self.value.node.params if self.value.node else {}

    @property
    def uniform(self) -> Any:
        """The one value of all elements, as a NumPy scalar, if it is known; otherwise None."""
        value = self.value
        while value.node and value.node.op.name == "broadcast":
            value = value.node.inputs[0]
        return value.data[()] if isinstance(value, Constant) and value.data.ndim == 0 else None


def common_shape(*shapes: Shape) -> Shape | None:
    """What all can be `fitted` to, with fixed sizes where there are any. None if ranks or fixed sizes differ."""
    if len(set(map(len, shapes))) > 1:
        return None
    axes = [{dim for dim in dims if not isinstance(dim, Value)} or {dims[0]} for dims in zip(*shapes, strict=True)]
    return None if any(len(sizes) > 1 for sizes in axes) else tuple(sizes.pop() for sizes in axes)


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
        copy = Copy(self, zip(graph.inputs, [operand.value for operand in operands], strict=True))
        origin = self.origin
        for node in graph.nodes:
            copy.node(node)
        self.origin = origin
        return [copy.expr(value) for value in graph.outputs]

    def inputs_like(self, values: Iterable[Value]) -> list[Expr]:
        return Copy(self).inputs(list(values))

    def finish(self, outputs: Iterable[Expr]) -> Graph:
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


def _keeps_type(node: Node, inputs: Sequence[Value]) -> bool:
    """Whether a copy with these inputs is certain to have the node's one result type."""
    if node.sizes or len(node.outputs) != 1 or node.outputs[0].type.sizes:
        return False
    return [*map(_type_of, node.inputs)] == [*map(_type_of, inputs)]
