"""Applies a user's rewrite rule: finds its pattern in a graph, and puts its replacement there.

A pattern's graph depends on its operands' types, through promotion and broadcasting. So it is traced for the types that
occur near a likely node, and then has to match node for node.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Op, Origin, Type, Value
from tracegrad.ir.graph import Params
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.passes.rewrite import Rewriter, Rules
from tracegrad.passes.simplify.layout import whole_window
from tracegrad.passes.unify_sizes import early_nodes, unify_sizes

Types: TypeAlias = tuple[Type, ...]
Binding: TypeAlias = dict[Value, Value]  # from a pattern's values to the graph's

# How many of these a formula has depends on the types alone.
GLUE = (ops.broadcast, ops.convert, ops.reshape, ops.transpose)
_COMMUTATIVE = {ops.add, ops.multiply, ops.maximum, ops.minimum, ops.equal, ops.not_equal}
_COMMUTATIVE |= {ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor}


class UserRule(Protocol):
    """The graphs of a rule take its operands, and then `sizes_of` their types."""

    name: str
    summary: str
    arity: int
    depth: int  # of the pattern, in nodes that are not glue
    heads: set[Op | None]  # what `head` may give for the pattern's result

    def patterns(self, types: Types) -> list[Graph]: ...
    def replacement(self, types: Types, result: Type, origin: Origin) -> Graph | None: ...


def sizes_of(types: Types) -> list[Value]:
    return list(dict.fromkeys(size for type in types for size in type.sizes))


def head(value: Value) -> Op | None:
    while value.node and value.node.op in GLUE:
        value = value.node.inputs[0]
    return value.node.op if value.node else None


def without_copies(graph: Graph) -> Graph:
    return Rewriter(Rules({ops.copy: [lambda x: x], ops.slice: [whole_window]})).rebuild(graph)


def apply_rule(rule: UserRule, graph: Graph) -> Graph:
    """In one sweep, which does not look at the nodes that a replacement adds. So it always ends."""
    if not any(value.type.sizes for value in graph.inputs):
        return _Replacer(rule, {}).rebuild(without_copies(graph))
    # Where run-time sizes meet there are guards and slices, which no pattern has.
    unified = _Replacer(rule, {}).rebuild(without_copies(unify_sizes(graph)))
    return _taking(graph.inputs, unified)


def _taking(inputs: Sequence[Value], unified: Graph) -> Graph:
    """With inputs whose sizes have names of their own again, since a caller may pass any."""
    builder = Builder()
    given = dict(zip(unified.inputs, builder.inputs_like(inputs), strict=True))
    copy, early = Copy(builder, ((x, new.value) for x, new in given.items())), dict.fromkeys(early_nodes(unified))
    for node in early:
        copy.node(node)
    for x, new in given.items():
        if (shape := copy.type(x).shape) != new.shape:
            copy[x] = ops.slice(new, starts=(0,) * new.ndim, steps=(1,) * new.ndim, shape=shape).value
    for node in unified.nodes:
        if node not in early:
            copy.node(node)
    return builder.finish(map(copy.expr, unified.outputs))


class _Replacer(Rewriter):
    def __init__(self, rule: UserRule, patterns: dict[Types, list[Graph]]) -> None:
        super().__init__(Rules())
        self._rule, self._patterns, self._is_replacing = rule, patterns, False

    def nested(self, graph: Graph) -> Graph:
        return graph if self._is_replacing else _Replacer(self._rule, self._patterns).rebuild(graph)

    def rewrite(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value] | None:
        rule = self._rule
        if self._is_replacing or not (op in rule.heads or op in GLUE):
            return None
        results = Node(op, inputs, params, self.origin).outputs
        if len(results) != 1 or (head(results[0]) not in rule.heads and None not in rule.heads):
            return None
        for operands in self._matches(results[0]):
            types = tuple(value.type for value in operands)
            if replacement := rule.replacement(types, results[0].type, self.origin):
                self._is_replacing = True
                (new,) = self.inline(replacement, [Expr(self, value) for value in (*operands, *sizes_of(types))])
                new = new.broadcast_to(results[0].shape)
                self._is_replacing = False
                return (new.value,)
        return None

    def _matches(self, result: Value) -> Iterator[list[Value]]:
        arity = self._rule.arity
        for types in itertools.product(_types_near(result, self._rule.depth), repeat=arity):
            if types not in self._patterns:
                self._patterns[types] = self._rule.patterns(types)
            for pattern in self._patterns[types]:
                sizes = dict(zip(pattern.inputs[arity:], sizes_of(types), strict=True))
                for binding in _match([(pattern.outputs[0], result)], sizes):
                    operands = [binding[x] for x in pattern.inputs[:arity] if x in binding]
                    if tuple(value.type for value in operands) == types:
                        yield operands


def _types_near(result: Value, depth: int) -> list[Type]:
    """Of the values that could be a pattern's operands, the nearest first."""
    found = [(result, depth)]
    seen = set(found)
    for value, left in found:
        if value.node and (left or value.node.op in GLUE):
            below = [(x, left - (value.node.op not in GLUE)) for x in dict.fromkeys(value.node.inputs)]
            found += [item for item in below if item not in seen]
            seen.update(below)
    return list(dict.fromkeys(value.type for value, _ in found[1:]))


def _match(pairs: Sequence[tuple[Value, Value]], binding: Binding) -> Iterator[Binding]:
    """Each way to go on from `binding` so that every value of a pattern stands for its partner."""
    if not pairs:
        yield binding
        return
    (wanted, value), *rest = pairs
    if wanted in binding or isinstance(wanted, Constant):
        if binding.get(wanted) is value or _same_constant(wanted, value):
            yield from _match(rest, binding)
        return
    if wanted.dtype != value.dtype or _fixed(wanted) != _fixed(value):
        return
    binding, model, node = {**binding, wanted: value}, wanted.node, value.node
    if model is None:
        yield from _match(rest, binding)
    elif node and _alike(model, node) and model.outputs.index(wanted) == node.outputs.index(value):
        for uses in (node.uses, node.uses[::-1]) if node.op in _COMMUTATIVE else (node.uses,):
            yield from _match([*zip(model.uses, uses, strict=True), *rest], binding)


def _fixed(value: Value) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in value.shape]


def _same_constant(a: Value, b: Value) -> bool:
    both = isinstance(a, Constant) and isinstance(b, Constant)
    return both and a.type == b.type and a.data.tobytes() == b.data.tobytes()  # type: ignore[attr-defined]


def _alike(a: Node, b: Node) -> bool:
    if a.op is not b.op or len(a.uses) != len(b.uses) or a.params.keys() != b.params.keys():
        return False
    return all(_same_parameter(a.params[name], b.params[name]) for name in a.params)


def _same_parameter(a: Any, b: Any) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_same_parameter, a, b))
    if isinstance(a, Graph) and isinstance(b, Graph):
        if (len(a.inputs), len(a.outputs)) != (len(b.inputs), len(b.outputs)) or a.effect or b.effect:
            return False
        inputs = dict(zip(a.inputs, b.inputs, strict=True))
        return any(_match(list(zip(a.outputs, b.outputs, strict=True)), inputs))
    if isinstance(a, ops.CustomRule):  # each call has its own, and their graphs are compared
        return a.name == b.name
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    return isinstance(b, Value) if isinstance(a, Value) else a == b  # run-time sizes are matched with the operands
