"""Outside `jit` a function is traced on every call. What passes make of its graph is remembered by the graph's outline.

An outline is all that a pass can see: operations, parameters, types and source lines. Constants that no pass looks into
become inputs, so that other data, or another step size, finds the same entry.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Type, Value
from tracegrad.ir.dtypes import is_inexact
from tracegrad.ops import Builder, Copy, Linearized
from tracegrad.passes.stabilize import can_steer, is_subject, stabilize
from tracegrad.runtime.collector import collecting_rarely
from tracegrad.runtime.plan import Plan
from tracegrad.trace.memo import Memo

Derived = TypeVar("Derived", bound=Graph | Linearized | Plan)

_PARTS_A_NODE = 5
_BYTES_A_NODE = 256
_MOST_BYTES = 1 << 16  # of a constant whose contents are part of a key
_memo = Memo(capacity=150_000)  # nodes


class _Key:
    """Hashed once, however often it is looked up."""

    def __init__(self, parts: list[Any], weight: int) -> None:
        self._parts, self._hash = parts, hash(tuple(parts))
        self.weight = weight

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._parts == other._parts


class Outline(NamedTuple):
    """A stabilised `graph()`, which takes `constants` after the original's inputs. With no key, nothing is kept."""

    graph: Callable[[], Graph]
    constants: Sequence[Constant] = ()
    key: _Key | None = None

    def derived(self, details: Hashable, make: Callable[[], Derived]) -> Derived:
        """`make()`, which must depend on nothing but the graph and the `details`."""
        if self.key is None:
            return make()
        found = _memo.get((self.key, details))
        if found is None:
            with collecting_rarely():
                found = make()
            _memo.put((self.key, details), found, self.key.weight + _weight(found))
        return found

    def plan(self) -> Plan:
        return self.derived("itself", lambda: Plan(self.graph()))


def _weight(made: Graph | Linearized | Plan) -> int:
    if isinstance(made, Linearized):
        return _weight(made.primal) + _weight(made.linear)
    return len(made.nodes) if isinstance(made, Graph) else len(made)


def stabilized(graph: Graph, remember: bool = True) -> Outline:
    """Stabilising reads numbers, so a new one runs that pass again. The later passes are spared even then."""
    if not remember:
        return Outline(lambda: stabilize(graph))
    if not any(map(is_subject, {node.op for node in graph.nodes})):
        key, constants = _read(graph, _is_data)
        return Outline(lambda: stabilize(_with_inputs_for(constants, graph)), [*map(_operand, constants)], key)
    key, arrays = _read(graph, lambda constant: not can_steer(constant))
    outline: Outline | None = _memo.get(key)
    if outline is None:
        stable = stabilize(_with_inputs_for(arrays, graph))
        stable_key, constants = _read(stable, _is_data)
        outline = Outline(lambda: _with_inputs_for(constants, stable), [*map(_operand, constants)], stable_key)
        if key:
            _memo.put(key, outline, 2 * key.weight + len(stable.nodes))
    return outline._replace(constants=[*map(_operand, arrays), *outline.constants]) if arrays else outline


def _is_data(constant: Constant) -> bool:
    """An integer may be a size, and a zero is what a sum starts from."""
    return constant.data.ndim > 0 or (is_inexact(constant.type.dtype) and constant.data.item() != 0)


def _operand(constant: Constant) -> Constant:
    """What is passed for a constant: one element, if they are all the same."""
    return constant if constant.data.shape == constant.type.shape else Constant(Type(constant.dtype), constant.data)


def _with_inputs_for(constants: Sequence[Constant], graph: Graph) -> Graph:
    if not constants:
        return graph
    builder = Builder()
    copy = Copy(builder)
    copy.inputs(graph.inputs)
    for constant in constants:
        copy[constant] = builder.input(_operand(constant).type).broadcast_to(constant.shape).value
    for node in graph.nodes:
        copy.node(node)
    return builder.finish(map(copy.expr, graph.outputs))


def _read(graph: Graph, becomes_input: Callable[[Constant], bool]) -> tuple[_Key | None, list[Constant]]:
    reader = _Reader(graph, becomes_input)
    try:
        parts = reader.parts()
    except _Opaque:
        return None, []
    return _Key(parts, 1 + len(parts) // _PARTS_A_NODE + reader.extra_weight), reader.constants


class _Opaque(Exception):
    """The graph holds what a key cannot stand for: a user's function, or a large array."""


class _Reader(dict[Value, Hashable]):
    """Names each value by its place in the graph."""

    def __init__(self, graph: Graph, becomes_input: Callable[[Constant], bool]) -> None:
        super().__init__(zip(graph.inputs, range(len(graph.inputs)), strict=True))
        self._graph, self._becomes_input = graph, becomes_input
        self.constants: list[Constant] = []
        self.extra_weight = 0

    def parts(self) -> list[Any]:
        name = self.__getitem__
        parts: list[Any] = [self._part(value.type) if value.type.sizes else value.type for value in self._graph.inputs]
        for node in self._graph.nodes:
            parts += node.op, node.origin, *map(name, node.inputs)
            if node.params:
                is_plain = not node.sizes and not isinstance(node.op, ops.ManyResults)
                parts += node.params.items() if is_plain else map(self._part, node.params.items())
            for value in node.outputs:
                self[value] = len(self)
        return [*parts, "gives", *map(name, self._graph.outputs)]

    def __missing__(self, constant: Value) -> Hashable:
        assert isinstance(constant, Constant)
        data, number = constant.data, len(self)
        if self._becomes_input(constant):
            self.constants.append(constant)
            self[constant] = number, constant.type, data.ndim
        elif not data.ndim:
            self[constant] = constant  # equal ones are one object
        elif data.nbytes <= _MOST_BYTES:
            self.extra_weight += data.nbytes // _BYTES_A_NODE
            self[constant] = number, constant.type, data.tobytes()
        else:
            raise _Opaque
        return self[constant]

    def _part(self, param: Any) -> Hashable:
        if isinstance(param, Value):
            return Value, self[param]
        if isinstance(param, tuple):
            return tuple(map(self._part, param))
        if isinstance(param, Graph):
            key = _read(param, lambda constant: False)[0]
            if key is None:
                raise _Opaque
            self.extra_weight += key.weight
            return key
        if param is None or isinstance(param, int | str | type | np.dtype):
            return param
        raise _Opaque
