"""The contents of a file, verified, and how they join the trace of a call."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.exporting.parameters import Parameter, conformed, read_fixed, read_tree
from tracegrad.exporting.reading import ORIGINS, GraphReader, read_constants
from tracegrad.exporting.schema import (
    ANYTHING,
    BOOL,
    COUNT,
    INT,
    TEXT,
    Kind,
    Malformed,
    expect,
    many,
    one_of,
    optional,
    read_fields,
    record,
)
from tracegrad.ir import Constant, Graph, Type, Value
from tracegrad.ir.dtypes import HANDLE
from tracegrad.ir.interpreter import Arrays
from tracegrad.ops import Copy, Expr
from tracegrad.random import RandomStreams
from tracegrad.trace import Cell, Form, Skeleton, Trace, Tracer, assign, current_trace, wrap
from tracegrad.trace.layout import require_c_order
from tracegrad.trace.recording import HOLE
from tracegrad.trace.write_back import Argument
from tracegrad.transforms.shared import shared

_FORMS = one_of({"array": Form.ARRAY, "scalar": Form.SCALAR, "weak": Form.WEAK})


def _reading(read: Any) -> Kind:
    return Kind(ANYTHING.write, lambda stored, _: read(stored))


def _read_dynamic(stored: Any) -> Any:
    if type(stored) is not dict:
        return BOOL.read(stored, None)
    return read_fields(stored, dict.fromkeys(stored, many(INT)))


def _read_result(stored: Any) -> Any:
    is_value = type(stored) is dict and "form" in stored
    return read_fields(stored, {"form": _FORMS})["form"] if is_value else read_fixed(stored).value


_CONTENTS = {
    "version": COUNT,
    "name": TEXT,
    "parameters": many(_reading(Parameter)),
    "dynamic": _reading(_read_dynamic),
    "fastmath": BOOL,
    "captures": many(record(dict, kind=one_of("array shared stream"), name=optional(TEXT), strict=BOOL)),
    "results": record(dict, tree=ANYTHING, leaves=many(_reading(_read_result))),
    "writes": many(COUNT),
    "in_c_order": many(record(dict, input=COUNT, dense=BOOL)),
    "graph": ANYTHING,
    "constants": ANYTHING,
    "origins": ORIGINS,
}


class Program:
    """The graph's inputs are the arguments, each after the sizes of its dynamic axes, and then the `captures`."""

    # With no dictionary, the walk that watches what a jitted function reads stops here.
    __slots__ = ("_arguments", "_fields", "_forms", "_graph", "_results", "captures", "signature")

    def __init__(self, contents: Any, arrays: Mapping[str, np.ndarray], device: str | None) -> None:
        self._fields = fields = read_fields(contents, _CONTENTS)
        self.signature = inspect.Signature([parameter.declared for parameter in fields["parameters"]])
        reader = GraphReader(read_constants(fields["constants"], arrays), fields["origins"])
        self._graph = graph = reader.graph(fields["graph"])
        leaves = fields["results"]["leaves"]
        self._forms = [leaf for leaf in leaves if isinstance(leaf, Form)]
        structure = read_tree(fields["results"]["tree"], len(leaves))
        self._results = Skeleton(structure, tuple(HOLE if isinstance(leaf, Form) else leaf for leaf in leaves))

        first = len(graph.inputs) - len(fields["captures"])
        expect(first >= 0, f"at most {len(graph.inputs)} captures", len(fields["captures"]))
        sizes = [size for value in graph.inputs[:first] for size in value.type.sizes]
        measuring = set(sizes)
        self._arguments = [value for value in graph.inputs[:first] if value not in measuring]
        self.captures = [
            _capture(entry, arrays.get(f"capture{position}"), value.type, device)
            for position, (entry, value) in enumerate(zip(fields["captures"], graph.inputs[first:], strict=True))
        ]
        self._require_consistent(first, sizes)

    def _require_consistent(self, first: int, sizes: list[Value]) -> None:
        graph, fields = self._graph, self._fields
        count = sum(leaf is None for parameter in fields["parameters"] for leaf in parameter.leaves)
        expect(len(self._arguments) == count, f"a graph of {count} arguments", len(self._arguments))
        expect(len(set(sizes) & set(graph.inputs[:first])) == len(sizes), "an input for each dynamic axis", sizes)
        expect(all(x.dtype != HANDLE for x in (*graph.inputs, *graph.outputs)), "arrays in and out", "a list")
        count = len(self._forms) + len(fields["writes"])
        expect(len(graph.outputs) == count, f"a graph of {count} outputs", len(graph.outputs))
        cells = [x for x, source in zip(graph.inputs[first:], self.captures, strict=True) if isinstance(source, Cell)]
        writable = {*self._arguments, *cells}
        targets = {i: x.type for i, x in enumerate(graph.inputs) if x in writable}
        for position, new in zip(fields["writes"], graph.outputs[len(self._forms) :], strict=True):
            expect(targets.get(position) == new.type, "a write to an argument or to state, of its type", position)
        for entry in fields["in_c_order"]:
            expect(entry["input"] in targets and entry["input"] < first, "an argument", entry["input"])

    @property
    def name(self) -> str:
        return self._fields["name"]

    @property
    def jit_options(self) -> dict[str, Any]:
        static = [parameter.name for parameter in self._fields["parameters"] if parameter.is_static]
        return {"static_argnames": static, "dynamic": self._fields["dynamic"], "fastmath": self._fields["fastmath"]}

    def require_state_fits(self) -> None:
        for value, source in zip(reversed(self._graph.inputs), reversed(self.captures), strict=False):
            if isinstance(source, Cell) and source.array.shape != value.shape:
                raise ValueError(f"the function was exported for the shape {value.shape}, which {source!r} must keep")

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Does to the innermost trace what the original function did."""
        try:
            bound = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"the function was exported as {self.name}{self.signature}: {error}") from None
        self.require_state_fits()
        trace, graph = current_trace(), self._graph
        named = [pair for each in self._fields["parameters"] for pair in each.values_of(bound[each.name])]
        sources, operands = {}, {}
        for value, (name, leaf) in zip(self._arguments, named, strict=True):
            sources[value], operands[value] = leaf, conformed(f"the argument {name}", leaf, value.type)
            pairs = zip(value.shape, operands[value].shape, strict=True)
            operands.update((size, trace.size(dim)) for size, dim in pairs if isinstance(size, Value))
        for value, source in zip(graph.inputs[len(operands) :], self.captures, strict=True):
            sources[value], operands[value] = source, trace.lift(source)
        for entry in self._fields["in_c_order"]:
            if isinstance(leaf := sources[graph.inputs[entry["input"]]], Tracer) and leaf.storage:
                require_c_order(leaf.storage)

        outputs = _inline(trace, graph, operands)
        for position, new in zip(self._fields["writes"], outputs[len(self._forms) :], strict=True):
            target = sources[graph.inputs[position]]
            if not isinstance(target, Cell):
                _require_written_alone(target, named)
            assign(target if isinstance(target, Cell) else Argument(target, position), wrap(new))
        return self._results.fill(map(wrap, outputs, self._forms))


def _capture(entry: Mapping[str, Any], array: Any, type: Type, device: str | None) -> Any:
    if isinstance(array, Cell):  # from a pickle
        return array
    if array is None or Type(array.dtype, array.shape) != type:
        raise Malformed(f"a captured {entry['kind']} has no array of dtype {type.dtype} and shape {type.shape}")
    if entry["kind"] == "shared":
        return shared(array, entry["name"], strict=entry["strict"], borrow=True, device=device)
    if entry["kind"] == "array":
        return array
    stream = RandomStreams(0)
    stream.set_state(array)
    return stream


def _require_written_alone(target: Any, named: Sequence[tuple[str, Any]]) -> None:
    if isinstance(target, Tracer):
        names = [name for name, x in named if x is target or (isinstance(x, Tracer) and x.storage is target.storage)]
        if not target.storage:
            raise ValueError(f"the function writes to its argument {names[0]}, so that must be an array")
        if len(names) > 1:
            raise ValueError(f"the function writes to one of {' and '.join(names)}, which share memory; pass a copy")


def _inline(trace: Trace, graph: Graph, operands: Mapping[Value, Expr]) -> list[Expr]:
    """Where a dynamic axis has a fixed size in this trace, the sizes that follow from it are fixed too."""
    copy, origin = Copy(trace, ((value, x.value) for value, x in operands.items())), trace.origin
    sizes = (size for value in graph.inputs for size in value.type.sizes)
    known = Arrays((size, fixed.data) for size in sizes if isinstance(fixed := copy[size], Constant))
    try:
        for node in graph.nodes:
            follows = isinstance(node.op, ops.Elementwise) and any(x in known for x in node.inputs)
            if follows and all(x in known or isinstance(x, Constant) for x in node.inputs):
                with np.errstate(all="ignore"):
                    known.run(node)
                copy[node.outputs[0]] = Constant.of(known[node.outputs[0]])
            else:
                copy.node(node)
    finally:
        trace.origin = origin
    return [copy.expr(value) for value in graph.outputs]
