"""`rewrite`: a user's own rewrite rule, as a pattern and a replacement in NumPy."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracegrad.ir import Effect, Graph, Op, Origin, Type, Value
from tracegrad.ir.dtypes import DType
from tracegrad.ir.graph import replace_sizes
from tracegrad.ops import Builder, Copy
from tracegrad.passes.running import holding
from tracegrad.passes.stabilize import stabilize
from tracegrad.passes.user_rules import GLUE, Types, head, sizes_of, without_copies
from tracegrad.runtime.catalogue import built_in
from tracegrad.surface import offers
from tracegrad.trace import Form, Tracer, Varying, record, stabilizing
from tracegrad.trace.stack import innermost, within
from tracegrad.trace.trace import Trace
from tracegrad.transforms.jit import settings

_PROBES = [
    Type(np.dtype(dtype), (2,) * ndim) for dtype in ("float64", "int64", "bool", "complex128") for ndim in range(5)
]
# What tracing raises for operands that do not suit a function.
_UNSUITABLE = (TypeError, ValueError, IndexError, OverflowError)


class Operand(NamedTuple):
    """What a rule's condition can know of an array. A run-time size is None."""

    shape: tuple[int | None, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)


def rewrite(
    pattern: Callable[..., Any],
    *,
    when: Callable[..., bool] | None = None,
    name: str | None = None,
    example: tuple[Any, ...] | None = None,
) -> Callable[[Callable[..., Any]], Rewrite]:
    """A decorator: wherever a jitted function computes `pattern(*arrays)`, it computes the decorated function instead.

    The rule holds from the next call on, until its `remove()`. It replaces an earlier rule of the same name.

    when: takes an object with `shape`, `ndim` and `dtype` for each operand, and says whether the rule applies
    name: for `tg.debug.passes()` and `exclude`; by default that of the decorated function
    example: operands that the pattern accepts, if it needs particular shapes or a mix of dtypes
    """
    for label, function in (("pattern", pattern), ("when", when or pattern)):
        if not callable(function):
            raise TypeError(f"{label} must be a function, such as lambda x: np.log(np.exp(x)), not {function!r}")

    def register(replacement: Callable[..., Any]) -> Rewrite:
        rule = Rewrite(name or getattr(replacement, "__name__", ""), pattern, replacement, when, example)
        settings.add_rule(rule)
        return rule

    return register


