"""Most rules make the same nodes whenever their operands have the same types, so those nodes are noted and repeated.

That skips promotion, broadcasting and the type rules, which take several times longer than making the nodes does.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Node, Op, Type, Value
from tracegrad.ir.dtypes import BOOL
from tracegrad.ir.graph import Params
from tracegrad.ops import Expr
from tracegrad.trace import Form, Trace, Tracer, current_trace
from tracegrad.trace.memo import Memo

_recipes = Memo(capacity=8192)  # nodes


class _Recipe(NamedTuple):
    """A step's operands are positions among the rule's operands, then the `constants`, then the earlier results."""

    constants: Sequence[Value]
    steps: Sequence[tuple[Op, Sequence[int], Params, Type]]
    form: Form

    def follow(self, trace: Trace, operands: Iterable[Value]) -> Value:
        values, origin = [*operands, *self.constants], trace.current_origin()
        for op, positions, params, type in self.steps:
            node = Node.of_type(type, op, [values[position] for position in positions], params, origin)
            trace.nodes.append(node)
            values += node.outputs
        return values[-1]


def _literal(x: Any) -> tuple[type, Any] | None:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0. None for anything that is not plain and immutable."""
    kind = type(x)
    if kind is float:
        return (kind, x) if x and x == x else (kind, np.float64(x).tobytes())
    if kind is complex:
        return kind, np.complex128(x).tobytes()
    if kind is int or kind is bool or kind is str or x is None or x is Ellipsis:
        return kind, x
    if kind is tuple or kind is slice:
        parts = tuple(map(_literal, x if kind is tuple else (x.start, x.stop, x.step)))
        return None if None in parts else (kind, parts)
    return (kind, x.tobytes()) if isinstance(x, np.number) else None


def _is_opaque(value: Value) -> bool:
    """Whether a rule can learn nothing from it but its type."""
    node = value.node
    return node.op is not ops.broadcast if node else not isinstance(value, Constant)


class _Use:
    """One use of a rule: its operands, and the parts of a key. With None among those, it has no recipe."""

    __slots__ = ("operands", "parts", "start", "trace")

    def __init__(self, rule: Hashable) -> None:
        self.trace = current_trace()
        self.parts: list[Any] = [rule]
        self.operands: dict[Value, int] = {}

    def array(self, x: Any) -> Any:
        """Enters an array argument, and gives what the rule should get. A plain array is read only here."""
        kind = type(x)
        if kind is np.ndarray:
            x, kind = Tracer(self.trace, self.trace.lift(x).value, Form.ARRAY), Tracer
        if kind is Tracer and _is_opaque(value := self.trace.value_of(x)):
            self.parts.append((value.type, x.form, self.operands.setdefault(value, len(self.operands))))
        elif kind is list or kind is tuple:
            self.parts.append((kind, len(x)))
            return kind(map(self.array, x))
        else:
            self.parts.append(_literal(x))
        return x

    def recipe(self) -> _Recipe | None:
        self.start = len(self.trace.nodes)
        return _recipes.get(tuple(self.parts))

    def note(self, result: Value, form: Form) -> None:
        """Keeps the nodes that the rule has made as a recipe, if they are all that there is to `result`."""
        nodes = self.trace.nodes[self.start :]
        if None in self.parts or not nodes or result.node is not nodes[-1]:
            return
        # A cast that takes the real part has warned, and must do so each time.
        if any(node.sizes or isinstance(node.op, ops.ManyResults) or node.op is ops.real for node in nodes):
            return
        used = dict.fromkeys(value for node in nodes for value in node.inputs)
        constants = [value for value in used if isinstance(value, Constant) and not value.data.ndim]
        values = [*self.operands, *constants, *(node.outputs[0] for node in nodes)]
        places = {value: position for position, value in enumerate(values)}
        is_laid_out = any(node.outputs[0] in self.trace.layouts for node in nodes)
        if used.keys() <= places.keys() and not is_laid_out and not any(x.type.sizes for x in values):
            steps = [(node.op, [places[x] for x in node.inputs], node.params, node.outputs[0].type) for node in nodes]
            _recipes.put(tuple(self.parts), _Recipe(constants, steps, form), len(steps) + len(self.operands))


def by_types(rule: Callable[..., Any], arrays: int) -> Callable[..., Any]:
    """For a rule that gives a new array, and asks for nothing of its first `arrays` arguments but types and forms."""

    def quick(*args: Any, **kwargs: Any) -> Any:
        use = _Use(rule)
        given = [*map(use.array, args[:arrays])]
        for x in args[arrays:]:
            given.append(x)
            use.parts.append(_literal(x))
        for name, x in kwargs.items():
            use.parts += name, _literal(x)
        if recipe := use.recipe():
            return use.trace.wrap(recipe.follow(use.trace, use.operands), recipe.form)
        result = rule(*given, **kwargs)
        if type(result) is Tracer:
            use.note(result.value, result.form)
        return result

    return quick


def indexed(a: Tracer, items: tuple[Any, ...], rule: Callable[[Any, tuple[Any, ...]], Expr]) -> Expr:
    """`rule(a, items)`, which is `a[items]`. A mask decides a shape by its contents, and a list may be one."""
    for item in items:
        if type(item) in (list, tuple) or (type(item) in (np.ndarray, Tracer) and item.dtype == BOOL):
            return rule(a, items)
    use = _Use("index")
    a, items = use.array(a), tuple(map(use.array, items))
    if recipe := use.recipe():
        return Expr(use.trace, recipe.follow(use.trace, use.operands))
    result = rule(a, items)
    use.note(result.value, Form.ARRAY)
    return result
