"""Types, values, nodes and graphs."""

from __future__ import annotations

import importlib
import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from tracegrad.ir.dtypes import HANDLE, INT64, DType, as_bits
from tracegrad.ir.maps import EMPTY
from tracegrad.lazy import computed_once
from tracegrad.places import place

# A dimension is fixed, or is an int64 scalar of the same graph: a run-time size.
Dim: TypeAlias = "int | Value"
Shape: TypeAlias = tuple[Dim, ...]
Params: TypeAlias = Mapping[str, Any]


class Type(NamedTuple):
    """The dtype and the shape of an array."""

    dtype: DType
    shape: Shape = ()

    @property
    def sizes(self) -> list[Value]:
        """The dimensions that are known only at run time."""
        for dim in self.shape:
            if type(dim) is not int:
                return [dim for dim in self.shape if isinstance(dim, Value)]
        return []


def estimated_count(dims: Sequence[Dim], run_time_size: float = math.inf) -> float:
    """The number of elements in a shape, for heuristics, with each run-time size taken to be `run_time_size`."""
    return 0 if 0 in dims else math.prod([dim if isinstance(dim, int) else run_time_size for dim in dims])


class Origin(NamedTuple):
    """The user's line that a node came from. `stabilize` is false where formulas must stay as written."""

    file: str
    line: int
    stabilize: bool = True
    derivative_of: str = ""  # the operation on that line whose derivative the node is part of
    backward: bool = False  # it was made by transposition

    def __str__(self) -> str:
        return place(self.file, self.line)


UNKNOWN = Origin("<unknown>", 0)


class Effect(IntEnum):
    """What a node does besides giving results. A node that holds graphs has the strongest effect inside them."""

    PURE = 0
    MAY_FAIL = 1  # never dropped and never moved past its condition; two equal ones may merge
    ORDERED = 2  # never dropped, merged, moved or replayed


class Value:
    """An array that is assigned once: a graph's input, a node's output or a `Constant`. Compared by identity."""

    __slots__ = ("__weakref__", "node", "type")

    def __init__(self, type: Type, node: Node | None = None) -> None:
        self.type, self.node = type, node

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def __repr__(self) -> str:
        """A run-time size shows as "?" in the shapes that messages name."""
        return "?" if self.type == Type(INT64) else object.__repr__(self)


class Constant(Value):
    """A known array of fixed shape, usable in any graph. When every element is the same, `data` holds just one."""

    __slots__ = ("data",)
    _uniform: ClassVar[weakref.WeakValueDictionary[tuple[Type, bytes], Constant]] = weakref.WeakValueDictionary()

    def __init__(self, type: Type, data: np.ndarray) -> None:
        super().__init__(type)
        self.data = data

    @classmethod
    def full(cls, type: Type, element: Any) -> Constant:
        """Equal types and bit patterns give the same object, so that identity finds common subexpressions."""
        data = np.array(EMPTY if type.dtype == HANDLE else element, type.dtype)  # the one constant map
        key = (type, data.tobytes())
        return cls._uniform.get(key) or cls._uniform.setdefault(key, cls(type, data))

    @classmethod
    def of(cls, array: np.ndarray) -> Constant:
        """Keeps `array` itself where it can: nobody may write to it afterwards."""
        type = Type(array.dtype, array.shape)
        bits, first, last = as_bits(array), (0,) * array.ndim, (-1,) * array.ndim  # `flat` stops at 32 axes
        if array.size == 0 or (bits[first] == bits[last] and (bits == bits[first]).all()):
            return cls.full(type, array[first] if array.size else 0)
        return cls(type, np.require(array, requirements=["C", "A"]))

    @property
    def array(self) -> np.ndarray:
        return self.data if self.data.shape == self.shape else np.broadcast_to(self.data, self.shape)  # type: ignore[arg-type]


# In the types that an operation gives, the run-time size that is the node's own first result.
FIRST_RESULT = Value(Type(INT64))


class Op:
    """What the IR needs to know of an operation. `tracegrad.ops` defines them."""

    name: str
    runs_user_code = False  # and so may raise, never return, or read what is outside the graph, whatever its effect

    def result_types(self, inputs: Sequence[Value], params: Params) -> Sequence[Type]:
        raise NotImplementedError

    def run(self, arrays: Sequence[np.ndarray], params: Params) -> Sequence[np.ndarray]:
        """The results by NumPy. Run-time sizes in `params` have become ints."""
        raise NotImplementedError

    def effect(self, params: Params) -> Effect:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


