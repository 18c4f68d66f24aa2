"""Most rules make the same nodes whenever their operands have the same types, so those nodes are noted and repeated.

That skips promotion, broadcasting and the type rules, which take several times longer than making the nodes does.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Node, Op, Type, Value
from tracegrad.ir.graph import Params
from tracegrad.trace import Form, Trace, Tracer, current_trace
from tracegrad.trace.memo import Memo

_recipes = Memo(capacity=8192)  # nodes


class _Recipe(NamedTuple):
    """A step's operands are positions among the rule's operands, then the `constants`, then the earlier results."""

    constants: tuple[Value, ...]
    steps: tuple[tuple[Op, tuple[int, ...], Params, Type], ...]
    form: Form

    def follow(self, trace: Trace, operands: Sequence[Value]) -> Value:
        values, origin = [*operands, *self.constants], trace.current_origin()
        for op, positions, params, type in self.steps:
            node = Node.of_type(type, op, [values[position] for position in positions], params, origin)
            trace.nodes.append(node)
            values += node.outputs
        return values[-1]


def _note(key: Hashable, operands: Sequence[Value], nodes: Sequence[Node], result: Value, form: Form) -> None:
    """Keeps the nodes as a recipe, if they are all that there is to `result`."""
    if not nodes or result.node is not nodes[-1] or any(isinstance(node.op, ops.ManyResults) for node in nodes):
        return
    used = dict.fromkeys(value for node in nodes for value in node.inputs)
    constants = [value for value in used if isinstance(value, Constant) and not value.data.ndim]
    values = [*operands, *constants, *(node.outputs[0] for node in nodes)]
    places = {value: position for position, value in enumerate(values)}
    if used.keys() <= places.keys() and not any(node.sizes for node in nodes) and not any(x.type.sizes for x in values):
        steps = [
            (node.op, tuple([places[x] for x in node.inputs]), node.params, node.outputs[0].type) for node in nodes
        ]
        _recipes.put(key, _Recipe(tuple(constants), tuple(steps), form), len(steps))


def _literal(x: Any) -> tuple[type, Any] | None:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0. None for anything that is not plain and immutable."""
    kind = type(x)
    if kind is float:
        return (kind, x) if x and x == x else (kind, np.float64(x).tobytes())
    if kind is int or kind is bool or x is None or x is Ellipsis:
        return kind, x
    if kind is tuple or kind is slice:
        parts = tuple(map(_literal, x if kind is tuple else (x.start, x.stop, x.step)))
        return None if None in parts else (kind, parts)
    return (kind, x.tobytes()) if isinstance(x, np.number) else None


def _is_opaque(value: Value) -> bool:
    """Whether a rule can learn nothing from it but its type."""
    node = value.node
    return node.op is not ops.broadcast if node else not isinstance(value, Constant)


def by_types(rule: Callable[..., Any], arrays: int) -> Callable[..., Any]:
    """For a rule that gives a new array, and asks for nothing of its first `arrays` arguments but types and forms."""

    def quick(*args: Any, **kwargs: Any) -> Any:
        trace, given = current_trace(), list(args)
        parts: list[Any] = [rule]
        operands: list[Value] = []
        for position, x in enumerate(args):
            if type(x) is np.ndarray and position < arrays:
                x = given[position] = Tracer(trace, trace.lift(x).value, Form.ARRAY)  # so that it is read once
            if type(x) is Tracer and position < arrays and _is_opaque(value := trace.value_of(x)):
                parts.append((value.type, x.form, value in operands))
                operands.append(value)
            else:
                parts.append(_literal(x))
        for name, x in kwargs.items():
            parts += name, _literal(x)
        if None in parts:
            return rule(*given, **kwargs)
        key = tuple(parts)
        if recipe := _recipes.get(key):
            return trace.wrap(recipe.follow(trace, operands), recipe.form)
        start, result = len(trace.nodes), rule(*given, **kwargs)
        if type(result) is Tracer:
            _note(key, operands, trace.nodes[start:], result.value, result.form)
        return result

    assert arrays <= 2  # or the key would have to say which earlier operand one is the same as
    return quick


def indexed(x: ops.Expr, index: Any, rule: Callable[[], ops.Expr]) -> ops.Expr:
    """`rule()`, which is `x[index]`."""
    literal = _literal(index)
    if literal is None or not _is_opaque(x.value):
        return rule()
    trace, key = current_trace(), (x.value.type, literal)
    if recipe := _recipes.get(key):
        return ops.Expr(trace, recipe.follow(trace, [x.value]))
    start, result = len(trace.nodes), rule()
    _note(key, [x.value], trace.nodes[start:], result.value, Form.ARRAY)
    return result
