"""From JSON and arrays to a graph, in which every node has been through its type rule and its safeguards."""

from __future__ import annotations

import math
import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import VerificationError
from tracegrad.exporting.assumptions import admit
from tracegrad.exporting.primitives import DIMS, STORABLE
from tracegrad.exporting.rules import read_rule
from tracegrad.exporting.safeguards import Safeguards
from tracegrad.exporting.schema import (
    ANYTHING,
    BOOL,
    COUNT,
    DTYPE,
    INT,
    MOST_ELEMENTS,
    TEXT,
    Kind,
    Malformed,
    expect,
    many,
    read_fields,
    record,
)
from tracegrad.ir import Constant, Dim, Graph, Node, Origin, Type, Value, verify
from tracegrad.ir.dtypes import HANDLE, INT64
from tracegrad.ir.graph import as_dim
from tracegrad.limits import MOST_AXES, MOST_NESTED_TRACES

MOST_NESTING = MOST_NESTED_TRACES + 4  # layers and custom rules add graphs of their own
_LIST = many(ANYTHING)
_NODE = {"op": TEXT, "operands": _LIST, "params": ANYTHING, "results": COUNT, "origin": COUNT}
ORIGINS = many(record(Origin, file=TEXT, line=COUNT, stabilize=BOOL, derivative_of=TEXT, backward=BOOL))


def _require_sane(type: Type) -> None:
    fixed = [dim for dim in type.shape if not isinstance(dim, Value)]
    expect(len(type.shape) <= MOST_AXES, f"at most {MOST_AXES} axes", len(type.shape))
    is_sane = min(fixed, default=0) >= 0 and math.prod(filter(None, fixed)) <= MOST_ELEMENTS
    expect(is_sane, "a shape that an array can have", type.shape)


def read_constants(stored: Any, arrays: Mapping[str, np.ndarray]) -> dict[str, Constant]:
    expect(type(stored) is dict, "an object of constants", stored)
    return {name: _constant(name, entry, arrays) for name, entry in stored.items()}


def _constant(name: str, stored: Any, arrays: Mapping[str, np.ndarray]) -> Constant:
    type = Type(**read_fields(stored, {"dtype": DTYPE, "shape": many(COUNT)}))
    _require_sane(type)
    if type.dtype == HANDLE:
        return Constant.full(type, 0)
    data = arrays.get(name)
    if data is None or data.dtype != type.dtype or data.shape not in ((), type.shape):
        raise Malformed(f"the constant {name!r} has no array of dtype {type.dtype} and shape {type.shape}")
    return Constant.of(data) if data.ndim else Constant.full(type, data)


class GraphReader:
    """For one graph."""

    def __init__(self, constants: Mapping[str, Constant], origins: Sequence[Origin], depth: int = 0) -> None:
        self._constants, self._origins, self._depth = constants, origins, depth
        self._values: list[Value] = []

    def graph(self, stored: Any) -> Graph:
        expect(self._depth <= MOST_NESTING, f"graphs nested at most {MOST_NESTING} deep", self._depth)
        parts = read_fields(stored, dict.fromkeys(("inputs", "nodes", "outputs"), _LIST))
        # A size may come after the input that it measures, so the dtypes are settled first.
        types = [read_fields(entry, {"dtype": DTYPE, "shape": _LIST}) for entry in parts["inputs"]]
        inputs = [Value(Type(type["dtype"], (0,) * len(type["shape"]))) for type in types]
        self._values += inputs
        for value, type in zip(inputs, types, strict=True):
            value.type = Type(value.dtype, DIMS.read([*type["shape"]], self))
            _require_sane(value.type)
        safe = Safeguards(inputs)
        for position, node in enumerate(parts["nodes"]):
            self._values += self._node(safe, position, node).outputs
        graph = Graph(inputs, safe.nodes, map(self._value, parts["outputs"]))
        return graph if self._depth else verified(graph)

    def nested(self, stored: Any) -> Graph:
        return GraphReader(self._constants, self._origins, self._depth + 1).graph(stored)

    def rule_graph(self, stored: Any) -> Graph:
        """The verifier does not look into rules by itself."""
        return verified(self.nested(stored))

    def dim(self, stored: Any) -> Dim:
        if type(stored) is not dict:
            return INT.read(stored, self)
        size = read_fields(stored, {"value": Kind(ANYTHING.write, lambda name, _: self._value(name))})["value"]
        expect(size.type == Type(INT64), "a size that is an int64 scalar", size.type)
        return as_dim(size)

    def _value(self, stored: Any) -> Value:
        if type(stored) is str and stored in self._constants:
            return self._constants[stored]
        expect(type(stored) is int and 0 <= stored < len(self._values), "a constant or an earlier value", stored)
        return self._values[stored]

    def _node(self, safe: Safeguards, position: int, stored: Any) -> Node:
        fields = read_fields(stored, _NODE)
        name = fields["op"]
        if name not in STORABLE:
            raise Malformed(f"node {position} is an unknown primitive, {name!r}; a newer tracegrad may have written it")
        try:
            return admit(safe, self._typed(**fields))
        except (VerificationError, ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
            raise Malformed(f"node {position} ({name}): {error or type(error).__name__}") from None

    def _typed(self, op: str, operands: Sequence[Any], params: Any, results: int, origin: int) -> Node:
        entry, inputs = STORABLE[op], [*map(self._value, operands)]
        expect(len(inputs) in entry.operands, "another number of operands", len(inputs))
        expect(origin < len(self._origins), f"one of {len(self._origins)} origins", origin)
        params = read_fields(params, entry.params, self)
        if op == "custom":
            params["rule"] = read_rule(params["rule"], params["graphs"][0], self)
        if params.get("coupled") is False:  # derivative rules tell by its absence
            del params["coupled"]
        node = Node(ops.PRIMITIVES[op], inputs, params, self._origins[origin])
        expect(len(node.outputs) == results, f"{results} results", len(node.outputs))
        rank = max((len(value.shape) for value in (*inputs, *node.outputs)), default=0)
        axes = [*params.get("axes", ()), *([params["axis"]] if "axis" in params else [])]
        expect(all(axis < rank for axis in axes), f"axes below {rank}", axes)
        if "template" in params:
            _require_fields(params["template"], len(inputs) - (op == "assertion"))
        for value in node.outputs:
            _require_sane(value.type)
        return node


def _require_fields(template: str, count: int) -> None:
    for _, field, _, conversion in string.Formatter().parse(template):
        is_known = field is None or (field.isdecimal() and int(field) + (conversion == "c") < count)
        expect(is_known, f"a message with fields for {count} values", template)


def verified(graph: Graph) -> Graph:
    try:
        verify(graph)
    except VerificationError as error:
        raise Malformed(str(error)) from None
    return graph