class Node:
    """One operation. A parameter that is a tuple may hold run-time sizes. One named "graphs" holds closed graphs."""

    __slots__ = ("inputs", "op", "origin", "outputs", "params", "sizes")

    def __init__(self, op: Op, inputs: Sequence[Value], params: Params, origin: Origin) -> None:
        self.op, self.inputs, self.params, self.origin = op, tuple(inputs), params, origin
        self.sizes: tuple[Value, ...] = _sizes_in(params) if params else ()
        types = op.result_types(inputs, params)
        self.outputs: tuple[Value, ...]
        if len(types) == 1:
            self.outputs = (Value(types[0], self),)
        else:
            self.outputs = tuple([Value(type, self) for type in types])
            for value in self.outputs[1:]:
                value.type = self.resolved(value.type)

    @classmethod
    def of_type(cls, type: Type, op: Op, inputs: Sequence[Value], params: Params, origin: Origin) -> Node:
        """Skips the type rule, for a node like an earlier one with one result and no run-time size."""
        node = object.__new__(cls)
        node.op, node.inputs, node.params, node.origin, node.sizes = op, tuple(inputs), params, origin, ()
        node.outputs = (Value(type, node),)
        return node

    def resolved(self, type: Type) -> Type:
        """`type`, with this node's first result in place of `FIRST_RESULT`."""
        return Type(type.dtype, tuple(self.outputs[0] if dim is FIRST_RESULT else dim for dim in type.shape))

    @property
    def uses(self) -> tuple[Value, ...]:
        """All that it reads: its inputs, and the run-time sizes in its parameters."""
        return self.inputs + self.sizes

    @property
    def effect(self) -> Effect:
        return self.op.effect(self.params)

    @property
    def graphs(self) -> list[Graph]:
        return [*self.params.get("graphs", ())]

    def params_with(self, sizes: Mapping[Value, Any]) -> Params:
        """The parameters, with each run-time size replaced."""
        if not self.sizes:
            return self.params
        return {name: replace_sizes(p, sizes) if type(p) is tuple else p for name, p in self.params.items()}


def _sizes_in(params: Params) -> tuple[Value, ...]:
    return tuple([x for param in params.values() if type(param) is tuple for x in param if isinstance(x, Value)])


def replace_sizes(dims: tuple[Any, ...], sizes: Mapping[Value, Any]) -> tuple[Any, ...]:
    """`dims`, with what `sizes` gives for each run-time size."""
    return tuple(as_dim(sizes[dim]) if isinstance(dim, Value) else dim for dim in dims)


def as_dim(size: Value | np.ndarray | int) -> Dim:
    """A size that turns out to be known becomes a plain int."""
    if isinstance(size, Constant):
        return int(size.data)
    return size if isinstance(size, Value) else int(size)


class Graph:
    """A closed function: nodes in the order they run, using only inputs, constants and earlier results."""

    def __init__(
        self, inputs: Iterable[Value], nodes: Iterable[Node], outputs: Iterable[Value], names: Sequence[str] = ()
    ) -> None:
        self.inputs, self.nodes, self.outputs = tuple(inputs), tuple(nodes), tuple(outputs)
        self.names = names  # of the inputs, if it is to be shown

    # A graph never changes. Passes ask these questions, to find that they have nothing to do.

    @computed_once
    def effect(self) -> Effect:
        return max([node.op.effect(node.params) for node in self.nodes], default=Effect.PURE)

    @computed_once
    def operations(self) -> frozenset[Op]:
        """Those of nested graphs too."""
        return frozenset([node.op for node in self.nodes]).union(*(inner.operations for inner in self._nested()))

    @computed_once
    def dtypes(self) -> frozenset[DType]:
        """Those of nested graphs too."""
        values = [*self.inputs, *self.outputs, *(x for node in self.nodes for x in node.inputs + node.outputs)]
        return frozenset([value.type.dtype for value in values]).union(*(inner.dtypes for inner in self._nested()))

    def _nested(self) -> list[Graph]:
        return [inner for node in self.nodes if "graphs" in node.params for inner in node.graphs]

    def all_nodes(self) -> Iterator[Node]:
        """Those of nested graphs too."""
        for node in self.nodes:
            yield node
            for inner in node.params.get("graphs", ()):
                yield from inner.all_nodes()

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, each listed once."""
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs + node.sizes):
                users.setdefault(value, []).append(node)
        return users

    def pruned(self, keep_effects: bool = True) -> Graph:
        """This graph without its dead code."""
        live, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs) or (keep_effects and node.effect):
                kept.append(node)
                live.update(node.inputs + node.sizes)
        return Graph(self.inputs, reversed(kept), self.outputs)

    def __str__(self) -> str:
        from tracegrad.ir.printer import format_graph

        return format_graph(self)

    __repr__ = __str__

    # Pictures are made in a layer above this one.

    def dot(self) -> str:
        """Gives the graph in Graphviz's DOT language."""
        return importlib.import_module("tracegrad.display.dot").to_dot(self)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Writes a .svg, .png, .pdf or .dot file. All but the last need the `viz` extra and Graphviz's `dot`."""
        importlib.import_module("tracegrad.display.graphs").draw(self, path)

    def _repr_html_(self) -> str:
        return importlib.import_module("tracegrad.display.graphs").graph_card(self)