class Rewrite:
    """A rule that `rewrite` has made. Calling it calls the replacement, and a `with` block removes it at its end."""

    __dir__ = offers("name remove")

    def __init__(
        self,
        name: str,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        when: Callable[..., bool] | None,
        example: tuple[Any, ...] | None,
    ) -> None:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"a rule's name must be an identifier, not {name!r}; give one with name=")
        if name in built_in():
            raise ValueError(f"{name!r} is the name of a built-in pass; give the rule another")
        self.name, self._pattern, self._replacement, self._when = name, pattern, replacement, when
        self.summary = (inspect.getdoc(replacement) or "your rewrite rule").splitlines()[0]
        parameters = inspect.signature(replacement).parameters.values()
        self.arity = sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
        if not self.arity:
            raise TypeError(f"the rule {name} must take one parameter for each operand of its pattern")
        probes = self._probed(example)
        self.heads: set[Op | None] = {head(graph.outputs[0]) for graph in probes}
        self.depth = max(map(_depth, probes))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<rewrite rule {self.name}>"

    def __enter__(self) -> Rewrite:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        """From the next call on, jitted functions do without this rule."""
        settings.remove_rule(self)

    def _probed(self, example: tuple[Any, ...] | None) -> list[Graph]:
        trials = [(type,) * self.arity for type in _PROBES]
        if example is not None:
            if not isinstance(example, tuple) or len(example) != self.arity:
                raise TypeError(f"example must be a tuple of the {self.arity} operands of the rule {self.name}")
            trials.insert(0, tuple(Type(x.dtype, x.shape) for x in map(np.asarray, example)))
        graphs = [graph for types in trials for graph in self.patterns(types)]
        if graphs:
            return graphs
        try:
            graph = _traced(self._pattern, trials[2 if example is None else 0])
        except _UNSUITABLE as error:
            raise TypeError(
                f"the pattern of {self.name} cannot be traced with {self.arity} operand(s): {error}; "
                "if it needs particular shapes, give example=(...)"
            ) from error
        fault = "has an effect" if graph.effect is Effect.ORDERED else "must compute something from every operand"
        raise ValueError(f"the pattern of {self.name} {fault}")

    def patterns(self, types: Types) -> list[Graph]:
        """As it is written, and as `grad` and `vmap` leave it, which stabilise what they are given."""
        try:
            graph = _traced(self._pattern, types)
        except _UNSUITABLE:
            return []
        used = graph.pruned(keep_effects=False).users().keys()
        if graph.effect is Effect.ORDERED or not used >= {*graph.inputs[: self.arity]}:
            return []
        return [form for form in (graph, stabilize(graph)) if form.outputs[0].node]

    def replacement(self, types: Types, result: Type, origin: Origin) -> Graph | None:
        operands = [Operand(tuple(d if isinstance(d, int) else None for d in shape), dtype) for dtype, shape in types]
        if self._when and not self._when(*operands):
            return None
        with stabilizing(origin.stabilize):
            graph = _traced(self._replacement, types)
        sizes = dict(zip(graph.inputs[self.arity :], sizes_of(types), strict=True))
        dtype, shape = graph.outputs[0].dtype, [sizes.get(dim, dim) for dim in graph.outputs[0].shape]  # type: ignore[arg-type]
        pairs = zip(shape[::-1], result.shape[::-1], strict=False)
        fits = all(own in (1, wanted) or Value in (type(own), type(wanted)) for own, wanted in pairs)
        fits &= len(shape) <= len(result.shape)
        if not (fits and np.can_cast(dtype, result.dtype, "same_kind")):
            raise TypeError(
                f"the rule {self.name} gives dtype {dtype} and shape {tuple(shape)}, where its pattern has "
                f"dtype {result.dtype} and shape {result.shape} at {origin}; mend it, or narrow it with when="
            )
        builder = Builder(origin)
        (new,) = builder.inline(graph, builder.inputs_like(graph.inputs))
        return builder.finish([new.astype(result.dtype)])


def _traced(function: Callable[..., Any], types: Types) -> Graph:
    """The inputs are the operands and then their run-time sizes. Arrays that the function reads become constants."""

    def one_result(*operands: Any) -> Any:
        result = function(*operands)
        if not isinstance(result, Tracer | np.ndarray | np.generic | int | float | complex):
            raise TypeError(f"a rule's pattern and replacement each give one array, not a {type(result).__name__}")
        return result if isinstance(result, Tracer) else np.asarray(result)

    def in_outer_trace(outer: Trace) -> tuple[Any, ...]:
        sizes = {size: outer.stand_in(Varying(size.type, Form.SCALAR), size.type) for size in sizes_of(types)}
        stand_ins = [Varying(Type(dtype, replace_sizes(shape, sizes)), Form.ARRAY) for dtype, shape in types]
        return sizes, stand_ins, record(one_result, stand_ins)

    with holding(innermost, None):
        outer = Trace()
        sizes, stand_ins, recording = within(outer, in_outer_trace, outer)
    graph, captures, *_, writes = recording[:5]
    if writes or not all(isinstance(source, Tracer | np.ndarray) for source in captures):
        raise TypeError("a rule cannot write to its operands, or use shared variables, random streams or GPU arrays")
    builder = Builder()
    operands = Copy(builder).inputs([*(Value(stand_in.type) for stand_in in stand_ins), *sizes.values()])
    by_size = dict(zip(sizes.values(), operands[len(types) :], strict=True))
    captured = [by_size[x.value] if isinstance(x, Tracer) else builder.constant(x.copy()) for x in captures]
    return without_copies(builder.finish(builder.inline(graph, [*operands[: len(types)], *captured])))


def _depth(graph: Graph) -> int:
    depths: dict[Value, int] = {}
    for node in graph.nodes:
        below = max((depths.get(value, 0) for value in node.inputs), default=0)
        depths.update(dict.fromkeys(node.outputs, below + (node.op not in GLUE)))
    return depths[graph.outputs[0]]
